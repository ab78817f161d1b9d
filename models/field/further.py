"""Ten more kinds of simulator with exact posteriors, to test a design on kinds it has not met."""

import numpy as np
import numpyro.distributions as dist
from scipy.fft import dctn, idctn
from scipy.signal import lfilter
from scipy.special import betaln, expit

from models.field.problem import Problem, log_normal


def waiting_times(customers=200):
    """How long each customer waited at one server, with exponential arrivals and services."""

    def simulator(rng, p):
        services = rng.exponential(p["service"], customers)
        backlog = np.cumsum(services - rng.exponential(p["service"] / p["load"], customers))
        return backlog - np.minimum.accumulate(np.minimum(backlog, 0))

    def log_likelihood(data, service, load):
        change, gap = np.diff(data, prepend=0), service / load
        waited = np.minimum(-change / service, change / gap) - np.log(service + gap)
        return np.where(data > 0, waited, change / gap - np.log1p(load)).sum(1)

    prior = {"service": dist.LogNormal(1.0, 0.8), "load": dist.Uniform(0.1, 1.1)}
    return Problem(prior, simulator, log_likelihood, {"service": 4.0, "load": 0.75})


def survival(patients=160, months=36.0):
    """Weibull survival in a two-arm trial, censored by dropping out and by the trial's end."""
    treated, age = np.arange(patients) % 2, np.random.default_rng(5).normal(size=patients)

    def risk(p):
        return np.exp(p["treatment"] * treated + p["age"] * age)

    def simulator(rng, p):
        death = p["scale"] * (rng.exponential(size=patients) / risk(p)) ** (1 / p["shape"])
        end = np.minimum(rng.exponential(1 / p["dropout"], patients), months)
        return {"time": np.minimum(death, end), "died": (death < end).astype(int)}

    def log_likelihood(data, **p):
        time, died = data["time"], data["died"]
        hazard = risk(p) * (time / p["scale"]) ** p["shape"]
        left = (1 - died) * (time < months) * np.log(p["dropout"]) - p["dropout"] * time
        return (died * np.log(p["shape"] * hazard / time) - hazard + left).sum(1)

    prior = {
        "scale": dist.LogNormal(3.0, 0.6),
        "shape": dist.LogNormal(0.0, 0.4),
        "treatment": dist.Normal(0.0, 0.8),
        "age": dist.Normal(0.0, 0.8),
        "dropout": dist.LogNormal(-4.0, 0.7),
    }
    truth = {"scale": 24.0, "shape": 1.4, "treatment": -0.5, "age": 0.35, "dropout": 0.012}
    return Problem(prior, simulator, log_likelihood, truth)


def aftershocks(days=250):
    """Daily counts of a self-exciting point process, whose excitation fades geometrically."""

    def excite(level, count, p):
        return p["memory"] * level + (1 - p["memory"]) * p["branching"] * count

    def simulator(rng, p):
        level, counts = 0.0, []
        for _ in range(days):
            counts.append(rng.poisson(p["background"] + level))
            level = excite(level, counts[-1], p)
        return np.array(counts)

    def log_likelihood(data, **p):
        level, total = 0.0, 0.0
        for count in data:
            rate = p["background"] + level
            total, level = total + count * np.log(rate) - rate, excite(level, count, p)
        return total[:, 0]

    prior = {
        "background": dist.LogNormal(-0.5, 1.0),
        "branching": dist.Uniform(0.0, 0.95),
        "memory": dist.Uniform(0.0, 0.95),
    }
    truth = {"background": 0.4, "branching": 0.7, "memory": 0.6}
    return Problem(prior, simulator, log_likelihood, truth)


def recapture(birds=140, years=7):
    """Resightings of birds ringed as chicks, whose first year is the most dangerous."""
    effort = np.random.default_rng(6).normal(size=years)

    def chances(p):
        alive = np.cumprod(np.where(np.arange(years) == 0, p["juvenile"], p["adult"]), axis=-1)
        return alive, expit(p["sighting"] + p["effort"] * effort)

    def simulator(rng, p):
        alive, seen = chances(p)
        return ((rng.random((birds, 1)) < alive) & (rng.random((birds, years)) < seen)).astype(int)

    def log_likelihood(data, **p):
        (alive, seen), (histories, counts) = chances(p), np.unique(data, axis=0, return_counts=True)
        lifetimes = -np.diff(alive, prepend=1, append=0)  # the chance of living 0, 1, ... years
        total = 0.0
        for history, count in zip(histories, counts, strict=True):
            record = np.insert(np.where(history, seen, 1 - seen).cumprod(1), 0, 1, axis=1)
            last = np.max(history * np.arange(1, years + 1))
            total = total + count * np.log((lifetimes * record)[:, last:].sum(1))
        return total

    prior = {
        "juvenile": dist.Uniform(0.05, 0.95),
        "adult": dist.Uniform(0.3, 0.99),
        "sighting": dist.Normal(0.0, 1.2),
        "effort": dist.Normal(0.0, 1.0),
    }
    truth = {"juvenile": 0.5, "adult": 0.8, "sighting": 0.2, "effort": 0.6}
    return Problem(prior, simulator, log_likelihood, truth)


def headings(birds=100):
    """Wrapped Cauchy bearings in [0, 2π), which the crosswind pushes aside."""
    wind = np.random.default_rng(7).normal(size=birds)

    def simulator(rng, p):
        scatter = -np.log(p["focus"]) * rng.standard_cauchy(birds)
        return (p["bearing"] + p["drift"] * wind + scatter) % (2 * np.pi)

    def log_likelihood(data, bearing, drift, focus):
        cosine = np.cos(data - bearing - drift * wind)
        return np.log((1 - focus**2) / (1 + focus**2 - 2 * focus * cosine)).sum(1)

    prior = {
        "bearing": dist.Uniform(0.0, 2 * np.pi),
        "drift": dist.Normal(0.0, 0.6),
        "focus": dist.Uniform(0.05, 0.95),
    }
    return Problem(prior, simulator, log_likelihood, {"bearing": 5.6, "drift": 0.4, "focus": 0.65})


def dose_response(tanks=5, larvae=20):
    """Deaths by dose and tank: a log-logistic curve, natural deaths, and tanks that differ."""
    log_dose = np.log(np.geomspace(0.1, 100, 8)).repeat(tanks)

    def shapes(median, slope, natural, correlation):
        dying = natural + (1 - natural) * 0.99 * expit(slope * (log_dose - np.log(median)))
        return dying * (1 / correlation - 1), (1 - dying) * (1 / correlation - 1)

    def simulator(rng, p):
        return rng.binomial(larvae, rng.beta(*shapes(**p))).reshape(-1, tanks)

    def log_likelihood(data, **p):
        (a, b), dead = shapes(**p), data.ravel()
        return (betaln(a + dead, b + larvae - dead) - betaln(a, b)).sum(1)

    prior = {
        "median": dist.LogNormal(1.0, 1.5),
        "slope": dist.LogNormal(0.3, 0.6),
        "natural": dist.Uniform(0.01, 0.3),
        "correlation": dist.Uniform(0.01, 0.4),
    }
    truth = {"median": 7.0, "slope": 1.6, "natural": 0.08, "correlation": 0.1}
    return Problem(prior, simulator, log_likelihood, truth)


def common_factor(quarters=100):
    """Three noisy indicators of one hidden AR(1) factor. The first fixes the factor's sign."""

    def simulator(rng, p):
        factor = lfilter([1], [1, -p["memory"]], rng.standard_normal(quarters))
        return rng.normal(np.outer(factor, np.append(p["anchor"], p["loadings"])), p["noise"])

    def log_likelihood(data, memory, anchor, loadings, noise):
        weights, memory = np.hstack([anchor, loadings]), memory[:, 0]
        gain, mean, variance = ((weights / noise) ** 2).sum(1), 0.0, 0.0
        total = -(noise**-2) @ (data**2).sum(0) / 2 - quarters * np.log(noise).sum(1)
        for signal in data @ (weights / noise**2).T:  # Kalman's filter in information form
            mean, variance = memory * mean, memory**2 * variance + 1
            precision, shift = 1 / variance + gain, mean / variance + signal
            total += (shift**2 / precision - mean**2 / variance - np.log(variance * precision)) / 2
            mean, variance = shift / precision, 1 / precision
        return total

    prior = {
        "memory": dist.Uniform(0.0, 0.97),
        "anchor": dist.LogNormal(0.0, 0.5),
        "loadings": dist.Normal(np.zeros(2), 1.0),
        "noise": dist.LogNormal(np.zeros(3), 0.5),
    }
    truth = {"memory": 0.75, "anchor": 0.9, "loadings": np.array([0.5, -1.2])}
    return Problem(prior, simulator, log_likelihood, truth | {"noise": np.array([0.7, 1.0, 1.3])})


def floods(years=80):
    """Annual maxima from a generalised extreme-value law whose location has a trend."""
    time = np.linspace(-0.5, 0.5, years)

    def simulator(rng, p):
        standard = np.expm1(p["tail"] * rng.gumbel(size=years)) / p["tail"]
        return p["location"] + p["trend"] * time + p["scale"] * standard

    def log_likelihood(data, location, trend, scale, tail):
        stretched = tail * (data - location - trend * time) / scale
        inside = stretched > -1
        gumbel = np.log1p(np.where(inside, stretched, 0)) / tail
        with np.errstate(over="ignore"):
            density = -np.log(scale) - (1 + tail) * gumbel - np.exp(-gumbel)
            return np.where(inside, density, -np.inf).sum(1)

    prior = {
        "location": dist.Normal(300.0, 80.0),
        "trend": dist.Normal(0.0, 60.0),
        "scale": dist.LogNormal(4.0, 0.6),
        "tail": dist.Uniform(-0.3, 0.6),
    }
    truth = {"location": 340.0, "trend": 45.0, "scale": 70.0, "tail": 0.2}
    return Problem(prior, simulator, log_likelihood, truth)


def change_point(months=96):
    """Monthly accidents, whose rate changes once, at an unknown time."""

    def rate(before, ratio, time):
        return before * (1 + (ratio - 1) * np.clip(np.arange(1, months + 1) - time, 0, 1))

    def log_likelihood(data, **p):
        mean = rate(**p)
        return (data * np.log(mean) - mean).sum(1)

    prior = {
        "before": dist.LogNormal(1.5, 0.7),
        "ratio": dist.LogNormal(0.0, 0.6),
        "time": dist.Uniform(0.0, float(months)),
    }
    truth = {"before": 6.0, "ratio": 0.6, "time": 57.4}
    return Problem(prior, lambda rng, p: rng.poisson(rate(**p)), log_likelihood, truth)


def soil_map(side=12):
    """A Gaussian Markov random field on a square grid, measured with noise."""
    waves = 2 - 2 * np.cos(np.pi * np.arange(side) / side)
    laplacian = np.add.outer(waves, waves).ravel()  # eigenvalues, in the cosine basis

    def spectrum(p):
        shape = (1 + p["range"] ** 2 * laplacian) ** -2
        return np.sqrt(p["sd"] ** 2 * shape / shape.mean(-1, keepdims=True) + p["nugget"] ** 2)

    def simulator(rng, p):
        return p["mean"] + idctn(rng.normal(0, spectrum(p)).reshape(side, side), norm="ortho")

    def log_likelihood(data, **p):
        mean = p["mean"] * side * (laplacian == 0)
        return log_normal(dctn(data, norm="ortho").ravel(), mean, spectrum(p)).sum(1)

    prior = {
        "mean": dist.Normal(6.5, 1.0),
        "sd": dist.LogNormal(-0.7, 0.6),
        "range": dist.LogNormal(0.3, 0.6),
        "nugget": dist.LogNormal(-1.5, 0.6),
    }
    truth = {"mean": 6.1, "sd": 0.6, "range": 1.5, "nugget": 0.2}
    return Problem(prior, simulator, log_likelihood, truth)


PROBLEMS = {
    make.__name__: make
    for make in (
        waiting_times,
        survival,
        aftershocks,
        recapture,
        headings,
        dose_response,
        common_factor,
        floods,
        change_point,
        soil_map,
    )
}
