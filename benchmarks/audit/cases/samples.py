"""Error bars on one sample's embedding, and comparisons of two samples."""

import numpy as np

import bayeskme as bk
from benchmarks.audit.case import case, covered, rejected

_REFERENCE = 40_000  # rows that stand for the population
_QUERIES = 20


def _sample(world, rng, rows, shift=0.0):
    units = world.units(rng, rows)
    return world.as_held(rng, world.table(rng, rows, units, shift), units=units)


def _pair(world, rng, shift=0.0):
    first, second = world.sizes()
    (x, a), (y, b) = _sample(world, rng, first), _sample(world, rng, second, shift)
    return x, y, None if a is None else (a, b + a.max() + 1)


@case()
def posterior(world, rng):
    x, groups = _sample(world, rng, world.rows)
    post, z = bk.posterior(x, groups=groups), world.table(rng, _QUERIES)
    population = world.table(rng, _REFERENCE)
    truth = bk.embed(population, kernel=post.kernel)(z)
    yield covered("posterior.interval", post.interval(z), truth, post)
    yield covered("posterior.band", post.band(z), truth, post, jointly=True)
    values = population["x0"].to_numpy()
    mean = post.expect(lambda v: v[:, 0])
    yield covered(
        "posterior.expect, a mean", mean.interval(), values.mean(), mean, scale=values.std()
    )
    cut = np.quantile(values, rng.uniform(0.5, 0.98)) - 1e-6 * values.std()
    tail = post.expect(lambda v: v[:, 0] > cut)
    yield covered("posterior.expect, a tail", tail.interval(), (values > cut).mean(), tail)


@case()
def two_sample_test(world, rng):
    x, y, groups = _pair(world, rng)
    yield rejected("two_sample_test", bk.two_sample_test(x, y, groups=groups))


@case()
def witness_locations(world, rng):
    x, y, groups = _pair(world, rng)
    yield rejected("witness_locations", bk.witness_locations(x, y, groups=groups))


@case()
def compare(world, rng):
    shift = rng.choice([0.0, rng.uniform(0.1, 1.5)])
    x, y, groups = _pair(world, rng, shift)
    result, z = bk.compare(x, y, groups=groups), world.table(rng, _QUERIES)
    yield rejected("compare", result, null=shift == 0)
    truth, witness = 0.0, np.zeros(_QUERIES)
    if shift:
        p, q = (
            bk.embed(world.table(rng, _REFERENCE // 2, shift=s), kernel=result.kernel)
            for s in (0.0, shift)
        )
        # The mean of the witness over other rows is unbiased, and costs far fewer pairs.
        near, far = (world.table(rng, 1000, shift=s) for s in (0.0, shift))
        truth, witness = (p - q)(near).mean() - (p - q)(far).mean(), (p - q)(z)
    yield covered("compare.interval", result.interval(), truth, result)
    yield covered("compare.witness.interval", result.witness.interval(z), witness, result)
    yield covered("compare.witness.band", result.witness.band(z), witness, result, jointly=True)
