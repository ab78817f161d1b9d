"""The persistence weighted Gaussian kernel (Kusano, Fukumizu and Hiraoka 2016)."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import scipy
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.svm import SVC
from sklearn.utils.validation import check_is_fitted

from bayeskme.kernels.radial import Gaussian
from bayeskme.learning.bags import Bags, one_per_bag
from bayeskme.learning.classes import read_classes, stratified_folds, svm_errors
from bayeskme.learning.diagrams import read_diagrams
from bayeskme.learning.similarity import ROUNDING, Outer, Products, Reference
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.randomness import Key, subset
from bayeskme.numerics.robust import positive_median

_MEDIAN_BARS = 1000  # of a diagram, to take a median distance from
# What the classifier tries, as multiples of the paper's defaults. Ties go to the earlier.
_LENGTHSCALES, _THRESHOLDS, _WIDER, _COSTS = (1, 4, 16), (1, 3), 4, (1, 10, 100)


class PersistenceKernel(TransformerMixin, BaseEstimator):
    """Turns diagrams into their kernel values against the training ones, for a precomputed SVM.

    A diagram is ripser's or GUDHI's output, or a table of births and deaths, in that order.
    Its embedding is Σ arctan((persistence / threshold)^power) k(bar, ·) over its finite
    bars in homology `dimension`, with k Gaussian of `lengthscale`. `second_level` is "linear"
    for the embeddings' inner product, or "gaussian" for exp(-distance² / (2 bandwidth²)).
    A scale left as None gets the paper's median rule. `power=0` weights all bars alike.
    """

    def __init__(
        self,
        *,
        dimension: int = 1,
        second_level: str = "gaussian",
        power: float = 5.0,
        threshold: float | None = None,
        lengthscale: float | None = None,
        bandwidth: float | None = None,
    ) -> None:
        self.dimension, self.second_level, self.power = dimension, second_level, power
        self.threshold, self.lengthscale, self.bandwidth = threshold, lengthscale, bandwidth

    def fit(self, diagrams: Any, y: Any = None) -> Self:
        """Choose the scales and keep the training diagrams."""
        self.fit_transform(diagrams)
        return self

    def fit_transform(self, diagrams: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the kernel matrix of the training diagrams."""
        checks.require_concrete(vars(self), what="`fit`")
        checks.one_of(self.second_level, "second_level", ("linear", "gaussian"))
        bars = _training_bars(diagrams, self.dimension)
        self.threshold_ = _scale(self.threshold, "threshold") or _median_persistence(bars)
        self.lengthscale_ = _scale(self.lengthscale, "lengthscale") or _median_distance(bars)
        self.reference_ = Reference.of(Gaussian(self.lengthscale_), self._weighted(bars), None, 0)
        median = Outer.suiting(self.reference_.own, "gaussian").unit ** 0.5
        self.bandwidth_ = _scale(self.bandwidth, "bandwidth") or median
        return self._second_level(self.reference_.own)

    def transform(self, diagrams: Any) -> np.ndarray:
        """The kernel's values, with a row per diagram and a column per training diagram."""
        check_is_fitted(self)
        bags = self._weighted(read_diagrams(diagrams, self.dimension))
        return self._second_level(self.reference_.products(bags))

    def _weighted(self, diagrams: list[np.ndarray]) -> Bags:
        power = _scale(self.power, "power", or_zero=True)
        if power is None:
            raise TypeError("`power` must be a number, such as 5, not None.")
        # An empty diagram embeds as 0: one bar of no weight.
        stand_in = next((bars[:1] for bars in diagrams if len(bars)), np.zeros((1, 2)))
        counts = np.array([len(bars) for bars in diagrams])
        sizes = np.maximum(counts, 1)
        points = np.concatenate([bars if len(bars) else stand_in for bars in diagrams])
        with np.errstate(over="ignore"):  # arctan(inf) is the right limit
            weights = np.arctan(((points[:, 1] - points[:, 0]) / self.threshold_) ** power)
        weights *= np.repeat(counts > 0, sizes)
        return Bags(points, weights, sizes, np.zeros(len(sizes), bool), Schema.numeric(2), {})

    def _second_level(self, products: Products) -> np.ndarray:
        return Outer(self.second_level, self.bandwidth_**2)(products)


class PersistenceClassifier(ClassifierMixin, BaseEstimator):
    """A support vector machine on `PersistenceKernel`, whose arguments it shares.

    Each scale left as None, and the penalty `C`, is chosen by cross-validation within the training
    diagrams, starting from the paper's defaults. The choices are on `kernel_` and `svm_`.
    """

    def __init__(
        self,
        *,
        dimension: int = 1,
        second_level: str = "gaussian",
        power: float = 5.0,
        threshold: float | None = None,
        lengthscale: float | None = None,
        bandwidth: float | None = None,
        C: float | None = None,
        key: Key = 0,
    ) -> None:
        self.dimension, self.second_level, self.power = dimension, second_level, power
        self.threshold, self.lengthscale, self.bandwidth = threshold, lengthscale, bandwidth
        self.C, self.key = C, key

    def fit(self, diagrams: Any, y: Any) -> Self:
        """Tune, then train on all the diagrams."""
        checks.require_concrete(y, vars(self), what="`fit`")
        bars, labels = _training_bars(diagrams, self.dimension), read_classes(y)
        one_per_bag(len(labels), len(bars))
        folds = stratified_folds(labels, self.key)
        self.kernel_, matrix, cost = min(
            ((k, gram, c) for k, gram in self._candidates(bars) for c in self._costs(gram)),
            key=lambda choice: svm_errors(choice[1], labels, folds, choice[2]),
        )
        self.svm_ = SVC(kernel="precomputed", C=cost).fit(matrix, labels)
        self.classes_ = self.svm_.classes_
        return self

    def predict(self, diagrams: Any) -> np.ndarray:
        """The class of each diagram."""
        check_is_fitted(self)
        return self.svm_.predict(self.kernel_.transform(diagrams))

    def decision_function(self, diagrams: Any) -> np.ndarray:
        """The machine's score for each diagram; with two classes, positive means the second."""
        check_is_fitted(self)
        return self.svm_.decision_function(self.kernel_.transform(diagrams))

    def _costs(self, matrix: np.ndarray) -> list[float]:
        # Dividing by the variance gives C the same meaning for every linear kernel.
        variance = matrix.diagonal().mean() - matrix.mean()
        unit = 1 / variance if self.second_level == "linear" and variance > ROUNDING else 1.0
        return _grid(_scale(self.C, "C"), unit, _COSTS)

    def _candidates(self, bars: list[np.ndarray]) -> Iterator[tuple[PersistenceKernel, np.ndarray]]:
        """Fitted kernels, each with its training matrix."""
        shared = {name: getattr(self, name) for name in PersistenceKernel().get_params()}
        lengthscales = _grid(self.lengthscale, _median_distance(bars), _LENGTHSCALES)
        thresholds = _grid(self.threshold, _median_persistence(bars), _THRESHOLDS)
        for scale, threshold in itertools.product(lengthscales, thresholds):
            kernel = PersistenceKernel(**shared).set_params(lengthscale=scale, threshold=threshold)
            matrix = kernel.fit_transform(bars)
            yield kernel, matrix
            if self.second_level == "gaussian" and self.bandwidth is None:
                wider = copy.copy(kernel)
                wider.bandwidth = wider.bandwidth_ = _WIDER * kernel.bandwidth_
                yield wider, wider._second_level(kernel.reference_.own)


def _training_bars(diagrams: Any, dimension: int) -> list[np.ndarray]:
    bars = read_diagrams(diagrams, dimension)
    checks.dense_size(len(bars), "A kernel matrix between `diagrams`", "Use fewer diagrams.")
    if not any(map(len, bars)):
        raise ValueError(
            f"`diagrams` has no finite bar in homology dimension {dimension}. Choose another "
            "`dimension`, or compute the diagrams up to a larger scale."
        )
    return bars


def _scale(value: Any, name: str, *, or_zero: bool = False) -> float | None:
    if value is None:
        return None
    if np.ndim(value):
        raise TypeError(f"`{name}` must be one number, not {value!r}.")
    return float(checks.positive(value, name, or_zero=or_zero))


def _grid(given: float | None, default: float, multiples: tuple[int, ...]) -> list[float]:
    return [default * multiple for multiple in multiples] if given is None else [given]


def _median(values: Any) -> float:
    """The median of the positive values, or 0 if there are none."""
    return float(positive_median(np.append(values, 0.0)))


def _median_persistence(diagrams: list[np.ndarray]) -> float:
    return _median([_median(bars[:, 1] - bars[:, 0]) for bars in diagrams])


def _median_distance(diagrams: list[np.ndarray]) -> float:
    """The median within diagrams; if none has two distinct bars, the median between them."""

    def within(bars: np.ndarray) -> float:
        return _median(scipy.spatial.distance.pdist(bars[subset(len(bars), _MEDIAN_BARS)]))

    return (
        _median([within(bars) for bars in diagrams])
        or within(np.unique(np.concatenate(diagrams), axis=0))
        or _median_persistence(diagrams)
    )
