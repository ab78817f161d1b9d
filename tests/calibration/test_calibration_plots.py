"""What a calibration prints and plots."""

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayeskme as bk

NORMAL = {"a": dist.Normal(0, 1)}
DAYS = pd.date_range("2024-02-20", periods=30)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def narrow_last_entry(study):
    study.run(study.prior.sample(study.budget, study.rng()))
    scale = np.append(np.ones(study.prior.width - 1), 0.1)
    return bk.Solution(lambda size, rng: scale * study.prior.sample(size, rng), 1.0, 1.0)


def keep_prior(study):
    study.run(study.prior.sample(study.budget, study.rng()))
    return bk.Solution(study.prior.sample, 1.0, 1.0, expects_misfit=True)


def calibrated(simulator, observed=None, prior=NORMAL, method=keep_prior):
    observed = simulator(np.random.default_rng(1), {}) if observed is None else observed
    return bk.calibrate(prior, simulator, observed, method=method, num_simulations=150)


@pytest.fixture(scope="module")
def fit():
    prior = {"k": dist.Categorical(np.array([0.2, 0.5, 0.3])), "$v_": dist.Normal(np.zeros(7), 1)}
    return calibrated(lambda rng, _: rng.normal(), prior=prior, method=narrow_last_entry)


def test_marginals_have_a_panel_each_or_share_one(fit):
    panels = fit.plot()
    assert [ax.get_xlabel() for ax in panels[:2]] == ["k", r"\$v_[0]"]
    heights = [bar.get_height() for bar in panels[0].patches]
    np.testing.assert_allclose(heights, [0.2, 0.5, 0.3] * 2, atol=0.04)
    ax = plt.subplots()[1]
    assert fit.plot(ax) is ax
    lengths = [np.ptp(segment[:, 0]) for segment in ax.collections[1].get_segments()]
    assert lengths[-1] == pytest.approx(0.329, rel=0.1)
    assert [text.get_text()[:2] for text in ax.texts] == ["0:", "1:", "2:"]
    with pytest.raises(ValueError, match="`ax` has 2 axes"):
        fit.plot(plt.subplots(2)[1])


def test_pairs_show_the_parameters_that_narrowed_most(fit):
    grid = fit.plot_pairs()
    assert grid.shape == (6, 6) and grid[-1, 0].get_ylabel() == r"\$v_[6]"
    assert fit.plot_pairs(plt.subplots()[1]).get_ylabel() == r"\$v_[6]"


def test_a_category_has_probabilities_and_no_mean(fit):
    frame, draws = fit.to_frame(), fit.sample(2000, key=0)
    assert list(frame.index[:4]) == ["k=0", "k=1", "k=2", "$v_[0]"] and len(frame) == 10
    np.testing.assert_allclose(frame["probability"][:3], np.bincount(draws["k"]) / 2000)
    np.testing.assert_allclose(frame["95%"][3:], np.quantile(draws["$v_"], 0.95, axis=0))
    (line,) = [line for line in str(fit).splitlines() if line.startswith("  k ")]
    assert f"P(1) = {np.mean(draws['k'] == 1):.3f}" in line


def test_the_summary_shows_the_last_rounds_movement():
    fit = bk.calibrate(NORMAL, lambda rng, p: rng.normal(p["a"], 0.1), 0.5, num_simulations=300)
    first, second, last = fit.check.movements[-3:]
    assert f"by {first:.2f}, then {second:.2f}, then {last:.2f} nats" in str(fit)
    assert "moved" not in str(fit.given(0.5))  # it has no rounds


def test_a_parameter_far_from_zero_prints_the_digits_that_vary():
    fit = calibrated(lambda rng, _: rng.normal(), prior={"day": dist.Uniform(2459000, 2459001)})
    printed = [float(word) for word in str(fit).splitlines()[2].split()[1:]]
    np.testing.assert_allclose(printed, [2459000.5, 0.289, 2459000.05, 2459000.95], 0, 0.025)


@pytest.mark.parametrize("given", [False, True])
def test_each_of_many_parameters_has_a_label_clear_of_the_next(given):
    fit = calibrated(lambda rng, _: rng.normal(), prior={"b": dist.Normal(np.zeros(43), 1)})
    ax = fit.plot(plt.subplots()[1] if given else None)
    ax.figure.draw_without_rendering()
    labels = ax.get_yticklabels()
    assert [label.get_text() for label in labels] == [f"b[{k}]" for k in range(43)]
    pitch = abs(np.diff([label.get_window_extent().y0 for label in labels])).min()
    assert pitch >= 0.99 * labels[0].get_fontsize() * ax.figure.dpi / 72


def test_trials_in_no_order_are_drawn_as_a_distribution():
    fit = calibrated(lambda rng, _: {"_hit": rng.random(200) < 0.7, "$t$": rng.normal(size=200)})
    hit, time = fit.plot_predictive()
    assert hit.lines[0].get_ydata()[1] == fit.observed["_hit"].mean()
    band = hit.collections[0].get_segments()[1][:, 1]
    np.testing.assert_allclose(band, stats.binom.ppf([0.05, 0.95], 200, 0.7) / 200, atol=0.025)
    np.testing.assert_array_equal(time.lines[0].get_xdata()[1:], np.sort(fit.observed["$t$"]))
    assert (hit.get_xlabel(), time.get_xlabel()) == ("_hit", r"\$t\$")


def test_binary_trials_with_a_trend_are_drawn_in_blocks():
    fit = calibrated(lambda rng, _: rng.random(150) < np.linspace(0.1, 0.9, 150))
    shares = fit.plot_predictive().lines[0].get_ydata()
    np.testing.assert_allclose(shares, fit.observed.reshape(15, 10).mean(axis=1))


def test_a_dependent_series_keeps_its_order():
    fit = calibrated(lambda rng, _: np.diff(rng.normal(size=61)))
    np.testing.assert_array_equal(fit.plot_predictive().lines[0].get_ydata(), fit.observed)


@pytest.mark.parametrize("form", ["wide", "tall", "long"])
def test_each_subject_has_a_panel(form):
    def simulator(rng, _):
        curves = rng.normal(rng.normal(size=(12, 1)) + np.arange(8), 0.3)
        if form != "long":
            return curves if form == "wide" else curves.T
        design = {"who": np.repeat(list("abcdefghijkl"), 8), "hour": np.tile(np.arange(8), 12)}
        return pd.DataFrame(design | {"y": curves.ravel()})

    fit = calibrated(simulator)
    curves = fit.observed["y"].reshape(12, 8) if form == "long" else fit.observed
    drawn = [panel.lines[0].get_ydata() for panel in fit.plot_predictive()]
    np.testing.assert_array_equal(drawn, curves.T if form == "tall" else curves)
    assert len(fit.plot_predictive(plt.subplots()[1]).lines[0].get_ydata()) == 96


def test_very_many_series_are_a_map_of_ranks():
    observed = np.zeros((30, 30))
    observed[3, 3], observed[5, 5] = 9, np.nan
    fit = calibrated(lambda rng, _: rng.normal(size=(30, 30)), observed)
    ranks = fit.plot_predictive().images[0].get_array()
    assert ranks[3, 3] == 1 and ranks.mask[5, 5] and abs(np.ma.median(ranks) - 0.5) < 0.02


def test_dates_gaps_and_a_forecast():
    def simulator(rng, _, days=20):
        cases = rng.normal(np.arange(days))
        return pd.DataFrame({"day": DAYS[:days], "cases": cases, "deaths": rng.normal(size=days)})

    observed = simulator(np.random.default_rng(1), {}).assign(deaths=np.nan)
    observed.loc[4, "cases"] = np.nan
    fit = calibrated(simulator, observed)
    cases, deaths = fit.plot_predictive()
    np.testing.assert_array_equal(cases.lines[0].get_xdata(), DAYS[:20])
    assert deaths.get_title("left") == "not seen" and not deaths.lines
    assert fit.study.layout.labels[4] == "cases at 2024-02-25"
    longer = fit.posterior_predictive(30, key=0, simulator=lambda rng, p: simulator(rng, p, 30))
    cases, _ = fit.plot_predictive(predictive=longer)
    np.testing.assert_array_equal(cases.lines[0].get_ydata(), [*observed.cases, *[np.nan] * 10])
    assert cases.dataLim.x1 == matplotlib.dates.date2num(DAYS[-1])


def test_a_forecast_meets_the_data_at_the_years_that_both_have():
    def simulator(rng, _, years=range(2000, 2006)):
        return {"year": np.array(years), "y": rng.normal(size=len(years))}

    fit = calibrated(simulator)
    later = fit.posterior_predictive(
        9, key=0, simulator=lambda r, p: simulator(r, p, range(2004, 2008))
    )
    years, seen = fit.plot_predictive(predictive=later).lines[0].get_data()
    assert years.tolist() == [2004, 2005, 2006, 2007]
    np.testing.assert_array_equal(seen, [*fit.observed["y"][4:], np.nan, np.nan])


def test_interleaved_conditions_have_a_panel_each():
    hard = np.tile([0, 1], 40)
    fit = calibrated(lambda rng, _: {"trial": np.arange(80), "hard": hard, "t": rng.normal(hard)})
    assert [panel.get_title("left") for panel in fit.plot_predictive()] == ["hard 0", "hard 1"]
