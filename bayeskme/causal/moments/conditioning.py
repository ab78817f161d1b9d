"""The variables that a restriction conditions on, their kernel features, and the units."""

from typing import Any, NamedTuple

import numpy as np

from bayeskme.causal.bases import Table, constant_span, extended
from bayeskme.causal.units import read_several_units
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.dot import Linear
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import read
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.numerics.partition import summing
from bayeskme.numerics.precision import is_traced
from bayeskme.numerics.randomness import generator

_RANKS = 64, 256  # the cap on features falls between these as the rows grow
_ENTRIES = 30_000_000  # of the features: 240 MB
_UNITS_PER_FEATURE = 4  # in the regression that tells a gradient's signal from its noise


class Conditioning(NamedTuple):
    """The conditioning variables x, with each row's independent unit in `units`."""

    table: Table
    user_kernel: Kernel | None
    units: np.ndarray

    @staticmethod
    def read(x: Any, kernel: Kernel | None, groups: Any) -> "Conditioning":
        table = Table(*read(x, "x"))
        checks.enough_rows(len(table.rows), "x", 3, "an error bar")
        if not is_traced(table.rows) and not np.ptp(table.rows, axis=0).any():
            raise ValueError("`x` is constant. Give instruments or regressors that vary.")
        return Conditioning(table, kernel, read_several_units(groups, len(table.rows)))

    @property
    def num_units(self) -> int:
        return int(self.units.max()) + 1

    def kernel(self, scale: float = 1.0) -> Kernel:
        return choose_kernel(self.user_kernel, [self.table.rows], self.table.schema, scale=scale)

    def features(self, kernel: Kernel, least_rank: int = 0) -> np.ndarray:
        """Φ with K ≈ ΦΦᵀ. Functions of x are valid instruments, so a low rank causes no bias."""
        rows = self.table.rows
        if isinstance(kernel, Linear):
            return rows
        # Not a `Nystrom` map: only these rows are needed, and its inverse root loses faint moments.
        order = np.lexsort(rows.T)  # so that the pivots do not depend on the order of the rows
        rank = max(int(np.clip(_ENTRIES // len(rows), *_RANKS)), 2 * least_rank)
        low_rank = pivoted_cholesky(Gram(kernel, rows[order]), tolerance=1e-12, max_rank=rank)
        return low_rank.factor[np.argsort(order)]

    def span(self, features: np.ndarray) -> np.ndarray:
        """Orthonormal functions of x, few enough that a regression on them leaves the noise."""
        rows, schema = self.table
        span = constant_span(len(rows))
        if sum(len(levels or (0,)) for levels in schema.levels) <= min(len(rows) // 2, _RANKS[1]):
            span = extended(span, self.table.columns())
        axes = np.linalg.eigh(features.T @ features)[1][:, ::-1]
        leading = features @ axes[:, : np.clip(self.num_units // _UNITS_PER_FEATURE, 1, _RANKS[0])]
        return extended(span, leading, 1e-8)

    def batches(self, most: int) -> np.ndarray:
        """Each row's unit or, if there are more than `most`, a random batch of units."""
        return generator(0).permutation(self.num_units)[self.units] % most


def moments(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Φᵀ values, for `(n, q, ...)` values, with shape `(q · rank, ...)`."""
    return np.concatenate([features.T @ values[:, j] for j in range(values.shape[1])])


def unit_moments(features: np.ndarray, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each label's share of `moments`, for `(n, q)` values."""
    return np.hstack([summing(labels, column) @ features for column in values.T])
