"""What a calibration shows: tables, pictures and ArviZ's groups."""
