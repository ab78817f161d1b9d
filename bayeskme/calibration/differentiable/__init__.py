"""Fitting simulators that JAX can differentiate, by minimising an MMD."""
