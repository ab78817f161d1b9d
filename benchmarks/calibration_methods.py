"""The named calibration methods, and those for simulators with inputs, against known answers."""

import numpy as np
import numpyro.distributions as dist

import bayeskme as bk
from benchmarks.common import main, row

PRIOR = {"mu": dist.Normal(np.zeros(2), 1.0)}
LINE = {"a": dist.Normal(0.0, 3.0), "b": dist.Normal(0.0, 3.0)}
ROWS, NOISE = 40, 0.3


def noisy(rng, params):
    return params["mu"] + NOISE * rng.standard_normal(2)


def repeated(rng, params):
    return params["mu"] + NOISE * ROWS**0.5 * rng.standard_normal((ROWS, 2))


def line(rng, params, x):
    return params["a"] + params["b"] * x


def decay(rng, params, x):
    return params["a"] * np.exp(-params["b"] * x)


def gaussian(trials=30):
    """Two normal means, 1,000 runs. Errors are in posterior sds; the ideal is 0, 1 and 0.9."""
    methods = {name: name for name in ("kernel_abc", "k2_abc", "kelfi", "recursive_abc")}
    wide = {"mu": dist.Normal(np.full(2, 0.5), 1.5)}
    methods["kernel_bayes"] = bk.methods.KernelBayes(proposal=wide)
    shrinkage = 1 / (1 + NOISE**2)
    sd = NOISE * shrinkage**0.5
    row("method", "RMS error of mean", "sd / exact", "90% coverage", "effective runs")
    for name, method in methods.items():
        simulator, results = repeated if name == "k2_abc" else noisy, []
        for trial in range(trials):
            rng = np.random.default_rng(trial)
            truth = rng.standard_normal(2)
            observed = simulator(rng, {"mu": truth})
            fit = bk.calibrate(PRIOR, simulator, observed, method=method, key=trial)
            draws, likeliest = fit.sample(1000, key=0)["mu"], observed.reshape(-1, 2).mean(axis=0)
            exact = likeliest * (1 if name == "recursive_abc" else shrinkage)
            lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
            covered = np.mean((lower < truth) & (truth < upper))
            error = np.mean((draws.mean(axis=0) - exact) ** 2) / sd**2
            results.append(
                [error, draws.std(axis=0).mean() / sd, covered, fit.effective_sample_size]
            )
        error, spread, covered, size = np.mean(results, axis=0)
        row(name, error**0.5, spread, covered, size)


def categories(trials=12):
    """A category of three beside three normal parameters, 300 runs: total variation from exact."""
    prior = {"k": dist.Categorical(np.ones(3) / 3), "mu": dist.Normal(np.zeros(3), 1.0)}
    means = np.array([0, 2, 1])

    def simulator(rng, params):
        return rng.normal([means[params["k"]], *params["mu"]], [NOISE, 0.5, 0.5, 0.5])

    for method in ("kernel_abc", "kelfi"):
        errors = []
        for trial in range(trials):
            rng = np.random.default_rng(100 + trial)
            observed = simulator(rng, {"k": rng.integers(3), "mu": rng.standard_normal(3)})
            exact = np.exp(-(((observed[0] - means) / NOISE) ** 2) / 2)
            fit = bk.calibrate(prior, simulator, observed, method=method, num_simulations=300)
            shares = np.bincount(fit.sample(2000, key=0)["k"], minlength=3) / 2000
            errors.append(abs(shares - exact / exact.sum()).sum() / 2)
        row(method, np.mean(errors), np.max(errors))


def shift(trials=60):
    """A line fitted to x³ - x: 200 inputs from N(0.5, 0.5²), a target of N(0, 0.3²), 200 runs."""
    grid, results = np.linspace(-0.4, 0.4, 5), {"given": [], "estimated": [], "ignored": []}
    best = (3 * 0.3**2 - 1) * grid  # the least-squares line under the target
    for trial in range(trials):
        rng = np.random.default_rng(trial)
        x, target = rng.normal(0.5, 0.5, 200), rng.normal(0, 0.3, 1000)
        y = x**3 - x + rng.normal(0, 0.1, 200)
        ratios = np.exp(((x - 0.5) / 0.5) ** 2 / 2 - (x / 0.3) ** 2 / 2)
        options = [{"ratios": ratios}, {"target": target}, {"ratios": np.ones(200)}]
        for found, option in zip(results.values(), options, strict=True):
            fit = bk.calibrate_under_shift(
                LINE, line, x, y, num_simulations=200, key=trial, **option
            )
            found.append(_score(fit.predict(grid), best))
    row("density ratios", "RMS error", "90% coverage")
    for name, found in results.items():
        error, covered = np.mean(found, axis=0)
        row(name, error**0.5, covered)


def discrepancy(trials=60, lengthscale=0.7):
    """a exp(-b x) plus a Matérn discrepancy of sd 0.2 and noise of 0.05: 30 inputs, 200 runs."""
    prior = {"a": dist.LogNormal(1.0, 0.5), "b": dist.LogNormal(0.0, 0.5)}
    kernel = bk.kernels.Matern(float(lengthscale))
    inside, beyond, results = np.linspace(0.2, 2.8, 8), np.array([3.25, 3.5]), []
    for trial in range(trials):
        rng = np.random.default_rng(trial)
        truth = {"a": rng.lognormal(1, 0.5), "b": rng.lognormal(0, 0.5)}
        x = np.concatenate([rng.uniform(0, 3, 30), inside, beyond])
        delta = 0.2 * rng.multivariate_normal(np.zeros(40), kernel.gram(x))
        real = decay(rng, truth, x) + delta
        y = real[:30] + rng.normal(0, 0.05, 30)
        fit = bk.calibrate_with_discrepancy(prior, decay, x[:30], y, num_simulations=200, key=trial)
        draws = fit.sample(1000, key=0)
        covered = np.mean([0.05 < np.mean(draws[name] < truth[name]) < 0.95 for name in truth])
        scores = _score(fit.predict(inside), real[30:38]), _score(fit.predict(beyond), real[38:])
        results.append([covered, *scores[0], *scores[1]])
    means = np.mean(results, axis=0)
    row("quantity", "RMS error", "90% coverage")
    row("parameters", "", means[0])
    row("reality among the inputs", means[1] ** 0.5, means[2])
    row("reality beyond them", means[3] ** 0.5, means[4])


def _score(prediction, truth):
    lower, upper = prediction.interval(0.9)
    return np.mean((prediction.mean - truth) ** 2), np.mean((lower < truth) & (truth < upper))


if __name__ == "__main__":
    main(gaussian, categories, shift, discrepancy)
