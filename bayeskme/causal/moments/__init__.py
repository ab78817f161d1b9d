"""Models defined by a conditional moment restriction, E[residual | x] = 0."""
