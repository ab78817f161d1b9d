"""The default shrinkage: towards distributions fitted to the data, by cross-validated amounts."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from bayeskme.embeddings import smoothers
from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import Array, namespace, safe_divide, scientific
from bayeskme.numerics.randomness import generator, quasi_uniform, subset
from bayeskme.numerics.robust import standardize

_POINTS = 2048  # per fitted distribution
_FOLDS = 10
_MIN_ROWS = 6  # below this, cross-validation is noise
_CAUTION = 1.0  # standard errors taken off each estimated gain


def shrink_to_fit(plain: Embedding) -> tuple[Embedding, Array]:
    """The best mixture of the plain mean, 0 and the fitted distributions; and the weight moved.

    The risk of plain + Σ α_t (target_t - plain) is, up to a constant, αᵀDα - 2αᵀg. D holds the
    inner products of the differences. g_t is the plain mean's optimism less that of target t:
    by how much each is higher at the rows that it was fitted to than at fresh ones.
    """
    xp, n = namespace(plain), len(plain.points)
    if n < _MIN_ROWS:
        return plain, np.float64(0)
    fitter = _Fitter(plain)
    # With about as many rows as points, a fitted distribution is no less noisy than the data.
    kinds = (smoothers.gaussian, smoothers.elliptical, smoothers.local) if 2 * n <= _POINTS else ()
    targets = [fitter.fit(kind, np.arange(n)) for kind in kinds]

    own = plain.at(fitter.rows)
    seen = xp.stack([0 * own, *(target.at(fitter.rows) for target in targets)])
    fresh = xp.stack([0 * own, *(fitter.held_out(kind) for kind in kinds)])
    gains = (Gram(plain.kernel, fitter.rows).diagonal() - own) / (n - 1) - (seen - fresh)
    gain = gains.mean(axis=1) - _CAUTION * gains.std(axis=1) / n**0.5

    size = len(targets)
    upper = [
        a.inner(b) if i <= j else 0.0 for i, a in enumerate(targets) for j, b in enumerate(targets)
    ]
    among = xp.pad(xp.asarray(upper).reshape(size, size), (1, 0))
    with_plain = seen.mean(axis=1)
    curvature = among + xp.triu(among, 1).T - with_plain[:, None] - with_plain + own.mean()

    amounts = _minimize_on_simplex(curvature, gain)
    amounts = amounts * _stein_factor(Gram(plain.kernel, fitter.rows[subset(n, 256)]).dense())
    result = (1 - amounts.sum()) * plain
    for amount, target in zip(amounts[1:], targets, strict=True):
        if xp is not np or amount > 0:
            result = result + amount * target
    return result, amounts.sum()


def _stein_factor(matrix: Array) -> Array:
    """1 - (2/p)², or 0: no shrinkage is safe if the noise has p ≤ 2 effective dimensions."""
    centred = matrix - matrix.mean(axis=0) - matrix.mean(axis=1)[:, None] + matrix.mean()
    inverse_dimension = safe_divide((centred**2).sum(), centred.trace() ** 2)
    return namespace(matrix).maximum(1 - (2 * inverse_dimension) ** 2, 0)


class _Fitter:
    """Runs smoothers on the rows, in an order and in units that only their contents decide."""

    def __init__(self, plain: Embedding) -> None:
        xp, table = namespace(plain), standardize(plain.points)
        self.plain, self.table, self.columns = plain, table, table.column_order()
        self.rows = xp.asarray(plain.points)[table.row_order()]
        numeric = table.values * ~plain.schema.categorical
        self.standardized = xp.asarray(numeric)[table.row_order()][:, self.columns]

    def fit(self, smoother: Callable, kept: np.ndarray) -> Embedding:
        xp, schema, rows = namespace(self.plain), self.plain.schema, self.rows[kept]
        parents = np.tile(np.arange(_POINTS // 2) * len(kept) // (_POINTS // 2), 2)
        cloud = smoother(self.standardized[kept], parents, _noise(schema.width))
        points = self.table.centre + self.table.scale * cloud[:, xp.argsort(self.columns)]
        weights = 1 / (len(kept) * np.bincount(parents)[parents])
        # Keep the rows' mean, which is all that a wide kernel sees, and each column's range.
        for _ in range(4):
            points = points + rows.mean(axis=0) - weights @ points
            points = xp.clip(points, rows.min(axis=0), rows.max(axis=0))
        points = xp.where(schema.categorical, rows[parents], points)
        return Embedding(self.plain.kernel, points, weights, schema)

    def held_out(self, smoother: Callable) -> Array:
        """At each row, the value of the distribution fitted without that row's fold."""
        fold = generator(0).permutation(len(self.rows)) % _FOLDS
        values = [
            self.fit(smoother, (fold != k).nonzero()[0]).at(self.rows[fold == k])
            for k in np.unique(fold)
        ]
        return namespace(values).concatenate(values)[np.argsort(np.argsort(fold, kind="stable"))]


@lru_cache(maxsize=4)
def _noise(width: int) -> np.ndarray:
    half = scientific().special.ndtri(quasi_uniform(_POINTS // 2, smoothers.MAX_NEIGHBOURS + width))
    return np.concatenate([half, -half])


def _minimize_on_simplex(curvature: Array, gain: Array) -> Array:
    """Minimise αᵀDα - 2αᵀg over α ≥ 0 with Σα ≤ 1, by solving on every face."""
    xp, size = namespace(curvature, gain), len(gain)
    scale = xp.abs(curvature).max() + 1e-30
    # A last coordinate holds the plain mean's share, so that the shares sum to 1.
    matrix, vector = xp.pad(curvature / scale, (0, 1)), xp.pad(gain / scale, (0, 1))
    faces = (np.arange(1, 2 ** (size + 1))[:, None] >> np.arange(size + 1)) % 2
    ridge = (1 - faces + 10 * xp.finfo(matrix.dtype).eps)[:, :, None] * np.eye(size + 1)
    systems = (matrix + 1) * faces[:, :, None] * faces[:, None, :] + ridge
    free, unit = (xp.linalg.solve(systems, (b * faces)[..., None])[..., 0] for b in (vector, 1.0))
    shares = free + unit * ((1 - free.sum(axis=1)) / unit.sum(axis=1))[:, None]
    risks = ((shares @ matrix - 2 * vector) * shares).sum(axis=1)
    return shares[xp.argmin(xp.where((shares >= 0).all(axis=1), risks, xp.inf)), :size]
