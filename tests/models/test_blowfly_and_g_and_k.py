import jax
import numpy as np
import pytest

from models import g_and_k
from models.blowfly import blowfly


def test_blowflies_without_noise_reach_the_fixed_point(rng):
    task = blowfly()
    params = dict(zip(task.prior, (2.0, 0.5, 300.0, 1e-5, 1e-5, 2.0), strict=True))
    fixed = 300 * np.log(2 / (1 - np.exp(-0.5)))
    assert task.simulator(rng, params) == pytest.approx(np.full(180, fixed), rel=1e-3)


def test_blowflies_stay_finite_over_the_prior(rng):
    prior, simulator = blowfly()
    for _ in range(30):
        flies = simulator(rng, {name: rng.lognormal(d.loc, d.scale) for name, d in prior.items()})
        assert np.isfinite(flies).all() and flies.min() >= 0


def test_g_and_k_has_its_quantiles():
    keys = jax.random.split(jax.random.key(0), 20_000)
    rows = jax.jit(jax.vmap(lambda key: g_and_k.generator(key, g_and_k.TRUTH)))(keys)
    assert np.quantile(rows, [0.1587, 0.5, 0.8413]) == pytest.approx([2.109, 3, 4.937], abs=0.07)
