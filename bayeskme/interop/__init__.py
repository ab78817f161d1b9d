"""NumPyro, ArviZ and matplotlib: plain arrays in and out, each imported on first use."""
