"""Prediction under a changed simulator."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers

import bayeskme as bk

PRIOR = {"a": dist.Normal(0, 1), "b": dist.Normal(0, 1)}
OPTIONS = {"method": "kernel_abc", "num_simulations": 128}
Y = np.array([0.1, 0.6, 0.9])


def line(rng, params, steps=3, slope=1):
    return rng.normal(params["a"] + slope * params["b"] * np.arange(steps), 0.5)


def model(steps=3, slope=None):
    a = numpyro.sample("a", dist.Normal(0, 1))
    b = numpyro.sample("b", dist.Normal(0, 1)) if slope is None else slope()
    numpyro.sample("y", dist.Normal(a + b * jnp.arange(steps), 0.5))


@pytest.fixture(scope="module")
def fit():
    return bk.calibrate(PRIOR, line, Y, observation_noise=0.3, **OPTIONS)


@pytest.fixture(scope="module")
def modelled():
    return bk.calibrate(model, model, {"y": Y}, **OPTIONS)


def effect_of_slope(fit):
    return fit.sample(40, key=3)["b"][:, None] * np.arange(3)


def test_rows_are_paired_so_that_a_difference_is_the_effect(fit):
    usual = fit.posterior_predictive(40, key=3)
    with ThreadPoolExecutor(2) as pool:
        flat = fit.posterior_predictive(40, key=3, simulator=partial(line, slope=0), executor=pool)
    np.testing.assert_allclose(usual - flat, effect_of_slope(fit), atol=1e-12)
    longer = fit.posterior_predictive(40, key=3, simulator=partial(line, steps=8))
    assert longer.shape == (40, 8)
    np.testing.assert_array_equal(longer[:, :3], usual)


def test_only_observed_outputs_get_observation_noise(fit):
    def predict(simulator, **options):
        return fit.posterior_predictive(400, key=0, simulator=simulator, **options)

    assert predict(lambda *_: np.zeros(5)).std() == pytest.approx(0.3, rel=0.06)
    assert not predict(lambda *_: np.zeros(5), noise=False).any()
    np.testing.assert_array_equal(predict(lambda _, p: p["a"]), fit.sample(400, key=0)["a"])
    other = predict(lambda *_: {"peak": 0.0, "curve": np.zeros((4, 2))})
    assert other["curve"].shape == (400, 4, 2) and not other["peak"].any()
    ragged = predict(lambda rng, _: {"times": rng.random(rng.integers(1, 9))})
    assert len({len(run["times"]) for run in ragged}) == 8


def test_noise_given_for_each_entry_is_not_guessed_for_others():
    fit = bk.calibrate(PRIOR, line, Y, observation_noise=[0.1, 0.2, 0.3], **OPTIONS)
    with pytest.warns(UserWarning, match="no observation noise"):
        assert not fit.posterior_predictive(5, key=0, simulator=lambda *_: np.zeros(5)).any()


def test_a_run_is_named_like_the_observation_and_keeps_its_other_outputs():
    fit = bk.calibrate(PRIOR, line, pd.DataFrame({"y": Y}), **OPTIONS)
    assert fit.posterior_predictive(4, key=0, simulator=partial(line, steps=5))["y"].shape == (4, 5)
    both = fit.posterior_predictive(4, key=0, simulator=lambda r, p: {"y": line(r, p), "n": 1})
    assert list(both) == ["y", "n"]


def test_a_changed_simulators_failures_stay_in_their_rows(fit):
    def fragile(rng, params):
        return line(rng, params) if params["a"] < 0.2 else 1 / 0

    with pytest.warns(UserWarning, match="runs of `simulator` failed.*ZeroDivision"):
        outputs = fit.posterior_predictive(40, key=3, simulator=fragile)
    works = fit.sample(40, key=3)["a"] < 0.2
    assert np.isnan(outputs[~works]).all()
    np.testing.assert_array_equal(outputs[works], fit.posterior_predictive(40, key=3)[works])
    with pytest.raises(ValueError, match="failed at every"):
        fit.posterior_predictive(4, key=0, simulator=lambda *_: np.nan)
    with pytest.raises(TypeError, match="`simulator` must be"):
        fit.posterior_predictive(4, key=0, simulator=3)


def test_replacing_a_failed_run_leaves_the_other_rows_paired():
    def flaky(rng, params):
        return line(rng, params) if rng.random() < 0.8 else None

    fit = bk.calibrate(PRIOR, flaky, Y, **OPTIONS)
    with pytest.warns(UserWarning, match="failed"):
        kept = fit.posterior_predictive(40, key=3, simulator=flaky)
    replaced = fit.posterior_predictive(40, key=3)
    assert np.isfinite(replaced).all()
    np.testing.assert_array_equal(replaced[np.isfinite(kept)], kept[np.isfinite(kept)])


def test_a_jax_simulator_on_a_fit_that_had_no_simulator(fit):
    def simulator(key, params, slope):
        return params["a"] + slope * params["b"] * jnp.arange(3) + jax.random.normal(key, (3,))

    alone = bk.calibrate(PRIOR, None, Y, runs=fit.runs, method="kernel_abc")
    usual, flat = (
        alone.posterior_predictive(
            40, key=3, simulator=bk.JaxSimulator(partial(simulator, slope=s))
        )
        for s in (1, 0)
    )
    np.testing.assert_allclose(usual - flat, effect_of_slope(alone), atol=1e-5)


@pytest.mark.parametrize(
    "changed",
    [
        handlers.do(model, {"b": 0.0}),
        handlers.condition(model, {"b": 0.0}),
        handlers.substitute(model, {"b": 0.0}),
        partial(model, slope=lambda: 0.0),
        partial(model, slope=lambda: numpyro.deterministic("b", 0.0)),
        partial(model, slope=lambda: numpyro.sample("b", dist.Delta(0.0))),
    ],
)
def test_every_way_to_fix_a_numpyro_site_is_an_intervention(modelled, changed):
    flat = modelled.posterior_predictive(40, key=3, simulator=changed)
    assert list(flat) == ["y"]
    difference = modelled.posterior_predictive(40, key=3)["y"] - flat["y"]
    np.testing.assert_allclose(difference, effect_of_slope(modelled), atol=1e-5)


def test_a_model_is_paired_with_or_without_its_data():
    def observing(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", PRIOR["a"]), jnp.ones(3)), obs=y)

    fit = bk.calibrate({"a": PRIOR["a"]}, partial(observing, Y), Y, **OPTIONS)
    free = fit.posterior_predictive(5, key=0, simulator=observing)
    np.testing.assert_array_equal(free, fit.posterior_predictive(5, key=0))


def test_a_numpyro_model_gives_its_new_sites_in_another_process(modelled):
    changed = partial(model, 6, partial(numpyro.sample, "new", dist.Normal(5, 0.01)))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = modelled.posterior_predictive(60, key=3, simulator=changed, executor=pool)
    mean = modelled.sample(60, key=3)["a"][:, None] + found["new"][:, None] * np.arange(6)
    assert (found["y"] - mean).std() == pytest.approx(0.5, rel=0.15)
    with pytest.raises(ValueError, match="none of the parameters"):
        modelled.posterior_predictive(4, key=0, simulator=handlers.scope(model, "other"))
