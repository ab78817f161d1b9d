"""The features of the covariates that both the outcome and the propensity are fitted on."""

from typing import NamedTuple

import numpy as np

from bayeskme.causal.iv.bases import Table, Trend
from bayeskme.discrepancy.hsic import Variable
from bayeskme.discrepancy.residuals import softened
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.kernels.tuning import Problem, kernel_with, maximize_evidence
from bayeskme.numerics.lowrank import principal_features
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import standardize

_TUNING_ROWS = 400
_LINEAR_RANGE = 50  # robust scales, past which one row would rule a trend
_MAX_WIDTH = 400  # of a block


class Dictionary(NamedTuple):
    """Features in blocks of unit variance. Block 0 is the constant.

    `kernel` and `penalty` are the best single kernel regression of the outcome on `rows`.
    """

    values: np.ndarray
    block: np.ndarray
    rows: np.ndarray
    kernel: Kernel
    penalty: float

    @staticmethod
    def of(table: Table, seen: np.ndarray, outcome: np.ndarray, crossed: int = 0) -> "Dictionary":
        """A trend, a curve in each column, and kernels at a default and a tuned lengthscale.

        The rows `seen` have an `outcome`. The last `crossed` columns also multiply the others.
        """
        schema, n = table.schema, len(table.rows)
        rows = softened(Variable(table.rows, schema, None))
        tuning = subset(len(seen), _TUNING_ROWS)
        problem = Problem.of(rows[seen[tuning]], schema, outcome[tuning, None])
        lengthscale, penalty = maximize_evidence(problem, Gaussian())
        kernel, rank = kernel_with(lengthscale, schema), int(np.clip(n // 5, 10, 120))
        blocks = _additive(table, rows, np.arange(schema.width - crossed))
        if crossed:
            last = _additive(table, rows, np.arange(schema.width - crossed, schema.width))
            products = [(b[:, :, None] * last[0][:, None]).reshape(n, -1) for b in blocks]
            blocks += last + [b for b in products if b.shape[1] <= _MAX_WIDTH]
        blocks += [
            principal_features(kernel, rows, rank, 2 * rank),
            principal_features(choose_kernel(None, [rows], schema), rows, rank // 2, rank),
        ]
        blocks = [b[:, np.ptp(b, axis=0) > 1e-9] for b in blocks]
        blocks = [(b - b.mean(axis=0)) / b.var(axis=0).sum() ** 0.5 for b in blocks if b.size]
        blocks.insert(0, np.ones((n, 1)))
        block = np.repeat(np.arange(len(blocks)), [b.shape[1] for b in blocks])
        return Dictionary(np.hstack(blocks), block, rows, kernel, penalty)


def bumps(column: np.ndarray, count: int) -> np.ndarray:
    """Gaussian features at evenly spaced quantiles, each as wide as the gaps beside it."""
    knots = np.quantile(column, (np.arange(count) + 0.5) / count)
    knots = knots[np.diff(knots, prepend=-np.inf) > 1e-6 * column.std() + 1e-12]
    if len(knots) < 2:
        return np.empty((len(column), 0))
    return np.exp(-0.5 * ((column[:, None] - knots) / np.gradient(knots)) ** 2)


def _additive(table: Table, soft: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """The trend in these columns, then their squares, then their bumps."""
    schema, raw = table.schema.select(columns), table.rows[:, columns]
    clipped = standardize(raw).values.clip(-_LINEAR_RANGE, _LINEAR_RANGE)
    rows = np.where(schema.categorical, raw, clipped)
    trend = Trend.of(Table(rows, schema))(rows)
    varied = [j for j in columns[~schema.categorical] if len(np.unique(soft[:, j])) > 2]
    if not varied:
        return [trend]
    count = int(np.clip(min(len(rows) ** 0.33, _MAX_WIDTH / len(varied)), 2, 12))
    curved = soft[:, varied]
    squares = ((curved - curved.mean(axis=0)) / curved.std(axis=0)) ** 2
    return [trend, squares, np.hstack([bumps(column, count) for column in curved.T])]
