"""Tests of independence, with and without conditioning, and the Stein test."""

import numpy as np
from scipy import special

import bayeskme as bk
from bayeskme.discrepancy.scores import Scored
from bayeskme.discrepancy.stein import run_stein_test
from bayeskme.numerics.inputs import Schema
from benchmarks.audit.case import case, covered, rejected

_PART_ROWS = 350  # the true HSIC is a mean over parts, which is cheaper than all pairs
_REFERENCE = 16  # times the sample's rows stand for the population


@case()
def independence_test(world, rng):
    units, linked = world.units(rng), rng.random() < 0.5
    if linked:
        x = world.inputs(rng, units=units)
        y = world.outcome(rng, x, units=units)
    else:
        x = world.table(rng, units=units)
        y = world.outcome(rng, world.inputs(rng, units=units), units=units)
    x, y, groups = world.as_held(rng, x, y, units=units)
    result, truth = bk.independence_test(x, y, groups=groups), 0.0
    yield rejected("independence_test", result, null=not linked)
    if linked:
        parts = (
            world.inputs(rng, _PART_ROWS) for _ in range(1 + _REFERENCE * world.rows // _PART_ROWS)
        )
        truth = np.mean([bk.hsic(p, world.outcome(rng, p), kernel=result.kernel) for p in parts])
    yield covered("independence_test.interval", result.interval(), truth, result)


@case()
def conditional_independence_test(world, rng):
    """Half of the time x and y follow one curve in z, the worst case for a regression's bias."""
    units, linked = world.units(rng), rng.random() < 0.25
    z = world.inputs(rng, units=units)
    a, b = world.normals(rng, len(z), 2, units).T[:, :, None]
    noises = a, (0.5 * a + 0.75**0.5 * b if linked else b)
    x, y = (
        world.quantiles(z, special.ndtr(noise), curve)[:, 0]
        for noise, curve in zip(noises, (0, int(rng.integers(2))), strict=True)
    )
    x, y, z, groups = world.as_held(rng, x, y, z, units=units)
    result = bk.conditional_independence_test(x, y, z, groups=groups)
    yield rejected("conditional_independence_test", result, null=not linked)


@case()
def conditional_two_sample_test(world, rng):
    """The second sample's covariates lean to where the outcome's signal is high."""
    shift, samples = rng.choice([0.0, 0.7], p=[0.75, 0.25]), []
    for second, rows in enumerate(world.sizes()):
        units = world.units(rng, rows)
        x = world.inputs(rng, rows, units)
        if second:
            other = world.inputs(rng, rows, units)
            swapped = (world.signal(other) > world.signal(x)) & (rng.random(rows) < 0.7)
            x.loc[swapped] = other.loc[swapped]
        levels = special.ndtr(world.normals(rng, rows, 1, units) + second * shift)
        samples.append(world.as_held(rng, x, world.quantiles(x, levels)[:, 0], units=units))
    (x1, y1, a), (x2, y2, b) = samples
    groups = None if a is None else (a, b + a.max() + 1)
    result = bk.conditional_two_sample_test(x1, y1, x2, y2, groups=groups)
    yield rejected("conditional_two_sample_test", result, null=not shift)


@case()
def stein_test(world, rng):
    """Draws from a normal, a skewed or a heavy-tailed density; a wiggly signal makes them a chain.

    A wild value or rounding would be a true misfit, so only copies and clusters apply. The scores
    are in closed form, which spares each data set a compilation.
    """
    conditions, units, shift = world.conditions, world.units(rng), rng.choice([0, 0, 0, 0.5])
    normals = world.normals(rng, world.rows, conditions.columns, units)
    if conditions.signal == "wiggly" and units is None:
        memory = rng.uniform(0.3, 0.9)
        for row in range(1, len(normals)):
            normals[row] = memory * normals[row - 1] + (1 - memory**2) ** 0.5 * normals[row]
    if conditions.values == "heavy":
        points = special.stdtrit(3, special.ndtr(normals)) + shift
        scores = -4 * points / (3 + points**2)
    elif conditions.values == "skewed":  # the logarithm of a Gamma(2) variable
        points = np.log(special.gammaincinv(2, special.ndtr(normals))) + shift
        scores = 2 - np.exp(points)
    else:
        points = normals + shift
        scores = -points
    kept = np.arange(world.rows) * 1.0
    if conditions.repeats and not conditions.wild:
        kept, units = world.as_held(rng, kept, units=units)
    rows = kept.astype(int)
    scored = Scored(points[rows], scores[rows], Schema.numeric(conditions.columns))
    yield rejected("stein_test", run_stein_test(scored, None, units, 1999, 0), null=not shift)
