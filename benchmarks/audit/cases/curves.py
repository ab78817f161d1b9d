"""Error bars on conditional quantities."""

import numpy as np

import bayeskme as bk
from benchmarks.audit.case import case, covered

_QUERIES = 30
_LEVELS = (np.arange(400) + 0.5) / 400


def _fit(world, rng):
    units = world.units(rng)
    x = world.inputs(rng, units=units)
    x, y, groups = world.as_held(rng, x, world.outcome(rng, x, units=units), units=units)
    return bk.conditional(x, y, groups=groups)


def _findings(call, post, z, truth, scale):
    yield covered(f"{call}.interval", post.interval(z), truth, post, scale=scale)
    yield covered(f"{call}.band", post.band(z), truth, post, jointly=True, scale=scale)


@case(share=0.7)
def conditional_posterior(world, rng):
    """E[Y | x] at new rows; in a third of the sets, the chance that Y exceeds its median."""
    fit, z = _fit(world, rng), world.inputs(rng, _QUERIES)
    values = world.quantiles(z)
    if rng.random() < 2 / 3:
        post = bk.conditional_posterior(fit)
    else:
        cut = np.median(values)
        post, values = bk.conditional_posterior(fit, lambda y: y[:, 0] > cut), values > cut
    yield from _findings("conditional_posterior", post, z, values.mean(axis=1), values.std())


@case(share=0.7)
def conditional_embedding_posterior(world, rng):
    """E[k(y, Y) | x] at one new row, for values y from all of Y's range."""
    fit, z = _fit(world, rng), world.inputs(rng, _QUERIES)
    values = world.quantiles(z)
    grid = np.unique(np.quantile(values, np.linspace(0.01, 0.99, _QUERIES)))
    truth = fit.kernel_y.gram(grid, values[0]).mean(axis=1)
    post = bk.conditional_embedding_posterior(fit, z[:1])
    yield from _findings("conditional_embedding_posterior", post, grid, truth, 1.0)


@case(share=0.5)
def bayes_imp(world, rng):
    """E[f(Y) | x], where a second data set has f, of the kind of `signal`, plus noise."""
    fit, z = _fit(world, rng), world.inputs(rng, _QUERIES)
    values, units = world.quantiles(z, _LEVELS), world.units(rng)
    f = _curve(world.conditions.signal, values, rng)
    y = world.outcome(rng, world.inputs(rng, units=units), units=units)
    other = world.inputs(rng, units=units)
    noise = world.outcome(rng, other, units=units, curve=1) - world.mean(other, curve=1)
    outcome = f(y) + rng.uniform(0.3, 1) * noise / world.quantiles(z, curve=1).std(axis=1).mean()
    y, outcome, groups = world.as_held(rng, y, outcome, units=units)
    post = bk.bayes_imp(fit, y, outcome, groups=groups)
    yield from _findings("bayes_imp", post, z, f(values).mean(axis=1), 1.0)


def _curve(signal, values, rng):
    """A random function of Y with about unit variance, on the scale of these values."""
    centre, scale = values.mean(), values.std() or 1.0
    if signal == "stepped":
        cuts, jumps = rng.uniform(-1, 1, 2), rng.choice([-1.4, 1.4], 2)
        return lambda y: ((y[..., None] - centre) / scale > cuts) @ jumps
    frequency = rng.uniform(*((0.5, 1.5) if signal == "smooth" else (3, 6)))
    phase = rng.uniform(0, 2 * np.pi)
    return lambda y: 1.3 * np.sin(frequency * (y - centre) / scale + phase)
