"""Unusual priors and simulators give the right posterior, or a message that names the cause."""

import warnings
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayeskme as bk
from bayeskme.calibration.running.pitfalls import warn_of_own_seed
from bayeskme.calibration.running.simulators import resolve
from bayeskme.interop.priors import Prior


def draws(prior, simulator, observed, runs=300, **options):
    fit = bk.calibrate(prior, simulator, observed, num_simulations=runs, progress=False, **options)
    return fit.sample(2000, key=0)


STANDARD = {"t": dist.Normal()}  # one object, so that it is compiled once


def blurred(rng, params):
    return rng.normal(params["t"], 0.5)


def test_a_mixture_prior_reaches_beyond_its_first_component():
    parts = [dist.Uniform(0, 1), dist.Uniform(0, 10)]
    t = draws({"t": dist.MixtureGeneral(dist.Categorical(np.ones(2) / 2), parts)}, blurred, 2.0)[
        "t"
    ]
    below, above = np.diff(stats.norm(2, 0.5).cdf([0, 1, 10])) * [0.55, 0.05]
    assert np.mean(t > 1) == pytest.approx(above / (below + above), abs=0.1)


def test_a_vague_gamma_prior_on_a_precision():
    y = 0.5 * stats.norm.ppf((np.arange(10) + 0.5) / 10)

    def simulator(rng, params):
        return np.log(np.sum(rng.normal(0, params["t"] ** -0.5, 10) ** 2))

    t = draws({"t": dist.Gamma(0.001, 0.001)}, simulator, np.log(y @ y), 1000)["t"]
    assert stats.kstest(t, stats.gamma(5.001, scale=1 / (0.001 + y @ y / 2)).cdf).statistic < 0.15


SERIES = np.array([0.75, 0.43, 0.4, 0.2, 0.21])


def autoregression(y=None, conditioned=None):
    phi = numpyro.sample("phi", dist.Normal(0.5, 0.3))

    def step(last, seen):
        return (numpyro.sample("y", dist.Normal(phi * last, 0.1), obs=seen),) * 2

    with numpyro.handlers.condition(data={"y": conditioned}):
        scan(step, 1.0, y, length=5)


def test_a_model_with_a_scan():
    before = np.append(1, SERIES[:-1])
    precision = 1 / 0.09 + before @ before / 0.01
    mean = (0.5 / 0.09 + before @ SERIES / 0.01) / precision
    model = partial(autoregression, SERIES)
    found = draws(model, model, {"y": SERIES}, 512)
    assert list(found) == ["phi"]
    assert stats.kstest(found["phi"], stats.norm(mean, precision**-0.5).cdf).statistic < 0.2


@pytest.mark.parametrize("data", [{}, {"y": SERIES}, {"conditioned": jax.numpy.array(SERIES)}])
def test_a_scan_draws_its_outputs_afresh(data):
    model = partial(autoregression, **data)
    prior, simulator = resolve(model, model, {"y": SERIES})
    assert [site.name for site in Prior(prior).sites] == ["phi"]
    keys = jax.random.split(jax.random.key(0), 1000)
    y = np.asarray(jax.jit(jax.vmap(lambda key: simulator.fn(key, {"phi": -0.8})))(keys)["y"])
    assert stats.kstest((y[:, 1:] + 0.8 * y[:, :-1]).ravel() / 0.1, "norm").pvalue > 1e-3


def line(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x), obs=y)


class Line:
    def model(self):
        line(SERIES)


@pytest.mark.parametrize(
    "pair",
    [
        (partial(line, SERIES), partial(line, SERIES.copy())),
        (partial(line, SERIES), partial(line, SERIES, SERIES)),
        (partial(line, SERIES, SERIES), bk.NumPyroSimulator(lambda: line(SERIES))),
        (Line().model, Line().model),
    ],
)
def test_the_data_is_never_a_parameter(pair):
    assert [site.name for site in Prior(resolve(*pair, {"y": SERIES})[0]).sites] == ["b"]


def test_outputs_that_are_tangled_with_the_prior_are_refused():
    def feedback():
        numpyro.sample("later", dist.Normal(numpyro.sample("y", dist.Normal())))

    with pytest.raises(ValueError, match=r"'later'.*depend on no output"):
        draws(feedback, feedback, {"y": 0.0})
    with pytest.raises(ValueError, match="the model's outputs"):
        draws({"b": dist.Normal(), "y": dist.Normal()}, Line().model, {"y": SERIES})


DAY = 2459000.0
DATED = bk.JaxSimulator(lambda key, p: p["day"] - DAY + 0.02 * jax.random.normal(key))


@pytest.mark.parametrize(
    ("law", "stage"),
    [
        (dist.Uniform(DAY, DAY + 1), "prior"),
        (dist.LogNormal(100.0, 1.0), "prior"),
        (dist.Uniform(0, 1e-45), "prior"),
        (dist.Uniform(DAY - 10, DAY + 10), "posterior"),
    ],
)
def test_a_parameter_that_float32_cannot_resolve_is_refused(law, stage):
    with pytest.raises(ValueError, match=f"float32.*'day': its {stage}"):
        draws({"day": law}, DATED, 0.37, 192)


def test_float64_resolves_it():
    with jax.enable_x64(True):
        day = draws({"day": dist.Uniform(DAY, DAY + 1)}, DATED, 0.37)["day"]
    assert stats.kstest(day - DAY, stats.norm(0.37, 0.02).cdf).statistic < 0.15


def test_a_delta_is_passed_on_as_a_constant():
    prior = {"s": dist.Delta(0.5), "t": dist.Normal(0, 3)}
    fit = bk.calibrate(prior, lambda g, p: g.normal(p["t"], p["s"]), 2.0, num_simulations=200)
    found = fit.sample(2000, key=0)
    assert (found["s"] == 0.5).all() and "s" in fit.to_arviz().posterior and "0.5" in str(fit)
    assert stats.kstest(found["t"], stats.norm(1.946, 0.493).cdf).statistic < 0.15
    fit.plot(), fit.plot_pairs(), fit.embedding


def rebinding(rng, params):
    rng = np.random.default_rng(42)
    return rng.normal(params["t"])


def noise():
    np.random.seed(0)  # noqa: NPY002
    return np.random.normal()  # noqa: NPY002


class Seeded:
    def __call__(self, rng, params):
        return params["t"] + noise()


@pytest.mark.parametrize(
    "simulator",
    [
        rebinding,
        Seeded(),
        partial(lambda scale, rng, p: p["t"] + scale * noise(), 2.0),
        bk.JaxSimulator(lambda key, p: p["t"] + jax.random.normal(jax.random.key(0))),
    ],
)
def test_a_simulator_that_seeds_itself_is_named_before_any_run(simulator):
    with pytest.warns(match="seeds its own"), pytest.raises(ValueError, match="at least 10"):
        draws(STANDARD, simulator, 0.5, 0)


def test_deterministic_and_well_seeded_simulators_pass_in_silence():
    with warnings.catch_warnings(action="error"):
        warn_of_own_seed(lambda rng, p: p["t"] ** 3)
        warn_of_own_seed(lambda rng, p: np.random.default_rng(rng.integers(2**32)).normal())
        warn_of_own_seed(lambda rng, p: (lambda: np.random.default_rng(rng))().normal())


@pytest.mark.parametrize("start", [[100.0], [-1000.0], [100.0, -60.0, 0.0]])
def test_recursive_abc_walks_out_of_a_prior_that_is_far_off(start):
    def simulator(rng, params):
        return rng.normal(params["t"], 40**0.5, (100, len(start))).mean(axis=0)

    prior, observed = {"t": dist.Normal(np.array(start), 10)}, np.zeros(len(start))
    t = draws(prior, simulator, observed, 1000, method="recursive_abc")["t"]
    assert np.abs(t.mean(axis=0)).max() < 0.63  # the standard error of the likelihood's maximum


@pytest.mark.parametrize("law", [dist.Normal(), dist.Uniform(-(3**0.5), 3**0.5)])
def test_recursive_abc_gives_no_estimate_where_no_walk_can_arrive(law):
    def simulator(rng, params):
        return rng.normal(np.tanh(params["t"]), 0.1)

    with pytest.warns(bk.MisfitWarning):
        t = draws({"t": law}, simulator, 50.0, method="recursive_abc")["t"]
    assert t.std() == pytest.approx(1, abs=0.1)
