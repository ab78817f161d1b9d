"""Sketches of batches. The plain versions hold all rows at once."""

import numpy as np

import bayeskme as bk
from benchmarks.wide import plain
from benchmarks.wide.case import case
from benchmarks.wide.cases.embeddings import QUERIES, plain_band

_BATCH = 20_000


def _batches(data, x):
    return [data.held(x[at : at + _BATCH]) for at in range(0, len(x), _BATCH)]


@case()
def sample_rows(data):
    """Nothing compares: with all rows in memory, it is an index."""
    batches = _batches(data, data.rows())
    return lambda: bk.sample_rows(batches), None


@case()
def sketch(data):
    x, z = data.rows(), data.rows(QUERIES)
    batches, at = _batches(data, x), data.held(z)
    return (
        lambda: bk.sketch(batches, at).band(at),
        lambda: plain_band(plain.gram(z, x, plain.lengthscale(z)), data.rng),
    )


@case(widths=(10, 200))
def dependence_sketch(data):
    x, z, half = data.rows(max(data.n, 200)), data.rows(QUERIES), data.d // 2
    batches, at, columns = _batches(data, x), data.held(z), list(range(data.d))

    def by_hand():
        features = []
        for side, own in ((slice(half), z[::2]), (slice(half, None), z[1::2])):
            scale = plain.lengthscale(z[:, side])
            values, vectors = np.linalg.eigh(plain.gram(own[:, side], own[:, side], scale))
            mapped = plain.gram(x[:, side], own[:, side], scale) @ (
                vectors / np.sqrt(values + 1e-9)
            )
            features.append(mapped - mapped.mean(axis=0))
        a, b = (np.linalg.eigvalsh(f.T @ f / len(x))[-48:] for f in features)
        null = np.outer(a, b).ravel() @ data.rng.normal(size=(len(a) * len(b), 1999)) ** 2
        return (null >= ((features[0].T @ features[1]) ** 2).sum() / len(x)).sum()

    def ours():
        return bk.dependence_sketch(batches, at, x=columns[:half], y=columns[half:])

    return lambda: ours().independence_test(), by_hand
