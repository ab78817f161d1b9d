"""Simulators that are fitted to a table, or to statistics of one."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import optimize

import bayeskme as bk
from benchmarks.audit.case import case, covered

_REFERENCE = 4000  # rows that stand for the population
_QUERIES = 20
_LEVELS = (np.arange(200) + 0.5) / 200
_LINE = {"level": dist.Normal(0.0, 10.0), "slope": dist.Normal(0.0, 10.0)}
_SAMPLE = {"shift": dist.Normal(0.0, 1.0), "log_unit": dist.Normal(0.0, 0.5)}
_OPTIONS = {"num_simulations": 60, "progress": False}


def _bounds(draws):
    return np.quantile(np.column_stack([*draws.values()]), [0.025, 0.975], axis=0)


def _normal(key, params):
    return params["mean"] + jnp.exp(params["log_sd"]) * jax.random.normal(key)


def _nearest_normal(values, lengthscale, start):
    """The mean and log sd of the normal whose multiple is nearest in the default kernel's MMD."""
    widths = (lengthscale * np.array([[2], [1], [0.5], [0.25]])) ** 2

    def distance(params):
        variance = np.exp(2 * params[1])
        blurred = widths + variance
        cross = (widths / blurred) ** 0.5 * np.exp(-((values - params[0]) ** 2) / (2 * blurred))
        return -(cross.mean() ** 2) / np.mean((widths / (blurred + variance)) ** 0.5)

    return optimize.minimize(distance, start, method="Nelder-Mead", options={"fatol": 1e-9}).x


@case(share=0.1)
def mmd_bootstrap(world, rng):
    """A normal is fitted to one column. It has no best fit to values that are mostly one atom."""
    if world.conditions.values in ("rare binary", "zero-inflated"):
        return
    units = world.units(rng)
    column = world.table(rng, units=units)[["x0"]]
    column, groups = world.as_held(rng, column, units=units)
    post = bk.mmd_bootstrap(_normal, column["x0"], {"mean": 0.0, "log_sd": 0.0}, groups=groups)
    population = world.table(rng, 10 * _REFERENCE)["x0"].to_numpy()
    population = np.quantile(population, (np.arange(2000) + 0.5) / 2000)
    start = np.median(population), np.log(population.std())
    truth = _nearest_normal(population, np.ravel(post.fit.kernel.lengthscale)[0], start)
    draws = post.draws
    yield covered("mmd_bootstrap", _bounds({n: draws[n] for n in ("mean", "log_sd")}), truth, post)


def _line(world):
    """A simulator that is a line in the first input."""
    return lambda rng, params, x: params["level"] + params["slope"] * _first(world, x)


def _first(world, x):
    return world.standard(x)[:, 0]


def _measurements(world, rng, offset=lambda x: 0.0):
    units = world.units(rng)
    x = world.inputs(rng, units=units)
    return world.as_held(rng, x, offset(x) + world.outcome(rng, x, units), units=units)


def _mean(world, x, curve=0):
    return world.quantiles(x, _LEVELS, curve).mean(axis=1)


@case(share=0.5)
def calibrate_with_discrepancy(world, rng):
    """The discrepancy is the world's curve, less what all of its curves have in common."""
    line, z = _line(world), world.inputs(rng, _QUERIES)
    truth = {name: rng.normal(law.loc, law.scale) for name, law in _LINE.items()}
    common = np.mean([_mean(world, z, curve) for curve in range(1, 17)])
    x, y, groups = _measurements(world, rng, lambda x: line(rng, truth, x) - common)
    z = z[z["kind"].isin(x["kind"])] if "kind" in z else z
    fit = bk.calibrate_with_discrepancy(_LINE, line, x, y, groups=groups, **_OPTIONS)
    bounds = _bounds(fit.sample(1000, key=0))
    yield covered("calibrate_with_discrepancy", bounds, [*truth.values()], fit)
    reality, predicted = line(rng, truth, z) - common + world.mean(z), fit.predict(z)
    yield covered("calibrate_with_discrepancy.predict", predicted.interval(), reality, fit)


@case(share=0.5)
def calibrate_under_shift(world, rng):
    """The target is the population, tilted along the first input. Half know the density ratios."""
    tilt, line = rng.uniform(0.3, 1.2) * rng.choice([-1, 1]), _line(world)
    x, y, groups = _measurements(world, rng)
    population = world.inputs(rng, 4 * _REFERENCE)
    ratios, known = (np.exp(tilt * np.tanh(_first(world, rows))) for rows in (population, x))
    root, design = ratios**0.5, np.column_stack([np.ones(len(ratios)), _first(world, population)])
    truth = np.linalg.lstsq(root[:, None] * design, root * _mean(world, population))[0]
    target = population.iloc[rng.choice(len(ratios), 2000, p=ratios / ratios.sum())]
    target = target[target["kind"].isin(x["kind"])] if "kind" in x else target
    given = {"ratios": known} if rng.random() < 0.5 else {"target": target}
    fit = bk.calibrate_under_shift(_LINE, line, x, y, groups=groups, **given, **_OPTIONS)
    call, z = f"calibrate_under_shift({next(iter(given))})", target[:_QUERIES]
    yield covered(call, _bounds(fit.sample(1000, key=0)), truth, fit)
    best = truth[0] + truth[1] * _first(world, z)
    yield covered(f"{call}.predict", fit.predict(z).interval(), best, fit)


@case(share=0.15)
def calibrate(world, rng):
    """Four statistics of a column, flaws and all, with 200 runs and a truth from the prior."""

    def simulator(rng, params):
        units = world.units(rng)
        table = world.table(rng, units=units, shift=float(params["shift"]))
        column = world.as_held(rng, world.standard(table)[:, 0], units=units)[0]
        values = np.exp(params["log_unit"]) * column
        return np.r_[values.mean(), values.std(), np.quantile(values, [0.25, 0.9])]

    truth = {name: rng.normal(law.loc, law.scale) for name, law in _SAMPLE.items()}
    observed = simulator(rng, truth)
    fit = bk.calibrate(_SAMPLE, simulator, observed, num_simulations=200, progress=False)
    yield covered("calibrate", _bounds(fit.sample(1000, key=0)), [*truth.values()], fit)
