"""Bayesian distribution regression, which trusts a small bag less than a large one.

The label is linear in the bag's true embedding: y = b + wᵀμ + noise. Given the bag's points, μ
has a posterior N(m, C), so y ~ N(b + wᵀm, σ² + κ wᵀCw). The model says κ = 1; fitting it keeps
the intervals honest when embeddings are not Gaussian across bags.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from bayeskme.kernels.base import Kernel
from bayeskme.learning.bag_posterior import BagPrior, sampling_noise
from bayeskme.learning.bags import Bags, ScoredById, read_bags, read_targets
from bayeskme.learning.features import Landmarks
from bayeskme.learning.tuning import SCALES, point_kernels
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key
from bayeskme.numerics.threads import blas_threads

_ROUNDS = 3  # of fitting w, then updating wᵀCw
_BOUNDS = ((-12, 14), (-14, 2), (-3, 3))  # log of w's prior variance, σ² and κ, for unit labels


class _Line(NamedTuple):
    """The Gaussian posterior of (b, w), and the log hyperparameters behind it."""

    mean: np.ndarray
    covariance: np.ndarray
    logs: np.ndarray
    log_evidence: float

    def noise(self, blur: np.ndarray) -> np.ndarray:
        return np.exp(self.logs[1]) + np.exp(self.logs[2]) * blur

    def variance(self, design: np.ndarray) -> np.ndarray:
        return (design @ self.covariance * design).sum(axis=1)

    def blur(self, variances: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """E wᵀCw for each C = axesᵀ diag(variances) axes."""
        moment = (self.covariance + np.outer(self.mean, self.mean))[1:, 1:]
        return variances @ (axes @ moment * axes).sum(axis=1)


def _condition(logs: np.ndarray, design: np.ndarray, y: np.ndarray, blur: np.ndarray) -> _Line:
    noise = np.exp(logs[1]) + np.exp(logs[2]) * blur
    prior = np.r_[100.0, np.full(design.shape[1] - 1, np.exp(logs[0]))]
    root = np.linalg.cholesky(design.T / noise @ design + np.diag(1 / prior))
    inverse = scipy.linalg.solve_triangular(root, np.eye(len(root)), lower=True)
    mean = inverse.T @ (inverse @ (design.T @ (y / noise)))
    misfit = ((y - design @ mean) ** 2 / noise).sum() + (mean**2 / prior).sum()
    volume = np.log(noise).sum() + np.log(prior).sum() + 2 * np.log(root.diagonal()).sum()
    return _Line(mean, inverse.T @ inverse, logs, -(misfit + volume) / 2)


def _fit_line(start: np.ndarray, design: np.ndarray, y: np.ndarray, blur: np.ndarray) -> _Line:
    """Maximise the evidence, with a standard normal prior on log κ."""

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        line = _condition(logs, design, y, blur)
        noise, (prior, floor, kappa) = line.noise(blur), np.exp(logs)
        slopes = (1 - ((y - design @ line.mean) ** 2 + line.variance(design)) / noise) / noise
        moments = (line.mean**2 + line.covariance.diagonal())[1:]
        gradient = (1 - moments / prior).sum(), floor * slopes.sum(), kappa * slopes @ blur
        return logs[2] ** 2 / 2 - line.log_evidence, np.array(gradient) / 2 + [0, 0, logs[2]]

    found = scipy.optimize.minimize(loss, start, jac=True, bounds=_BOUNDS, method="L-BFGS-B")
    return _condition(found.x, design, y, blur)


@dataclass(frozen=True)
class _Encoder:
    """From the bags' features to regression inputs of order 1, and their uncertainty."""

    landmarks: Landmarks
    prior: BagPrior
    spread: float
    shrink: bool

    @property
    def axes(self) -> np.ndarray:
        return self.prior.axes / self.spread

    def __call__(self, bags: Bags, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shrunk, variances = self.prior.posterior(means, sampling_noise(bags) * self.shrink)
        return np.c_[np.ones(len(bags)), shrunk / self.spread], variances


def _regress(encoder: _Encoder, bags: Bags, means: np.ndarray, y: np.ndarray) -> _Line:
    design, variances = encoder(bags, means)
    line = _fit_line(np.array([0.0, -1.0, 0.0]), design, y, np.zeros(len(y)))
    for _ in range(_ROUNDS if variances.any() else 0):
        line = _fit_line(line.logs, design, y, line.blur(variances, encoder.axes))
    return line


class BayesianDistributionRegressor(ScoredById, RegressorMixin, BaseEstimator):
    """Predict a number from a bag, with an interval that widens as the bag gets smaller.

    The evidence chooses the lengthscale, the noise and the prior. It also keeps the bags' plain
    means where those explain the labels better, as when a label is computed from the very points
    that were seen. `uncertain_bags=False` always uses the plain means. `kernel` compares points,
    and is approximated by at most `num_features` landmarks, which `key` seeds.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        uncertain_bags: bool = True,
        num_features: int = 128,
        key: Key = 0,
    ) -> None:
        self.kernel, self.uncertain_bags = kernel, uncertain_bags
        self.num_features, self.key = num_features, key

    def fit(self, bags: Any, y: Any) -> Self:
        """Learn from a list of bags and one number for each."""
        bags = read_bags(bags)
        targets = read_targets(y, bags)
        if targets.shape[1] != 1:
            raise ValueError(f"`y` has {targets.shape[1]} columns. Fit one model to each.")
        checks.enough_rows(len(targets), "y", 3, "fitting")
        self.centre_, self.spread_ = targets.mean(), targets.std() or 1.0
        y, fits = (targets[:, 0] - self.centre_) / self.spread_, []
        for kernel in point_kernels(self.kernel, bags, SCALES):
            landmarks = Landmarks.spanning(kernel, bags, self.num_features, self.key)
            means = landmarks.means(bags)
            within = landmarks.within_covariance(bags, means)
            spread = max(means.var(axis=0).sum(), 1e-12 * (means**2).mean()) ** 0.5 or 1.0
            with blas_threads():
                prior = BagPrior.fit(means, sampling_noise(bags), within)
                for shrink in (True, False) if self.uncertain_bags else (False,):
                    encoder = _Encoder(landmarks, prior, spread, shrink)
                    fits.append((encoder, _regress(encoder, bags, means, y)))
        # Plain means claim that bag size does not matter, which takes strong evidence.
        self.encoder_, self.line_ = max(fits, key=lambda f: f[1].log_evidence + 5 * f[0].shrink)
        self.kernel_, self.schema_ = self.encoder_.landmarks.kernel, bags.schema
        return self

    def predict(self, bags: Any, return_std: bool = False) -> Any:
        """The predictive means; with scikit-learn's `return_std`, also the standard deviations."""
        check_is_fitted(self)
        bags, line = read_bags(bags, like=self.schema_), self.line_
        design, variances = self.encoder_(bags, self.encoder_.landmarks.means(bags))
        mean = self.centre_ + self.spread_ * (design @ line.mean)
        variance = line.variance(design) + line.noise(line.blur(variances, self.encoder_.axes))
        return (mean, self.spread_ * variance**0.5) if return_std else mean

    def predict_interval(self, bags: Any, prob: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, between which each bag's label lies with probability `prob`."""
        reach = scipy.special.ndtri((1 + checks.probability(prob)) / 2)
        mean, std = self.predict(bags, return_std=True)
        return mean - reach * std, mean + reach * std
