"""Inputs, precision and linear algebra: everything that knows nothing of statistics."""
