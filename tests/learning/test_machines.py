import pickle

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import bayeskme as bk
from bayeskme.learning import (
    BagFeatures,
    BayesianDistributionRegressor,
    DistributionRegressor,
    OneClassSupportMeasure,
    SupportMeasureClassifier,
)
from bayeskme.learning.similarity import Outer, Reference
from bayeskme.learning.tuning import BagComponents
from bayeskme.posteriors.pooled.new_groups import GroupPrior
from models.bags import correlated_bags, mixture_groups, shifted_bags

SUPERVISED = [
    SupportMeasureClassifier(),
    DistributionRegressor(),
    BayesianDistributionRegressor(num_features=8),
]


def name(model):
    return type(model).__name__


def output(model, bags):
    method = next(m for m in ("decision_function", "predict", "transform") if hasattr(model, m))
    return getattr(model, method)(bags)


@pytest.mark.parametrize(
    "model", [*SUPERVISED, OneClassSupportMeasure(), BagFeatures(num_features=8)], ids=name
)
def test_clones_pickle_and_ignore_units(model):
    bags, y = correlated_bags(np.random.default_rng(0), range(5, 25))
    with pytest.raises(NotFittedError):
        output(model, bags)
    fitted = clone(model).fit(bags[:16], y[:16])
    expected = output(fitted, bags[16:])
    np.testing.assert_array_equal(output(pickle.loads(pickle.dumps(fitted)), bags[16:]), expected)
    np.testing.assert_allclose(output(fitted, bags[-1:]), expected[-1:], atol=1e-9)
    moved = [bag * [1e6, 1e-3] + 5 for bag in bags]
    found = output(clone(fitted).fit(moved[:16], y[:16]), moved[16:])
    np.testing.assert_allclose(found, expected, atol=5e-3)


@pytest.mark.parametrize("model", SUPERVISED, ids=name)
def test_labels_of_the_wrong_length_name_the_bag(model):
    bags, y = correlated_bags(np.random.default_rng(0), [4] * 6)
    with pytest.raises(ValueError, match="5 entries for 6 bags: bag 5 has none"):
        clone(model).fit(bags, y[:5])


def test_classifier_sees_what_the_means_do_not():
    bags, y = correlated_bags(np.random.default_rng(0), [30] * 60)
    labels = np.array(["falling", "rising"])[y]
    model = SupportMeasureClassifier().fit(bags[:30], labels[:30])
    assert model.score(bags[30:], labels[30:]) >= 0.9


def test_bags_of_one_point_give_an_ordinary_svm():
    x = np.random.default_rng(0).normal(size=(40, 2))
    y, kernel = x.prod(axis=1) > 0, bk.kernels.Gaussian(1.0)
    model = SupportMeasureClassifier(kernel, outer="linear", C=3).fit(x[:, None], y)
    plain = SVC(C=3 / (1 - kernel.gram(x).mean()), gamma=0.5).fit(x, y)
    np.testing.assert_allclose(
        model.decision_function(x[:, None] + 0.1), plain.decision_function(x + 0.1), atol=1e-2
    )


def test_model_selection_and_pipelines():
    bags, y = correlated_bags(np.random.default_rng(0), range(20, 44))
    model = SupportMeasureClassifier(outer="linear", C=10)
    grid = {"kernel": [bk.kernels.Linear(), bk.kernels.Gaussian(1.0)]}
    search = GridSearchCV(model, grid, cv=2).fit(bags, y)
    assert isinstance(search.best_params_["kernel"], bk.kernels.Gaussian)
    pipeline = make_pipeline(BagFeatures(num_features=16), StandardScaler(), LogisticRegression())
    assert cross_val_score(pipeline, bags, y, cv=2).mean() > 0.85


@pytest.mark.parametrize("num_features", [None, 32])
def test_regression_nears_the_best_possible_error(num_features):
    bags, y = shifted_bags(np.random.default_rng(0), [20] * 120, 1)
    model = DistributionRegressor(num_features=num_features).fit(bags[:60], y[:60])
    best = np.array([bag.sum() / 21 for bag in bags[60:]])
    assert np.std(model.predict(bags[60:]) - y[60:]) < 1.3 * np.std(best - y[60:])


def test_group_anomalies_between_two_usual_kinds():
    rng = np.random.default_rng(0)
    train, _ = mixture_groups(rng, [60] * 40, 2)
    test, odd = mixture_groups(rng, [60] * 40, 10)
    model = OneClassSupportMeasure(num_features=32).fit(train)
    assert roc_auc_score(odd, -model.score_samples(test)) > 0.95
    assert (model.predict(test)[odd] == -1).mean() >= 0.8
    assert (model.predict(train) == -1).sum() == 4


def test_intervals_cover_at_each_size_and_beat_plain_means():
    rng, sizes = np.random.default_rng(0), [3, 20, 200]
    train = shifted_bags(rng, sizes * 70, 1)
    test, y = shifted_bags(rng, sizes * 300, 1)
    model, plain = (
        BayesianDistributionRegressor(bk.kernels.Gaussian(2.0), uncertain_bags=flag).fit(*train)
        for flag in (True, False)
    )
    test = bk.learning.bags.read_bags(test)
    lower, upper = model.predict_interval(test, 0.9)
    coverage = ((lower < y) & (y < upper)).reshape(-1, 3).mean(axis=0)
    # Three standard errors, of 300 test bags and of a variance fitted to 70.
    np.testing.assert_allclose(coverage, 0.9, atol=0.09)
    widths = (upper - lower).reshape(-1, 3).mean(axis=0)
    exact = 2 * norm.ppf(0.95) * np.sqrt(0.01 + 1 / (np.array(sizes) + 1))
    np.testing.assert_allclose(widths, exact, rtol=0.25)
    scores = [norm.logpdf(y, *m.predict(test, return_std=True)).mean() for m in (model, plain)]
    assert scores[0] > scores[1] + 0.1


def test_held_out_error_is_scikit_learns(rng):
    bags, y = shifted_bags(rng, [5] * 20)
    reference = Reference.of(bk.kernels.Gaussian(2.0), bk.learning.bags.read_bags(bags), None, 0)
    outer, penalties = Outer.suiting(reference.own, "gaussian"), np.array([0.01, 1])
    error, components = BagComponents.scored(reference, outer, y[:, None], penalties)
    coordinates = components.vectors * components.roots
    assert error == pytest.approx(-RidgeCV(penalties).fit(coordinates, y).best_score_)
    assert coordinates.var(axis=0).sum() == pytest.approx(1)


def test_a_missing_class_is_named(rng):
    with pytest.raises(ValueError, match="`y` has missing"):
        SupportMeasureClassifier().fit(rng.normal(size=(3, 4, 1)), ["u", None, "v"])


def test_regressor_equals_dense_ridge_with_a_free_intercept(rng):
    x, y = rng.normal(size=(30, 2)), rng.normal(size=(30, 2)) * [1, 100]
    kernel, new = bk.kernels.Gaussian(1.0), rng.normal(size=(5, 2))
    gram = kernel.gram(x)
    penalty = 30 * 0.02 * (1 - gram.mean())
    system = np.block([[gram + penalty * np.eye(30), np.ones((30, 1))], [np.ones(30), 0]])
    solution = np.linalg.solve(system, np.vstack([y, [0, 0]]))
    model = DistributionRegressor(kernel, outer="linear", regularization=0.02).fit(x[:, None], y)
    expected = kernel.gram(new, x) @ solution[:30] + solution[30]
    np.testing.assert_allclose(model.predict(new[:, None]), expected, rtol=1e-6)


def test_identical_bags_predict_the_mean_and_a_constant_label_is_kept(rng):
    same, y = [rng.normal(size=(1, 2))] * 6, rng.normal(size=6)
    np.testing.assert_allclose(DistributionRegressor().fit(same, y).predict(same), y.mean())
    bags = rng.normal(size=(6, 4, 2))
    for model in SUPERVISED[1:]:
        np.testing.assert_allclose(clone(model).fit(bags, np.full(6, 0.7)).predict(bags), 0.7)


def test_prior_on_embeddings_recovers_their_distribution(rng):
    between, within = np.array([[2.0, 0.6], [0.6, 0.5]]), np.array([[1.0, -0.5], [-0.5, 3.0]])
    sizes = rng.integers(1, 6, 20_000) * 1.0
    truths = rng.multivariate_normal([1, -2], between, len(sizes))
    means = truths + rng.multivariate_normal([0, 0], within, len(sizes)) / sizes[:, None] ** 0.5
    prior = GroupPrior.fit(None, means, within, sizes, 0)
    np.testing.assert_allclose(prior.centre, [1, -2], atol=0.05)
    np.testing.assert_allclose(prior.loadings.T * prior.between @ prior.loadings, between, atol=0.1)
    gains = between @ np.linalg.inv(between + within / sizes[:, None, None])
    best = [1, -2] + np.einsum("gij,gj->gi", gains, means - [1, -2])
    found, variances = prior.posterior(means, sizes)
    risk = ((prior.centre + found - truths) ** 2).sum(axis=1).mean()
    assert risk < 1.02 * ((best - truths) ** 2).sum(axis=1).mean()
    assert (variances @ prior.loadings**2).sum(axis=1).mean() == pytest.approx(risk, rel=0.15)
    found, variances = prior.posterior(means, np.full(len(means), np.inf))
    np.testing.assert_allclose(prior.centre + found, means, atol=1e-9)
    assert not variances.any()


@pytest.mark.parametrize("exact", [20, 40])
def test_exactly_known_bags_get_the_narrowest_intervals(exact, rng):
    centres = rng.normal(size=40)
    bags = [dist.Normal(c, 1.0) for c in centres[:exact]]
    bags += [rng.normal(c, 1, 4) for c in centres[exact:]]
    model = BayesianDistributionRegressor(bk.kernels.Gaussian(2.0))
    model.fit(bags, centres + 0.05 * rng.normal(size=40))
    mean, std = model.predict([dist.Normal(0.5, 1.0), rng.normal(0.5, 1, 4)], return_std=True)
    assert mean[0] == pytest.approx(0.5, abs=0.06)
    assert std[0] < 0.1
    if exact < 40:  # a centre's posterior deviation, given four draws
        assert std[1] == pytest.approx(5**-0.5, rel=0.35)


def test_few_small_bags_are_not_overfitted():
    rng, sizes = np.random.default_rng(0), [2, 4, 8, 12, 20]
    model = BayesianDistributionRegressor().fit(*shifted_bags(rng, sizes * 12, 10))
    test, y = shifted_bags(rng, sizes * 60, 10)
    best = np.array([bag[:, 0].sum() / (len(bag) + 1) for bag in test])
    assert np.std(model.predict(test) - y) < 1.35 * np.std(best - y)


@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 2, 1), (12, 1, 2)])
def test_the_fewest_and_the_same_bags_still_get_intervals(shape, rng):
    y = rng.normal(size=shape[0])
    for bags in rng.normal(size=shape), np.ones(shape):
        lower, upper = BayesianDistributionRegressor().fit(bags, y).predict_interval(bags)
        assert ((lower < y) & (y < upper)).mean() > 0.6
