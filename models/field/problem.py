"""A calibration problem with an exact posterior, and the log densities that problems share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.special import gammaln, ndtr, xlog1py, xlogy

from models.field.reference import tempered_metropolis

Parameters = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """A prior, a simulator, its exact likelihood, and data simulated at known parameters.

    Attributes:
        prior: what `calibrate` takes: a dict of distributions, or a NumPyro model.
        simulator: `simulator(rng, params)`.
        log_likelihood: `log_likelihood(data, **params)`, up to a term in the data alone. Every
            parameter comes as a matrix with one row per point, and so does not need reshaping to
            broadcast against a vector of data. It returns one value per point.
        truth: the parameters behind `observed`.
        record: what is seen of a run.
        select: `observed` is the first run for which this holds.
        transform: for a prior that is a model, its parameters as a function of standard normals.
    """

    prior: Any
    simulator: Callable[[np.random.Generator, Parameters], Any]
    log_likelihood: Callable[..., np.ndarray]
    truth: Parameters
    record: Callable[[Any], Any] = lambda output: output
    select: Callable[[Any], bool] = lambda output: True
    transform: Callable[[Parameters], Parameters] | None = None

    @cached_property
    def observed(self) -> Any:
        rng = np.random.default_rng(0)
        while not self.select(output := self.simulator(rng, self.truth)):
            pass
        return self.record(output)

    @property
    def dimension(self) -> int:
        return sum(np.size(value) for value in self.truth.values())

    def flatten(self, draws: Parameters) -> np.ndarray:
        """Draws by name as a matrix, with columns in the order of `truth`."""
        return np.column_stack([draws[name] for name in self.truth]).astype(float)

    def split(self, theta: np.ndarray) -> Parameters:
        """The columns of a matrix of draws, as one matrix for each name."""
        ends = np.cumsum([np.size(value) for value in self.truth.values()])
        return dict(zip(self.truth, np.split(theta, ends[:-1], axis=1), strict=True))

    def from_normal(self, z: np.ndarray) -> Parameters:
        """Parameters that follow the prior when the entries of `z` are standard normal."""
        normals = self.split(z)
        if self.transform:
            return self.transform(normals)
        return {name: _quantile(self.prior[name], score) for name, score in normals.items()}

    def reference(self, seed: int = 0) -> np.ndarray:
        """A matrix of 8,000 draws from the exact posterior."""
        z = tempered_metropolis(
            lambda z: self.log_likelihood(self.observed, **self.from_normal(z)),
            self.dimension,
            seed=seed,
        )
        return self.flatten(self.from_normal(z.reshape(-1, self.dimension)))


def _quantile(law: dist.Distribution, score: np.ndarray) -> np.ndarray:
    """The quantile of `law` at a normal score, in double precision."""
    if isinstance(law, dist.Uniform):
        return np.asarray(law.low) + np.asarray(law.high - law.low) * ndtr(score)
    link = {dist.Normal: np.positive, dist.LogNormal: np.exp}[type(law)]
    return link(np.asarray(law.loc) + np.asarray(law.scale) * score)


def log_normal(x, mean, sd):
    """The normal log density, less its constant."""
    return -(((x - mean) / sd) ** 2) / 2 - np.log(sd)


def log_binomial(k, n, p):
    ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
    return ways + xlogy(k, p) + xlog1py(n - k, -p)
