"""Learning on distributions: scikit-learn estimators whose examples are bags of points."""

__all__ = [
]
