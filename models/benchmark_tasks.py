"""The ten tasks of the simulation-based inference benchmark (Lueckmann et al., 2021)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy.integrate import odeint
from scipy.special import expit


class Task(NamedTuple):
    prior: dict[str, Any]
    simulator: Callable[[np.random.Generator, dict], np.ndarray]


def _box(reach: float, width: int) -> dict[str, Any]:
    return {"theta": dist.Uniform(-reach * np.ones(width), reach * np.ones(width))}


def _noisy(rng, params):
    return rng.normal(params["theta"], 0.1**0.5)


def gaussian_linear() -> Task:
    return Task({"theta": dist.Normal(np.zeros(10), 0.1**0.5)}, _noisy)


def gaussian_linear_uniform() -> Task:
    return Task(_box(1, 10), _noisy)


def _two_scales(rng, params):
    return rng.normal(params["theta"], 1.0 if rng.random() < 0.5 else 0.1)


def gaussian_mixture() -> Task:
    return Task(_box(10, 2), _two_scales)


def _moon(rng, params):
    (a, b), angle, radius = (
        params["theta"],
        rng.uniform(-np.pi / 2, np.pi / 2),
        rng.normal(0.1, 0.01),
    )
    arc = radius * np.array([np.cos(angle), np.sin(angle)])
    return arc + np.array([0.25 - abs(a + b) / 2**0.5, (b - a) / 2**0.5])


def two_moons() -> Task:
    return Task(_box(1, 2), _moon)


def _four_draws(rng, params):
    theta = params["theta"]
    scales, rho = theta[2:4] ** 2, np.tanh(theta[4])
    covariance = np.outer(scales, scales) * [[1, rho], [rho, 1]] + 1e-6 * np.eye(2)
    return (theta[:2] + rng.standard_normal((4, 2)) @ np.linalg.cholesky(covariance).T).ravel()


def slcp() -> Task:
    return Task(_box(3, 5), _four_draws)


_STIMULUS = np.random.RandomState(42).randn(100)
_DESIGN = np.column_stack([np.ones(100), *(np.pad(_STIMULUS, (j, 0))[:100] for j in range(9))])


def _spike_train(rng, params):
    return 1 * (rng.random(100) < expit(_DESIGN @ params["theta"]))


def _spikes(rng, params):
    return _DESIGN.T @ _spike_train(rng, params)


def bernoulli_glm() -> Task:
    difference = np.eye(9) - np.eye(9, k=-1)
    root = difference @ difference + np.diag(np.sqrt(np.arange(9) / 9))
    precision = np.pad(root.T @ root, (1, 0))
    precision[0, 0] = 0.5
    scale = np.linalg.cholesky(np.linalg.inv(precision))
    return Task({"theta": dist.MultivariateNormal(np.zeros(10), scale_tril=scale)}, _spikes)


def bernoulli_glm_raw() -> Task:
    return Task(bernoulli_glm().prior, _spike_train)


def slcp_distractors() -> Task:
    """slcp's outputs, shuffled among 92 draws from a mixture of t distributions that ignore θ."""
    fixed = np.random.RandomState(42)
    centres = [15 * fixed.normal(size=92) for _ in range(20)]
    roots = [
        3 * (np.tril(fixed.normal(size=(92, 92))) + np.diag(np.exp(fixed.normal(size=92))))
        for _ in range(20)
    ]
    order = fixed.permutation(100)

    def simulator(rng, params):
        k = rng.integers(20)
        noise = centres[k] + roots[k] @ rng.standard_normal(92) / np.sqrt(rng.chisquare(2) / 2)
        return np.concatenate([_four_draws(rng, params), noise])[order]

    return Task(slcp().prior, simulator)


def _epidemic(rng, params):
    beta, gamma = map(float, params["theta"])

    def rates(state, _):
        susceptible, log_infected = state
        return -beta * susceptible * np.exp(log_infected), beta * susceptible - gamma

    path = odeint(rates, [1 - 1e-6, np.log(1e-6)], np.arange(0, 160, 17), mxstep=5000)
    return rng.binomial(1000, np.minimum(np.exp(path[:, 1]), 1))


def sir() -> Task:
    return Task({"theta": dist.LogNormal(np.log([0.4, 0.125]), np.array([0.5, 0.2]))}, _epidemic)


def _predators(rng, params):
    alpha, beta, gamma, delta = map(float, params["theta"])

    def rates(logs, _):
        prey, predators = np.exp(logs)
        return alpha - beta * predators, delta * prey - gamma

    logs = odeint(rates, np.log([30, 1]), 2.1 * np.arange(10), rtol=1e-6, atol=1e-6, mxstep=5000)
    return np.clip(np.exp(logs.T.ravel()), 1e-10, 1e4) * np.exp(rng.normal(0, 0.1, 20))


def lotka_volterra() -> Task:
    return Task({"theta": dist.LogNormal(np.array([-0.125, -3, -0.125, -3]), 0.5)}, _predators)


TASKS = {
    task.__name__: task
    for task in (
        gaussian_linear,
        gaussian_linear_uniform,
        gaussian_mixture,
        two_moons,
        slcp,
        bernoulli_glm,
        sir,
        lotka_volterra,
    )
}
LONG_TASKS = {task.__name__: task for task in (bernoulli_glm_raw, slcp_distractors)}
