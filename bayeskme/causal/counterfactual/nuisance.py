"""Cross-fitted ridge and logistic regressions, with each block's penalty set by the evidence."""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.units import decorrelated
from bayeskme.numerics.folds import FOLDS, splits
from bayeskme.regression.blocks import select_block_penalties, updated_penalties
from bayeskme.regression.logistic import fit_logistic
from bayeskme.regression.ridge import FeatureRidge, Ridge

_SHARED = (0.0, 0.1, 0.4, 1.5, 6.0)  # the values of `CrossFit.shared` that are tried
_FLAT, _FLAT_LOGIT = 1e-6, 1e-2  # the penalties on the constant
_LEAST_PENALTY, _LEAST_LOGIT_PENALTY = 1e-4, 1e-3  # keep exact or separable fits finite
_MAX_PENALTY = 10.0  # no block is ruled out, so its imbalance always costs something
_LEAST_NOISE = 0.005  # of the variance; with less, the weights are too wild for a distribution
_UNDERSMOOTHING = 3.0  # noise in a fit is counted in the interval, and bias only roughly
_LOGIT_PRIOR = 0.1, 0.01  # a weak gamma prior on each penalty: labels say little about it
_LOGIT_START = 0.3
_LOGIT_UPDATES = 6
MAX_LOGIT = 30.0  # keeps odds and their reciprocals finite


class CrossFit(NamedTuple):
    """Ridge regressions on the rows `seen`, one without each fold, by generalised least squares.

    `prior` is each coefficient's prior variance, in the units of the outcome that tuned it.
    `shared` is the variance of a unit's common noise over that of a row's own.
    """

    features: np.ndarray
    folds: np.ndarray
    units: np.ndarray
    shared: float
    penalties: np.ndarray
    prior: np.ndarray
    seen: np.ndarray = np.empty(0)
    ridges: tuple[FeatureRidge, ...] = ()

    @staticmethod
    def fit(
        features: np.ndarray,
        block: np.ndarray,
        seen: np.ndarray,
        folds: np.ndarray,
        units: np.ndarray,
        y: np.ndarray,
    ) -> "CrossFit":
        """`y` has one value for each of the rows `seen`."""
        options = _SHARED if np.bincount(units[seen]).max() > 1 else _SHARED[:1]
        fits = (_tuned(features[seen], block, units[seen], shared, y) for shared in options)
        _, shared, penalties, noise = max(fits, key=lambda fit: fit[0])
        prior = noise / penalties * (block > 0)
        return CrossFit(features, folds, units, shared, penalties / _UNDERSMOOTHING, prior).on(seen)

    def on(self, seen: np.ndarray) -> "CrossFit":
        """The same penalties, for other rows."""
        moved = self._replace(seen=seen)
        whole = Ridge.from_features(moved._whiten(self.features[seen]), self.penalties)
        held = (np.flatnonzero(self.folds[seen] == k) for k in range(FOLDS))
        return moved._replace(ridges=tuple(map(whole.without, held)))

    def leverage(self, independent: float) -> float:
        """Degrees of freedom per row. Those that tell units apart are per `independent` row."""
        units, within = self.units[self.seen], 0.0
        total = sum(ridge.degrees.sum() for ridge in self.ridges)
        if np.bincount(units).max() > 1:
            centred = decorrelated(self.features[self.seen], units, np.inf)
            for k, ridge in enumerate(self.ridges):
                used = centred[self.folds[self.seen] != k]
                within += ridge.inverse.solve(used.T @ used).trace()
        return float((total - within) / independent + within / len(units)) / FOLDS

    def predict(self, targets: np.ndarray) -> np.ndarray:
        """Every row's prediction from the other folds, for `(len(seen), k)` targets."""
        centre = targets.mean(axis=0)
        white, fitted = self._whiten(targets - centre), np.empty((len(self.folds), len(centre)))
        for k, ridge in enumerate(self.ridges):
            fitted[self.folds == k] = ridge.predict(white, self.features[self.folds == k])
        return centre + fitted

    def row_weights(self, weights: np.ndarray) -> np.ndarray:
        """The weights on the targets that give `weights @ predict(targets)`."""
        means = [(weights * (self.folds == k)) @ self.features for k in range(FOLDS)]
        parts = (ridge.row_weights(m[None]) for ridge, m in zip(self.ridges, means, strict=True))
        found = self._whiten(np.vstack(list(parts)).T).sum(axis=1)
        return found + (weights.sum() - found.sum()) / len(found)

    def _whiten(self, values: np.ndarray) -> np.ndarray:
        return decorrelated(values, self.units[self.seen], self.shared)


def _tuned(
    x: np.ndarray, block: np.ndarray, units: np.ndarray, shared: float, y: np.ndarray
) -> tuple[float, float, np.ndarray, float]:
    """The log evidence, `shared`, each feature's penalty and the noise's variance."""
    scale = y.std() or 1.0
    x, y = (decorrelated(values, units, shared) for values in (x, (y - y.mean()) / scale))
    start, low, high = (np.where(block, p, _FLAT) for p in (1.0, _LEAST_PENALTY, _MAX_PENALTY))
    ridge, noise = select_block_penalties(
        Ridge.from_features(x, start), y, block, low, high, least_noise=_LEAST_NOISE
    )
    log_jacobian = -np.log1p(np.bincount(units) * shared).sum() / 2
    return (
        ridge.log_evidence(y, noise) + log_jacobian,
        shared,
        ridge.penalty,
        float(noise * scale**2),
    )


def cross_fitted_logits(
    x: np.ndarray, block: np.ndarray, labels: np.ndarray, shares: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Each row's log odds of a true label, from the other folds. Rows count by their `shares`.

    Each fit starts from the last, so a few Newton steps are enough.
    """
    penalties, slopes = np.where(block, _LOGIT_START, _FLAT_LOGIT), np.zeros(len(block))
    for _ in range(_LOGIT_UPDATES):
        slopes, ridge = fit_logistic(x, labels, penalties, weights=shares, start=slopes, steps=2)
        updated = updated_penalties(ridge, slopes**2, block, _LOGIT_PRIOR)
        penalties = np.where(block, updated.clip(_LEAST_LOGIT_PENALTY, _MAX_PENALTY), _FLAT_LOGIT)
    logits = np.empty(len(x))
    for kept, held in splits(folds):
        fit = fit_logistic(
            x[kept], labels[kept], penalties, weights=shares[kept], start=slopes, steps=3
        )
        logits[held] = x[held] @ fit.coefficients
    return logits
