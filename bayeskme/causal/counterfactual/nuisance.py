"""Cross-fitted ridge and logistic regressions, with each block's penalty set by the evidence."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from bayeskme.causal.units import decorrelated
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.randomness import Key, generator

_FOLDS = 5
_SHARED = (0.0, 0.1, 0.4, 1.5, 6.0)  # the values of `Regression.shared` that are tried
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
    `shared` is the variance of a unit's common noise over that of a row's own, and `weighted`
    holds the seen rows' features times the inverse of that covariance.
    """

    features: np.ndarray
    folds: np.ndarray
    units: np.ndarray
    shared: float
    penalties: np.ndarray
    prior: np.ndarray
    seen: np.ndarray = np.empty(0)
    weighted: np.ndarray = np.empty(0)
    inverses: np.ndarray = np.empty(0)

    @staticmethod
    def fit(
        features: np.ndarray,
        block: np.ndarray,
        seen: np.ndarray,
        folds: np.ndarray,
        units: np.ndarray,
        y: np.ndarray,
    ) -> "Regression":
        """`y` has one value for each of the rows `seen`."""
        options = _SHARED if np.bincount(units[seen]).max() > 1 else _SHARED[:1]
        fits = (_tuned(features[seen], block, units[seen], shared, y) for shared in options)
        _, shared, penalties, noise = max(fits, key=lambda fit: fit[0])
        prior = noise / penalties * (block > 0)
        return Regression(features, folds, units, shared, penalties / _UNDERSMOOTHING, prior).on(
            seen
        )

    def on(self, seen: np.ndarray) -> "Regression":
        """The same penalties, for other rows."""
        known, units = self.features[seen], self.units[seen]
        white, weighted = (decorrelated(known, units, self.shared, power) for power in (0.5, 1))
        moments, inverses = white.T @ white, np.empty((_FOLDS, *[known.shape[1]] * 2))
        for k in range(_FOLDS):
            held = white[self.folds[seen] == k]
            rest = white[self.folds[seen] != k]
            inverses[k] = _inverse(rest, self.penalties, moments - held.T @ held)
        return self._replace(seen=seen, weighted=weighted, inverses=inverses)

    def leverage(self, independent: float) -> float:
        """Degrees of freedom per row. Those that tell units apart are per `independent` row."""
        units, within = self.units[self.seen], 0.0
        total = (1 - self.penalties * self.inverses.mean(axis=0).diagonal()).sum()
        if np.bincount(units).max() > 1:
            centred = decorrelated(self.weighted, units, np.inf, 1)
            for k, inverse in enumerate(self.inverses):
                used = centred[self.folds[self.seen] != k]
                within += (inverse * (used.T @ used)).sum() / _FOLDS
        return float((total - within) / independent + within / len(units))

    def predict(self, targets: np.ndarray) -> np.ndarray:
        """Every row's prediction from the other folds, for `(len(seen), k)` targets."""
        centre = targets.mean(axis=0)
        fitted = np.empty((len(self.folds), targets.shape[1]))
        for k, inverse in enumerate(self.inverses):
            used, held = self.folds[self.seen] != k, self.folds == k
            fitted[held] = self.features[held] @ (
                inverse @ (self.weighted.T @ ((targets - centre) * used[:, None]))
            )
        return centre + fitted

    def pull_back(self, weights: np.ndarray) -> np.ndarray:
        """The weights on the targets that give `weights @ predict(targets)`."""
        pulled = np.zeros(len(self.seen))
        for k, inverse in enumerate(self.inverses):
            mean = (weights * (self.folds == k)) @ self.features
            pulled += (self.folds[self.seen] != k) * (self.weighted @ (inverse @ mean))
        return pulled + (weights.sum() - pulled.sum()) / len(pulled)


@dataclass(frozen=True)
class _WideInverse:
    """diag(1 / penalties) - rootᵀ root, which is only written out on demand."""

    penalties: np.ndarray
    root: np.ndarray

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        return (right.T / self.penalties).T - self.root.T @ (self.root @ right)

    def diagonal(self) -> np.ndarray:
        return 1 / self.penalties - np.einsum("ij,ij->j", self.root, self.root)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        matrix = -self.root.T @ self.root
        np.fill_diagonal(matrix, self.diagonal())
        return matrix


def _inverse(x: np.ndarray, penalties: np.ndarray, moments: np.ndarray | None = None) -> Any:
    """(xᵀx + diag(penalties))⁻¹, through the rows if they are fewer. `moments` is xᵀx, if known."""
    if 2 * len(x) < len(penalties):
        spread = x / penalties
        root = np.linalg.inv(np.linalg.cholesky(spread @ x.T + np.eye(len(x)))) @ spread
        return _WideInverse(penalties, root)
    moments = x.T @ x if moments is None else moments
    return Inverse.cholesky(moments + np.diag(penalties), 0.0).inverse()


def _tuned(
    x: np.ndarray, block: np.ndarray, units: np.ndarray, shared: float, y: np.ndarray
) -> tuple[float, float, np.ndarray, float]:
    """The log evidence, `shared`, each feature's penalty and the noise, by MacKay's updates."""
    scale = y.std() or 1.0
    x, y = (decorrelated(values, units, shared, 0.5) for values in (x, (y - y.mean()) / scale))
    moments, projected, penalties, noise = x.T @ x, x.T @ y, np.where(block, 1.0, _FLAT), 1.0
    for _ in range(12):
        inverse = _inverse(x, penalties, moments)
        slopes, used = inverse @ projected, 1 - penalties * inverse.diagonal()
        noise = max(((y - x @ slopes) ** 2).sum() / max(len(y) - used.sum(), 1), _LEAST_NOISE)
        ratios = noise * np.bincount(block, used) / (np.bincount(block, slopes**2) + 1e-30)
        last, penalties = penalties, np.where(block, ratios.clip(1e-4, _MAX_PENALTY)[block], _FLAT)
    scaled = x / np.sqrt(last)
    gram = scaled @ scaled.T if len(x) < len(last) else moments / np.sqrt(np.outer(last, last))
    volume = np.linalg.slogdet(gram + np.eye(len(gram)))[1]
    volume += np.log1p(np.bincount(units) * shared).sum() + len(y) * np.log(noise)
    return -(volume + (y @ y - projected @ slopes) / noise) / 2, shared, penalties, noise * scale**2


def cross_fitted_logits(
    x: np.ndarray, block: np.ndarray, labels: np.ndarray, shares: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Each row's log odds of a true label, from the other folds. Rows count by their `shares`."""
    penalties, slopes = np.where(block, 0.3, 1e-2), np.zeros(len(block))
    for _ in range(6):
        slopes, inverse = logistic(x, labels, shares, penalties, slopes, steps=2)
        used = np.bincount(block, 1 - penalties * inverse.diagonal())
        ratios = (used + 0.1) / (np.bincount(block, slopes**2) + 0.01)
        penalties = np.where(block, ratios.clip(1e-3, _MAX_PENALTY)[block], 1e-2)
    logits = np.empty(len(x))
    for k in np.unique(folds):
        rest = folds != k
        fit = logistic(x[rest], labels[rest], shares[rest], penalties, slopes, steps=3)[0]
        logits[~rest] = x[~rest] @ fit
    return logits


def logistic(
    x: np.ndarray,
    labels: np.ndarray,
    shares: np.ndarray,
    penalties: np.ndarray,
    slopes: np.ndarray,
    *,
    steps: int,
    offset: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, Any]:
    """Damped Newton steps from `slopes`: the new slopes and the inverse Hessian."""

    def loss(slopes: np.ndarray) -> float:
        logits = offset + x @ slopes
        return shares @ (np.logaddexp(0, logits) - labels * logits) + penalties @ slopes**2 / 2

    for _ in range(steps):
        chance = scipy.special.expit(offset + x @ slopes)
        scaled = x * np.sqrt(shares * chance * (1 - chance))[:, None]
        inverse = _inverse(scaled, penalties)
        gradient = x.T @ (shares * (labels - chance)) - penalties * slopes
        step, before = inverse @ gradient, loss(slopes)
        if gradient @ step < 1e-4:
            break
        while loss(slopes + step) > before:
            step = step / 2
        slopes = slopes + step
    return slopes, inverse
