"""Instrumental-variable regression: a structural curve from confounded data."""
