"""Nicholson's blowflies as a noisy delay equation, with the priors of Park et al. (2016)."""

import numpy as np
import numpyro.distributions as dist

from models.benchmark_tasks import Task

LENGTH, BURN_IN, START = 180, 50, 180.0


def _population(rng, params):
    steps, delay = BURN_IN + LENGTH, max(1, round(float(params["delay"])))
    births, deaths = (
        rng.gamma(1 / params[name] ** 2, params[name] ** 2, steps)
        for name in ("birth_noise", "death_noise")
    )
    survival = np.exp(-params["mortality"] * deaths)
    flies = np.full(steps + 1, START)
    for t in range(steps):
        parents = flies[max(t + 1 - delay, 0)]
        eggs = params["fecundity"] * parents * np.exp(-parents / params["capacity"])
        flies[t + 1] = eggs * births[t] + flies[t] * survival[t]
    return flies[-LENGTH:]


def blowfly() -> Task:
    logs = {
        "fecundity": (2, 2),
        "mortality": (-1, 0.4),
        "capacity": (5, 0.5),
        "death_noise": (-0.5, 1),
        "birth_noise": (-0.5, 1),
        "delay": (2, 1),
    }
    return Task({name: dist.LogNormal(*moments) for name, moments in logs.items()}, _population)
