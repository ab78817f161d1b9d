"""Reading persistence diagrams in the forms that ripser and GUDHI return."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayeskme.numerics import checks

_FORMS = "an (n, 2) array of births and deaths, ripser's list of those, or GUDHI's list of pairs"


def read_diagrams(diagrams: Any, dimension: int, name: str = "diagrams") -> list[np.ndarray]:
    """Each diagram's finite bars of positive length in one homology dimension, as `(n, 2)`."""
    checks.require_concrete(diagrams, what="A scikit-learn estimator")
    checks.count(dimension, "dimension", minimum=0)
    if not _is_sequence(diagrams) or hasattr(diagrams, "columns"):
        raise TypeError(f"`{name}` must be a list of diagrams, not {type(diagrams).__name__}.")
    if not len(diagrams):
        raise ValueError(f"`{name}` is empty. Give at least one diagram.")
    return [
        _finite_bars(_select(diagram, dimension, f"{name}[{i}]"), f"{name}[{i}]")
        for i, diagram in enumerate(diagrams)
    ]


def _is_sequence(value: Any) -> bool:
    scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not scalar


def _select(diagram: Any, dimension: int, name: str) -> Any:
    """The bars of one dimension. A plain table of bars is taken to be of that dimension."""
    if isinstance(diagram, Mapping) and "dgms" in diagram:
        diagram = diagram["dgms"]
    if not _is_sequence(diagram):
        raise TypeError(f"`{name}` must be {_FORMS}, not {type(diagram).__name__}.")
    if hasattr(diagram, "columns") or not len(diagram):
        return diagram
    if all(map(_is_gudhi_pair, diagram)):
        return [bar for own, bar in diagram if own == dimension]
    if not all(_is_sequence(bars) and all(map(_is_sequence, bars)) for bars in diagram):
        return diagram
    if dimension >= len(diagram):
        raise ValueError(
            f"`{name}` stops at homology dimension {len(diagram) - 1}, but `dimension` is "
            f"{dimension}. Lower `dimension`, or raise ripser's `maxdim`."
        )
    return diagram[dimension]


def _is_gudhi_pair(item: Any) -> bool:
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    return isinstance(item[0], numbers.Real) and _is_sequence(item[1])


def _finite_bars(table: Any, name: str) -> np.ndarray:
    if hasattr(table, "columns") and hasattr(table, "isna"):  # pd.NA cannot become a float
        table = table.to_numpy(na_value=np.nan, dtype=object)
    try:
        bars = np.array(table, dtype=float) if len(table) else np.empty((0, 2))
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be {_FORMS}.") from None
    if bars.shape[1:] != (2,):
        raise ValueError(
            f"`{name}` has shape {bars.shape}, but must be {_FORMS}. Put a lone diagram in a list."
        )
    if np.isnan(bars).any():
        raise ValueError(f"`{name}` has missing values. Write inf for a bar that never dies.")
    bars = bars[np.isfinite(bars).all(axis=1)]
    if (bars[:, 1] < bars[:, 0]).any():
        raise ValueError(
            f"`{name}` has a death before its birth. Give (birth, death), and negate both for a "
            "superlevel filtration."
        )
    bars = bars[bars[:, 1] > bars[:, 0]]
    return bars[np.lexsort(bars.T)]
