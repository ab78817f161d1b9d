"""The pooled posterior in NumPyro and ArviZ, against dense linear algebra."""

import datetime

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from scipy import stats

import bayeskme as bk
from bayeskme.posteriors.pooled.hyperparameters import Hyperparameters
from tests.oracles import close, holds

Z = np.array([-1.0, 0.0, 1.5])


def shifted(groups, rows, names=None):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(groups), rows)
    x = rng.normal(0.6 * rng.normal(size=groups)[labels])
    return bk.pooled_posterior(x, labels if names is None else pd.Series(names)[labels].to_numpy())


@pytest.fixture(scope="module")
def flat():
    return shifted(12, 5)


@pytest.fixture(scope="module")
def nested():
    """Three sites, each seen at six times."""
    site, time = np.repeat(np.indices((3, 6)).reshape(2, -1), 6, axis=1)
    x = np.random.default_rng(0).normal(0.5 * site + 1.5 * np.sin(time))
    table = pd.DataFrame({"x": x, "site": np.array(list("abc"))[site], "time": time})
    return bk.pooled_posterior(table, ["site", "time"], inputs="time")


def slow_evidence(block, prior, within):
    """The groups' means under a nearly flat intercept, and the scatter within groups."""
    seen = block.observed
    covariance = 1e5 + prior + np.diag(block.extra + within / seen.sizes)
    between = stats.multivariate_normal(cov=covariance).logpdf(seen.means.T).sum()
    half = seen.means.shape[1] * seen.degrees / 2
    return between + stats.gamma(half, scale=within / half).logpdf(seen.within)


def slow_priors(pooled, values):
    """Each block's covariance between groups, with the exact kernel over time."""
    structure = pooled._fit.structure
    site, time = map(np.array, zip(*pooled, strict=True))
    kernels = {"site": site[:, None] == site, "between": np.eye(len(site))}
    kernels["inputs"] = structure.kind(values["lengthscale"]).gram(time)
    for title in {"trend", "curve"} & set(structure.titles):
        features = structure.design[:, structure.components == structure.titles.index(title)]
        kernels[title] = features @ features.T
    return [
        sum(values[f"sd_{t}"][b] ** 2 * k for t, k in kernels.items() if b or t != "curve")
        for b in range(len(pooled._fit.blocks))
    ]


def other_values(pooled, rng):
    fitted = Hyperparameters(pooled._fit).fitted
    values = {name: rng.uniform(0.1, 0.6, len(value)) for name, value in fitted.items()}
    values["sd_within"] = fitted["sd_within"] * rng.uniform(0.9, 1.1)
    return values | {"lengthscale": fitted["lengthscale"] * rng.uniform(0.6, 1.5)}


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("double", [False, True])
def test_the_likelihood_is_a_dense_gaussian_s(nested, rng, double):
    trials, blocks = [other_values(nested, rng) for _ in range(3)], nested._fit.blocks
    assert "sd_curve" in trials[0]
    with jax.enable_x64(double):
        model = nested.model()
        factor = jax.jit(
            lambda v: handlers.trace(handlers.substitute(model, v)).get_trace()["pooled_rows"]["fn"]
        )
        found = [float(factor(values).log_factor) for values in trials]
    slow = [
        sum(map(slow_evidence, blocks, slow_priors(nested, values), values["sd_within"] ** 2))
        for values in trials
    ]
    assert np.abs(np.diff(slow)).min() > 0.5
    close(np.diff(found) - np.diff(slow), np.zeros(2), 0.02)


@pytest.mark.usefixtures("quick_compile")
def test_nuts_in_a_larger_model_gives_the_posterior_on_a_grid(flat):
    def larger():
        numpyro.sample("unrelated", dist.Normal())
        with handlers.scope(prefix="sites"):
            flat.model({"sd_between": dist.Exponential(5.0), "sd_within": 0.9})()

    mcmc = MCMC(NUTS(larger), num_warmup=200, num_samples=600, progress_bar=False)
    mcmc.run(jax.random.key(0))
    exported = flat.to_arviz(Z, mcmc=mcmc)
    assert not exported.sample_stats["diverging"].any()
    assert exported.posterior["embedding"].shape == (1, 600, 12, 3)
    grid, blocks = np.linspace(0.005, 1.2, 120), flat._fit.blocks
    for block, draws in zip(blocks, exported.posterior["sd_between"].values[0].T, strict=True):
        logs = np.array([slow_evidence(block, s**2 * np.eye(12), 0.81) for s in grid]) - 5 * grid
        weights = np.exp(logs - logs.max())
        mean, spread = np.average(grid, weights=weights), np.cov(grid, aweights=weights, ddof=0)
        close((draws.mean() - mean) / spread**0.5, 0, 0.25)
        close(draws.std() / spread**0.5 - 1, 0, 0.2)


def test_the_export_agrees_with_each_group_s_own_posterior(nested):
    z = np.append(Z, 1e4)
    draws = nested.to_arviz(z, 4000).posterior["embedding"]
    assert draws["site"].values.tolist() == [site for site, _ in nested]
    for name in [("a", 0), ("c", 3)]:
        own = draws.sel(group=f"{name[0]}, {name[1]}").values[0]
        close(holds(nested[name].interval(Z), own[:, :3]).mean(axis=0) - 0.95, np.zeros(3), 0.015)
        close((own[:, 3] > nested[name].interval([1e4])[1]).mean(), 0.025, 0.01)


def test_draws_under_other_hyperparameters_follow_the_dense_posterior(nested, rng):
    """Their shift from the fit's mean, and their correlations between groups."""
    fit, mixture, values = nested._fit, nested._rows.mixture, other_values(nested, rng)
    section = nested.kernel.gram(mixture.points, [[0.5]])[:, 0]
    slopes = (mixture.weights * section) @ fit.axes(mixture.points)
    plain = np.bincount(fit.structure.grouping.of_row, section) / 6
    runs = np.split(np.arange(len(slopes)), np.cumsum(fit.widths)[:-1])
    parts = [fit.axes.means[:, run] @ slopes[run] for run in runs]
    sizes = [slopes[run] @ slopes[run] for run in runs]
    parts.append(plain - sum(parts))
    sizes.append(np.cov(section, aweights=mixture.weights, ddof=0) - sum(sizes))
    mean, covariance = 0, 0
    for b, prior in enumerate(slow_priors(nested, values)):
        prior = 1e5 + prior + np.diag(fit.blocks[b].extra)
        noise = values["sd_within"][b] ** 2 / 6 * np.eye(18)
        gain = prior @ np.linalg.inv(prior + noise)
        mean, covariance = mean + gain @ parts[b], covariance + sizes[b] * gain @ noise

    samples = {name: np.tile(value, (2, 300, 1)) for name, value in values.items()}
    draws = nested.to_arviz([0.5], mcmc=samples).posterior["embedding"].values
    assert draws.shape == (2, 300, 18, 1)
    scale = np.sqrt(covariance.diagonal())
    scores = (draws.reshape(600, 18) - mean) / scale
    fitted = np.array([nested[name].mean([0.5])[0] for name in nested])
    assert np.abs((fitted - mean) / scale).max() > 0.7
    close(np.median(scores, axis=0), np.zeros(18), 0.3)
    close(np.corrcoef(scores.T) - covariance / np.outer(scale, scale), np.zeros((18, 18)), 0.2)


@pytest.mark.usefixtures("quick_compile")
def test_the_model_s_embedding_is_the_fit_s_at_the_fit_s_hyperparameters(flat):
    model = flat.model(Hyperparameters(flat._fit).fitted, z=Z, groups=[7, 2])
    keys = jax.random.split(jax.random.key(0), 3000)
    draws = np.asarray(
        jax.jit(jax.vmap(lambda key: handlers.seed(model, key)()))(keys)["embedding"]
    )
    for at, name in enumerate([7, 2]):
        close(holds(flat[name].interval(Z), draws[:, at]).mean(axis=0) - 0.95, np.zeros(3), 0.015)


DAYS = pd.date_range("2024-01-01", periods=3)
NAMES = {
    "times": (DAYS, DAYS[1]),
    "dates": ([day.date() for day in DAYS], np.datetime64(datetime.date(2024, 1, 2))),
    "zoned": (DAYS.tz_localize("UTC"), "2024-01-02 00:00:00+00:00"),
    "months": (pd.period_range("2024-01", periods=3, freq="M"), "2024-02"),
    "text": (["a/b", "draw", "é"], "draw"),
}


@pytest.mark.parametrize("kind", [*NAMES, "nested"])
def test_names_survive_netcdf(kind, nested, tmp_path):
    pooled = nested if kind == "nested" else shifted(3, 4, NAMES[kind][0])
    exported = pooled.to_arviz(Z, 5)
    exported.to_netcdf(tmp_path / "pooled.nc")
    stored = az.from_netcdf(tmp_path / "pooled.nc").posterior["embedding"]
    found = stored.sel(group="a, 1" if kind == "nested" else NAMES[kind][1])
    close(found.values, exported.posterior["embedding"].values[:, :, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.model({"sd": 1.0}), "the sites are .*sd_between"),
        (lambda p: p.model(dist.HalfNormal()), "must be a dict"),
        (lambda p: p.model({"sd_between": dist.Normal()}), "on positive numbers"),
        (lambda p: p.model({"sd_between": np.ones(50)}), "has shape"),
        (lambda p: p.model({"sd_within": 0}), "positive number"),
        (lambda p: p.model(groups=[0]), "give `z` too"),
        (lambda p: p.to_arviz(Z, groups=[99]), "`groups` names"),
        (lambda p: p.to_arviz(Z, mcmc={"x": np.ones(3)}), "one site 'sd_between'"),
        (lambda p: p.to_arviz(Z, 10, mcmc={}), "leave `num_draws` out"),
    ],
)
def test_bad_arguments_are_named(flat, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(flat)
