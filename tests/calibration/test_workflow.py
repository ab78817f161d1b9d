"""`bk.calibrate` as a user calls it: priors, simulators, outputs and the result."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import bayeskme as bk
from bayeskme.calibration.data.observation import Observation

NORMAL = {"a": dist.Normal(0, 1)}
SQUARE = {"a": dist.Uniform(0, 1), "b": dist.Uniform(0, 1)}


def noisy(rng, params):
    return rng.normal(params["a"], 0.5)


def assert_conjugate(fit, observed=1.0):
    draws = fit.sample(2000, key=1)["a"]
    assert draws.mean() == pytest.approx(0.8 * observed, abs=0.12)
    assert draws.std() == pytest.approx(0.2**0.5, rel=0.2)


@pytest.fixture(scope="module")
def counted():
    calls = []

    def simulator(rng, params):
        calls.append((params["a"], jax.numpy.ones(()).dtype))
        return {"y": noisy(rng, params), "unobserved": np.zeros(3)}

    return bk.calibrate(NORMAL, simulator, {"y": 1.0}, num_simulations=400), calls


def test_result_matches_the_closed_form_and_spends_only_the_budget(counted):
    fit, calls = counted
    assert_conjugate(fit)
    assert_conjugate(fit.given({"y": -1.0}), -1.0)
    assert fit.fits and "No sign of misfit" in str(fit) and fit.num_failed == 0
    assert fit.embedding.expect(lambda x: x["a"]) == pytest.approx(0.8, abs=0.12)
    data = fit.to_arviz()
    assert data.posterior["a"].shape == data.prior["a"].shape == (1, 2000)
    assert data.observed_data["y"] == 1.0
    assert float(data.posterior_predictive["y"].std()) == pytest.approx(0.45**0.5, rel=0.15)
    assert [a for a, _ in calls[:400]] == fit.runs.parameters["a"].tolist()
    assert len(calls) == 400 and fit.runs.outputs["unobserved"].shape == (400, 3)
    assert isinstance(calls[0][0], np.float64) and calls[0][1] == np.float32  # the user's JAX mode

    exact = fit.posterior_predictive(500, key=0)
    assert stats.kstest(exact["y"], stats.norm(0.8, 0.45**0.5).cdf).statistic < 0.12
    exported = fit.to_arviz(500, predictive=exact).posterior_predictive["y"]
    np.testing.assert_array_equal(np.ravel(exported), exact["y"])


def test_steered_runs_serve_observations_near_and_far():
    fit = bk.calibrate(NORMAL, lambda rng, p: rng.normal(p["a"], 0.05), 1.0, num_simulations=300)
    near, far = fit.given(1.02), fit.given(-1.0)
    assert near.sample(500, key=0)["a"].mean() == pytest.approx(1.02, abs=0.04)
    assert far.sample(500, key=0)["a"].mean() == pytest.approx(-1, abs=0.04)
    assert far.sample(500, key=0)["a"].std() == pytest.approx(0.05, rel=0.4)


def test_plots_draw_something(counted):
    exact = counted[0].posterior_predictive(20, key=0)
    assert counted[0].plot_predictive(predictive=exact).get_title("right") == "posterior predictive"
    for plot in (counted[0].plot, counted[0].plot_pairs, counted[0].plot_predictive):
        assert np.ravel(plot())[0].has_data()


def whole_model(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(0, 1)), 0.5), obs=y)


def conditioned_model():
    whole_model(1.0)


@pytest.mark.parametrize(
    ("prior", "simulator", "observed"),
    [
        (NORMAL, bk.JaxSimulator(lambda key, p: p["a"] + jax.random.normal(key) / 2), [1]),
        (NORMAL, whole_model, {"y": 1.0}),
        (whole_model, whole_model, 1.0),
        (conditioned_model, conditioned_model, 1.0),
    ],
)
def test_jax_and_numpyro_simulators(prior, simulator, observed):
    assert_conjugate(bk.calibrate(prior, simulator, observed, num_simulations=400))


def test_constrained_and_discrete_sites_stay_in_support():
    prior = {
        "rate": dist.Exponential(1.0),
        "edge": dist.Uniform(0, 1),
        "shares": dist.Dirichlet(np.ones(3)),
        "kind": dist.Categorical(np.ones(3) / 3),
    }

    def simulator(rng, p):
        return rng.normal([p["rate"], p["edge"], *p["shares"][:2], (0, 1, 2)[p["kind"]]], 0.1)

    draws = bk.calibrate(prior, simulator, [0, 1, 0, 0.5, 2], num_simulations=500).sample(
        999, key=0
    )
    assert draws["rate"].min() > 0 and draws["edge"].max() < 1 and draws["shares"].min() > 0
    np.testing.assert_allclose(draws["shares"].sum(axis=1), 1)
    assert len(np.unique(draws["edge"])) == 999 and np.mean(draws["kind"] == 2) > 0.95


def test_frames_are_matched_by_name_and_summaries_see_what_the_user_gave():
    def table(rng, params):
        return rng.normal([params["a"], 0], 1, (4, 2))

    def frame(rng, params):
        return pl.DataFrame(table(rng, params)[:, ::-1], ["z", "y"], orient="row")

    observed = np.array([[0.5, 0], [1, 1], [1, -1], [1.5, 0]])
    named = pd.DataFrame(observed, columns=["y", "z"])
    plain = bk.calibrate(NORMAL, table, observed, num_simulations=100)
    framed = bk.calibrate(NORMAL, frame, named, num_simulations=100)
    assert framed.study.observed_shape == plain.study.observed_shape == (4, 2)
    np.testing.assert_array_equal(plain.sample(9, key=0)["a"], framed.sample(9, key=0)["a"])
    assert_conjugate(
        bk.calibrate(NORMAL, frame, named, summary=lambda f: f.y.mean(), num_simulations=300)
    )


def test_series_are_matched_by_label_and_reach_summaries_as_series():
    def simulator(rng, params):
        return pd.Series({"z": 5 + rng.random(), "y": noisy(rng, params)})

    observed, options = pd.Series({"y": 1.0, "z": 5.5}), {"num_simulations": 40}
    both = bk.calibrate(NORMAL, simulator, observed, **options)
    one = bk.calibrate(NORMAL, simulator, observed, summary=lambda s: s.z, **options)
    assert both.study.outputs[:, 1].min() > 5 and one.study.outputs.min() > 5


DAYS = pd.date_range("2024-01-01", periods=3)


def dated(rng, params):
    frame = pd.DataFrame({"day": DAYS, "ward": "north", "y": rng.normal(params["a"], 1, 3)})
    return frame if params["a"] < 1.5 else np.nan


def test_dates_and_text_label_the_rows(tmp_path):
    observed, path = dated(np.random.default_rng(0), {"a": 0.5}), tmp_path / "runs.nc"

    def fit(simulator, observed, **options):
        return bk.calibrate(NORMAL, simulator, observed, num_simulations=60, **options)

    first = fit(dated, observed, checkpoint=path)
    assert first.num_failed and "First failure: The output" in str(first)
    assert list(first.to_arviz(20).observed_data) == ["y"]
    assert first.runs.outputs["day"][~first.runs.failed][0, 2] == "2024-01-03"
    for other in (fit(dated, observed.y), fit(dated, observed, checkpoint=path)):
        np.testing.assert_array_equal(other.sample(9, key=0)["a"], first.sample(9, key=0)["a"])
    later = observed.assign(day=DAYS + pd.Timedelta(days=7))
    np.testing.assert_array_equal(first.given(later).study.observed, observed.y)
    with pytest.raises(ValueError, match="sort both alike"):
        fit(dated, observed[::-1])


@pytest.mark.parametrize(
    ("observed", "summary"),
    [
        (pd.Series([1.0, 2, 4], DAYS), lambda s: s.resample("2D").sum()),
        (
            pd.DataFrame({"day": DAYS, "y": [1.0, 2, 4]}),
            lambda f: f.groupby(f.day.dt.day // 3).y.sum(),
        ),
        (
            pd.DataFrame({"day": DAYS, "y": [1.0, 2, 4]}).set_index(DAYS),
            lambda f: f.y.resample("2D").sum(),
        ),
        (
            pl.DataFrame({"kind": ["u", "u", "v"], "y": [1.0, 2, 4]}),
            lambda f: f.group_by("kind").sum().sort("kind"),
        ),
    ],
)
def test_a_summary_sees_dates_and_text_even_if_runs_leave_them_out(observed, summary):
    observation = Observation(observed, summary, None)
    assert observation.flat.tolist() == [3, 4]
    run = observation.measured({"y": np.array([5.0, 6, 7])}, None)
    assert observation.vector(run).tolist() == [11, 7]


def test_simulated_categories_are_summarised_and_never_borrowed():
    def cases(rng, params):
        sick = rng.random(rng.integers(40, 60)) < params["a"]
        return pd.DataFrame({"kind": np.where(sick, "sick", "well")}) if params["a"] < 0.9 else None

    observed = pd.DataFrame({"kind": ["sick"] * 15 + ["well"] * 35})
    options = {"summary": lambda f: (f.kind == "sick").mean(), "num_simulations": 80}
    fit = bk.calibrate({"a": dist.Uniform(0, 1)}, cases, observed, **options)
    assert fit.num_failed == np.sum(fit.runs.parameters["a"] >= 0.9) > 0
    assert fit.sample(500, key=0)["a"].mean() == pytest.approx(16 / 52, abs=0.04)


def test_sizes_past_a_limit_are_refused():
    with pytest.raises(ValueError, match="limited to 100 parameters"):
        bk.calibrate({"a": dist.Normal(np.zeros(101))}, noisy, 1.0)
    with pytest.raises(ValueError, match="square of the rows"):
        bk.calibrate(NORMAL, noisy, np.arange(20_000), method="k2_abc")
    x = np.arange(2001.0)
    with pytest.raises(ValueError, match="2,000 rows"):
        bk.calibrate_with_discrepancy(NORMAL, noisy, x, x)
    with pytest.raises(ValueError, match="20,000,000"):
        bk.mmd_bootstrap(noisy, x, 0.0, num_draws=10_000)


def test_runs_of_varying_length_need_only_a_summary(tmp_path):
    def events(rng, params):
        return rng.random(rng.poisson(10 * params["rate"]))

    prior, path = {"rate": dist.Gamma(2, 1)}, tmp_path / "runs.nc"
    fit = bk.calibrate(
        prior, events, np.ones(30), summary=len, num_simulations=300, checkpoint=path
    )
    assert fit.sample(2000, key=0)["rate"].mean() == pytest.approx(32 / 11, abs=0.15)
    assert fit.to_arviz(50).observed_data["summary"] == 30
    for stored, made in zip(bk.load_runs(path).outputs, fit.runs.outputs, strict=True):
        np.testing.assert_array_equal(stored, made)


def test_a_table_made_elsewhere_alone_and_topped_up(rng):
    a = rng.uniform(-3, 3, 400)  # not the prior
    y = rng.normal(a, 0.5)
    y[:5] = np.nan
    runs = bk.Runs(pd.DataFrame({"a": a, "job": np.arange(400)}), y)
    alone = bk.calibrate(NORMAL, None, 1.0, runs=runs)
    assert_conjugate(alone)
    assert alone.num_failed == 5
    with pytest.raises(ValueError, match="need a `simulator`"):
        alone.posterior_predictive(5, key=0)
    more = bk.calibrate(NORMAL, noisy, 1.0, runs=runs, num_simulations=100)
    assert_conjugate(more)
    assert len(more.runs) == 500


def test_table_rows_outside_the_prior_are_left_out(rng):
    theta = rng.uniform(-1, 1, (600, 2))
    runs = bk.Runs({"t[1]": theta[:, 1], "t[0]": theta[:, 0]}, rng.normal(theta, 0.1))
    fit = bk.calibrate({"t": dist.Uniform(np.zeros(2), 1)}, None, [0.3, 0.7], runs=runs)
    np.testing.assert_allclose(fit.sample(500, key=0)["t"].mean(axis=0), [0.3, 0.7], atol=0.04)
    np.testing.assert_allclose(fit.nearby_outputs(500, key=0).mean(axis=0), [0.3, 0.7], atol=0.08)


@pytest.mark.parametrize(
    ("observed", "options", "message"),
    [
        (np.nan, {}, "`observed` is empty, or has no numbers"),
        ([1.0, np.inf], {}, "`observed` has 1 infinite"),
        (pd.Series([pd.NA], dtype="Float64"), {}, "`observed` is empty, or has no numbers"),
        ([1.0, 2.0], {}, r"shape \(2,\), but a run gives shape \(\)"),
        ({"y": 1, "z": 2}, {}, "has parts"),
        ("one", {}, "real numbers"),
        (1, {"observation_noise": [1, 2]}, "`observation_noise` has shape"),
        (1, {"executor": 4}, "`executor`"),
        (1, {"method": "abc"}, "`method` must be one of"),
        (1, {"num_simulations": 3}, "at least 10"),
        (1, {"runs": bk.Runs({"b": [1.0]}, [1.0])}, "lacks the prior's site 'a'"),
    ],
)
def test_bad_input_is_refused_before_the_budget_is_spent(observed, options, message):
    calls = []
    with pytest.raises((TypeError, ValueError), match=message):
        bk.calibrate(NORMAL, lambda rng, p: calls.append(p) or p["a"], observed, **options)
    assert len(calls) <= 3


@pytest.mark.parametrize("method", ["auto", "kernel_abc"])
def test_no_mass_where_runs_always_fail(method):
    def simulator(rng, p):
        if p["a"] > 0.6:
            raise ArithmeticError("diverged")
        return np.nan if p["b"] < 0.2 else rng.normal([p["a"], p["b"]], 0.1)

    fit = bk.calibrate(SQUARE, simulator, [0.6, 0.25], num_simulations=500, method=method)
    made, draws = fit.runs.parameters, fit.sample(2000, key=0)
    np.testing.assert_array_equal(fit.runs.failed, (made["a"] > 0.6) | (made["b"] < 0.2))
    assert len(fit.runs) == 500 and f"{fit.num_failed} failed" in str(fit)
    assert draws["a"].max() <= 0.6 and draws["b"].min() >= 0.2
    if method == "auto":  # kernel ABC smooths across the boundary, which shifts its mean
        assert draws["a"].mean() == pytest.approx(0.6 - 0.1 * (2 / np.pi) ** 0.5, abs=0.03)
    assert np.isfinite(fit.posterior_predictive(50, key=0)).all()


def test_if_all_runs_fail_the_first_traceback_is_shown():
    with pytest.raises(ValueError, match=r"(?s)runs of `simulator` failed.*KeyError: 'typo'"):
        bk.calibrate(NORMAL, lambda rng, params: params["typo"], 1.0)


def test_a_deterministic_simulator_has_no_false_spread_unless_noise_is_given():
    exact = bk.calibrate(NORMAL, lambda rng, p: np.exp(p["a"]), np.e, num_simulations=300)
    assert exact.fits and np.abs(exact.sample(500, key=0)["a"] - 1).max() < 0.01
    fit = bk.calibrate(NORMAL, lambda rng, p: p["a"], 1, observation_noise=0.5, num_simulations=400)
    assert_conjugate(fit)
    np.testing.assert_array_equal(fit.runs.outputs, fit.runs.parameters["a"])


@pytest.mark.parametrize("method", ["auto", "kernel_abc"])
def test_an_impossible_observation_is_called_a_misfit(method):
    with pytest.warns(bk.MisfitWarning, match="does not fit"):
        fit = bk.calibrate(SQUARE, noisy, 50.0, method=method)
    assert not fit.fits and "does not fit" in str(fit)
    assert fit.sample(500, key=0)["a"].std() > 0.05


@pytest.mark.parametrize("observed", [[50.0, 0], [0.5, 1]])
def test_misfit_shows_with_few_runs_or_in_a_constant_output(observed):
    with pytest.warns(bk.MisfitWarning):
        bk.calibrate(NORMAL, lambda rng, p: [noisy(rng, p), 0], observed, num_simulations=50)


def test_a_point_estimate_says_so():
    fit = bk.calibrate(NORMAL, noisy, 1.0, method="recursive_abc", num_simulations=200)
    assert "point estimate" in str(fit) and "95%" not in str(fit)
