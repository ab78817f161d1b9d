import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from bayeskme.numerics.inputs import read, same_rows

COLUMN = pd.Series([3.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("other", "remedy"),
    [
        (COLUMN.sort_values(), r"b\.loc\[a\.index\]"),
        (COLUMN.sort_values().to_frame(), r"\.loc"),
        ({"b": COLUMN.sort_values()}, r"b\['b'\]\.loc"),
        (xr.DataArray(COLUMN.sort_values()), r"\.loc"),
        (COLUMN.set_axis([0, 2, 5]), "join"),
        (COLUMN.set_axis(list("abc")), "join"),
        (COLUMN.set_axis([0, 0, 1]), "one table"),
    ],
)
def test_other_labels_are_refused_with_both_remedies(other, remedy):
    with pytest.raises(ValueError, match=f"different indexes.*by label.*{remedy}.*by position"):
        same_rows(a=COLUMN, unlabelled=[1, 2, 3], b=other)


def test_equal_or_absent_labels_pass():
    same_rows(a=COLUMN, b=COLUMN.set_axis([0.0, 1.0, 2.0]), c=xr.DataArray(COLUMN))
    repeated = COLUMN.set_axis([7, 7, np.nan])
    unlabelled = {"c": pl.Series([1, 2, 3]), "d": xr.DataArray([1, 2, 3]), "e": None, "f": "x"}
    same_rows(a=repeated, b=repeated.copy(), shorter=COLUMN[:2], **unlabelled)


def test_a_dict_of_series_is_checked_when_read():
    with pytest.raises(ValueError, match=r"`x\['b'\]` and `x\['a'\]` have different indexes"):
        read({"a": COLUMN, "b": COLUMN.sort_values()}, "x")
