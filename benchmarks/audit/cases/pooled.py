"""One group's error bars in a pooled posterior, for a seen group and for an unseen one."""

import numpy as np

import bayeskme as bk
from benchmarks.audit.case import case, covered

_REFERENCE = 10_000  # rows that stand for a group's population
_QUERIES = 20


def _groups(world, rng):
    """Each row's group, and the parent and shift of each, with a last one that is never seen.

    With `clusters` the groups are nested in parents, which shift them too.
    """
    rows, conditions = 2 * world.rows, world.conditions
    count = int(np.clip(rows // rng.integers(3, 20), 8, 100))
    shares = rng.dirichlet(np.full(count, 1.0 if conditions.imbalance else 20.0))
    by = np.append(np.arange(count), rng.choice(count, rows - count, p=shares))
    shifts = {
        "smooth": rng.normal(size=count + 1),
        "wiggly": rng.standard_t(3, count + 1) / 1.5,
        "stepped": rng.choice([-1.0, 1.0], count + 1),
    }[conditions.signal]
    parents = np.arange(count + 1) % 4 * conditions.clusters
    return by, parents, rng.uniform(0, 0.8) * (shifts + rng.normal(size=4)[parents])


@case(share=0.5)
def pooled_posterior(world, rng):
    by, parents, shifts = _groups(world, rng)
    x, by = world.as_held(rng, world.table(rng, len(by), shift=shifts[by, None]), units=by)
    if (x.nunique() == 1).all():  # a rare event that never came, which is rightly refused
        return
    nested, group = world.conditions.clusters, rng.choice(np.unique(by))
    pooled = bk.pooled_posterior(x, np.c_[parents[by], by] if nested else by)
    seen = pooled[(parents[group], group) if nested else group]
    unseen = pooled.predict(within=parents[-1] if nested and parents[-1] in pooled else None)
    yield from _judge("pooled group", seen, world, rng, shifts[group])
    yield from _judge("pooled unseen group", unseen, world, rng, shifts[-1])


def _judge(name, post, world, rng, shift):
    z, population = (world.table(rng, rows, shift=shift) for rows in (_QUERIES, _REFERENCE))
    truth, values = bk.embed(population, kernel=post.kernel)(z), population["x0"].to_numpy()
    yield covered(f"{name}: interval", post.interval(z), truth, post)
    yield covered(f"{name}: band", post.band(z), truth, post, jointly=True)
    mean, unit = post.expect(lambda v: v[:, 0]), values.std()
    yield covered(f"{name}: expect, a mean", mean.interval(), values.mean(), post, scale=unit)
    cut = np.quantile(values, rng.uniform(0.5, 0.98)) - 1e-6 * unit
    tail = post.expect(lambda v: v[:, 0] > cut)
    yield covered(f"{name}: expect, a tail", tail.interval(), (values > cut).mean(), post)
    level = rng.uniform(0.1, 0.9)
    truth, found = np.quantile(values, level, method="inverted_cdf"), post.quantile(level, "x0")
    yield covered(f"{name}: quantile", found.interval(), truth, post, scale=unit)
