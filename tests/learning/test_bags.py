import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

import bayeskme as bk
from bayeskme.learning import bag_gram, gram, split_bags
from bayeskme.learning.bags import Bags
from bayeskme.numerics.inputs import Schema
from models.bags import shifted_bags

KERNEL = bk.kernels.Gaussian(1.5)


def draw(sizes, seed=0):
    return shifted_bags(np.random.default_rng(seed), sizes)[0]


def rbf(a, b):
    return rbf_kernel(a, b, gamma=0.5 / 1.5**2)


def slow_gram(bags):
    matrix = np.array([[rbf(a, b).mean() for b in bags] for a in bags])
    for i, bag in enumerate(bags):
        if len(bag) > 1:
            matrix[i, i] = rbf(bag, bag)[~np.eye(len(bag), dtype=bool)].mean()
    return matrix


@pytest.mark.parametrize("compiled", [False, True])
def test_exact_gram_matches_a_loop(compiled, monkeypatch):
    if compiled:
        monkeypatch.setattr(gram, "_COMPILED_PAIRS", 0)
    bags = draw([1, 2, 300, 7, 128, 100, 129])
    np.testing.assert_allclose(bag_gram(bags, kernel=KERNEL), slow_gram(bags), atol=1e-12)


def test_outer_kernels_follow_their_formulas():
    bags = draw([20, 30, 40, 25, 35])
    inner = slow_gram(bags)
    train, norms = inner[2:, 2:], inner.diagonal()
    distances = norms[:, None] + norms - 2 * inner
    unit = np.median(np.abs(distances[2:, 2:])[np.triu_indices(3, 1)])
    expected = {
        "linear": inner,
        "cosine": inner / np.sqrt(np.outer(norms, norms)),
        "polynomial": (inner / np.median(train.diagonal()) + 1) ** 2,
        "gaussian": np.exp(-np.maximum(distances, 0) / (2 * unit)),
    }
    for outer, matrix in expected.items():
        found = bag_gram(bags[:2], bags[2:], kernel=KERNEL, outer=outer)
        np.testing.assert_allclose(found, matrix[:2, 2:], atol=1e-10)


def test_features_are_near_the_exact_matrix():
    bags = draw([2, 3, 50, 200, 9])
    found = bag_gram(bags, kernel=KERNEL, num_features=64)
    np.testing.assert_allclose(found, slow_gram(bags), atol=1e-3)


@pytest.mark.parametrize("num_features", [None, 64])
def test_size_does_not_leak_into_a_norm(num_features):
    bags = np.random.default_rng(0).normal(size=(400, 3, 2))
    norms = bag_gram(bags, kernel=KERNEL, num_features=num_features).diagonal()
    assert abs(norms.mean() - 1 / (1 + 2 / 1.5**2)) < 3 * norms.std() / 20


def test_gaussians_are_exact_beside_samples():
    points = draw([5])[0]
    bags = [dist.MultivariateNormal(np.zeros(2), np.eye(2)), points, dist.Normal(np.ones(2), 2.0)]

    def overlap(squared_distance, variance):
        return np.exp(-squared_distance / (2 * (2.25 + variance))) / (1 + variance / 2.25)

    expected = [overlap(0, 2), overlap((points**2).sum(axis=1), 1).mean(), overlap(2, 5)]
    np.testing.assert_allclose(bag_gram(bags, kernel=KERNEL)[0], expected, rtol=1e-6)
    np.testing.assert_allclose(bag_gram(bags, bags[:1], kernel=KERNEL)[:, 0], expected, rtol=1e-6)


def test_weights_are_not_normalised():
    bags, weights = draw([3, 4]), [np.array([1.0, 2, 3]), np.full(4, 0.5)]
    pairs = list(zip(bags, weights, strict=True))
    expected = [[v @ rbf(a, b) @ w for b, w in pairs] for a, v in pairs]
    embeddings = [bk.embed(b, weights=w) for b, w in pairs]
    np.testing.assert_allclose(bag_gram(embeddings, kernel=KERNEL), expected)


@settings(max_examples=5, deadline=None)
@given(st.floats(-8, 8), st.floats(-1e3, 1e3))
def test_default_ignores_units_and_row_order(power, origin):
    bags = draw([5, 80, 12])
    moved = [(bag[::-1] + origin) * [10**power, 1] for bag in bags]
    np.testing.assert_allclose(bag_gram(moved), bag_gram(bags), atol=1e-7)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_long_frames_split_in_order_of_appearance(frame):
    table = frame({"id": list("baab"), "x": [1, 2, 3, 5], "kind": list("uuvu"), "y": [0, 1, 1, 0]})
    bags, y = split_bags(table, "id", label="y")
    assert [list(bag["x"]) for bag in bags] == [[1, 5], [2, 3]]
    assert list(y) == [0, 1]
    assert list(split_bags(table, "id")[1]) == ["b", "a"]
    swapped = [bags[0], bags[1][["kind", "x"]]]
    np.testing.assert_allclose(bag_gram(swapped), bag_gram(bags))
    with pytest.raises(ValueError, match=r"varies within bag \('a',\)"):
        split_bags(table, "id", label="x")
    with pytest.raises(TypeError, match="split_bags"):
        bag_gram(table)


@pytest.mark.parametrize(
    ("bad", "message"),
    [(np.empty((0, 2)), "is empty"), (np.ones((4, 3)), "has shape"), ([[np.nan, 1]], "has miss")],
)
def test_errors_name_the_bag(bad, message):
    with pytest.raises(ValueError, match=rf"`bags\[2\]` {message}"):
        bag_gram([*draw([3, 3]), bad])


def test_labels_are_matched_to_bags_by_id(rng):
    ids = rng.permutation(np.repeat(np.arange(10, 22), 4))
    columns = {"id": ids, "x": rng.normal(ids), "kind": rng.choice(["u", "v"], 48)}
    table, y = pd.DataFrame(columns), pd.Series(np.arange(12.0), range(10, 22))[::-1]
    bags, labels = split_bags(pl.LazyFrame(columns), "id", label=y)
    np.testing.assert_array_equal(labels, pd.unique(ids) - 10)
    model = bk.learning.DistributionRegressor(outer="linear")
    expected = model.fit(bags, labels).score(bags, labels)
    grouped = pl.DataFrame(columns).group_by("id", maintain_order=True)
    for form in table.groupby("id"), grouped, dict(zip(pd.unique(ids), bags, strict=True)):
        assert model.fit(form, y).score(form, y.to_dict()) == pytest.approx(expected)
    with pytest.raises(ValueError, match="`y` has no entry for bag 21"):
        model.fit(table.groupby("id"), y.iloc[1:])
    with pytest.raises(ValueError, match="random order"):
        model.fit(pl.DataFrame(columns).group_by("id"), labels)


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(ValueError, match="over the limit of 1e"):
        bag_gram(np.zeros((2, 500_001, 1)), kernel=KERNEL)
    many = Bags.of_points(np.zeros((10_001, 1)), np.ones(10_001, int), Schema.numeric(1))
    with pytest.raises(ValueError, match="limited to 10,000"):
        bag_gram(many, kernel=KERNEL)
    with pytest.raises(ValueError, match="over the limit of 5,000"):
        bk.learning.OneClassSupportMeasure(KERNEL).fit(many)
