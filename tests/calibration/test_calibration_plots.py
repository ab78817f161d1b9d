import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest

import bayeskme as bk
from bayeskme.calibration.plots import plot_predictive

OBSERVED = {"curve": np.arange(5.0), "total": 2.0, "table": np.ones((7, 2))}


def simulator(rng, params):
    return {name: rng.normal(value + params["k"]) for name, value in OBSERVED.items()}


def narrow_last_entry(study):
    study.run(study.prior.sample(study.budget, study.rng()))
    scale = np.append(np.ones(study.prior.width - 1), 0.1)
    return bk.Solution(lambda size, rng: scale * study.prior.sample(size, rng), 1.0, 1.0)


@pytest.fixture(scope="module")
def fit():
    prior = {"k": dist.Bernoulli(0.5), "$v_": dist.Normal(np.zeros(7), 1)}
    yield bk.calibrate(prior, simulator, OBSERVED, method=narrow_last_entry, num_simulations=50)
    plt.close("all")


def test_marginals_have_a_panel_each_or_share_one(fit):
    panels = fit.plot()
    assert [ax.get_xlabel() for ax in panels[:2]] == ["k", r"\$v_[0]"]
    shares, edges, _ = panels[0].patches[0].get_data()
    np.testing.assert_allclose([*shares, *edges], [0.5, 0.5, -0.5, 0.5, 1.5], atol=0.02)
    ax = plt.subplots()[1]
    assert fit.plot(ax) is ax
    lengths = [np.ptp(segment[:, 0]) for segment in ax.collections[1].get_segments()]
    assert lengths[-1] == pytest.approx(0.329, rel=0.1)
    with pytest.raises(ValueError, match="`ax` has 2 axes"):
        fit.plot(plt.subplots(2)[1])


def test_pairs_show_the_parameters_that_narrowed_most(fit):
    grid = fit.plot_pairs()
    assert grid.shape == (6, 6) and grid[-1, 0].get_ylabel() == r"\$v_[6]"
    assert fit.plot_pairs(plt.subplots()[1]).get_ylabel() == r"\$v_[6]"


def test_the_predictive_shows_every_output(fit):
    curve, total, table = plot_predictive(fit, predictive=fit.posterior_predictive(20, key=0))
    np.testing.assert_array_equal(curve.lines[0].get_ydata(), OBSERVED["curve"])
    assert total.lines[0].get_xdata()[0] == 2 and len(table.lines) == 2
    assert len(fit.plot_predictive(plt.subplots()[1]).lines[0].get_ydata()) == 20
