import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from bayeskme.learning import CauseEffectClassifier, generate_causal_pairs
from models.domains import cause_effect_pairs


@pytest.fixture(scope="module")
def model():
    return CauseEffectClassifier(num_pairs=800, num_trees=50).fit()


@pytest.mark.parametrize("mechanism", ["additive", "periodic", "multiplicative", "post-nonlinear"])
def test_finds_the_cause_under_another_generator(model, rng, mechanism):
    assert model.score(*cause_effect_pairs(rng, mechanism, 40)) >= 0.75  # chance: p = 0.001


@settings(max_examples=8)
@given(st.integers(0, 1000), st.floats(-9, 9))
def test_swapping_negates_exactly_and_units_do_not_matter(model, key, power):
    (pair,) = generate_causal_pairs(1, key=key)
    frame = pd.DataFrame((pair[::-1] + 7) * [-(10**power), 3], columns=["b", "a"])
    score, swapped, rescaled = model.decision_function([pair, pair[:, ::-1], frame])
    assert swapped == -score
    assert rescaled == pytest.approx(score, abs=0.01)


def test_equal_columns_tie_and_binary_ones_are_scored(model, rng):
    x = rng.normal(size=50)
    assert model.predict([np.column_stack([x, x])]) == [0]
    assert abs(model.decision_function([np.column_stack([x > 0, x])])) <= 1


def test_learns_from_labelled_pairs_in_a_search(rng):
    pairs, labels = cause_effect_pairs(rng, "periodic", 40, 100)
    pipeline = make_pipeline(CauseEffectClassifier(num_pairs=0))
    # The labels are wrong on purpose: only a model that uses them can score well.
    search = GridSearchCV(pipeline, {"causeeffectclassifier__num_trees": [10]}, cv=2)
    assert search.fit(pairs, -labels).best_score_ > 0.9
    assert pickle.loads(pickle.dumps(search)).score(pairs, -labels) > 0.9


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.ones((30, 2)), "has a constant column"),
        (np.eye(30)[:, :3], "must be two columns"),
        (np.eye(2), "has 2 row"),
        (np.full((30, 2), np.nan), "has missing"),
    ],
)
def test_a_bad_pair_is_named(model, rng, bad, message):
    with pytest.raises(ValueError, match=rf"`X\[1\]` {message}"):
        model.predict([rng.normal(size=(30, 2)), bad])


def test_bad_arguments_are_named(model, rng):
    pair = rng.normal(size=(30, 2))
    with pytest.raises(ValueError, match=r"pass \[sample\]"):
        model.predict(pair)
    with pytest.raises(ValueError, match="`y` must be 1"):
        CauseEffectClassifier().fit([pair], [0])
    with pytest.raises(ValueError, match="both `X` and"):
        CauseEffectClassifier().fit([pair])
