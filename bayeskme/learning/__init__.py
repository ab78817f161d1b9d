"""Learning on distributions: scikit-learn estimators whose examples are bags of points."""

from bayeskme.learning.bags import split_bags
from bayeskme.learning.causal_pairs import generate_causal_pairs
from bayeskme.learning.dica import DICA
from bayeskme.learning.direction import CauseEffectClassifier
from bayeskme.learning.domains import DomainClassifier, DomainRegressor, distributional_variance

__all__ = [
    "DICA",
    "CauseEffectClassifier",
    "DomainClassifier",
    "DomainRegressor",
    "distributional_variance",
    "generate_causal_pairs",
    "split_bags",
]
