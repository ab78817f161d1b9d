"""Prediction in new domains, with the product kernel on (distribution, point)."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.learning.bags import Bags
from bayeskme.learning.classes import class_indicators, read_classes
from bayeskme.learning.domain_data import (
    Domains,
    read_domains,
    read_training_domains,
    ridge_errors,
    ridge_path,
    row_blocks,
    second_moments,
)
from bayeskme.learning.features import Landmarks
from bayeskme.learning.gram import inner_products, with_self_pairs
from bayeskme.numerics import checks
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read, read_groups, read_vector, same_length
from bayeskme.numerics.randomness import Key, generator

_SCALES = 4.0, 2.0, 1.0, 0.5  # of the median lengthscale
_WIDTHS = np.inf, 4.0, 2.0, 1.0, 0.5  # of the median distance between domains
_PENALTIES = np.logspace(1, -7, 17)  # of the mean of k(x, x)
_EMBEDDING_RANK = 128


class _Embedded(NamedTuple):
    """Domains' mean features, and the squared sampling error of each."""

    means: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, data: Domains, landmarks: Landmarks) -> "_Embedded":
        features = landmarks(data.points)
        means = data.means(features)
        squares = data.means(np.einsum("ij,ij->i", features, features)[:, None])[:, 0]
        return cls(means, (squares - (means**2).sum(axis=1)) / np.maximum(data.sizes - 1, 1))

    def distances(self, other: "_Embedded") -> np.ndarray:
        """Squared MMDs less the sampling error, which would make small domains look far away."""
        raw = squared_distances(self.means, other.means, np.ones(()))
        return np.maximum(raw - self.noise[:, None] - other.noise, 0)


class _DomainKernel(NamedTuple):
    """Features for the Gaussian kernel between embeddings."""

    known: _Embedded
    squared_width: float
    whitener: np.ndarray

    @classmethod
    def fit(cls, known: _Embedded, width: float) -> "_DomainKernel":
        raw = scipy.spatial.distance.pdist(known.means, "sqeuclidean")
        squared_width = width**2 * (np.median(raw[raw > 1e-12 * raw.max()]) if raw.any() else 1)
        gram = np.exp(-known.distances(known) / (2 * squared_width))
        return cls(known, squared_width, _whitener(gram))

    def features(self, new: _Embedded) -> np.ndarray:
        return np.exp(-new.distances(self.known) / (2 * self.squared_width)) @ self.whitener


def _whitener(gram: np.ndarray) -> np.ndarray:
    """Corrected distances can make a Gram matrix indefinite; axes below that noise are dropped."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > max(-values[0], 1e-8 * values[-1])
    return vectors[:, kept] / np.sqrt(values[kept])


class _Product(NamedTuple):
    """The product kernel, at landmarks that are (domain, point) pairs."""

    kernel: Kernel
    domain_kernel: _DomainKernel
    points: np.ndarray
    domain_features: np.ndarray

    def sections(self, points: np.ndarray, domain_features: np.ndarray) -> np.ndarray:
        similarity = domain_features @ self.domain_features.T
        return Gram(self.kernel, points, self.points).dense() * similarity


class _Fit(NamedTuple):
    error: float
    width: float
    regularization: float
    product: _Product
    intercept: np.ndarray
    coefficients: np.ndarray


class _DomainModel(BaseEstimator):
    def __init__(
        self,
        domain: Hashable,
        *,
        kernel: Kernel | None = None,
        domain_width: float | None = None,
        regularization: float | None = None,
        num_landmarks: int = 300,
        key: Key = 0,
    ) -> None:
        self.domain, self.kernel, self.domain_width = domain, kernel, domain_width
        self.regularization, self.num_landmarks, self.key = regularization, num_landmarks, key

    def _fit(self, table: Any, targets: np.ndarray) -> Self:
        data = read_training_domains(table, self.domain)
        same_length("y", len(targets), len(data.points))
        widths: tuple[float, ...] = _WIDTHS
        if self.domain_width is not None:
            widths = (float(checks.positive(self.domain_width, "domain_width", or_infinite=True)),)
        base = choose_kernel(self.kernel, [data.points], data.point_schema)
        kernels = [base]
        if self.kernel is None:
            schema = data.point_schema
            kernels = [choose_kernel(None, [data.points], schema, scale=s) for s in _SCALES]
        self.landmarks_ = Landmarks.among(base, data.points, _EMBEDDING_RANK, self.key)
        known = _Embedded.of(data, self.landmarks_)
        centre, fits = data.shares @ targets, []
        for width in widths:
            domain_kernel = _DomainKernel.fit(known, width)
            fits += [self._try(data, targets - centre, k, domain_kernel, width) for k in kernels]
        best = min(fits, key=lambda fit: fit.error)
        self.model_ = best._replace(intercept=best.intercept + centre)
        self.kernel_, self.domain_width_ = best.product.kernel, best.width
        self.regularization_, self.held_out_error_ = best.regularization, best.error
        self.schema_, self.n_features_in_ = data.schema, data.schema.width
        return self

    def _try(
        self, data: Domains, targets: np.ndarray, kernel: Kernel, outer: _DomainKernel, width: float
    ) -> _Fit:
        """The fit under one pair of kernels, with the best penalty on held-out domains."""
        size = checks.count(self.num_landmarks, "num_landmarks")
        chosen = generator(self.key, 2).permutation(len(targets))[:size]
        features, shares, folds = outer.features(outer.known), data.shares, data.folds(self.key)
        product = _Product(kernel, outer, data.points[chosen], features[data.codes[chosen]])
        gram = product.sections(product.points, product.domain_features)
        whitener = _whitener(gram)
        moments = np.zeros((folds.max() + 1, *[1 + len(chosen) + targets.shape[1]] * 2))
        for fold, total in enumerate(moments):
            for rows in row_blocks(np.flatnonzero(folds == fold)):
                sections = product.sections(data.points[rows], features[data.codes[rows]])
                total += second_moments(sections, targets[rows], shares[rows])
        change = scipy.linalg.block_diag(1, whitener, np.eye(targets.shape[1]))
        moments, rank = change.T @ moments @ change, whitener.shape[1]
        penalties = _PENALTIES * gram.diagonal().mean()
        if self.regularization is not None:
            penalties = np.array([float(checks.positive(self.regularization, "regularization"))])
        total = moments.sum(axis=0)
        errors = np.sum([ridge_errors(total - m, m, rank, penalties) for m in moments], axis=0)
        penalty = penalties[[errors.argmin()]]
        (solution,) = ridge_path(total, rank, penalty)
        return _Fit(errors.min(), width, penalty[0], product, solution[0], whitener @ solution[1:])

    def _scores(self, table: Any) -> np.ndarray:
        check_is_fitted(self)
        data, model = read_domains(table, self.domain, self.schema_), self.model_
        if np.isfinite(model.width) and (alone := (data.sizes < 2).sum()):
            raise ValueError(
                f"{alone} domain(s) of `X` have a single row, which shows no distribution. Pass "
                "all of a domain's rows at once, or fit with `domain_width=np.inf`."
            )
        features = model.product.domain_kernel.features(_Embedded.of(data, self.landmarks_))
        scores = [
            model.product.sections(data.points[at], features[data.codes[at]]) @ model.coefficients
            for at in row_blocks(np.arange(len(data.points)))
        ]
        return model.intercept + np.concatenate(scores)


class DomainRegressor(RegressorMixin, _DomainModel):
    """Kernel ridge regression with exp(-MMD²(P, P') / 2τ²) k(x, x'), for domains not yet seen.

    `domain` is the name or position of the column of `X` that labels the domains. A row's
    prediction uses the other rows of its domain in the same call. `domain_width` is τ over the
    median MMD between training domains; `np.inf` gives the pooled model. Settings left at None
    are chosen by holding out whole domains, each of which counts equally. `kernel` is k, and also
    embeds the domains; `regularization` is the ridge penalty; the fit is spanned by
    `num_landmarks` rows, which `key` draws.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from rows of several domains."""
        return self._fit(X, read_vector(y, "y")[:, None])

    def predict(self, X: Any) -> np.ndarray:
        """The expected outcome of each row."""
        return self._scores(X)[:, 0]


class DomainClassifier(ClassifierMixin, _DomainModel):
    """A least-squares classifier with the kernel, arguments and tuning of `DomainRegressor`."""

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from rows of several domains, with two or more classes."""
        self.classes_, indicators = class_indicators(read_classes(y))
        return self._fit(X, indicators)

    def decision_function(self, X: Any) -> np.ndarray:
        """A score per class; for two classes one score, positive for `classes_[1]`."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class of each row."""
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]


def distributional_variance(
    x: Any, groups: Any, *, kernel: Kernel | None = None, unbiased: bool = True
) -> float:
    """The mean of ‖μ_a - μ̄‖² over the domains a that `groups` labels: 0 if all are alike.

    The unbiased estimate can be negative. The biased one is tr(KQ) of Muandet et al. (2013),
    which grows as domains get smaller.
    """
    points, schema = read(x, "x")
    (index,) = read_groups({"groups": (groups, len(points))})
    sizes = np.bincount(index)
    if len(sizes) < 2 or (unbiased and sizes.min() < 2):
        raise ValueError(
            f"`groups` labels {len(sizes)} domain(s), the smallest of {sizes.min()} row(s). "
            "Give at least two domains of at least two rows."
        )
    kernel = choose_kernel(kernel, [points], schema)
    bags = Bags.of_points(points[np.argsort(index, kind="stable")], sizes, schema)
    products = inner_products(kernel, bags)
    if not unbiased:
        np.fill_diagonal(products, with_self_pairs(products.diagonal(), kernel, bags))
    return float(products.diagonal().mean() - products.mean())
