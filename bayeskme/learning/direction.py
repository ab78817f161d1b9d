"""Which of two variables causes the other: the randomised causation coefficient."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from bayeskme.learning.causal_pairs import generate_causal_pairs, z_scores
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import read, read_vector
from bayeskme.numerics.randomness import Key, generator
from bayeskme.regression.logistic import fit_logistic

_MIN_ROWS = 20
_LEVELS = np.array([0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1])  # of quantiles, for the tails
# The count, and the least and greatest frequency, of a standardised column's features.
_WIDE, _SMOOTH = (12, 0.4, 8.0), (8, 0.5, 3.0)
_PENALTY = 50.0  # on each standardised slope; strong, since real pairs are unlike generated ones
_MEAN_ABSOLUTE = 0.8  # of a standard normal, which gives a locally scaled residual variance 1


class CauseEffectClassifier(ClassifierMixin, BaseEstimator):
    """Label a two-column sample 1 if the first column causes the second, and -1 for the reverse.

    A forest of `num_trees` and a logistic regression read random Fourier features of the sample's
    embeddings (Lopez-Paz et al., 2015).
    They learn from `num_pairs` generated pairs, and from any labelled pairs given to `fit`.
    It assumes that one column does cause the other.
    """

    def __init__(self, *, num_pairs: int = 4000, num_trees: int = 200, key: Key = 0) -> None:
        self.num_pairs, self.num_trees, self.key = num_pairs, num_trees, key

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Train. `X` is an optional list of `(n, 2)` samples, and `y` their labels, 1 or -1."""
        from sklearn.ensemble import ExtraTreesClassifier

        checks.require_concrete(y, vars(self), what="`fit`")
        num_trees = checks.count(self.num_trees, "num_trees")
        pairs = _cause_first(X, y) + generate_causal_pairs(self.num_pairs, key=self.key)
        if not pairs:
            raise ValueError("`num_pairs` is 0 and `X` is None: give one of them to learn from.")
        rng = generator(self.key, 1)
        self.waves_ = _FourierFeatures.draw(rng, *_WIDE), _FourierFeatures.draw(rng, *_SMOOTH)
        self.classes_ = np.array([-1, 1])
        *views, contrasts = self._both_ways(pairs)
        self.forest_ = ExtraTreesClassifier(
            num_trees, min_samples_leaf=3, random_state=int(rng.integers(2**31))
        ).fit(np.vstack(views), np.repeat([1, -1], len(pairs)))
        # A forest cannot extrapolate to pairs unlike its examples; a line can. A swap negates the
        # contrasts, so the swapped pairs would teach it nothing more.
        spread = np.sqrt((contrasts**2).mean(axis=0)) + 1e-12
        line = fit_logistic(contrasts / spread, np.ones(len(pairs), bool), _PENALTY)
        self.slopes_ = line.coefficients / spread
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A coefficient in [-1, 1] for each pair. Swapping the columns negates it exactly."""
        check_is_fitted(self)
        *views, contrasts = self._both_ways(_read_pairs(X))
        forward, backward = (self.forest_.predict_proba(features)[:, 1] for features in views)
        logits = (contrasts * self.slopes_).sum(axis=1)
        return (forward - backward + np.tanh(logits / 2)) / 2

    def predict(self, X: Any) -> np.ndarray:
        """1 or -1 for each pair; 0 for an exact tie, as when the columns are equal."""
        return np.sign(self.decision_function(X)).astype(int)

    def _both_ways(self, pairs: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The features of the pairs as given and as swapped, and the contrasts between them."""
        views = []
        for pair in pairs:
            x, y = (_Variable.of(column, *self.waves_) for column in pair.T)
            views.append([_view(x, y, self.waves_[1]), _view(y, x, self.waves_[1])])
        a, b = np.array(views, dtype=np.float32).swapaxes(0, 1)
        # A tree splits on one feature at a time, so it cannot form the contrast itself.
        return np.hstack([a, b, a - b]), np.hstack([b, a, b - a]), (a - b).astype(float)


class _FourierFeatures(NamedTuple):
    """Random Fourier features of one variable, for a mixture of Gaussian kernels."""

    frequencies: np.ndarray
    phases: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator, size: int, low: float, high: float) -> Self:
        strata = (np.arange(size) + rng.random(size)) / size
        # Neighbours are a quarter turn apart, so that even and odd shapes are both seen.
        phases = rng.uniform(0, 2 * np.pi) + np.arange(size) * np.pi / 2
        return cls(low * (high / low) ** strata, phases)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.cos((self.frequencies[:, None] * values + self.phases[:, None]).astype("float32"))


class _Variable(NamedTuple):
    """One column, free of its units, origin and sign."""

    values: np.ndarray
    summary: np.ndarray  # its embedding and its tails, which bounded features miss
    features: np.ndarray  # centred
    rank_features: np.ndarray  # centred
    basis: np.ndarray  # orthonormal, for smooth functions of it

    @classmethod
    def of(cls, column: np.ndarray, wide: _FourierFeatures, smooth: _FourierFeatures) -> Self:
        values = z_scores(column / np.abs(column).max())
        values = -values if (values * values) @ values < 0 else values
        _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks = ((counts.cumsum() - counts / 2) / len(values))[level]
        design = np.vstack([values, np.cos(np.pi * np.arange(7)[:, None] * ranks)])
        sizes, axes = np.linalg.eigh(design @ design.T)
        kept = sizes > 1e-9 * sizes[-1]
        features = wide(values)
        return cls(
            values,
            np.concatenate([features.mean(axis=1), _tails(values)]),
            _centred(features),
            _centred(smooth(z_scores(ranks))),
            (axes[:, kept] / np.sqrt(sizes[kept])).T @ design,
        )

    def smoothed(self, target: np.ndarray) -> np.ndarray:
        """The least-squares fit. Written out, since training takes four for every pair."""
        return (self.basis @ target) @ self.basis


def _view(cause: _Variable, effect: _Variable, waves: _FourierFeatures) -> np.ndarray:
    """Embeddings of the supposed cause, of the pair, and of the noise that this order implies."""
    size = len(cause.values)
    residual = effect.values - cause.smoothed(effect.values)
    spread = residual.std() + 1e-6
    local = np.maximum(cause.smoothed(np.abs(residual)), 0.1 * spread)
    parts = [cause.summary, (cause.features[:8] @ effect.features[:8].T).ravel() / size, [spread]]
    for noise in (residual / spread, _MEAN_ABSOLUTE * residual / local):
        features = waves(noise)
        dependence = cause.rank_features @ _centred(features).T / size
        energy = np.square(dependence)
        parts += [features.mean(axis=1), np.log(1e-6 + energy.sum(axis=0))]
        parts += [np.log(1e-6 + energy.sum(axis=1)), [np.log(1e-6 + energy.sum())]]
    return np.concatenate(parts)


def _tails(values: np.ndarray) -> np.ndarray:
    ordered, squares = np.sort(values), values * values
    quantiles = ordered[(_LEVELS * (len(values) - 1)).round().astype(int)]
    sizes = squares @ squares / len(values), ordered[-1] - ordered[0]
    return np.concatenate([quantiles, np.log(sizes), [squares @ values / len(values)]])


def _centred(features: np.ndarray) -> np.ndarray:
    return features - features.mean(axis=1, keepdims=True)


def _read_pairs(pairs: Any) -> list[np.ndarray]:
    """Each pair is read alone and by position, since pairs measure different things."""
    single = isinstance(pairs, Mapping) or len(getattr(pairs, "shape", ())) == 2
    if single or not hasattr(pairs, "__len__") or not len(pairs):
        raise ValueError("`X` must be a list of two-column samples. For one sample, pass [sample].")
    return [_read_pair(pair, f"X[{i}]") for i, pair in enumerate(pairs)]


def _read_pair(pair: Any, name: str) -> np.ndarray:
    checks.require_concrete(pair, what="A scikit-learn estimator")
    points, schema = read(pair, name)
    if schema.width != 2 or schema.categorical.any():
        raise ValueError(
            f"`{name}` must be two columns of numbers, as np.column_stack([x, y]) gives; it has "
            f"shape {points.shape} and {schema.categorical.sum()} column(s) of categories."
        )
    checks.enough_rows(len(points), name, _MIN_ROWS, "a causal direction")
    if (np.ptp(points, axis=0) == 0).any():
        raise ValueError(f"`{name}` has a constant column, so it has no direction. Leave it out.")
    return points


def _cause_first(pairs: Any, labels: Any) -> list[np.ndarray]:
    if pairs is None and labels is None:
        return []
    if pairs is None or labels is None:
        raise ValueError("Give both `X` and its labels `y`, or neither to use generated pairs.")
    pairs = _read_pairs(pairs)
    labels = read_vector(labels, "y", len(pairs))
    if not np.isin(labels, (-1, 1)).all():
        raise ValueError("`y` must be 1 where the first column is the cause, and -1 otherwise.")
    return [pair[:, :: int(label)] for pair, label in zip(pairs, labels, strict=True)]
