"""The pieces that plain NumPy versions share: dense matrices, and no checks."""

import numpy as np


def squared_distances(x, y):
    return np.maximum((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T, 0)


def gram(x, y, lengthscale=1.0):
    return np.exp(-0.5 * squared_distances(x / lengthscale, y / lengthscale))


def lengthscale(x):
    """Robust column scales times the median distance among the first 1,000 rows."""
    scales = np.subtract(*np.quantile(x, [0.75, 0.25], axis=0))
    rows = x[:1000] / scales
    return scales * np.sqrt(np.median(squared_distances(rows, rows)[np.triu_indices(len(rows), 1)]))


def tuned_ridge(x, y, widths=(0.25, 0.5, 1, 2, 4), ridges=None):
    """The lengthscale and ridge with the least leave-one-out error, one eigensolve per width."""
    ridges = len(x) * np.logspace(-8, 0, 17) if ridges is None else ridges
    base, y, best = lengthscale(x), y.reshape(len(x), -1), (np.inf,)
    for width in widths:
        values, vectors = np.linalg.eigh(gram(x, x, width * base))
        projected, squares = vectors.T @ y, vectors**2
        for ridge in ridges:
            inverse = 1 / (values + ridge)
            residuals = vectors @ (inverse[:, None] * projected) / (squares @ inverse)[:, None]
            best = min(best, (np.mean(residuals**2), width, ridge))
    return best[1] * base, best[2]
