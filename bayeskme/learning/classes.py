"""Class labels, and the cross-validation of a support vector machine on them."""

from typing import Any

import numpy as np
import sklearn
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from bayeskme.numerics.folds import FOLDS, deal_folds, splits
from bayeskme.numerics.inputs import read
from bayeskme.numerics.randomness import Key

Folds = list[tuple[np.ndarray, np.ndarray]]


def read_classes(y: Any) -> np.ndarray:
    """One label for each example, of at least two classes."""
    read(y, "y", labels=True)  # refuses missing labels
    labels = column_or_1d(y)
    check_classification_targets(labels)
    if len(np.unique(labels)) < 2:
        raise ValueError(f"`y` holds only one class, {labels[0]}. Give examples of at least two.")
    return labels


def class_indicators(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and a column of zeros and ones for each."""
    classes, codes = np.unique(labels, return_inverse=True)
    return classes, np.eye(len(classes))[codes]


def stratified_folds(labels: np.ndarray, key: Key) -> Folds:
    """None if a class has a single example, so that every candidate ties and the first wins."""
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    count = min(FOLDS, sizes.min())
    return list(splits(deal_folds(len(codes), count, strata=codes, key=key))) if count > 1 else []


def svm_errors(
    gram: np.ndarray, labels: np.ndarray, folds: Folds, cost: float, class_weight: Any = None
) -> float:
    """The mistakes on held-out examples, weighted as the machine weighs their classes."""
    machine = SVC(kernel="precomputed", C=cost, class_weight=class_weight)
    wrong = np.zeros(len(labels))
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for train, test in folds:
            machine.fit(gram[np.ix_(train, train)], labels[train])
            wrong[test] = machine.predict(gram[np.ix_(test, train)]) != labels[test]
    return float(wrong @ compute_sample_weight(class_weight, labels))
