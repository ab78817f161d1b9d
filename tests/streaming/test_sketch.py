import pickle
import tracemalloc
from functools import reduce
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import bayeskme as bk
from tests.oracles import close

KERNEL = bk.kernels.Gaussian(1.0)


def frame(rng, n):
    mass = np.sort(rng.gamma(3, 1000, n))
    site = np.where(mass > 6000, "late", rng.choice(["north", "south"], n))
    return pd.DataFrame({"mass": mass, "site": site})


@given(st.lists(st.integers(0, 300), max_size=6))
def test_any_split_gives_the_posterior_of_all_rows(cuts):
    rng = np.random.default_rng(0)
    x, z = rng.gamma(2, size=(300, 2)) + 1e6, rng.normal(2, 2, (9, 2)) + 1e6
    parts = np.split(x, sorted(cuts))
    streamed = bk.sketch(iter(parts), z, kernel=KERNEL)
    merged = reduce(bk.Sketch.merge, [bk.sketch(p, z, kernel=KERNEL) for p in parts[::-1]])
    whole = bk.posterior(x, kernel=KERNEL, strength=0)
    for sketch in (streamed, merged):
        for method in ("mean", "variance", "covariance", "interval", "band"):
            found, expected = (getattr(post, method)(z[::-2]) for post in (sketch, whole))
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12)
        np.testing.assert_allclose(sketch.embedding(x[:5]), whole.mean(x[:5]))


def test_frames_with_late_categories_other_orders_and_dask(rng):
    table = frame(rng, 3000)
    at = table[:2000:100]
    parts = [table[:1000], table[:0], table[1000:2000][["site", "mass"]], table[2000:]]
    parts[3] = pl.DataFrame(parts[3].to_dict("list"))
    sketches = [dask.delayed(bk.sketch)(part, at) for part in parts]
    total = pickle.loads(pickle.dumps(reduce(lambda a, b: a.merge(b), sketches).compute()))
    whole = bk.embed(table, kernel=total.kernel)
    assert total.num_rows == 3000
    np.testing.assert_allclose(total.mean(at), whole(at))
    np.testing.assert_allclose(bk.sketch(iter(parts), at).mean(at), whole(at))
    np.testing.assert_allclose(total.embedding(table[-3:]), whole(table[-3:]), atol=0.01)
    assert total.plot().get_ylabel() == "embedding"
    assert total.to_arviz(at, 10).posterior["embedding"].shape == (1, 10, 20)


def test_the_embedding_beats_a_sample_and_misses_no_mass_in_sorted_rows(rng):
    x = np.sort(rng.normal(0, 3, 20_000))
    z, batches = np.linspace(-8, 8, 50), np.split(x, 10)
    exact = bk.embed(x, kernel=KERNEL)(z)
    spread = bk.sketch(batches, bk.sample_rows(batches, 64), kernel=KERNEL)
    sampling_error = KERNEL.gram(z, x).std(axis=1) / 2048**0.5
    assert np.linalg.norm(spread.embedding(z) - exact) < 0.1 * np.linalg.norm(sampling_error)
    one_end = reduce(bk.Sketch.merge, [bk.sketch(b, x[:20], kernel=KERNEL) for b in batches])
    assert (np.abs(one_end.embedding(z) - exact) < 4 * sampling_error).all()


def test_sampled_rows_are_uniform_and_ignore_the_batch_size(rng):
    x = np.arange(4000.0)
    sample = bk.sample_rows(np.split(x, 8), 400)
    np.testing.assert_array_equal(sample, bk.sample_rows(iter(np.split(x, 5)), 400))
    assert len(np.unique(sample)) == 400
    assert abs(sample.mean() - x.mean()) < 4 * x.std() / 20
    assert set(bk.sample_rows(frame(rng, 500))["site"]) == {"north", "south", "late"}


def test_memory_does_not_grow_with_the_batches(rng):
    def peak(batches):
        tracemalloc.start()
        bk.sketch((rng.normal(size=(3000, 4)) for _ in range(batches)), np.eye(4))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(100) < 1.5 * peak(5)


def two_sample(rng, shift):
    x, y = rng.lognormal(size=(300, 2)), rng.lognormal(shift, size=(1500, 2))
    return bk.sketch(x, x[:30]).two_sample_test(bk.sketch(y, x[:30]), num_draws=199)


def independence(rng, shift):
    x = rng.normal(size=(600, 2))
    x[:, 1] *= 1 + 2 * shift * np.abs(x[:, 0])
    return bk.dependence_sketch(x, x[:20], x=0, y=1).independence_test(num_draws=199)


@pytest.mark.parametrize("test", [two_sample, independence])
def test_level_and_power(rng, test):
    rejections = sum(test(rng, 0).p_value <= 0.05 for _ in range(200))
    assert binom.ppf(0.001, 200, 0.05) <= rejections <= binom.ppf(0.999, 200, 0.05)
    assert sum(test(rng, 0.3).p_value <= 0.05 for _ in range(10)) >= 9


def test_points_from_the_data_fake_no_finding_in_many_columns(rng):
    p_values = []
    for _ in range(20):
        x, y = rng.normal(size=(200, 120)), rng.normal(size=(2000, 120))
        halves = {"x": list(range(60)), "y": list(range(60, 120))}
        dependence = bk.dependence_sketch(x, x[:60], **halves).independence_test(num_draws=99)
        difference = bk.sketch(x, x[:60]).two_sample_test(bk.sketch(y, x[:60]), num_draws=99)
        p_values.append([dependence.p_value, difference.p_value])
    assert (np.sum(np.array(p_values) <= 0.05, axis=0) <= binom.ppf(0.999, 20, 0.05)).all()


def test_tests_ignore_units_and_how_the_rows_were_split(rng):
    table = frame(rng, 900).sample(frac=1, random_state=0).assign(age=rng.normal(size=900))
    results = []
    for rows, cut in ((table, 900), (table.assign(mass=table.mass / 1000), 250)):
        a, b = (
            bk.dependence_sketch(part, rows[:30], x=["mass", "site"], y="age")
            for part in (rows[:cut], rows[cut:])
        )
        first, second = (bk.sketch(part, rows[:30]) for part in (rows[:400], rows[400:]))
        results.append([a.merge(b).independence_test(), first.two_sample_test(second)])
    for one, other in zip(*results, strict=True):
        assert one.statistic == pytest.approx(other.statistic, rel=1e-4)


def test_constant_data_shows_no_difference():
    ones = bk.sketch(np.ones((300, 2)), np.eye(2))
    assert ones.two_sample_test(ones).p_value == 1
    assert ones.two_sample_test(bk.sketch(np.eye(2)[[0] * 300], np.eye(2))).p_value < 0.01


def test_bad_input_is_named(rng):
    x, z = rng.normal(size=(50, 2)), np.eye(2)
    good = bk.sketch(x, z)
    cases = {
        "use `bk.sketch`": lambda: bk.embed(iter([x])),
        r"`batches\[1\]` has missing": lambda: bk.sketch([x, x * np.nan], z),
        r"`batches\[1\]` has shape": lambda: bk.sketch([x, x[:, 0]], z),
        "is a float, but a batch": lambda: bk.sketch([1.0, 2.0], [0, 1]),
        "not among the sketch's points": lambda: good.mean(x),
        "different points": lambda: good.merge(bk.sketch(x, 2 * z)),
        "different kernel": lambda: good.merge(bk.sketch(x, z, kernel=KERNEL)),
        "vary in the batches": lambda: bk.sketch(x, [[0, 0], [1, 0]]),
        "empty after its first pass": lambda: bk.sketch(iter([]), z).mean(z),
        "at least 200": lambda: good.two_sample_test(good),
        "limited to 2,000": lambda: bk.sketch(x, np.ones((2001, 2))),
        "`y` reads column 'age'": lambda: bk.dependence_sketch(x, z, x=0, y="age"),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_sketch_pickled_by_version_0_2_opens():
    stored = pickle.loads((Path(__file__).parent / "data" / "sketch_0.2.0.pkl").read_bytes())
    x = np.linspace(0, 1, 9)
    fresh = bk.sketch(x, x[:3])
    close(stored.interval(x[:3]), fresh.interval(x[:3]))
    assert stored.merge(fresh).num_rows == 18
