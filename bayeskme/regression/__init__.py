"""The regressions that every method shares: features, ridge, logistic, and their settings."""
