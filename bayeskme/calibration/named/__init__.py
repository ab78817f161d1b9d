"""Published calibration methods, which `calibrate` takes by name."""
