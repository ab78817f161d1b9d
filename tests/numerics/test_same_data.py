"""However the same data is held, results are the same."""

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import bayeskme as bk
from tests.oracles import close

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
KINDS = {
    "spread": lambda rng, n: rng.integers(-500, 500, n),
    "tied": lambda rng, n: rng.integers(0, 3, n),
    "mostly zero": lambda rng, n: rng.integers(1, 90, n) * (rng.random(n) < 0.3),
    "constant": lambda rng, n: np.full(n, 7),
}


@st.composite
def samples(draw):
    """Two integer matrices of the same columns."""
    rng, n = np.random.default_rng(draw(st.integers(0, 999))), draw(st.sampled_from([8, 21]))
    kinds = ["spread", *draw(st.lists(st.sampled_from(list(KINDS)), max_size=3))]
    return np.split(np.column_stack([KINDS[kind](rng, 2 * n) for kind in kinds]), 2)


def results(x, y):
    test = bk.two_sample_test(x, y, num_permutations=19)
    return np.r_[bk.mmd_squared(x, y), bk.embed(x)(y), bk.hsic(x, y), test.statistic]


def columns(matrix):
    return {f"c{j}": column for j, column in enumerate(matrix.T)}


CONTAINERS = [
    np.ndarray.tolist,
    lambda m: m.astype(np.int16),
    lambda m: m.astype(np.float16),
    lambda m: np.asfortranarray(m, float),
    scipy.sparse.csr_array,
    columns,
    lambda m: pd.DataFrame(columns(m), dtype="Int64"),
    lambda m: pd.DataFrame(columns(m), dtype=object),
    lambda m: pl.DataFrame(columns(m)),
    lambda m: xr.DataArray(m, dims=("row", "column"), coords={"column": list(columns(m))}),
]


@seeded
@given(samples(), *[st.sampled_from(CONTAINERS)] * 2)
def test_the_container_does_not_matter(data, first, second):
    close(results(first(data[0]), second(data[1])), results(*data))


@seeded
@given(samples(), st.data())
def test_units_and_origins_do_not_matter(data, choose):
    def each(options):
        return np.array([choose.draw(st.sampled_from(options)) for _ in data[0].T])

    units, origins = each([1e-30, 1e-9, 1 / 16, 0.1, 2.54, 1e12]), each([0, -273.15, 2048, 1.7e6])
    close(results(*((m + origins) * units for m in data)), results(*data), 1e-5)


@seeded
@given(samples(), st.randoms(), st.sampled_from([dict, pd.DataFrame, pl.DataFrame]))
def test_column_order_and_the_spelling_of_categories_do_not_matter(data, random, container):
    def table(matrix, words):
        return columns(matrix) | {"kind": np.array(words)[matrix[:, 0] % 3]}

    def shuffled(table):
        return container(dict(random.sample(list(table.items()), len(table))))

    expected = results(*(table(m, ["a", "b", "c"]) for m in data))
    close(results(*(shuffled(table(m, ["z", "é", "3+"])) for m in data)), expected, 1e-6)
