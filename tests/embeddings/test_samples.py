import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import bayeskme as bk
from bayeskme.interop.arviz import to_arviz
from bayeskme.numerics import selection
from tests.oracles import close, gaussian

KERNEL = bk.kernels.Gaussian(1.0)


def mmd(embedding, points):
    return (embedding - bk.embed(points, kernel=embedding.kernel)).squared_norm() ** 0.5


def random_mmd(embedding, size):
    """The root mean square MMD of independent draws, where k(x, x) = 1."""
    return ((1 - embedding.squared_norm()) / size) ** 0.5


def test_herding_over_candidates_matches_a_slow_search(rng):
    x, pool, w = rng.normal(size=(30, 2)), rng.normal(size=(40, 2)), rng.normal(1, 2, 30)
    gram, target = gaussian(pool), gaussian(pool, x) @ w / w.sum()

    def best(rest):
        trials = [[*rest, j] for j in range(40)]
        return np.argmin([gram[np.ix_(t, t)].mean() - 2 * target[t].mean() for t in trials])

    chosen = []
    for turn in range(18):
        slot = turn % 6
        chosen[slot : slot + 1] = [best(chosen[:slot] + chosen[slot + 1 :])]
    embedding = bk.embed(x, kernel=KERNEL, weights=w)
    close(bk.herd(embedding, 6, candidates=pool), pool[chosen])
    close(np.unique(bk.herd(embedding, 40, candidates=pool, distinct=True)), np.unique(pool))


def test_herding_a_gaussian_beats_draws_and_keeps_its_shape():
    target = bk.embed_distribution(dist.Normal(np.zeros(2), 1.0), kernel=KERNEL)
    points = bk.herd(target, 300)
    assert len(np.unique(points, axis=0)) == 300
    assert mmd(target, points) < random_mmd(target, 300) / 8
    assert stats.kstest((points**2).sum(axis=1), stats.chi2(2).cdf).statistic < 0.05


def test_herding_cancels_negative_weights_and_does_not_recompile(rng):
    x = rng.normal(size=(100, 2))
    kept, removed = bk.embed(x, kernel=KERNEL), bk.embed(x + 4, kernel=KERNEL)
    assert mmd(kept, bk.herd(kept + removed - removed, 50)) < random_mmd(kept, 50) / 4
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    bk.herd(bk.embed(rng.normal(size=(280, 2)), kernel=bk.kernels.Gaussian(0.7)), 57)
    assert not [name for name in events if "backend_compile" in name]


@pytest.mark.parametrize("support", [dist.constraints.simplex, dist.constraints.unit_interval])
def test_herded_points_are_distinct_and_in_the_support(rng, support):
    points = bk.herd(bk.embed(rng.dirichlet([0.3, 2], 30)), 60, support=support)
    assert np.all(support(points)) and len(np.unique(points, axis=0)) == 60


def test_categories_come_back_in_proportion(rng):
    frame = pd.DataFrame({"kind": ["a"] * 300 + ["b"] * 100, "mass": rng.normal(size=400)})
    assert (frame.kind[bk.thin(frame, 20)] == "b").sum() == 5
    points = bk.herd(bk.embed(frame), 20, support={"mass": (-4, 4)})
    assert (points[:, 0] == "b").sum() == 5
    assert bk.preimage(bk.embed(frame))[0] == "a"


@pytest.mark.parametrize("size", [1, 37, 601, 1499])
def test_thinning_sorted_rows_beats_a_random_subset(rng, size):
    x = np.sort(rng.normal(size=(1500, 2)), axis=0)
    rows, whole = bk.thin(x, size), bk.embed(x)
    assert len(np.unique(rows)) == size
    random = random_mmd(whole, size) * (1 - size / 1500) ** 0.5
    assert mmd(whole, x[rows]) < random / (5 if 1 < size < 1499 else 1)


@settings(max_examples=5)
@given(st.floats(1e-6, 1e6), st.floats(-100, 100))
def test_thinning_and_preimages_are_free_of_units(factor, shift):
    x = np.random.default_rng(0).gamma(3, size=(200, 2))
    other = (x + shift) * [factor, 1]
    close(bk.thin(other, 10), bk.thin(x, 10))
    close(bk.preimage(bk.embed(other)) / [factor, 1] - shift, bk.preimage(bk.embed(x)), 1e-5)


def test_thinning_reads_chains_in_the_order_of_extract(rng):
    import arviz as az

    draws = rng.normal(size=(200, 2))
    idata = to_arviz({"posterior": {"beta": draws}})
    close(bk.thin(idata, 9), bk.thin(draws, 9))
    posterior = az.convert_to_dataset({"beta": draws.reshape(2, 100, 2)})
    rows = bk.thin(posterior.transpose("draw", "chain", ...), 9)
    close(posterior.stack(sample=("chain", "draw")).beta.values.T[rows], draws[bk.thin(draws, 9)])
    with pytest.raises(ValueError, match="no posterior"):
        bk.thin(to_arviz({"prior": {"beta": draws}}), 9)


def test_quadrature_matches_a_solve_and_a_constrained_optimiser(rng):
    x, nodes, w = rng.normal(size=(50, 2)), rng.normal(0, 2, (8, 2)), rng.dirichlet([1] * 50, 2)
    gram, values = gaussian(nodes), w @ gaussian(x, nodes)
    embedding = bk.embed(x, kernel=KERNEL, weights=w)
    close(bk.quadrature(embedding, nodes).weights, np.linalg.solve(gram, values.T).T, 1e-5)
    slow = optimize.minimize(
        lambda v: v @ gram @ v - 2 * v @ values[0],
        np.full(8, 1 / 8),
        bounds=[(0, 1)] * 8,
        constraints={"type": "eq", "fun": lambda v: v.sum() - 1},
        tol=1e-14,
    )
    close(bk.quadrature(embedding, nodes, simplex=True).weights[0], slow.x, 1e-5)


def test_preimage_is_the_mode_the_mean_or_the_nearest_bound(rng):
    x = np.array([[-0.5], [0.5], [9.0]])
    embedding = bk.embed(x, kernel=KERNEL, weights=[[1, 1, 1.5], [1, 1, 2]])
    close(bk.preimage(embedding), np.array([[0.0], [9.0]]), 1e-5)
    close(bk.preimage(embedding, support=(0.2, 3)), np.full((2, 1), 0.2))
    close(bk.preimage(embedding, candidates=[0.1, 5, 9]), np.array([[0.1], [9.0]]))
    x = rng.normal(size=(20, 3))
    close(bk.preimage(bk.embed(x, kernel=bk.kernels.Linear())), x.mean(axis=0), 1e-5)


def test_mixture_preimage_recovers_a_mixture(quick_compile):
    means, roots = np.array([[-2.0, 0], [2, 1]]), np.array([[[1, 0], [0.6, 0.5]], np.eye(2)])
    parts = dist.MultivariateNormal(means, scale_tril=roots)
    truth = dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), parts)
    fit = bk.mixture_preimage(bk.embed_distribution(truth), 2)
    order = np.argsort(fit.mixing_distribution.probs)
    close(fit.mixing_distribution.probs[order], np.array([0.3, 0.7]), 1e-3)
    close(fit.component_distribution.loc[order], means, 1e-2)
    close(fit.component_distribution.scale_tril[order], roots, 1e-2)


def test_mixture_preimage_of_a_sample_is_free_of_units(rng, quick_compile):
    x, units = rng.normal(size=(500, 2)) + 4 * rng.integers(2, size=(500, 1)), np.array([1e5, 1e-4])
    plain, odd = (
        bk.mixture_preimage(bk.embed(data), 2).component_distribution for data in (x, x * units)
    )
    first, second = np.argsort(plain.loc[:, 0]), np.argsort(odd.loc[:, 0])
    close(plain.loc[first], np.array([[0.0, 0], [4, 4]]), 0.25)
    close(odd.loc[second] / units, plain.loc[first], 1e-3)
    close(odd.scale_tril[second] / units[:, None], plain.scale_tril[first], 1e-3)


def test_bad_input_is_named():
    e = bk.embed([0.0, 1, 2], kernel=KERNEL)
    for call, message in [
        (lambda: bk.thin([1, 2], 3), "`x` has 2 row"),
        (lambda: bk.herd([1, 2], 3), "must be an Embedding"),
        (lambda: bk.herd(e - e, 3), "sum to"),
        (lambda: bk.herd(e, 3, support=(1, 0)), "lower < upper"),
        (lambda: bk.herd(e, 3, support=(50, 51)), "almost no mass"),
        (lambda: bk.herd(e, 3, support=dist.constraints.boolean), "`candidates`"),
        (lambda: bk.herd(e, 3, candidates=[0, 0, 1], distinct=True), "`candidates` has 2"),
        (lambda: bk.quadrature(e, np.zeros(20_000)), "limited to"),
        (lambda: bk.mixture_preimage(e.under(bk.kernels.Laplace()), 1), "no closed form"),
        (lambda: bk.mixture_preimage(e, 4), "num_components"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(("placed", "distinct"), [(0, True), (0, False), (12, True)])
def test_the_dense_and_compiled_selections_agree(rng, placed, distinct):
    pool, kernel = rng.normal(size=(60, 2)), bk.kernels.Gaussian()
    dense, compiled = (
        selection.Pool(kernel, pool, dense_rows).select(
            kernel.gram(pool).mean(axis=1), 12, sweeps=2, start=np.arange(placed), distinct=distinct
        )
        for dense_rows in (60, 0)
    )
    assert dense.tolist() == compiled.tolist()


def test_a_mixture_in_too_many_columns_is_refused():
    with pytest.raises(ValueError, match="limited to 500 columns"):
        bk.mixture_preimage(bk.embed(np.eye(2, 501)), 1)
