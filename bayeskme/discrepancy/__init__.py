"""Distances between distributions, and the tests built on them."""
