import itertools

import jax
import numpy as np
import pytest
from scipy.signal import lfilter

import bayeskme as bk
from bayeskme.discrepancy import independence, permuted
from tests.oracles import assert_level, assert_rate_at_least, close, gaussian, holds

K = bk.kernels.Gaussian()


def biased(x, y):
    centring = np.eye(len(x)) - 1 / len(x)
    return np.trace(centring @ gaussian(x) @ centring @ gaussian(y)) / len(x) ** 2


def unbiased(x, y):
    a, b = gaussian(x), gaussian(y)
    tuples = itertools.permutations(range(len(x)), 4)
    return np.mean([a[i, j] * (b[i, j] + b[q, r] - 2 * b[i, q]) for i, j, q, r in tuples])


@pytest.mark.parametrize("slow", [biased, unbiased])
def test_hsic_matches_the_definition(rng, slow):
    x, y = rng.normal(size=(6, 2)), rng.normal(size=6)
    options = {"kernel": K, "unbiased": slow is unbiased}
    close(bk.hsic(x, y, **options), slow(x, y))
    normalized = slow(x, y) / np.sqrt(slow(x, x) * slow(y, y))
    close(bk.hsic(x, y, normalized=True, **options), normalized)


def test_linear_hsic_is_the_squared_correlation_far_from_the_origin(rng):
    x, y = rng.normal(size=(2, 30))
    options = {"kernel": bk.kernels.Linear(), "unbiased": False, "normalized": True}
    close(bk.hsic(x + 1e3, y, **options), np.corrcoef(x, y)[0, 1] ** 2, 1e-6)


def test_tracing(rng, quick_compile):
    x, y = rng.normal(size=(2, 6))
    slope = jax.jit(jax.grad(lambda s: bk.hsic(s * x, y, kernel=K)))(1.0)
    close(slope, (unbiased(1.001 * x, y) - unbiased(0.999 * x, y)) / 0.002, 1e-5)
    p_value = jax.jit(lambda x: bk.independence_test(x, y, kernel=K).p_value)
    close(p_value(x), bk.independence_test(x, y, kernel=K).p_value, 0.01)
    assert np.isnan(p_value(np.r_[np.nan, x[1:]]))


@pytest.mark.parametrize("size", [1, 2])
def test_against_enumeration(rng, size):
    x, y = rng.normal(size=(2, 4, size)) * 2
    statistics = [biased(x.ravel(), y[list(p)].ravel()) for p in itertools.permutations(range(4))]
    result = bk.independence_test(x.ravel(), y.ravel(), kernel=K, groups=np.arange(4).repeat(size))
    close(result.statistic, statistics[0], 1e-6)
    close(np.sort(result.null), np.sort(statistics[1:]), 1e-6)
    close(result.p_value, np.mean(np.array(statistics) >= statistics[0]))


@pytest.mark.parametrize("kernel", [None, K])
@pytest.mark.parametrize("n", [30, 100])
def test_p_values_at_the_edges(rng, kernel, n):
    def p_value(x, y):
        return bk.independence_test(x, y, kernel=kernel, num_permutations=199).p_value

    x = rng.normal(size=n)
    assert p_value(np.r_[1e12, x[1:]], x**2) == 0.005
    assert p_value(x, np.ones(n)) == p_value(np.ones(n), np.ones(n)) == 1
    assert p_value(np.arange(n) % 2, np.arange(n) == 0) == 1  # every permutation ties


def test_order_units_and_categories(rng):
    x, y = rng.normal(size=(2, 5))
    first = bk.independence_test(x, y)
    second = bk.independence_test(np.c_[1e6 * x[::-1], np.ones(5)], y[::-1] - 99)
    close([first.p_value, first.hsic], [second.p_value, second.hsic], 1e-6)
    close(first.hsic, bk.hsic(x, y))
    x = rng.normal(size=40)
    assert bk.independence_test(np.where(x > 0, "a", "b"), x, num_permutations=99).p_value == 0.01


def test_within_groups_sees_through_simpsons_paradox(rng):
    site = np.arange(48) % 2
    options = {"groups": site, "within_groups": True, "num_permutations": 99}
    x, noise = rng.normal(0, 0.3, (2, 48))
    for kernel in (None, K):
        result = bk.independence_test(site + x, site - x + noise / 2, kernel=kernel, **options)
        assert result.p_value == 0.01
    nulls = rng.normal(site, 0.3, (50, 2, 48))
    assert_level([bk.independence_test(*pair, kernel=K, **options).p_value for pair in nulls])


@pytest.mark.parametrize("columns", [1, 10])
def test_unequal_groups_keep_the_level(rng, columns):
    unit = np.repeat(np.arange(15), 1 + np.arange(15) % 4)
    pairs = rng.normal(rng.normal(size=(40, 2, 15, columns))[:, :, unit], 0.2)
    options = {"kernel": K, "groups": unit, "num_permutations": 99}
    results = [bk.independence_test(x, y, **options) for x, y in pairs]
    assert_level([result.p_value for result in results])
    assert_rate_at_least([holds(result.interval(), 0) for result in results], 0.95)
    x = pairs[0, 0, :, 0]
    assert bk.independence_test(x, x, **options).p_value <= 0.02


def test_flipped_groups_are_centred_on_the_other_groups(rng):
    unit = np.repeat(np.arange(4), [1, 1, 2, 4])
    x, y, apart = *rng.normal(0, 3, (2, 8)), unit[:, None] != unit

    def centred(gram):
        design = sum(np.eye(8)[side] for side in apart.nonzero())
        return gram[apart] - design @ np.linalg.lstsq(design, gram[apart])[0]

    statistic = np.mean(centred(gaussian(x)) * centred(gaussian(y)))
    close(bk.independence_test(x, y, kernel=K, groups=unit).statistic, statistic, 1e-6)


def test_blocks_of_time_allow_for_what_neighbours_share(rng):
    def p_value(link):
        x, y = lfilter([1], [1, -0.8], rng.normal(size=(2, 125, 10)), axis=1)
        return bk.independence_test(x, y + link * x, groups=15, num_permutations=39).p_value

    assert_level([p_value(0) for _ in range(20)])
    assert p_value(2) == 0.025


def test_many_small_strata_are_flipped(rng, monkeypatch):
    for name in ("_DIRECT_ROWS", "_UNBATCHED_ROWS"):
        monkeypatch.setattr(permuted, name, 0)
    pair = np.arange(60) // 2
    options = {"kernel": K, "groups": pair, "within_groups": True, "num_permutations": 99}
    nulls = rng.normal(rng.normal(size=(30, 1, 30))[..., pair], 0.3, (30, 2, 60))
    assert_level([bk.independence_test(x, y, **options).p_value for x, y in nulls])
    result = bk.independence_test(nulls[0, 0], nulls[0, 0], **options)
    assert result.p_value == 0.01 and "sign flips" in result.resampling


def test_hsic_refuses_too_many_pairs():
    with pytest.raises(ValueError, match=r"limited to 500,000.*independence_test"):
        bk.hsic(*np.zeros((2, 500_001)))


@pytest.mark.parametrize("rho", [0, 0.8])
@pytest.mark.parametrize("large", [False, True])
def test_level_power_and_coverage(rng, monkeypatch, rho, large):
    if large:
        monkeypatch.setattr(permuted, "_DIRECT_ROWS", 0)
        for name, value in {"_EFFECT_ROWS": 0, "_PART_ROWS": 40}.items():
            monkeypatch.setattr(independence, name, value)
    covariance = np.array([[1, rho], [rho, 1]])
    pairs = rng.multivariate_normal([0, 0], covariance, (50, 75))
    results = [bk.independence_test(*p.T, kernel=K, num_permutations=39) for p in pairs]
    assert ("batches" in results[0].resampling) == large
    assert_rate_at_least([(r.p_value <= 0.05) == (rho > 0) for r in results], 0.95)
    terms = np.eye(2) + np.array([2 * covariance, 2 * np.eye(2), covariance + np.eye(2)])
    truth = np.linalg.det(terms) ** -0.5 @ [1, 1, -2]
    assert_rate_at_least([holds(r.interval(), truth) for r in results], 0.95)
    assert_rate_at_least([holds(r.interval(), 0) == (rho == 0) for r in results], 0.9)


def test_hsic_from_four_blocks_is_unbiased(rng):
    covariance = np.array([[1, 0.8], [0.8, 1]])
    terms = np.eye(2) + np.array([2 * covariance, 2 * np.eye(2), covariance + np.eye(2)])
    truth = np.linalg.det(terms) ** -0.5 @ [1, 1, -2]
    pairs = rng.multivariate_normal([0, 0], covariance, (40, 60))
    results = [bk.independence_test(*pair.T, kernel=K, groups=15) for pair in pairs]
    estimates = np.array([result.hsic for result in results])
    assert abs(estimates.mean() - truth) < 3 * estimates.std() / len(pairs) ** 0.5
    assert_rate_at_least([holds(result.interval(), truth) for result in results], 0.95)


def test_blocks_shorter_than_the_memory_are_not_reliable(rng):
    x, y = lfilter([1], [1, -0.97], rng.normal(size=(2, 300)))
    assert not bk.independence_test(x, y, groups=3, num_permutations=19).reliable


def test_copies_among_counts_count_once(rng):
    x, y, taken = rng.poisson(2, (15, 10)), rng.poisson(2, 15), np.arange(18) % 15
    assert bk.independence_test(x[taken], y[taken]).p_value == bk.independence_test(x, y).p_value


def test_one_rare_event_does_not_prove_independence(rng):
    assert bk.independence_test(rng.normal(size=30), np.arange(30) == 0).interval()[1] > 1e-4
