"""Calibration of simulators r(x, θ) that have inputs, and prediction at new ones."""
