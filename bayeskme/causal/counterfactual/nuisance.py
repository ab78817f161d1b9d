"""Cross-fitted ridge and logistic regressions, with each block's penalty set by the evidence."""

from typing import NamedTuple

import numpy as np
import scipy

from bayeskme.numerics.randomness import Key, generator

_FOLDS = 5
_FLAT = 1e-6  # the penalty on the constant
_MAX_PENALTY = 10.0  # no block is ruled out, so its imbalance always costs something
_LEAST_NOISE = 0.005  # of the variance; with less, the weights are too wild for a distribution
_UNDERSMOOTHING = 3.0  # noise in a fit is counted in the interval, and bias only roughly


def deal_folds(units: np.ndarray, labels: np.ndarray, key: Key) -> np.ndarray:
    """Each row's fold. Units stay whole, and each label is spread evenly."""
    shares = np.bincount(units, labels) / np.bincount(units)
    order = np.lexsort([generator(key, 1).random(len(shares)), shares])
    return np.argsort(order)[units] % _FOLDS


class Regression(NamedTuple):
    """Ridge regressions on the rows `seen`, one without each fold.

    `prior` is each coefficient's prior variance, in the units of the outcome that tuned it.
    """

    features: np.ndarray
    seen: np.ndarray
    folds: np.ndarray
    penalties: np.ndarray
    prior: np.ndarray
    inverses: np.ndarray

    @staticmethod
    def fit(
        features: np.ndarray, block: np.ndarray, seen: np.ndarray, folds: np.ndarray, y: np.ndarray
    ) -> "Regression":
        """`y` has one value for each of the rows `seen`."""
        penalties, noise = _ridge_penalties(features[seen], block, y)
        prior = noise / penalties * (block > 0)
        blank = Regression(features, seen, folds, penalties / _UNDERSMOOTHING, prior, np.empty(0))
        return blank.on(seen)

    def on(self, seen: np.ndarray) -> "Regression":
        """The same penalties, for other rows."""
        parts = (self.features[seen[self.folds[seen] == k]] for k in range(_FOLDS))
        moments = np.array([part.T @ part for part in parts])
        inverses = np.linalg.inv(moments.sum(axis=0) - moments + np.diag(self.penalties))
        return self._replace(seen=seen, inverses=inverses)

    @property
    def mean_leverage(self) -> float:
        """The fits' degrees of freedom, per row."""
        used = 1 - self.penalties * self.inverses.mean(axis=0).diagonal()
        return float(used.sum() / len(self.seen))

    def predict(self, targets: np.ndarray) -> np.ndarray:
        """Every row's prediction from the other folds, for `(len(seen), k)` targets."""
        centre = targets.mean(axis=0)
        fitted, known = np.empty((len(self.folds), targets.shape[1])), self.features[self.seen]
        for k, inverse in enumerate(self.inverses):
            used, held = self.folds[self.seen] != k, self.folds == k
            fitted[held] = self.features[held] @ (
                inverse @ (known.T @ ((targets - centre) * used[:, None]))
            )
        return centre + fitted

    def pull_back(self, weights: np.ndarray) -> np.ndarray:
        """The weights on the targets that give `weights @ predict(targets)`."""
        pulled, known = np.zeros(len(self.seen)), self.features[self.seen]
        for k, inverse in enumerate(self.inverses):
            mean = (weights * (self.folds == k)) @ self.features
            pulled += (self.folds[self.seen] != k) * (known @ (inverse @ mean))
        return pulled + (weights.sum() - pulled.sum()) / len(pulled)


def _ridge_penalties(x: np.ndarray, block: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Each feature's penalty and the noise variance, by MacKay's fixed-point updates."""
    scale = y.std() or 1.0
    y = (y - y.mean()) / scale
    moments, projected, penalties, noise = x.T @ x, x.T @ y, np.where(block, 1.0, _FLAT), 1.0
    for _ in range(12):
        inverse = np.linalg.inv(moments + np.diag(penalties))
        slopes, used = inverse @ projected, 1 - penalties * inverse.diagonal()
        noise = max(((y - x @ slopes) ** 2).sum() / max(len(y) - used.sum(), 1), _LEAST_NOISE)
        ratios = noise * np.bincount(block, used) / (np.bincount(block, slopes**2) + 1e-30)
        penalties = np.where(block, ratios.clip(1e-4, _MAX_PENALTY)[block], _FLAT)
    return penalties, noise * scale**2


def cross_fitted_logits(
    x: np.ndarray, block: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Each row's log odds of a true label, from the other folds."""
    penalties, slopes = np.where(block, 0.3, 1e-2), np.zeros(len(block))
    for _ in range(6):
        slopes, inverse = logistic(x, labels, penalties, slopes, steps=2)
        used = np.bincount(block, 1 - penalties * inverse.diagonal())
        ratios = (used + 0.1) / (np.bincount(block, slopes**2) + 0.01)
        penalties = np.where(block, ratios.clip(1e-3, _MAX_PENALTY)[block], 1e-2)
    logits = np.empty(len(x))
    for k in np.unique(folds):
        held = folds == k
        logits[held] = x[held] @ logistic(x[~held], labels[~held], penalties, slopes, steps=3)[0]
    return logits


def logistic(
    x: np.ndarray,
    labels: np.ndarray,
    penalties: np.ndarray,
    slopes: np.ndarray,
    *,
    steps: int,
    offset: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Damped Newton steps from `slopes`: the new slopes and the inverse Hessian."""

    def loss(slopes: np.ndarray) -> float:
        logits = offset + x @ slopes
        return (np.logaddexp(0, logits) - labels * logits).sum() + penalties @ slopes**2 / 2

    for _ in range(steps):
        chance = scipy.special.expit(offset + x @ slopes)
        scaled = x * np.sqrt(chance * (1 - chance))[:, None]
        inverse = np.linalg.inv(scaled.T @ scaled + np.diag(penalties))
        gradient = x.T @ (labels - chance) - penalties * slopes
        step, before = inverse @ gradient, loss(slopes)
        if gradient @ step < 1e-4:
            break
        while loss(slopes + step) > before:
            step = step / 2
        slopes = slopes + step
    return slopes, inverse
