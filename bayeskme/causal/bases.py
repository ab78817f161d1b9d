"""Functions of a table's rows, and spans: matrices whose columns are orthonormal functions."""

from typing import NamedTuple

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.dot import Linear
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.randomness import subset
from bayeskme.regression.features import Nystrom, Trend, principal_features

_CANDIDATE_ROWS = 4000  # among which a basis takes its landmarks
_ROWS_PER_CURVE, _MAX_CURVES = 25, 60  # in the controls; each costs a degree of freedom
_CURVE_LANDMARKS = 256


class Table(NamedTuple):
    rows: np.ndarray
    schema: Schema

    def columns(self, scaled: bool = True) -> np.ndarray:
        """Centred, with an indicator for each category, and with variance 1 if `scaled`."""
        return Trend.of(*self, scaled=scaled)(self.rows)


def kernel_basis(kernel: Kernel, rows: np.ndarray, max_rank: int) -> Nystrom:
    """Functions that span the kernel's at these rows."""
    return Nystrom.among(kernel, rows[subset(len(rows), _CANDIDATE_ROWS)], max_rank)


def features(kernel: Kernel, table: Table, max_rank: int) -> np.ndarray:
    """The kernel's features at the rows. The linear kernel's are the columns themselves."""
    if isinstance(kernel, Linear):
        return table.columns(scaled=False)
    return kernel_basis(kernel, table.rows, max_rank)(table.rows)


def control_span(controls: Table | None, rows: int, flexible: bool) -> np.ndarray:
    """Orthonormal columns: a constant, the controls and, if flexible, smooth functions of them."""
    if controls is None:
        return constant_span(rows)
    span = extended(constant_span(rows), controls.columns())
    if not flexible:
        return span
    kernel = choose_kernel(None, [controls.rows], controls.schema)
    size = int(np.clip(rows // _ROWS_PER_CURVE, 1, _MAX_CURVES))
    return extended(span, principal_features(kernel, controls.rows, size, _CURVE_LANDMARKS), 1e-6)


def constant_span(rows: int) -> np.ndarray:
    return np.full((rows, 1), rows**-0.5)


def outside(span: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The values less their projection on the span's orthonormal columns."""
    return values - span @ (span.T @ values)


def extended(span: np.ndarray, columns: np.ndarray, floor: float = 1e-12) -> np.ndarray:
    """The span, then the `directions` that the columns add to it."""
    return np.hstack([span, directions(columns, span, floor)[0]])


def directions(
    columns: np.ndarray, span: np.ndarray, floor: float = 1e-12
) -> tuple[np.ndarray, np.ndarray]:
    """The orthonormal directions of the columns outside the span, and their squared lengths."""
    scale = np.sqrt(np.einsum("ij,ij->j", columns, columns)) + 1e-150
    rest = outside(span, columns)
    # Judge what is left on each column's own scale, so that units cannot hide a direction.
    values, vectors = np.linalg.eigh(rest.T @ rest / np.outer(scale, scale))
    kept = values > floor
    roots = np.sqrt(values[kept])
    rotation, lengths, _ = np.linalg.svd((vectors[:, kept] * roots).T * scale, full_matrices=False)
    return rest @ (vectors[:, kept] / roots / scale[:, None] @ rotation), lengths**2
