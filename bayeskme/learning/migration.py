"""Opens estimators that versions 0.1.0 and 0.2.0 pickled, so that they predict what they did then.

Pickle finds classes by module and name, and hands each object its old attributes. So `install`
answers to the old names, and converts the attributes of the estimators whose fits have changed.
"""

import sys
from collections import namedtuple
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from bayeskme.learning import bayesian, direction, domain_data, domains, product_kernel, tuning
from bayeskme.learning.dica import DICA
from bayeskme.learning.features import Landmarks
from bayeskme.learning.machines import _BlendModel
from bayeskme.learning.product_kernel import DomainKernel, DomainMeans, Product, ProductFit
from bayeskme.posteriors.pooled.new_groups import GroupPrior

State = dict[str, Any]
_TAIL_FEATURES = 12  # that each view of a pair has gained, after the cause's embedding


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
        only = tuning.BagComponents(chart.reference, chart.outer, vectors, roots, chart.projection)
        state["blend_"] = tuning.Blend([only], np.ones(1))
    if "ridge_" in state:
        ridge = state.pop("ridge_")
        state["slopes_"], state["intercept_"] = np.atleast_2d(ridge.coef_).T, ridge.intercept_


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


def _bayesian(state: State) -> None:
    if "line_" in state:
        state.setdefault("errors_", np.empty(0))
        encoder, old = state["encoder_"], state["encoder_"].prior
        if isinstance(old, SimpleNamespace):
            # Its axes gave a row the variance 1, which plain means took for 0.
            within = np.full(len(old.variances), float(encoder.shrink))
            prior = GroupPrior(old.centre, old.to_axes, old.axes, old.variances, within)
            state["encoder_"] = replace(encoder, prior=prior)


def _restore(estimator: BaseEstimator, state: State) -> None:
    state = dict(state)
    for convert in (_bags, _domains, _direction, _bayesian):
        convert(state)
    BaseEstimator.__setstate__(estimator, state)


def install() -> None:
    removed = "bayeskme.learning.bag_posterior"
    vars(sys.modules.setdefault(removed, ModuleType(removed))).update(BagPrior=SimpleNamespace)
    vars(tuning).update(Chart=SimpleNamespace, BagChart=tuning.BagComponents)
    vars(bayesian).update(_Line=bayesian._LinearPosterior)
    vars(direction).update(_Waves=direction._FourierFeatures)
    vars(domain_data).update(FeatureMap=namedtuple("FeatureMap", "kernel points whitener"))
    vars(product_kernel).update(Embedded=DomainMeans)
    vars(domains).update(
        _Embedded=DomainMeans, _DomainKernel=DomainKernel, _Product=Product, _Fit=ProductFit
    )
    regressors = domains._DomainModel, bayesian.BayesianDistributionRegressor
    for changed in (_BlendModel, *regressors, DICA, direction.CauseEffectClassifier):
        changed.__setstate__ = _restore
