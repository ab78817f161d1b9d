"""Checkpoints: their format, older versions of it, and resuming from them."""
