"""Learning on distributions: scikit-learn estimators whose examples are bags of points."""

from bayeskme.learning.bags import split_bags

__all__ = [
    "split_bags",
]
