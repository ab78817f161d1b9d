"""Outputs with atoms: an epidemic that dies out, final sizes, and presence records."""

import numpy as np
import numpyro.distributions as dist
from scipy.special import expit, log_expit

from models.field.problem import Problem, log_binomial


def extinction(days=40, population=400):
    """Daily infections and recoveries in a chain-binomial epidemic. The one observed died out."""

    def risk(infectious, r0, recovery):
        return -np.expm1(-r0 * recovery * infectious / population)

    def simulator(rng, p):
        susceptible, infectious, events = population - 1, 1, np.zeros((days, 2), int)
        for day in range(days):
            infected = rng.binomial(susceptible, risk(infectious, **p))
            recovered = rng.binomial(infectious, p["recovery"])
            susceptible, infectious = susceptible - infected, infectious + infected - recovered
            events[day] = infected, recovered
        return events

    def log_likelihood(data, r0, recovery):
        infected, recovered = (data.cumsum(0) - data).T
        susceptible, infectious = population - 1 - infected, 1 + infected - recovered
        infections = log_binomial(data[:, 0], susceptible, risk(infectious, r0, recovery))
        return (infections + log_binomial(data[:, 1], infectious, recovery)).sum(1)

    def died_out(events):
        infected, recovered = events.sum(0)
        return infected > 0 and recovered == infected + 1 and infected < 10

    prior = {"r0": dist.Uniform(0.3, 4.0), "recovery": dist.Uniform(0.1, 0.6)}
    return Problem(prior, simulator, log_likelihood, {"r0": 1.6, "recovery": 0.3}, select=died_out)


def final_sizes(herds=60, animals=30):
    """How many animals fell ill in each herd, under a Markov SIR model whose contacts wane."""

    def infection_next(cases, r0, waning):
        pressure = r0 * (1 - cases / animals) * np.exp(-waning * cases / animals)
        return pressure / (1 + pressure)

    def simulator(rng, p):
        cases = np.arange(1, animals)
        # The recoveries between one infection and the next are geometric.
        recovered = (rng.geometric(infection_next(cases, **p), (herds, animals - 1)) - 1).cumsum(1)
        return 1 + np.cumprod(recovered < cases, axis=1).sum(1)

    def log_likelihood(data, r0, waning):
        # mass[i] is the chance of reaching this many cases with i of them infectious.
        mass, sizes = np.zeros((animals + 2, len(r0))), []
        mass[1] = 1
        for cases in range(1, animals + 1):
            chance = infection_next(cases, r0, waning)[:, 0]
            for infectious in range(cases, 0, -1):
                mass[infectious - 1] += (1 - chance) * mass[infectious]
            sizes.append(mass[0].copy())
            mass[2:], mass[:2] = chance * mass[1:-1], 0
        return np.log(np.array(sizes)[data - 1]).sum(0)

    prior = {"r0": dist.Uniform(0.3, 6.0), "waning": dist.Uniform(0.0, 2.0)}
    return Problem(prior, simulator, log_likelihood, {"r0": 2.7, "waning": 0.5})


def presence(ponds=90, visits=4):
    """Whether newts were seen on each visit to each pond. They may be present and go unseen."""
    shade, season = np.random.default_rng(4).normal(size=ponds), np.linspace(-1, 1, visits)

    def simulator(rng, p):
        present = rng.random(ponds) < expit(p["occupancy"] + p["shade"] * shade)
        seen = rng.random((ponds, visits)) < expit(p["detection"] + p["season"] * season)
        return (present[:, None] & seen).astype(int)

    def log_likelihood(data, **p):
        there, seen = p["occupancy"] + p["shade"] * shade, p["detection"] + p["season"] * season
        if_present = log_expit(seen) @ data.T + log_expit(-seen) @ (1 - data.T)
        if_absent = np.where(data.any(1), -np.inf, 0)
        return np.logaddexp(log_expit(there) + if_present, log_expit(-there) + if_absent).sum(1)

    truth = {"occupancy": 0.4, "shade": -1.1, "detection": -0.3, "season": 0.6}
    return Problem(
        {name: dist.Normal(0.0, 1.4) for name in truth}, simulator, log_likelihood, truth
    )
