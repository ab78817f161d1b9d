import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from bayeskme.learning.persistence import PersistenceClassifier, PersistenceKernel


def diagrams(count, seed=0):
    """Many short bars, and a longer one in every other diagram."""
    rng, labels, result = np.random.default_rng(seed), np.arange(count) % 2, []
    for label in labels:
        lengths = np.append(rng.exponential(0.02, rng.integers(3, 25)), [0.3] * label)
        births = rng.uniform(0, 0.3, len(lengths))
        result.append(np.c_[births, births + lengths])
    return result, labels


def test_matches_the_papers_formulas():
    train, test = diagrams(6)[0], [*diagrams(2, seed=1)[0], np.empty((0, 2))]
    s = np.median([np.median(pdist(d)) for d in train])
    c = np.median([np.median(d[:, 1] - d[:, 0]) for d in train]) ** -5

    def inner(d, e):
        v, w = (np.arctan(c * (a[:, 1] - a[:, 0]) ** 5) for a in (d, e))
        return v @ np.exp(-((d[:, None] - e) ** 2).sum(axis=-1) / (2 * s**2)) @ w

    def distance(d, e):
        return np.sqrt(inner(d, d) + inner(e, e) - 2 * inner(d, e))

    tau = np.median([distance(d, e) for i, d in enumerate(train) for e in train[:i]])
    for level, formula in [
        ("linear", inner),
        ("gaussian", lambda d, e: np.exp(-(distance(d, e) ** 2) / (2 * tau**2))),
    ]:
        kernel = PersistenceKernel(second_level=level)
        found = np.vstack([kernel.fit_transform(train), kernel.transform(test)])
        expected = [[formula(d, e) for e in train] for d in train + test]
        np.testing.assert_allclose(found, expected, atol=1e-10)


def test_every_form_of_diagram_gives_the_same_matrix():
    plain = [*diagrams(3)[0], np.array([[0.1, 0.2], [0.1, 0.5]]), np.empty((0, 2))]
    components = np.array([[0, 0.4], [0, np.inf]])
    ripser = [[components, np.vstack([d, [0.2, np.inf]])] for d in plain]
    gudhi = [[(0, (0.0, np.inf)), *((1, tuple(bar)) for bar in d[::-1])] for d in plain]
    expected = PersistenceKernel().fit_transform(plain)
    for form in (
        ripser,
        gudhi,
        pd.Series(gudhi, index=range(5, 10)),
        [{"dgms": d} for d in ripser],
        [[components, d] for d in plain],
        [[components.tolist(), d.tolist()] for d in plain],
        [d.tolist() for d in plain],
        [pd.DataFrame(d, columns=["birth", "death"]) for d in plain],
    ):
        np.testing.assert_allclose(PersistenceKernel().fit_transform(form), expected)
    np.testing.assert_allclose(PersistenceKernel(dimension=0).fit_transform(ripser), 1)


@settings(max_examples=10, deadline=None)
@given(st.floats(1e-30, 1e30), st.floats(-100, 100), st.integers(1, 5))
def test_units_and_origin_do_not_matter(scale, shift, bars):
    plain = [d[:bars] for d in diagrams(5)[0]] + [np.empty((0, 2))]
    moved = PersistenceKernel().fit_transform([(d + shift) * scale for d in plain])
    np.testing.assert_allclose(moved, PersistenceKernel().fit_transform(plain), atol=1e-7)


def test_weights_find_the_long_bar_among_noise():
    (train, y), (test, truth) = diagrams(30), diagrams(100, seed=1)
    model = PersistenceClassifier().fit(train, np.array(["none", "ring"])[y])
    model = pickle.loads(pickle.dumps(model))
    assert model.score(test, np.array(["none", "ring"])[truth]) >= 0.95
    assert ((model.decision_function(test) > 0) == (model.predict(test) == "ring")).all()
    unweighted = make_pipeline(PersistenceKernel(power=0), SVC(kernel="precomputed"))
    assert unweighted.fit(train, y).score(test, truth) < 0.85


def test_works_with_model_selection():
    data, y = diagrams(24)
    pipeline = make_pipeline(PersistenceKernel(threshold=0.2), SVC(kernel="precomputed"))
    search = GridSearchCV(pipeline, {"persistencekernel__power": [0, 5]}, cv=2).fit(data, y)
    assert search.best_params_ == {"persistencekernel__power": 5}
    fixed = PersistenceClassifier(second_level="linear", threshold=0.2, lengthscale=0.3, C=5)
    assert cross_val_score(clone(fixed), data, y, cv=2).min() > 0.9
    fixed.fit(data[:2], y[:2])
    assert (fixed.kernel_.threshold_, fixed.kernel_.lengthscale_, fixed.svm_.C) == (0.2, 0.3, 5)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([[0, np.nan]], "missing"),
        ([[2, 1]], "death before"),
        (np.ones((4, 3)), "shape"),
        ([np.ones((4, 2))], "maxdim"),
        ([0.0, 1.0], "in a list"),
        (None, "must be"),
    ],
)
def test_a_bad_diagram_is_named(bad, message):
    with pytest.raises((ValueError, TypeError), match=rf"diagrams\[1\].*{message}"):
        PersistenceKernel().fit([[[0, 1]], bad])


def test_other_refusals():
    data, y = diagrams(4)
    for model, given_data, labels, message in [
        (PersistenceKernel(), [[], []], None, "no finite bar"),
        (PersistenceKernel(second_level="cubic"), data, None, "second_level"),
        (PersistenceKernel(threshold=0), data, None, "threshold"),
        (PersistenceClassifier(), data, y[:3], "3 entries"),
        (PersistenceClassifier(), data, 0 * y, "one class"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(given_data, labels)
