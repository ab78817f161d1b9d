"""Independent units: trials, a mixture, a hierarchy, paired columns, and unused parameters."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit

from models.field.problem import Problem, log_binomial, log_normal


def trials(size=400):
    """Yes-or-no choices that depend on three covariates, by a subject who sometimes guesses."""
    rng = np.random.default_rng(2)
    covariates = np.array(
        [rng.normal(size=size), rng.choice([-1, 1], size), np.linspace(-1, 1, size)]
    )

    def chance(bias, weights, lapse):
        return lapse / 2 + (1 - lapse) * expit(bias + weights @ covariates)

    prior = {
        "bias": dist.Normal(0.0, 1.5),
        "weights": dist.Normal(np.zeros(3), 1.5),
        "lapse": dist.Uniform(0.0, 0.3),
    }
    return Problem(
        prior,
        lambda rng, p: rng.binomial(1, chance(**p)),
        lambda data, **p: np.log(abs(1 - data - chance(**p))).sum(1),
        {"bias": -0.4, "weights": np.array([1.9, 0.6, -0.8]), "lapse": 0.08},
    )


def mixture(size=300):
    """The lengths of fish from two year classes, in no order."""

    def simulator(rng, p):
        older = rng.random(size) < p["older"]
        return rng.normal(p["length"] + p["growth"] * older, p["sd"][older.astype(int)])

    def log_likelihood(data, older, length, growth, sd):
        young = np.log1p(-older) + log_normal(data, length, sd[:, :1])
        old = np.log(older) + log_normal(data, length + growth, sd[:, 1:])
        return np.logaddexp(young, old).sum(1)

    prior = {
        "older": dist.Uniform(0.05, 0.95),
        "length": dist.Normal(12.0, 3.0),
        "growth": dist.Uniform(1.0, 12.0),
        "sd": dist.LogNormal(np.full(2, 0.4), 0.5),
    }
    truth = {"older": 0.35, "length": 10.5, "growth": 5.5, "sd": np.array([1.1, 1.9])}
    return Problem(prior, simulator, log_likelihood, truth)


def hierarchy():
    """Relapses at ten clinics whose log odds share a normal law: the prior is a funnel."""
    patients = np.array([14, 22, 27, 35, 41, 48, 60, 75, 96, 130])

    def prior():
        mean = numpyro.sample("mean", dist.Normal(-1.0, 1.0))
        spread = numpyro.sample("spread", dist.LogNormal(-1.0, 0.8))
        with numpyro.plate("clinics", len(patients)):
            numpyro.sample("log_odds", dist.Normal(mean, spread))

    def transform(z):
        mean, spread = z["mean"] - 1, np.exp(0.8 * z["spread"] - 1)
        return {"mean": mean, "spread": spread, "log_odds": mean + spread * z["log_odds"]}

    log_odds = np.random.default_rng(3).normal(-0.7, 0.3, len(patients))
    return Problem(
        prior,
        lambda rng, p: rng.binomial(patients, expit(p["log_odds"])),
        lambda data, **p: log_binomial(data, patients, expit(p["log_odds"])).sum(1),
        {"mean": -0.7, "spread": 0.3, "log_odds": log_odds},
        transform=transform,
    )


def paired_columns(size=120):
    """A dict of each tree's girth and height. Only the pairing reveals the exponent."""

    def simulator(rng, p):
        log_girth = rng.normal(p["log_girth"], p["variety"], size)
        height = rng.lognormal(p["log_height"] + p["exponent"] * log_girth, p["scatter"])
        return {"girth": np.exp(log_girth), "height": height}

    def log_likelihood(data, log_girth, variety, log_height, exponent, scatter):
        x, y = np.log(data["girth"]), np.log(data["height"])
        heights = log_normal(y, log_height + exponent * x, scatter)
        return (log_normal(x, log_girth, variety) + heights).sum(1)

    prior = {
        "log_girth": dist.Normal(0.0, 0.5),
        "variety": dist.LogNormal(-1.0, 0.5),
        "log_height": dist.Normal(2.5, 0.5),
        "exponent": dist.Uniform(-0.5, 1.5),
        "scatter": dist.LogNormal(-1.5, 0.5),
    }
    truth = {"log_girth": 0.2, "variety": 0.45, "log_height": 2.8, "exponent": 0.6, "scatter": 0.2}
    return Problem(prior, simulator, log_likelihood, truth)


def unused_parameters(unused=20):
    """Counts from a decaying source. The simulator ignores all but three of its parameters."""
    times = np.arange(12.0)

    def rate(source, decay, background, settings):
        return background + source * np.exp(-decay * times)

    def log_likelihood(data, **p):
        mean = rate(**p)
        return (data * np.log(mean) - mean).sum(1)

    prior = {
        "source": dist.Uniform(20.0, 400.0),
        "decay": dist.Uniform(0.05, 1.5),
        "background": dist.Uniform(1.0, 40.0),
        "settings": dist.Uniform(np.zeros(unused), 1.0),
    }
    truth = {"source": 170.0, "decay": 0.5, "background": 14.0, "settings": np.full(unused, 0.5)}
    return Problem(prior, lambda rng, p: rng.poisson(rate(**p)), log_likelihood, truth)
