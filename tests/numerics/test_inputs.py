import datetime

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bayeskme.numerics.inputs import read, read_groups, read_samples
from tests.oracles import close


@given(arrays(int, st.tuples(st.integers(1, 5), st.integers(1, 3)), elements=st.integers(-99, 99)))
def test_every_container_gives_the_same_matrix(matrix):
    columns = {f"c{j}": column for j, column in enumerate(matrix.T)}
    frame = pd.DataFrame(columns)
    typed = [frame.astype(dtype) for dtype in ("int8", "Int64", "Float32", object)]
    lazy = pl.LazyFrame(columns)
    for data in [matrix, matrix.tolist(), columns, frame, lazy, lazy.collect(), *typed]:
        points, _ = read(data, "x")
        assert points.dtype == np.float64
        close(points, matrix, 0)


@pytest.mark.parametrize(
    "data",
    [
        (1, 0, 1),
        [True, False, True],
        jnp.array([1, 0, 1]),
        pd.Series([True, False, True], dtype="boolean"),
        pd.Series([1, 0, 1], index=[7, 3, 5], dtype="UInt8"),
        pl.Series([True, False, True]),
        pl.Series([1, 0, 1]).cast(pl.Decimal(5, 2)),
    ],
)
def test_a_vector_is_scalars(data):
    close(read(data, "x")[0], [[1], [0], [1]], 0)


@given(*[st.lists(st.sampled_from(["a", "b", "nan", "3+", ""]), min_size=1, max_size=5)] * 2)
def test_categories_share_codes_across_samples(first, second):
    for x, y in [
        (first, np.array(second)),
        (pd.Series(first, dtype="category"), pd.Series(second, dtype="string")),
        (pl.Series(first, dtype=pl.Categorical), pd.Categorical(second)),
    ]:
        matrices, schema = read_samples({"x": x, "y": y})
        assert [schema.decode(m)[0].tolist() for m in matrices] == [first, second]


def test_mixed_rows_keep_their_numbers():
    points, schema = read([[1.5, "b"], [2, "a"]], "x")
    close(points, [[1.5, 1], [2, 0]])
    assert schema.levels == (None, ("a", "b"))


DAYS = [datetime.datetime(1970, 1, 2), datetime.datetime(1970, 1, 3)]


@pytest.mark.parametrize(
    "data",
    [
        DAYS,
        [day.date() for day in DAYS],
        np.array(DAYS, dtype="datetime64[D]"),
        pd.Series(DAYS),
        pd.DatetimeIndex(DAYS),
        pd.Series(DAYS).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        pl.Series(DAYS).dt.date(),
        pd.Series(pd.to_timedelta([1, 2], unit="D")),
        [datetime.timedelta(1), datetime.timedelta(2)],
    ],
)
def test_times_become_seconds(data):
    close(read(data, "x")[0], [[86_400], [172_800]])


@pytest.mark.parametrize(
    "column",
    [
        [1, None],
        [1, pd.NA],
        [1, -np.inf],
        ["a", None],
        ["a", np.nan],
        np.ma.array([1, 2], mask=[0, 1]),
        *[pd.Series([1, None], dtype=t) for t in ("Int64", "Float64", "boolean", "category")],
        *[pd.Series(["a", None], dtype=t) for t in ("string", "category", object)],
        pd.Series([DAYS[0], pd.NaT]),
        *[pl.Series([value, None]) for value in (1, "a", True, DAYS[0])],
    ],
)
def test_missing_values_are_refused(column):
    with pytest.raises(ValueError, match=r"`x` has missing.* 1 row\(s\) of column 'b'"):
        read({"a": [0, 1], "b": column}, "x")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "'a'"),
        (pd.DataFrame({"a": []}), "empty"),
        ({}, "empty"),
        ([[1, 2], [3]], "different lengths"),
        ({"a": [1, 2], "b": [1]}, "1 rows"),
        (np.ones((2, 2, 2)), "reshape"),
        ([1j], "complex"),
        (pd.DataFrame({"a": [1j]}), "complex"),
        (pd.DataFrame({"a": [[1], [2, 3]]}), "lists of different lengths"),
        ("data.csv", "not str"),
        (None, "not NoneType"),
    ],
)
def test_bad_tables_are_refused_by_name(data, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s)`sample.*{message}"):
        read(data, "sample")


def test_numbers_and_text_do_not_mix():
    with pytest.raises(TypeError, match="`y`"):
        read_samples({"x": [1, 2], "y": ["a", "b"]})


def test_data_is_copied():
    x = np.ones((2, 1))
    assert not np.shares_memory(read(x, "x")[0], x)


def test_groups_keep_long_identifiers_apart():
    first, second = read_groups({"a": ([2**60, 2**60 + 1], 2), "b": ([2**60 + 1], 1)})
    assert first.tolist() == [0, 1] and second.tolist() == [1]
