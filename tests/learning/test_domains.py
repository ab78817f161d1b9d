import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayeskme as bk
from bayeskme.learning import DICA, DomainClassifier, DomainRegressor, distributional_variance
from models.domains import batch_effects, shifted_sites, subjects

KERNEL = bk.kernels.Gaussian(1.5)


def small(estimator, domain=-1, **settings):
    return estimator(domain, num_landmarks=40, **settings)


def coefficient_matrix(index):
    sizes, count = np.bincount(index)[index], index.max() + 1
    return (count * (index[:, None] == index) - 1) / (count**2 * np.outer(sizes, sizes))


def test_distributional_variance_is_the_trace_formula(rng):
    index = np.repeat([0, 1, 2], [5, 9, 14])
    x = rng.normal(size=(28, 2)) + index[:, None]
    expected = np.trace(KERNEL.gram(x) @ coefficient_matrix(index))
    assert distributional_variance(x, index, kernel=KERNEL, unbiased=False) == pytest.approx(
        expected
    )


def test_variance_of_two_domains_is_a_quarter_of_their_squared_mmd(rng):
    x = pd.DataFrame({"size": rng.normal(size=30), "colour": rng.choice(["r", "g"], 30)})
    found = distributional_variance(x, ["b"] * 12 + ["a"] * 18)
    assert found == pytest.approx(bk.mmd_squared(x[:12], x[12:]) / 4)


@pytest.mark.parametrize("width", [1.0, np.inf])
def test_regressor_equals_dense_ridge_on_the_product_kernel(rng, width):
    index = np.repeat(np.arange(4), 15)
    x, y = rng.normal(size=(60, 1)) + 2 * index[:, None], rng.normal(size=60)
    gram = KERNEL.gram(x)
    blocks = [x[index == a] for a in range(4)]
    unbiased, plain = (
        np.array(
            [[bk.mmd_squared(a, b, kernel=KERNEL, unbiased=u) for a in blocks] for b in blocks]
        )
        for u in (True, False)
    )
    squared_width = width**2 * np.median(plain[np.triu_indices(4, 1)])
    gram = gram * np.exp(-np.maximum(unbiased, 0) / (2 * squared_width))[np.ix_(index, index)]
    system = np.block([[gram + 0.6 * np.eye(60), np.ones((60, 1))], [np.ones(60), 0]])
    solution = np.linalg.solve(system, np.append(y, 0))
    table = np.column_stack([x, index])
    model = DomainRegressor(1, kernel=KERNEL, domain_width=width, regularization=0.01)
    expected = gram @ solution[:60] + solution[60]
    np.testing.assert_allclose(model.fit(table, y).predict(table), expected, atol=1e-4)


def test_reported_error_is_that_of_refitting_without_each_domain(rng):
    x, y = shifted_sites(rng, 4, 10)
    model = DomainRegressor(-1, kernel=KERNEL, domain_width=np.inf, regularization=0.01)
    errors = -cross_val_score(
        model, x, y, groups=x[:, -1], cv=GroupKFold(4), scoring="neg_mean_squared_error"
    )
    assert model.fit(x, y).held_out_error_ == pytest.approx(errors.mean(), rel=1e-4)


def test_product_kernel_beats_pooling_at_new_sites(rng):
    (x, y), (new, truth) = shifted_sites(rng, 15, 40), shifted_sites(rng, 15, 40)
    product, pooled = (small(DomainRegressor, domain_width=w).fit(x, y) for w in (None, np.inf))
    assert 1 - product.score(new, truth) < 0.6 * (1 - pooled.score(new, truth))
    labels, truth = (
        np.array(["low", "mid", "high"])[np.digitize(v, [-0.5, 0.5])] for v in (y, truth)
    )
    product, pooled = (
        small(DomainClassifier, domain_width=w).fit(x, labels) for w in (None, np.inf)
    )
    assert product.score(new, truth) > pooled.score(new, truth) + 0.05
    assert product.decision_function(new).shape == (600, 3)


@settings(max_examples=3)
@given(st.floats(-6, 6), st.floats(-100, 100))
def test_units_labels_and_column_order_do_not_matter(power, origin):
    x, y = shifted_sites(np.random.default_rng(0), 5, 15)
    site = [f"site {9 - s}" for s in x[:, 2]]
    frame = pd.DataFrame({"site": site, "a": (x[:, 0] + origin) * 10**power, "b": x[:, 1]})
    expected = small(DomainRegressor).fit(x, y).predict(x)
    model = small(DomainRegressor, "site").fit(frame, y * 10**power)
    np.testing.assert_allclose(model.predict(frame.iloc[:, ::-1]) / 10**power, expected, atol=1e-4)
    np.testing.assert_allclose(
        small(DICA, "site").fit_transform(frame, y * 10**power),
        small(DICA).fit_transform(x, y),
        atol=1e-4,
    )


@pytest.mark.parametrize("supervised", [False, True])
def test_dica_solves_the_dense_eigenproblem(rng, supervised):
    x, y = batch_effects(rng, 4, 12)
    n, centring = len(x), np.eye(len(x)) - 1 / len(x)
    gram = centring @ KERNEL.gram(x[:, :3]) @ centring
    outer = centring @ bk.kernels.default_kernel(y).gram(y) @ centring
    smoother = np.linalg.solve(outer + n * 1e-4 * np.eye(n), outer) if supervised else np.eye(n)
    cost = gram @ coefficient_matrix(x[:, 3].astype(int)) @ gram + gram + 0.1 * np.eye(n)
    values, vectors = scipy.linalg.eigh(gram @ smoother @ gram / n, cost)
    model = DICA(-1, supervised=supervised, num_components=2, kernel=KERNEL, invariance=1)
    found, expected = model.fit_transform(x, y), gram @ vectors[:, -2:]
    np.testing.assert_allclose(model.eigenvalues_, values[:-3:-1], rtol=1e-4)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-4)


@pytest.mark.parametrize("supervised", [False, True])
def test_low_rank_dica_drops_batch_effects(rng, supervised):
    (x, y), (new, truth) = batch_effects(rng), batch_effects(rng)
    dica = small(DICA, supervised=supervised, num_components=1)
    assert make_pipeline(dica, LinearRegression()).fit(x, y).score(new, truth) > 0.7
    before = distributional_variance(new[:, :3], new[:, 3])
    assert distributional_variance(dica.transform(new), new[:, 3]) < before / 3


def test_estimators_follow_the_scikit_learn_protocol(rng):
    x, y = batch_effects(rng, 6, 15)
    steps = StandardScaler(), small(DICA, keep_domain=True), small(DomainClassifier, kernel=KERNEL)
    grid = {"dica__num_components": [1, 2], "domainclassifier__domain_width": [2.0]}
    search = GridSearchCV(clone(make_pipeline(*steps)), grid, cv=GroupKFold(2), scoring="roc_auc")
    search.fit(x, y > 0, groups=x[:, -1])
    assert search.best_score_ > 0.7
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(x), search.predict(x))


def test_constant_inputs_predict_the_mean(rng):
    x, y = np.column_stack([np.ones(20), np.arange(20) // 5]), rng.normal(size=20)
    np.testing.assert_allclose(DomainRegressor(1).fit(x, y).predict(x), y.mean(), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: DomainRegressor("site").fit(x, y), "`domain` must be the name"),
        (lambda x, y: DomainRegressor(0).fit(x, y), "groups of several rows"),
        (lambda x, y: DomainRegressor(-1).fit(x[:10], y[:10]), "1 domain"),
        (lambda x, y: DomainRegressor(-1).fit(x, y[1:]), "`y` has 29 rows"),
        (lambda x, y: DomainRegressor(-1, domain_width=0).fit(x, y), "`domain_width`"),
        (lambda x, y: DomainRegressor(-1, domain_width=1).fit(x, y).predict(x[:1]), "single row"),
        (lambda x, y: DomainClassifier(-1).fit(x, y > 9), "one class"),
        (lambda x, y: DICA(-1).fit(x), "needs `y`"),
        (lambda x, y: DICA(-1).transform(x), "not fitted"),
        (lambda x, y: distributional_variance(x, y), "at least two rows"),
    ],
)
def test_bad_input_is_named(rng, call, message):
    with pytest.raises(ValueError, match=message):
        call(*shifted_sites(rng, 3, 10))


def test_offsets_of_subjects_do_not_drown_a_signal_within_them(rng):
    (x, y), (new, _) = subjects(rng, 20, between=0), subjects(rng, 20, between=0)
    model = DomainRegressor(-1, domain_width=np.inf, num_landmarks=60).fit(x, y)
    assert np.std(model.predict(new) - np.sin(new[:, 1])) < 0.5 * np.sin(new[:, 1]).std()
    assert model.predict(new[:1]) == pytest.approx(model.predict(new)[:1])
