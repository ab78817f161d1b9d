"""The g-and-k distribution: a simple quantile function, and no density in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

TRUTH = {"a": 3.0, "b": 1.0, "g": 1.0, "k": 0.5}
PRIOR = {
    "a": dist.Normal(0, 5),
    "b": dist.LogNormal(0, 1),
    "g": dist.Normal(0, 2),
    "k": dist.LogNormal(-1, 1),
}


def quantile(z, params, xp=jnp):
    """The quantile that matches the standard normal quantile `z`."""
    skew = 1 + 0.8 * xp.tanh(params["g"] * z / 2)
    return params["a"] + params["b"] * skew * (1 + z**2) ** params["k"] * z


def generator(key, params):
    """One draw, differentiable in the parameters."""
    return quantile(jax.random.normal(key), params)


def observe(rng, size, outlier_share=0.0):
    """Draws at `TRUTH`, a share of them moved by 50, half up and half down."""
    rows = quantile(rng.standard_normal(size), TRUTH, np)
    moved = round(outlier_share * size)
    rows[:moved] += np.resize([50, -50], moved)
    return rows
