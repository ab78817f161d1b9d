"""NaN in the observation is a value that was not seen."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import bayeskme as bk
from bayeskme.calibration.data.observation import Observation

NORMAL = {"a": dist.Normal(0, 1)}
NAN = np.nan
TABLE = np.array(
    [[1.2, NAN, NAN], [NAN, 0.4, NAN], [0.9, 1.5, NAN], [NAN, NAN, NAN], [0.3, 1, NAN]]
)
SEEN = ~np.isnan(TABLE)
QUICK = {"method": "kernel_abc", "num_simulations": 100}


def simulator(rng, params):
    return rng.normal(params["a"], 1, TABLE.shape)


def gapped(rng, params):
    return np.where(SEEN, simulator(rng, params), NAN)


def containers(table):
    columns = {f"c{j}": column for j, column in enumerate(table.T)}
    nulls = pl.DataFrame(columns, nan_to_null=True)
    return table, np.ma.masked_invalid(table), columns, pd.DataFrame(columns), nulls


def draws(fit):
    return fit.sample(2000, key=0)["a"]


def assert_conjugate(fit, values, variance=1.0):
    """The exact posterior of a normal mean."""
    precision = 1 + len(values) / variance
    mean, sd = np.sum(values) / variance / precision, precision**-0.5
    assert draws(fit).mean() == pytest.approx(mean, abs=0.4 * sd)
    assert draws(fit).std() == pytest.approx(sd, rel=0.25)


@seed(0)
@given(
    arrays(
        float,
        st.tuples(st.integers(1, 6), st.integers(1, 4)),
        elements=st.floats(-1e6, 1e6) | st.just(NAN),
    ).filter(lambda table: not np.isnan(table).all())
)
def test_every_container_has_the_same_layout_and_flat_values(table):
    seen, run = ~np.isnan(table), np.arange(table.size, dtype=float).reshape(table.shape)
    positions = np.full(table.shape, -1)
    positions[seen] = np.arange(seen.sum())
    for held in containers(table):
        observation = Observation(held, None, None)
        (found,) = observation.layout.tables
        assert observation.layout.shape == table.shape
        np.testing.assert_array_equal(found.positions, positions[:, seen.any(axis=0)])
        np.testing.assert_array_equal(observation.flat, table[seen])
        measured = observation.measured({"output": run}, None)
        np.testing.assert_array_equal(observation.vector(measured), run[seen])


def test_the_posterior_is_that_of_the_seen_values():
    fit = bk.calibrate(NORMAL, simulator, TABLE, num_simulations=300)
    assert_conjugate(fit, TABLE[SEEN])
    assert fit.fits and np.isfinite(fit.posterior_predictive(5, key=0)).all()


@pytest.mark.parametrize("method", ["kernel_abc", "kernel_bayes", "kelfi", "recursive_abc"])
def test_a_named_method_sees_just_the_seen_values(method):
    options = {"method": method, "num_simulations": 100}
    dense = bk.calibrate(NORMAL, lambda r, p: simulator(r, p)[SEEN], TABLE[SEEN], **options)
    fit = bk.calibrate(NORMAL, gapped, containers(TABLE)[3], **options)
    assert fit.num_failed == 0
    np.testing.assert_array_equal(draws(fit), draws(dense))


def test_k2_abc_drops_gaps_among_independent_rows(rng):
    values = np.where(np.arange(30) % 3, rng.normal(1, 1, 30), NAN)
    options = {"method": "k2_abc", "num_simulations": 100}
    fit = bk.calibrate(NORMAL, lambda r, p: r.normal(p["a"], 1, 30), values, **options)
    assert draws(fit).mean() == pytest.approx(np.nanmean(values), abs=0.3)


def test_nan_where_a_value_was_seen_is_still_a_failure():
    def fragile(rng, params):
        return gapped(rng, params) * np.where(np.eye(5, 3), NAN if params["a"] < -1 else 1, 1)

    fit = bk.calibrate(NORMAL, fragile, TABLE, **QUICK)
    np.testing.assert_array_equal(fit.runs.failed, fit.runs.parameters["a"] < -1)


def test_a_summary_sees_the_same_gaps_in_every_run():
    fit = bk.calibrate(NORMAL, simulator, TABLE, summary=np.nansum, num_simulations=300)
    assert_conjugate(fit, TABLE[SEEN])
    with pytest.raises(ValueError, match="Let `summary` skip them"):
        bk.calibrate(NORMAL, simulator, TABLE, summary=np.mean)


@pytest.mark.parametrize("kind", [1, 3, 4])
def test_a_summary_skips_gaps_as_its_container_does(kind):
    def summary(held):
        return held[:, 0].sum() if kind == 1 else held["c0"].sum()

    observation = Observation(containers(TABLE)[kind], summary, None)
    ones = observation.measured({"output": np.ones(TABLE.shape)}, None)
    assert observation.flat == pytest.approx([2.4]) and observation.vector(ones) == [3]


def test_runs_that_are_padded_with_nan_keep_their_own_length():
    observation = Observation([1, 1, NAN, NAN], lambda x: np.isfinite(x).sum(), None)
    assert observation.vector({"output": np.array([1, 1, 1, NAN])}) == [3]


def test_noise_may_be_unknown_where_nothing_was_seen():
    def exact(rng, params):
        return np.full(TABLE.shape, params["a"])

    observed, noise = containers(TABLE)[3], containers(np.where(SEEN, 2.0, NAN))[3]
    fit = bk.calibrate(NORMAL, exact, observed, observation_noise=noise, num_simulations=300)
    assert_conjugate(fit, TABLE[SEEN], 4)
    with pytest.raises(ValueError, match="`observation_noise` was NaN"):
        fit.given(observed.fillna(0))
    with pytest.raises(ValueError, match="observation_noise"):
        bk.calibrate(NORMAL, exact, observed.fillna(0), observation_noise=noise)


def test_a_checkpoint_and_a_table_keep_runs_with_gaps(tmp_path):
    path = tmp_path / "runs"
    first = bk.calibrate(NORMAL, gapped, TABLE, checkpoint=path, **QUICK)
    again = bk.calibrate(NORMAL, gapped, TABLE, checkpoint=path, **QUICK)
    np.testing.assert_array_equal(draws(again), draws(first))
    table = bk.Runs(first.runs.parameters, first.runs.outputs)
    assert bk.calibrate(NORMAL, None, TABLE, runs=table, method="kernel_abc").num_failed == 0
    with pytest.raises(ValueError, match="checkpoint"):
        bk.calibrate(NORMAL, gapped, np.nan_to_num(TABLE), checkpoint=path, **QUICK)


@pytest.mark.parametrize("summary", [None, np.nansum])
def test_given_may_have_more_or_fewer_gaps(summary):
    fit = bk.calibrate(NORMAL, simulator, TABLE, summary=summary, **QUICK)
    for other in (np.nan_to_num(TABLE, nan=-0.5), np.where(np.eye(5, 3), NAN, TABLE)):
        afresh = bk.calibrate(NORMAL, simulator, other, summary=summary, **QUICK)
        found = fit.given(other)
        np.testing.assert_array_equal(found.study.outputs, afresh.study.outputs)
        np.testing.assert_array_equal(found.study.observed, afresh.study.observed)
        assert draws(found).mean() == pytest.approx(draws(afresh).mean(), abs=0.1)
    assert bk.simulation_based_calibration(found, num_datasets=5, progress=False).p_value > 0.001


def test_given_cannot_use_values_that_no_run_has():
    with pytest.raises(ValueError, match="where every run has NaN"):
        bk.calibrate(NORMAL, gapped, TABLE, **QUICK).given(np.nan_to_num(TABLE))


def test_long_channels_with_gaps(rng):
    def series(rng, params):
        return rng.normal(params["a"], 3, (40, 3))

    table = np.where(rng.random((40, 3)) < [0.2, 0.6, 1], NAN, series(rng, {"a": 0.7}))
    fit = bk.calibrate(NORMAL, series, table)
    assert fit.fits
    assert_conjugate(fit, table[~np.isnan(table)], 9)
