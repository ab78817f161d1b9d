"""Conditional moment restrictions with known parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Design(NamedTuple):
    """The first four fields are the arguments of `fit_moments` and `moment_test`."""

    residual_fn: Callable
    truth: np.ndarray
    data: dict[str, np.ndarray]
    x: np.ndarray
    groups: np.ndarray | None = None


def linear_residual(params, data):
    return data["y"] - data["regressors"] @ params


def _linear(truth, regressors, error, x, groups=None) -> Design:
    regressors = np.column_stack([np.ones(len(x)), regressors])
    data = {"y": regressors @ truth + error, "regressors": regressors}
    return Design(linear_residual, np.asarray(truth, float), data, x, groups)


def regression(rng, n, heteroskedastic=True, quadratic=0.0, width=5) -> Design:
    """The regression of Muandet, Jitkrittum and Kübler (2020), plus a term that the model lacks."""
    x = rng.normal(size=(n, width))
    spread = np.sqrt(0.1 + 0.1 * (x**2).sum(axis=1)) if heteroskedastic else 1
    error = rng.normal(0, 0.05, n) * spread + quadratic * x[:, 0] ** 2
    return _linear(np.ones(width + 1), x, error, x)


def market_residuals(params, data):
    demand = data["quantity"] - params[0] * data["price"] - params[1] * data["income"]
    return demand, data["quantity"] - params[2] * data["price"] - params[3] * data["wage"]


def simultaneous_equations(rng, n) -> Design:
    """The demand and supply equations of the same paper."""
    income, wage = rng.normal(size=(2, n))
    shocks = rng.multivariate_normal([0, 0], 1e-3 * np.array([[1, 0.5**0.5], [0.5**0.5, 1]]), n)
    quantity, price = income - wage + shocks[:, 0], income + wage + shocks[:, 1]
    data = {"quantity": quantity, "price": price, "income": income, "wage": wage}
    return Design(market_residuals, np.array([-1.0, 2, 1, -2]), data, np.c_[income, wage])


def instrumented(rng, n, strength=1.0, quadratic=0.0) -> Design:
    """A confounded treatment, one relevant and one idle instrument, and heteroskedastic errors."""
    z, (confounder, own) = rng.normal(size=(n, 2)), rng.normal(size=(2, n))
    treatment = strength * z[:, 0] + confounder
    error = (0.8 * confounder + 0.6 * own) * np.sqrt(0.5 + 0.5 * z[:, 0] ** 2)
    return _linear([1, 2], treatment, error + quadratic * treatment**2, z)


def controlled(rng, n, bend=0.0) -> Design:
    """A yes-or-no instrument and six controls, of which the first moves the treatment in a curve.

    With a `bend` it moves the outcome in a curve too, which the model lacks. That leaves the
    treatment's effect, the second parameter, as it is.
    """
    z, w = rng.random(n) < 0.5, rng.normal(size=(n, 6))
    (confounder, own), curve = rng.normal(size=(2, n)), np.cos(1.5 * w[:, 0]) - np.exp(-1.125)
    treatment = z + curve + 0.5 * w[:, 1] + confounder
    error = 0.8 * confounder + 0.6 * own + bend * curve
    return _linear([1, 2, *np.ones(6)], np.c_[treatment, w], error, np.c_[z, w])


def clustered(rng, n, size=10) -> Design:
    """Half the variance of the regressor, and of the error, is shared within unequal groups."""
    groups = rng.integers(n // size, size=n)
    x, error = (rng.normal(size=(2, n // size))[:, groups] + rng.normal(size=(2, n))) / 2**0.5
    return _linear([1, 2], x, error, x[:, None], groups)


def count_residual(params, data):
    return data["y"] - jnp.exp(params[0] + params[1] * data["x"])


def counts(rng, n) -> Design:
    """Poisson counts with an exponential mean."""
    x = rng.normal(size=n)
    data = {"y": rng.poisson(np.exp(1 + 0.5 * x)), "x": x}
    return Design(count_residual, np.array([1, 0.5]), data, x[:, None])
