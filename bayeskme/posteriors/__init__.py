"""Posteriors over functions, and their intervals and bands."""
