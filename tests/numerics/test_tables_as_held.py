"""Columns that are not plain numbers: stray text, times, ordered categories and containers."""

import datetime
import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xarray as xr

import bayeskme as bk
from bayeskme.numerics.inputs import read, read_samples
from tests.oracles import close

N = 60
VALUES = np.random.default_rng(0).normal(size=N)
DAYS = pd.Series(pd.date_range("2021-03-01", periods=12)).repeat(5).reset_index(drop=True)
SIZES = pd.CategoricalDtype(["small", "medium", "large"], ordered=True)


def with_cell(values, cell):
    return [*map(str, values[:7]), cell, *map(str, values[8:])]


@pytest.mark.parametrize("container", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (with_cell(VALUES, "?"), r"'\?' in row 7"),
        (with_cell(VALUES.round(1), "<0.1"), "'<0.1' in row 7"),
        (with_cell(np.arange(N) % 2, " "), "' ' in row 7"),
        (with_cell(np.arange(N) % 20, "twelve"), "'twelve' in row 7"),
        (with_cell(VALUES.round(1), "1,234.5"), "numbers as text, such as '1,234.5' in row 7"),
        ([f"{v:.1f}".replace(".", ",") for v in VALUES], "numbers as text, such as '0,1'"),
        ([str(18 + i % 45) for i in range(N)], "numbers as text, such as '18' in row 0"),
        ([f"${v:.1f}" for v in abs(VALUES)], "numbers as text"),
        *[
            (DAYS.dt.strftime(form).tolist(), "dates or times as text, such as .* in row 0")
            for form in ("%F", "%d/%m/%Y", "%d.%m.%y", "%b %d, %Y", "%d-%b-%y", "%FT%TZ", "10:%d")
        ],
        ([f"P{i:03}" for i in range(N)], "'P000' in row 0.* id"),
    ],
)
def test_text_that_is_not_categories_is_refused_by_cell(container, column, message):
    with pytest.raises(ValueError, match=f"Column 'b' of `x`.*{message}.*pd.Categorical"):
        read(container({"a": VALUES, "b": column}), "x")


def test_stray_text_in_a_later_sample_or_an_outcome_is_named():
    with pytest.raises(ValueError, match=r"`y` holds numbers.*'\?' in row 7"):
        bk.two_sample_test(VALUES, [*VALUES[:7], "?", *VALUES[8:]])
    with pytest.raises(ValueError, match=r"`outcome`.*'n/a' in row 7"):
        bk.counterfactual(with_cell(VALUES, "n/a"), VALUES > 0, VALUES)


@pytest.mark.parametrize(
    "column",
    [
        ["1", "2", "3+"] * 20,
        ["0.5", "1.0", "placebo"] * 20,
        ["yes", "no", "?"] * 20,
        *[[form.format(i % 40) for i in range(N)] for form in ("{:05}", "{}", "19{:02}")],
        pd.Categorical(with_cell(np.arange(N) % 22, "X")),
        pl.Series([f"P{i}" for i in range(N)], dtype=pl.Categorical),
    ],
)
def test_honest_categories_stay(column):
    points, schema = read({"b": column}, "x")
    assert schema.decode(points)["b"].tolist() == list(column)
    read({"b": sorted(set(column))}, "z", schema)  # a query may list each once


def test_labels_may_be_any_text():
    ids = [f"P{i}" for i in range(N)]
    x, y = ({"v": values, "id": ids} for values in (VALUES, VALUES + 0.1))
    by_name = bk.two_sample_test(x, y, groups="id", num_permutations=99)
    assert by_name.p_value == 0.01  # only pairing shows so small a shift
    table = {"v": VALUES, "day": DAYS.dt.strftime("%F")}
    assert bk.two_sample_test(table, by="day", num_permutations=19).p_value > 0
    bags, labels = bk.learning.split_bags(pd.DataFrame(table), "day")
    assert len(bags) == 12 and labels[0] == "2021-03-01"
    close(bk.embed(ids, weights=VALUES).expect(lambda v: v[:, 0] == "P3"), VALUES[3])
    on_values = bk.kernels.Gaussian(1.0).on("v")
    close(
        bk.mmd_squared(x, y, kernel=on_values),
        bk.mmd_squared(x["v"], y["v"], kernel=on_values.kernel),
    )


def test_a_saved_index_is_not_data():
    frame = pd.DataFrame({"v": VALUES})
    for reader in (pd.read_csv, pl.read_csv):
        with pytest.raises(ValueError, match="saved index.*index_col=0"):
            read(reader(io.StringIO(frame.to_csv())), "x")
    for container in (pd.DataFrame, pl.DataFrame):
        assert read(container({"v": VALUES, "__index_level_0__": range(N)}), "x")[1].names == ("v",)


@pytest.mark.parametrize(
    ("column", "seconds"),
    [
        (pd.period_range("1970-01", periods=2, freq="M"), [0, 31 * 86_400]),
        (pd.Series(pd.period_range("1970-01-02", periods=2, freq="D")), [86_400, 172_800]),
        *[
            (container([datetime.time(0, 1), datetime.time(13, 0, 1)]), [60, 46_801])
            for container in (list, pd.Series, pl.Series)
        ],
    ],
)
def test_periods_and_times_of_day_become_seconds(column, seconds):
    close(read(column, "x")[0][:, 0], seconds)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_ordered_categories_count_as_their_ranks(library):
    ranks = np.arange(N) // 2
    levels = [f"grade {i * 7 % 30}" for i in range(30)]
    column = pd.Categorical.from_codes(ranks, levels, ordered=True)
    if library == "polars":
        column = pl.Series(list(column), dtype=pl.Enum(levels))
    y = ranks / 10 + VALUES
    close(bk.hsic(column, y), bk.hsic(ranks, y))
    tests = [bk.two_sample_test(c[: N - 10], c[10:], num_permutations=99) for c in (column, ranks)]
    close(tests[0].statistic, tests[1].statistic)
    close(
        bk.conditional(column, y).mean(levels[:3]), bk.conditional(ranks, y).mean([0, 1, 2]), 1e-5
    )
    slopes = [
        bk.iv_regression(y, y + VALUES[::-1], c).average_derivative() for c in (column, ranks)
    ]
    close(slopes[0].interval(), slopes[1].interval(), 1e-5)
    assert set(np.ravel(bk.herd(bk.embed(column), 3))) <= set(levels)


def test_an_order_is_shared_or_refused():
    x = pd.Series(["large", "small"], dtype=SIZES)
    (a, b), schema = read_samples({"x": x, "y": ["medium"]})
    assert (a.tolist(), b.tolist(), schema.ordered) == ([[2], [0]], [[1]], (0,))
    with pytest.raises(ValueError, match="'huge', which has no place in the order"):
        read(["huge"], "z", schema)
    assert read(bk.sample_rows({"size": x}), "at")[1].ordered == (0,)


def test_vectors_in_cells_sparse_matrices_and_labelled_arrays_are_tables():
    matrix = np.arange(6.0).reshape(3, 2)
    cells = [pl.DataFrame({"e": matrix}), pl.DataFrame({"e": matrix.tolist()})]
    for frame in [*cells, pd.DataFrame({"e": list(matrix)})]:
        points, schema = read(frame, "x")
        close(points, matrix, 0)
        assert schema.names == ("e[0]", "e[1]")
    for data in (scipy.sparse.csr_matrix(matrix), jnp.asarray(matrix, jnp.bfloat16)):
        close(read(data, "x")[0], matrix, 0)
    labelled = xr.DataArray(matrix, dims=("row", "column"), coords={"column": ["a", "b"]})
    close(read_samples({"x": labelled, "y": labelled[:, ::-1]})[0][1], matrix, 0)
    with pytest.raises(ValueError, match="sparse.*toarray"):
        read(scipy.sparse.coo_array((10**5, 10**5)), "x")


ANSWERS = ["yes", "no", "yes", "yes"]
MIXED = {"answer": ANSWERS, "mass": [1.0, 2, 3, 4]}
SIZED = pd.Series(["small", "medium", "large", "large"], dtype=SIZES)


@pytest.mark.parametrize(
    ("data", "f", "value"),
    [
        (ANSWERS, lambda v: v[:, 0] == "yes", 0.75),
        (ANSWERS, lambda v: v != "yes", 0.25),
        (ANSWERS, lambda v: np.isin(v[:, 0], ["no", "maybe"]), 0.25),
        (ANSWERS, lambda v: [row[0] == "yes" for row in v], 0.75),
        (MIXED, lambda v: v.T[0] == "yes", 0.75),
        (MIXED, lambda v: (v["answer"] == "yes") * jnp.square(v[:, 1]), 6.5),
        (MIXED, lambda v: np.log(v[:, 1:]).sum(axis=1), np.log(24) / 4),
        (pd.Categorical([10, 20, 20, 50]), lambda v: v[:, 0], 25),
        (SIZED, lambda v: v[:, 0] >= "medium", 0.75),
        (DAYS, lambda v: v[:, 0] == DAYS[0], 1 / 12),
        (DAYS.dt.to_period("D"), lambda v: v > pd.Period("2021-03-09"), 0.25),
        ({"day": DAYS}, lambda v: jnp.asarray(v["day"] - v["day"].min()) / 86_400, 5.5),
    ],
)
def test_functions_of_the_rows_see_labels(data, f, value):
    close(np.ravel(bk.embed(data).expect(f)), [value])


@pytest.mark.parametrize(
    ("data", "f"),
    [(ANSWERS, lambda v: v), (MIXED, lambda v: v[:, 0] == 1), (SIZED, lambda v: v >= "medium")],
)
def test_functions_that_mistake_labels_are_refused(data, f):
    with pytest.raises(TypeError, match="hold labels"):
        bk.embed(data).expect(f)


def test_traced_rows_give_their_numbers_and_refuse_their_text():
    embedding = bk.embed(MIXED)
    close(jax.jit(lambda e: e.expect(lambda v: v[:, 1]))(embedding), 2.5)
    with pytest.raises(TypeError, match="cannot hold text"):
        jax.jit(lambda e: e.expect(lambda v: (v[:, 0] == "yes") * v[:, 1]))(embedding)
