from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bayeskme as bk
from bayeskme.calibration.data.layout import Layout
from bayeskme.calibration.questions.odds import log_odds
from models.rivals import DEVELOPMENT, contested

pytestmark = pytest.mark.filterwarnings("ignore::bayeskme.MisfitWarning")
POWERS = np.vander(np.linspace(-1, 1, 4), 3, increasing=True)
OBSERVED, NOISE = np.array([-0.4, 0.1, 0.8, 1.7]), 0.15


STANDARD = {"m": dist.Normal()}


@cache
def coefficients(terms, scale):
    """The same prior object each time, so that it is compiled once."""
    return {"w": dist.Normal(0, scale).expand([terms])}


def polynomial(terms, scale=1.0, fails=lambda rng, w: False, observed=OBSERVED, **options):
    def simulator(rng, params):
        if fails(rng, params["w"]):
            raise RuntimeError("failed")
        return rng.normal(POWERS[:, :terms] @ params["w"], NOISE)

    options = {"num_simulations": 600, "progress": False} | options
    return bk.calibrate(coefficients(terms, scale), simulator, observed, **options)


def log_evidence(terms, scale=1.0):
    design = scale * POWERS[:, :terms]
    return stats.multivariate_normal.logpdf(OBSERVED, cov=design @ design.T + NOISE**2 * np.eye(4))


@pytest.fixture(scope="module")
def line():
    return polynomial(2)


@pytest.fixture(scope="module")
def fits(line):
    return {"flat": polynomial(1), "line": line, "parabola": polynomial(3)}


@pytest.fixture(scope="module")
def found(fits):
    return bk.compare_simulators(fits)


def test_probabilities_of_nested_rivals_match_the_closed_form(found):
    exact = special.softmax([log_evidence(terms) for terms in (1, 2, 3)])
    np.testing.assert_allclose([*found.probabilities.values()], exact, atol=0.1)
    assert found.best == "line" and found.reliable
    for chance, (lower, upper) in zip(exact, found.interval(0.99).values(), strict=True):
        assert lower <= chance <= upper < lower + 0.4


def test_a_rival_that_misses_the_data_gets_only_a_bound(found):
    lower, upper = found.log_bayes_factor("line", "flat").interval()
    assert 5 < lower < log_evidence(2) - log_evidence(1) and upper == np.inf
    assert found.log_bayes_factor("flat", "line").interval() == pytest.approx((-upper, -lower))
    assert "below" in repr(found) and "does not fit 'flat'" in repr(found)


def test_the_order_of_the_rivals_does_not_matter_and_no_run_is_made(fits, found):
    again = bk.compare_simulators(dict(reversed(fits.items())))
    assert again.probabilities == pytest.approx(found.probabilities)
    assert [len(fit.runs) for fit in fits.values()] == [600] * 3


def test_table_and_plot(found):
    frame = found.to_frame()
    assert frame["simulator"].tolist() == ["line", "parabola", "flat"]
    assert [bar.get_width() for bar in found.plot().patches] == frame["probability"].tolist()
    plt.close("all")


def test_a_vague_prior_pays_its_occam_factor(line):
    found = bk.compare_simulators({"line": line, "vague": polynomial(2, 30.0, key=1)})
    exact = log_evidence(2) - log_evidence(2, 30.0)
    assert found.log_bayes_factor("line", "vague").estimate == pytest.approx(exact, abs=0.4)


def test_evidence_is_conditional_on_success(line):
    crashing = polynomial(2, fails=lambda rng, w: rng.random() < 0.5, key=1)
    halved = polynomial(2, fails=lambda rng, w: w[1] < 0, key=2)
    found = bk.compare_simulators({"line": line, "crashing": crashing, "halved": halved})
    np.testing.assert_allclose([*found.probabilities.values()], [0.25, 0.25, 0.5], atol=0.07)


def test_another_method_and_budget_give_the_same_evidence(line):
    other = polynomial(2, method="kernel_abc", num_simulations=2000, key=1)
    factor = bk.compare_simulators({0: line, 1: other}).log_bayes_factor(0, 1)
    assert abs(factor.estimate) < 3 * factor.standard_error < 1.2


def test_rivals_that_all_miss_the_data_are_not_reliable(fits):
    found = bk.compare_simulators({"flat": fits["flat"], "wide": polynomial(1, 3.0, key=1)})
    assert not found.reliable and "does not fit the data" in repr(found)


def test_outputs_are_matched_by_name():
    def rival(names, shift):
        def simulator(rng, params):
            return {"x": rng.normal(params["m"]), "y": rng.normal(5 + shift)}

        observed = {name: {"x": 0.3, "y": 5.0}[name] for name in names}
        return bk.calibrate(STANDARD, simulator, observed, method="kernel_abc", key=shift)

    found = bk.compare_simulators({"right": rival("xy", 0), "off": rival("yx", 1)})
    assert found.log_bayes_factor("right", "off").estimate == pytest.approx(0.5, abs=0.3)


def test_bad_input_is_refused(line, found):
    quick = {"method": "kernel_abc", "num_simulations": 50}
    for other, error, message in [
        (
            polynomial(2, observed=OBSERVED + 0.01, **quick),
            ValueError,
            "4 of their 4 values differ",
        ),
        (polynomial(2, summary=lambda x: x[:2], **quick), ValueError, "same `summary`"),
        (polynomial(2, method="recursive_abc", num_simulations=100), ValueError, "point estimate"),
        (line.runs, TypeError, "result of `calibrate`"),
    ]:
        with pytest.raises(error, match=message):
            bk.compare_simulators({"line": line, "other": other})
    with pytest.raises(TypeError, match="dict of calibrations"):
        bk.compare_simulators([line, line])
    with pytest.raises(ValueError, match="two or more"):
        bk.compare_simulators({"line": line})
    with pytest.raises(ValueError, match="no rival 'cubic'"):
        found.log_bayes_factor("line", "cubic")


def test_odds_use_what_no_parameter_predicts(rng):
    """Poisson and geometric counts of the same mean differ only in their shape."""
    errors, variances, pair = [], [], DEVELOPMENT["30 counts"]
    for (observed, exact), _ in zip(contested(pair, rng), range(6), strict=False):
        theta = [rng.uniform(*next(iter(r.bounds.values())), (1000, 1)) for r in pair.values()]
        outputs = rng.poisson(theta[0], (1000, 30)), rng.geometric(theta[1], (1000, 30)) - 1
        odds = log_odds(theta, outputs, 1.0 * observed, Layout.of({"counts": observed}))
        errors.append(odds.estimate - exact)
        variances.append(odds.variance)
    assert np.sqrt(np.mean(np.square(errors))) < 0.4
    assert stats.chi2.sf(np.sum(np.square(errors) / variances), 6) > 0.001


def test_outputs_that_never_vary():
    fit = bk.calibrate(STANDARD, lambda rng, params: 1.0, 1.0, num_simulations=50)
    assert bk.compare_simulators({"a": fit, "b": fit}).probabilities == {"a": 0.5, "b": 0.5}
    other = bk.calibrate(STANDARD, lambda rng, params: 2.0, 1.0, num_simulations=50)
    assert bk.compare_simulators({"a": fit, "b": other}).interval()["a"][0] > 0.99


def test_the_exact_evidence_of_the_pairs_matches_a_closed_form():
    counts = np.arange(30) % 3
    total = counts.sum()
    mass = np.diff(stats.gamma.cdf([0.2, 2], total + 1, scale=1 / 30))[0] / 1.8
    exact = (
        special.gammaln(total + 1) - (total + 1) * np.log(30) - special.gammaln(counts + 1).sum()
    )
    found = DEVELOPMENT["30 counts"]["Poisson"].log_evidence(counts)
    assert found == pytest.approx(exact + np.log(mass), abs=0.01)
