"""Finite sets of functions of a table's rows."""

from typing import NamedTuple

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.dot import Linear
from bayeskme.numerics.gram import MAX_ENTRIES
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.randomness import subset
from bayeskme.regression.features import Nystrom, principal_features

_MAX_COLUMNS = 5000  # once categories are indicators; the cost is cubic in them


class Table(NamedTuple):
    rows: np.ndarray
    schema: Schema


class Trend(NamedTuple):
    """Centred and scaled columns, with an indicator for each category."""

    schema: Schema
    centre: np.ndarray
    scale: np.ndarray

    @staticmethod
    def of(table: Table, standardized: bool = True) -> "Trend":
        _check_width(table)
        columns = Trend(table.schema, np.zeros(1), np.ones(1))(table.rows)
        scale = np.where(
            np.ptp(columns, axis=0) > 0, columns.std(axis=0) if standardized else 1, np.inf
        )
        return Trend(table.schema, columns.mean(axis=0), scale)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        columns = [
            column[:, None] if levels is None else column[:, None] == np.arange(len(levels))
            for column, levels in zip(rows.T, self.schema.levels, strict=True)
        ]
        return (np.hstack(columns) - self.centre) / self.scale


def _check_width(table: Table) -> None:
    widths = [len(levels or (0,)) for levels in table.schema.levels]
    limit = min(_MAX_COLUMNS, MAX_ENTRIES // len(table.rows))
    if sum(widths) > limit:
        raise ValueError(
            f"These columns make {sum(widths):,} numbers per row, one for each category, over the "
            f"limit of {limit:,} for {len(table.rows):,} rows. The widest is "
            f"{table.schema.labels[np.argmax(widths)]!r}: merge its categories or, if it names "
            "clusters, pass it as `groups`."
        )


def kernel_basis(kernel: Kernel, rows: np.ndarray, max_rank: int) -> Nystrom:
    """Functions that span the kernel's at these rows."""
    return Nystrom.among(kernel, rows[subset(len(rows), 4000)], max_rank)


def features(kernel: Kernel, table: Table, max_rank: int) -> np.ndarray:
    """The kernel's features at the rows. The linear kernel's are the columns themselves."""
    if isinstance(kernel, Linear):
        return Trend.of(table, standardized=False)(table.rows)
    return kernel_basis(kernel, table.rows, max_rank)(table.rows)


def control_span(controls: Table | None, rows: int, flexible: bool) -> np.ndarray:
    """Orthonormal columns: a constant, the controls and, if flexible, smooth functions of them."""
    span = np.full((rows, 1), rows**-0.5)
    if controls is None:
        return span
    span = np.hstack([span, directions(Trend.of(controls)(controls.rows), span)[0]])
    if flexible:
        kernel = choose_kernel(None, [controls.rows], controls.schema)
        curved = principal_features(kernel, controls.rows, int(np.clip(rows // 25, 1, 60)), 256)
        span = np.hstack([span, directions(curved, span, 1e-6)[0]])
    return span


def directions(
    columns: np.ndarray, span: np.ndarray, floor: float = 1e-12
) -> tuple[np.ndarray, np.ndarray]:
    """The orthonormal directions of the columns outside the span, and their squared lengths."""
    scale = np.sqrt(np.einsum("ij,ij->j", columns, columns)) + 1e-150
    rest = columns - span @ (span.T @ columns)
    # Judge what is left on each column's own scale, so that units cannot hide a direction.
    values, vectors = np.linalg.eigh(rest.T @ rest / np.outer(scale, scale))
    kept = values > floor
    roots = np.sqrt(values[kept])
    rotation, lengths, _ = np.linalg.svd((vectors[:, kept] * roots).T * scale, full_matrices=False)
    return rest @ (vectors[:, kept] / roots / scale[:, None] @ rotation), lengths**2
