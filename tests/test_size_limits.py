"""Calls past their limits are refused before they allocate, under a cap on memory."""

import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayeskme as bk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
KERNEL = bk.kernels.Gaussian(1.0)
PRIOR = {"a": dist.Normal(0, 1)}


@contextmanager
def memory_cap(gigabytes):
    """Allow this much beyond what the process holds now."""
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (held + gigabytes * 2**30, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.fixture(scope="module")
def x():
    bk.mmd_squared(*np.arange(4000.0).reshape(2, -1))  # JAX's threads start outside the cap
    return np.random.default_rng(0).normal(size=1_000_000)


def never_run(*_):
    raise AssertionError("The simulator ran")


REFUSED = {
    "gram": lambda x: KERNEL.gram(x),
    "fourier_features": lambda x: bk.kernels.fourier_features(KERNEL, x),
    "covariance": lambda x: bk.posterior(x[:50]).covariance(x),
    "sample_embeddings": lambda x: bk.posterior(x).sample_embeddings(1000, key=0),
    "s-kmse": lambda x: bk.shrink(x, method="s-kmse"),
    "rubenstein": lambda x: bk.posterior(x, model="rubenstein_scalar"),
    "flaxman": lambda x: bk.posterior(x, model="flaxman"),
    "hsic": lambda x: bk.hsic(x, x),
    "ksd_squared": lambda x: bk.ksd_squared(x, dist.Normal()),
    "bayes_rule": lambda x: bk.bayes_rule(bk.embed(x[:9]), x, x, method="original"),
    "conditional": lambda x: bk.conditional(x[:500], x[:500])(x),
    "quadrature": lambda x: bk.quadrature(bk.embed(x[:9]), x),
    "mixture_preimage": lambda x: bk.mixture_preimage(bk.embed(x.reshape(1000, -1)[:20]), 2),
    "sketch": lambda x: bk.sketch([x], x),
    "calibrate": lambda x: bk.calibrate({"a": dist.Normal(np.zeros(101))}, never_run, x[:3]),
    "k2_abc": lambda x: bk.calibrate(PRIOR, never_run, x, method="k2_abc"),
    "iv_regression": lambda x: bk.iv_regression(
        x[:20_000], x[:20_000], x[:20_000], controls=pd.Series(x[:20_000], dtype="category")
    ),
    "bag_gram": lambda x: bk.learning.bag_gram(x[:60_000].reshape(-1, 3, 1)),
    "bag machines": lambda x: bk.learning.DistributionRegressor().fit(
        x[:18_000].reshape(-1, 3, 1), x[:6000]
    ),
    "quantum_embed": lambda x: bk.learning.quantum_embed(x[:400].reshape(10, 40)),
}


@pytest.mark.parametrize("call", REFUSED)
def test_a_call_past_its_limit_is_refused(x, call):
    with memory_cap(1), pytest.raises(ValueError, match="limit"):
        REFUSED[call](x)


def test_the_cap_stops_a_dense_matrix_but_not_a_band_from_the_same_rows(x):
    with memory_cap(1):
        with pytest.raises(MemoryError):
            np.empty((200, len(x)))
        lower, upper = bk.posterior(x, kernel=KERNEL).band(np.linspace(-1, 1, 200))
    assert (upper - lower < 0.01).all()
