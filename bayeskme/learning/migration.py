"""Opens estimators that version 0.1.0 pickled, so that they predict what they did then.

Pickle finds classes by module and name, and hands each object its old attributes. So `install`
answers to the old names, and converts the attributes of the estimators whose fits have changed.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from bayeskme.learning import domain_data, domains, product_kernel, tuning
from bayeskme.learning.dica import DICA
from bayeskme.learning.direction import CauseEffectClassifier
from bayeskme.learning.features import Landmarks
from bayeskme.learning.machines import DistributionRegressor, SupportMeasureClassifier

State = dict[str, Any]
_TAIL_FEATURES = 12  # that each view of a pair has gained, after the cause's embedding


class _FeatureMap(NamedTuple):
    kernel: Any
    points: np.ndarray
    whitener: np.ndarray


class _ForestAlone(NamedTuple):
    """A forest that reads only the features of its day, and has the whole vote."""

    forest: Any
    columns: np.ndarray

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        return 2 * self.forest.predict_proba(features[:, self.columns])


def _bags(state: State) -> None:
    if chart := state.pop("chart_", None):
        # A regressor kept no coordinates, and needs none.
        vectors, roots = state.pop("coordinates_", np.empty(1)), np.ones(1)
        only = tuning.BagChart(chart.reference, chart.outer, vectors, roots, chart.projection)
        state["blend_"] = tuning.Blend([only], np.ones(1))


def _domains(state: State) -> None:
    if "feature_map_" in state:
        state["landmarks_"] = Landmarks(*state.pop("feature_map_"))
    if "model_" in state:
        state["fits_"], state["centre_"] = [(1.0, state.pop("model_"))], 0.0


def _direction(state: State) -> None:
    if "forest_" in state and "slopes_" not in state:
        forest, start = state["forest_"], len(state["waves_"][0].frequencies)
        width = forest.n_features_in_ // 3 + _TAIL_FEATURES
        views = np.arange(3 * width).reshape(3, width)
        columns = np.delete(views, np.s_[start : start + _TAIL_FEATURES], axis=1).ravel()
        state["forest_"], state["slopes_"] = _ForestAlone(forest, columns), np.zeros(width)


def _converting(convert: Callable[[State], None]) -> Callable[[Any, State], None]:
    def restore(estimator: Any, state: State) -> None:
        convert(state := dict(state))
        BaseEstimator.__setstate__(estimator, state)

    return restore


def install() -> None:
    vars(tuning).update(Chart=SimpleNamespace)
    vars(domain_data).update(FeatureMap=_FeatureMap)
    vars(domains).update(
        _Embedded=product_kernel.Embedded,
        _DomainKernel=product_kernel.DomainKernel,
        _Product=product_kernel.Product,
        _Fit=product_kernel.ProductFit,
    )
    for convert, estimators in (
        (_bags, [SupportMeasureClassifier, DistributionRegressor]),
        (_domains, [domains.DomainRegressor, domains.DomainClassifier, DICA]),
        (_direction, [CauseEffectClassifier]),
    ):
        for estimator in estimators:
            estimator.__setstate__ = _converting(convert)  # type: ignore[attr-defined]
