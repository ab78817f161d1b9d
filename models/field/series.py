"""Time series: ARMA, GARCH, a hidden Markov chain, an ODE, and a record with gaps."""

import numpy as np
import numpyro.distributions as dist
from scipy.signal import lfilter

from models.field.problem import Problem, log_normal


def arma(steps=250):
    """A river's level: an ARMA(1, 1) series that starts at rest."""

    def simulator(rng, p):
        shocks = rng.normal(0, p["sd"], steps)
        return p["level"] + lfilter([1, p["echo"]], [1, -p["memory"]], shocks)

    def log_likelihood(data, level, memory, echo, sd):
        last, shock, squares = 0.0, 0.0, 0.0
        for value in data:
            shock = value - level - memory * last - echo * shock
            last, squares = value - level, squares + shock**2
        return (-squares / (2 * sd**2) - steps * np.log(sd))[:, 0]

    prior = {
        "level": dist.Normal(0.0, 3.0),
        "memory": dist.Uniform(-0.95, 0.95),
        "echo": dist.Uniform(-0.95, 0.95),
        "sd": dist.LogNormal(0.0, 1.0),
    }
    truth = {"level": 1.7, "memory": 0.62, "echo": 0.35, "sd": 0.45}
    return Problem(prior, simulator, log_likelihood, truth)


def garch(steps=300):
    """Daily returns: a GARCH(1, 1) series that starts at its long-run variance."""

    def update(variance, shock, sd, persistence, reaction):
        recent = reaction * shock**2 + (1 - reaction) * variance
        return (1 - persistence) * sd**2 + persistence * recent

    def simulator(rng, p):
        variance, shocks = p["sd"] ** 2, rng.standard_normal(steps)
        for t in range(steps):
            shocks[t] *= variance**0.5
            variance = update(variance, shocks[t], p["sd"], p["persistence"], p["reaction"])
        return p["drift"] + shocks

    def log_likelihood(data, drift, sd, persistence, reaction):
        variance, total = sd**2, 0.0
        for value in data:
            shock = value - drift
            total = total + shock**2 / variance + np.log(variance)
            variance = update(variance, shock, sd, persistence, reaction)
        return -total[:, 0] / 2

    prior = {
        "drift": dist.Normal(0.0, 1.0),
        "sd": dist.LogNormal(0.0, 0.7),
        "persistence": dist.Uniform(0.0, 0.98),
        "reaction": dist.Uniform(0.0, 1.0),
    }
    truth = {"drift": 0.15, "sd": 1.4, "persistence": 0.8, "reaction": 0.4}
    return Problem(prior, simulator, log_likelihood, truth)


def hidden_markov(steps=200):
    """The noisy current through an ion channel, which starts shut and flips at random."""

    def simulator(rng, p):
        is_open, states = False, []
        for chance in rng.random(steps):
            is_open = chance > p["shutting"] if is_open else chance < p["opening"]
            states.append(is_open)
        return rng.normal(p["leak"] + p["current"] * np.array(states), p["sd"])

    def log_likelihood(data, opening, shutting, leak, current, sd):
        shut, opened = log_normal(data, leak, sd), log_normal(data, leak + current, sd)
        scale = np.maximum(shut, opened)
        total, p_open = scale.sum(1), 0.0
        for if_shut, if_open in zip(np.exp(shut - scale).T, np.exp(opened - scale).T, strict=True):
            p_open = p_open * (1 - shutting[:, 0]) + (1 - p_open) * opening[:, 0]
            evidence = p_open * if_open + (1 - p_open) * if_shut
            total, p_open = total + np.log(evidence), p_open * if_open / evidence
        return total

    prior = {
        "opening": dist.Uniform(0.01, 0.6),
        "shutting": dist.Uniform(0.01, 0.6),
        "leak": dist.Normal(0.0, 1.5),
        "current": dist.LogNormal(1.0, 0.6),
        "sd": dist.LogNormal(0.0, 0.5),
    }
    truth = {"opening": 0.09, "shutting": 0.2, "leak": -0.6, "current": 2.6, "sd": 0.8}
    return Problem(prior, simulator, log_likelihood, truth)


def fermenter(hours=16):
    """Hourly cells and sugar under Monod's ODE, each with lognormal noise of unknown size."""
    substeps, feed, dilution = 4, 10.0, 0.1

    def log_path(growth, saturation, efficiency, inoculum):
        def slope(state):
            cells, sugar = state
            rate = growth * sugar / (saturation + abs(sugar))
            used = rate * cells / efficiency
            return np.array([(rate - dilution) * cells, dilution * (feed - sugar) - used])

        state, path, h = np.array([inoculum, np.full_like(inoculum, feed)]), [], 1 / substeps
        for _ in range(hours):
            for _ in range(substeps):  # the midpoint rule
                state = state + h * slope(state + h / 2 * slope(state))
            path.append(state)
        # The assays have a background, which also absorbs the solver's overshoot below zero.
        return np.log(0.05 + np.maximum(path, 0))

    def simulator(rng, p):
        path = log_path(p["growth"], p["saturation"], p["efficiency"], p["inoculum"])
        return rng.lognormal(path, p["noise"])

    def log_likelihood(data, noise, **rates):
        path = log_path(**{name: value[:, 0] for name, value in rates.items()})
        return log_normal(np.log(data)[..., None], path, noise.T).sum((0, 1))

    prior = {
        "growth": dist.Uniform(0.2, 1.2),
        "saturation": dist.Uniform(2.0, 10.0),
        "efficiency": dist.Uniform(0.2, 0.8),
        "inoculum": dist.LogNormal(-2.0, 0.7),
        "noise": dist.LogNormal(np.full(2, -2.0), 0.6),
    }
    truth = {"growth": 0.75, "saturation": 4.0, "efficiency": 0.45, "inoculum": 0.1}
    return Problem(prior, simulator, log_likelihood, truth | {"noise": np.array([0.1, 0.18])})


def gaps(steps=200):
    """An AR(1) temperature, read by a noisy logger that fails twice and drops single readings."""
    missing = np.random.default_rng(1).random(steps) < 0.1
    missing[40:65] = missing[130:142] = True

    def simulator(rng, p):
        state = lfilter([1], [1, -p["memory"]], rng.normal(0, p["forcing"], steps))
        return rng.normal(p["level"] + state, p["noise"])

    def log_likelihood(data, level, memory, forcing, noise):
        mean, variance, total = 0.0, 0.0, 0.0
        for value in data:  # Kalman's filter
            mean, variance = memory * mean, memory**2 * variance + forcing**2
            if not np.isnan(value):
                spread, error = variance + noise**2, value - level - mean
                total = total + error**2 / spread + np.log(spread)
                mean, variance = mean + variance / spread * error, variance * noise**2 / spread
        return -total[:, 0] / 2

    prior = {
        "level": dist.Normal(10.0, 4.0),
        "memory": dist.Uniform(0.0, 0.98),
        "forcing": dist.LogNormal(0.0, 0.7),
        "noise": dist.LogNormal(-0.7, 0.7),
    }
    truth = {"level": 12.5, "memory": 0.85, "forcing": 0.7, "noise": 0.5}
    return Problem(
        prior, simulator, log_likelihood, truth, record=lambda y: np.where(missing, np.nan, y)
    )
