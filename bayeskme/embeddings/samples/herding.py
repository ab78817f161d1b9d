"""Kernel herding: equally weighted points, each placed where it lowers the MMD most."""

from typing import Any

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.embeddings.samples.recovery import (
    Proposals,
    concrete,
    decoded,
    for_each,
    normalized,
    read_candidates,
)
from bayeskme.interop.supports import Support, read_support
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.randomness import Key, generator
from bayeskme.numerics.selection import Pool

_BLOCK, _POOL = 256, 2048  # points that are moved together, and the places that they may take
_LEAST_VISITS = 8  # to blocks, in all; each is visited at least twice


def herd(
    embedding: Embedding,
    size: int,
    *,
    candidates: Any = None,
    support: Any = None,
    distinct: bool = False,
    key: Key = 0,
) -> np.ndarray:
    """Points whose plain mean embedding is close to `embedding` over its total weight.

    The result has shape `(..., size, columns)`, where `...` are the weights' leading axes. With
    `candidates` it holds rows of them, which may repeat unless `distinct`. Otherwise the points
    are new, and lie in `support`: `(lower, upper)`, a NumPyro constraint, or a dict of either by
    column. The default is the range of the embedding's points, or everywhere if it has Gaussians.
    `key` seeds the search for new points.
    """
    embedding = concrete(embedding, candidates, support)
    size, rng = checks.count(size, "size"), generator(key)
    if candidates is None:
        schema, region = embedding.schema, read_support(support, embedding.schema)
        if support is None and embedding.covariances is None:
            region = Support(embedding.points.min(axis=0), embedding.points.max(axis=0))
        points = for_each(embedding, lambda one: _within(normalized(one), size, region, rng))
    else:
        pool, schema = read_candidates(candidates, support, embedding.schema)
        if distinct:
            pool = np.unique(pool, axis=0)
            checks.enough_rows(len(pool), "candidates", size, "that many distinct points")
        points = for_each(embedding, lambda one: _among(normalized(one), size, pool, distinct))
    return decoded(points, schema)


def _among(embedding: Embedding, size: int, pool: np.ndarray, distinct: bool) -> np.ndarray:
    target = embedding.at(pool)
    return pool[Pool(embedding.kernel, pool).select(target, size, sweeps=2, distinct=distinct)]


def _within(
    embedding: Embedding, size: int, support: Support, rng: np.random.Generator
) -> np.ndarray:
    """Start from a resample, then apply herding's step to each point given all the others.

    Herding from nothing would match only what the kernel resolves. This start also keeps the
    finer detail that the embedding's own points hold.
    """
    proposals = Proposals(embedding, support, rng)
    points = proposals.near(proposals.anchors(size), size, 0.001, 0.01)
    blocks = np.array_split(np.arange(size), -(-size // _BLOCK))
    for block in blocks * max(2, _LEAST_VISITS // len(blocks)):
        fresh = proposals.near(proposals.anchors(_POOL // 4), _POOL // 4, 0.003, 1)
        local = proposals.near(points[block], _POOL - len(fresh) - len(block), 0.003, 0.3)
        pool = np.concatenate([points[block], local, fresh])
        others = np.ones(size)
        others[block] = 0
        wanted = size * embedding.at(pool) - Gram(embedding.kernel, pool, points) @ others
        rows, candidates = len(block), Pool(embedding.kernel, pool)
        points[block] = pool[
            candidates.select(wanted / rows, rows, sweeps=1, start=np.arange(rows))
        ]
    return points[rng.permutation(size)]
