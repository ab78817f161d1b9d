"""Speed and memory of the core, beside PyTorch and PyKeOps."""

import itertools
import subprocess
import sys
from functools import partial

import jax
import numpy as np

import bayeskme as bk
from benchmarks.common import best_time, in_fresh_process, main, row, timed


def _samples(d, dtype, n=20_000):
    x, y = np.random.default_rng(0).standard_normal((2, n, d)) / d**0.5
    return x.astype(dtype), (y + 0.1).astype(dtype)


def _ours(x, y):
    return bk.mmd_squared(x, y, kernel=bk.kernels.Gaussian(1.0))


def _ours_alone(d, dtype):
    return _ours(*_samples(d, dtype))


def _unbiased(total, x, y):
    import torch

    x, y, n = torch.from_numpy(x), torch.from_numpy(y), len(x)
    return (total(x, x) + total(y, y) - 2 * n) / (n * (n - 1)) - 2 * total(x, y) / n**2


def _torch_total(chunk, x, y):
    left, right = (-0.5 * (a * a).sum(1) for a in (x, y))
    pieces = zip(x.split(chunk), left.split(chunk), strict=True)
    return sum(float(right.addmm(a, y.T).add_(b[:, None]).exp_().sum()) for a, b in pieces)


def _keops_total(x, y):
    from pykeops.torch import LazyTensor

    distances = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))
    return float((-0.5 * distances).exp().sum(1).double().sum())


def mmd():
    """MMD² of 20,000 + 20,000 rows, in seconds; PyTorch at its best chunk size"""
    row("d", "dtype", "first call", "warm", "PyTorch", "PyKeOps", "speed-up", "GB", "difference")
    for d, dtype in itertools.product((3, 50), ("float32", "float64")):
        x, y = _samples(d, dtype)
        first, value = timed(partial(_ours, x, y))
        ours = best_time(partial(_ours, x, y), warm_up=False)
        runs = [timed(partial(_unbiased, partial(_torch_total, c), x, y)) for c in (32, 64, 128)]
        chunked, reference = min(runs)
        _unbiased(_keops_total, x[:10], y[:10])
        keops = timed(partial(_unbiased, _keops_total, x, y))[0]
        memory = in_fresh_process(_ours_alone, d, dtype)[1]
        ratio = min(chunked, keops) / ours
        row(d, dtype, first, ours, chunked, keops, ratio, memory, abs(value - reference))


def _band_and_mean(d):
    x = np.random.default_rng(0).standard_normal((1_000_000, d))
    z, kernel = x[:200], bk.kernels.Gaussian(d**0.5)
    mean = best_time(lambda: bk.embed(x, kernel=kernel)(z))
    return mean, best_time(lambda: bk.posterior(x, kernel=kernel).band(z))


def band():
    """A band at 200 points from 1,000,000 rows, fitting included, in seconds"""
    row("d", "plain mean", "band", "ratio", "GB")
    for d in (1, 3, 10):
        (mean, both), memory = in_fresh_process(_band_and_mean, d)
        row(d, mean, both, both / mean, memory)


def _compilations(name):
    events, rng = [], np.random.default_rng(0)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    for n in np.linspace(100, 1000, 50).astype(int):
        x, y = rng.standard_normal((2, n, 3))
        {
            "mmd_squared": partial(bk.mmd_squared, x, y),
            "compare": partial(bk.compare, x, y),
            "shrink": partial(bk.shrink, x),
            "band": lambda x=x, y=y: bk.posterior(x).band(y[:200]),
        }[name]()
    return sum("backend_compile" in event for event in events)


def first_use():
    """Import time in seconds, and compilations over 50 calls at 50 sizes from 100 to 1,000"""
    ours, base = (
        best_time(partial(subprocess.run, [sys.executable, "-c", f"import {modules}"], check=True))
        for modules in ("bayeskme", "jax, equinox")
    )
    row("import bayeskme", ours, "import jax, equinox", base, "ratio", ours / base)
    for name in ("mmd_squared", "compare", "shrink", "band"):
        row(name, in_fresh_process(_compilations, name)[0])


if __name__ == "__main__":
    main(mmd, band, first_use)
