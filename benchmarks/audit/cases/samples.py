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


@case(share=0.5)
def compare(world, rng):
    shift = rng.choice([0.0, rng.uniform(0.1, 1.5)])
    x, y, groups = _pair(world, rng, shift)
    yield from _judge("compare", bk.compare(x, y, groups=groups), world, rng, shift)


@case(share=0.5)
def compare_series(world, rng):
    """Two stretches of one autoregression, in blocks of three autocorrelation times."""
    time, rows, shift = (
        rng.uniform(2, 10),
        150 + world.rows // 2,
        rng.choice([0.0, rng.uniform(1, 2)]),
    )
    x, y = (world.table(rng, rows, None, s, (time - 1) / (time + 1)) for s in (0.0, shift))
    yield from _judge(
        "compare in blocks", bk.compare(x, y, groups=int(3 * time)), world, rng, shift
    )


def _judge(name, result, world, rng, shift):
    yield rejected(name, result, null=shift == 0)
    z, truth, witness = world.table(rng, _QUERIES), 0.0, np.zeros(_QUERIES)
    if shift:
        x, y, near, far = (world.table(rng, _REFERENCE // 2, shift=s) for s in (0, shift) * 2)
        witness = (bk.embed(x, kernel=result.kernel) - bk.embed(y, kernel=result.kernel))(z)
        truth = _mean_kernel(result.kernel, x, near) + _mean_kernel(result.kernel, y, far)
        truth -= _mean_kernel(result.kernel, x, far) + _mean_kernel(result.kernel, y, near)
    yield covered(f"{name}: interval", result.interval(), truth, result)
    yield covered(f"{name}: witness.interval", result.witness.interval(z), witness, result)
    yield covered(f"{name}: witness.band", result.witness.band(z), witness, result, jointly=True)


def _mean_kernel(kernel, x, y, rows=500, blocks=16):
    """E k(x, y), from diagonal blocks of the Gram matrix: many rows for few pairs."""
    parts = (slice(i * rows, (i + 1) * rows) for i in range(blocks))
    return np.mean([kernel.gram(x[part], y[part]).mean() for part in parts])
