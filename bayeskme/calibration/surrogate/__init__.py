"""The default calibration: a likelihood learned from the runs, in rounds."""
