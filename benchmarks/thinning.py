"""Thinning beside goodpoints' Compress++, and the cost and error of herding."""

from functools import partial

import numpy as np

import bayeskme as bk
from benchmarks.common import main, row, timed


def _mmd(target, norm, summary):
    return float(norm - 2 * target.inner(summary) + summary.squared_norm()) ** 0.5


def _sample(d, shape, seed, n=65_536):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, d))
    return x if shape == "normal" else x + 4 * rng.standard_normal((8, d))[rng.integers(8, size=n)]


def compress(d=2, shape="normal", seeds=1):
    """65,536 rows to 256, against Compress++ at g = 4; Gaussian kernel of lengthscale √(2d)"""
    from goodpoints.compress import compresspp_kt

    kernel = bk.kernels.Gaussian((2 * d) ** 0.5)
    row("seed", "s", "MMD", "weighted", "on the simplex", "Compress++ s", "its MMD", "random MMD")
    for seed in range(seeds):
        x = _sample(d, shape, seed)
        ours, rows = timed(partial(bk.thin, x, 256, kernel=kernel, key=seed))
        width = np.array([4.0 * d])  # its kernel is exp(-‖x - y‖² / width)
        theirs, core = timed(partial(compresspp_kt, x, b"gaussian", width, g=4, seed=seed))
        whole = bk.embed(x, kernel=kernel)
        norm = whole.squared_norm()
        plain, peer = (_mmd(whole, norm, bk.embed(x[r], kernel=kernel)) for r in (rows, core))
        weighted = [_mmd(whole, norm, bk.quadrature(whole, x[rows], simplex=s)) for s in (0, 1)]
        row(seed, ours, plain, *weighted, theirs, peer, float((1 - norm) / 256) ** 0.5)


def scaling():
    """Seconds to thin, d = 3, once compiled"""
    bk.thin(_sample(3, "normal", 0, 10_000), 256)
    for n, size in (50_000, 256), (500_000, 256), (50_000, 4000):
        row(n, size, timed(partial(bk.thin, _sample(3, "normal", 0, n), size))[0])


def herding():
    """Herding new points from 2,000 weighted ones"""
    row("d", "size", "s", "MMD", "random MMD")
    for d in (2, 10):
        x = _sample(d, "normal", 0, 2000)
        weights = np.exp(x[:, 0])
        target = bk.embed(x, weights=weights / weights.sum())
        norm = target.squared_norm()
        bk.herd(target, 200)
        for size in (200, 2000):
            seconds, points = timed(partial(bk.herd, target, size))
            error = _mmd(target, norm, bk.embed(points, kernel=target.kernel))
            row(d, size, seconds, error, float((1 - norm) / size) ** 0.5)


if __name__ == "__main__":
    main(compress, scaling, herding)
