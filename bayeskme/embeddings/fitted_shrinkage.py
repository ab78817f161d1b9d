"""The default shrinkage: towards distributions fitted to the data, by cross-validated amounts."""

from functools import lru_cache

import numpy as np

from bayeskme.embeddings import shrinkage_targets as targets
from bayeskme.embeddings.embedding import Embedding
from bayeskme.kernels.base import Kernel
from bayeskme.numerics.folds import FOLDS, consecutive_folds
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.randomness import generator
from bayeskme.numerics.robust import standardize

_TARGETS = targets.gaussian, targets.copula, targets.elliptical, targets.local
_POINTS = 2048  # about so many stand for each fitted distribution
FIT_LIMIT = _POINTS // 2  # rows; past it, a cloud of points is no less noisy than they are
_STEIN_ROWS = 256  # enough to tell whether the effective dimension is near 2
_PAIRS = 128  # about so many opposite pairs make one cloud; several clouds make a distribution
_MIN_ROWS = 6  # below this, cross-validation is noise
_CAUTION = 1.0  # standard errors taken off each gain, since the luckiest target gets the weight


def shrink_to_fit(plain: Embedding) -> tuple[Embedding, Array]:
    """The best mixture of the plain mean, 0 and the fitted distributions; and the weight moved.

    The risk of plain + Σ α_t (target_t - plain) is, up to a constant, αᵀDα - 2αᵀg. D holds the
    inner products of the differences. g_t is the plain mean's optimism less that of target t:
    by how much each is higher at the rows that it was fitted to than at fresh ones.
    """
    n = len(plain.points)
    if n < _MIN_ROWS:
        return plain, np.float64(0)
    fitter = _Fitter(plain)
    clouds = fitter.clouds(np.arange(n)[None], max(2, round(_POINTS / n / _copies(n))))
    # Between two independent clouds of each target, the clouds' own noise cancels.
    first, second = (_beside(fitter.rows, cloud) for cloud in clouds[:2])
    size = clouds.shape[2]
    contrasts = _contrasts(np.full((n, 1 + len(_TARGETS)), 1 / n), size)
    contrasts = np.delete(contrasts, slice(n, n + size), axis=0)  # the target 0 has no cloud
    curvature = contrasts.T @ (Gram(plain.kernel, first, second) @ contrasts)
    amounts = _minimize_on_simplex((curvature + curvature.T) / 2, _gains(fitter))
    amounts *= stein_factor(plain.kernel, fitter.rows)
    return _mixed(plain, clouds, amounts), amounts.sum()


def _mixed(plain: Embedding, clouds: Array, amounts: Array) -> Embedding:
    """The mixture. A target with a small amount needs few of its clouds."""
    xp, (count, _, size, _) = namespace(clouds, amounts), clouds.shape
    used = np.arange(count)[:, None] < 2 * count * amounts[1:]
    shares = used * safe_divide(amounts[1:], size * used.sum(axis=0))
    if xp is np:
        clouds, shares = clouds[used], shares[used]
    weights = xp.concatenate([(1 - amounts.sum()) * plain.weights, xp.repeat(shares, size)])
    return Embedding(plain.kernel, _beside(plain.points, clouds), weights, plain.schema)


class _Fitter:
    """Fits the targets to the rows, in an order and in units that only their contents decide."""

    def __init__(self, plain: Embedding) -> None:
        xp, table = namespace(plain.points), standardize(plain.points)
        self.plain, self.table, self.columns = plain, table, table.column_order()
        order, numeric = table.row_order(), table.values * ~plain.schema.categorical
        self.rows = xp.asarray(plain.points)[order]
        self.standardized = xp.asarray(numeric)[order][:, self.columns]

    def clouds(self, kept: np.ndarray, count: int) -> Array:
        """Points of shape `(count, targets, size, d)`, fitted to the rows in each line of `kept`.

        A single line serves for all `count` clouds.
        """
        xp, schema, values = namespace(self.rows), self.plain.schema, self.standardized[kept]
        noise = _noise(count, kept.shape[1], schema.width)
        cloud = xp.stack([target(values, noise) for target in _TARGETS], axis=1)
        # Columns first, so that the arithmetic runs along the long axis.
        cloud = cloud.reshape(count, len(_TARGETS), -1, schema.width).swapaxes(2, 3)
        cloud = xp.take(cloud, xp.argsort(self.columns), axis=2)
        points = self.table.centre[:, None] + self.table.scale[:, None] * cloud
        rows = self.rows[kept].swapaxes(1, 2)[:, None]
        mean, low, high = (f(rows, axis=3, keepdims=True) for f in (xp.mean, xp.min, xp.max))
        # Keep the rows' mean, which is all that a wide kernel sees, and each column's range.
        for _ in range(4):
            points = xp.clip(points + (mean - points.mean(axis=3, keepdims=True)), low, high)
        if schema.categorical.any():
            parents = xp.repeat(rows, noise.shape[2], axis=3)
            points = xp.where(schema.categorical[:, None], parents, points)
        return points.swapaxes(2, 3)


def _gains(fitter: _Fitter) -> Array:
    """g: exact for the target 0, and from held-out folds for the fitted ones."""
    kernel, rows, n = fitter.plain.kernel, fitter.rows, len(fitter.rows)
    xp, held = namespace(kernel, rows), n // FOLDS
    # Equal folds are fitted as one array, so the rows that are left over are never held out.
    place = np.pad(consecutive_folds(FOLDS * held), (0, n % FOLDS), constant_values=-1)
    place = place[generator(0).permutation(n)]
    kept = np.array([np.flatnonzero(place != fold) for fold in range(FOLDS)])
    clouds = fitter.clouds(kept, FOLDS)
    on_rows = np.repeat(place[:, None] != np.arange(FOLDS), len(_TARGETS), axis=1) / (n - held)
    excess = Gram(kernel, rows, _beside(rows, clouds)) @ _contrasts(on_rows, clouds.shape[2])
    excess = (excess - excess.mean(axis=0)).reshape(n, FOLDS, -1)
    # Optimism falls as one over the number of rows, so it is scaled to all n.
    sides = np.where(place[:, None] == np.arange(FOLDS), (n - held) / held, -1) / FOLDS
    terms = (sides[:, :, None] * excess).sum(axis=1)
    own = (Gram(kernel, rows).diagonal() - fitter.plain.at(rows)) / (n - 1)
    terms = xp.column_stack([own, terms])
    mean = terms.mean(axis=0)
    return mean - _CAUTION * safe_sqrt(((terms - mean) ** 2).mean(axis=0) / n)


def _beside(rows: Array, clouds: Array) -> Array:
    return namespace(rows, clouds).concatenate([rows, clouds.reshape(-1, rows.shape[1])])


def _contrasts(on_rows: np.ndarray, size: int) -> np.ndarray:
    """Weights on rows beside clouds of this size: each column is one cloud less weighted rows."""
    return np.concatenate([-on_rows, np.repeat(np.eye(on_rows.shape[1]) / size, size, axis=0)])


def _copies(n: int) -> int:
    """How many points of a cloud stem from each of n rows."""
    return 2 * max(1, round(_PAIRS / n))


@lru_cache(maxsize=4)
def _noise(count: int, n: int, width: int) -> np.ndarray:
    """Normals in opposite pairs. More columns leave the first ones unchanged."""
    half = generator(0).standard_normal((targets.MAX_NEIGHBOURS + width, count, n, _copies(n) // 2))
    return np.moveaxis(np.concatenate([half, -half], axis=3), 0, 3).copy()


def stein_factor(kernel: Kernel, rows: Array) -> Array:
    """1 - (2/p)², or 0: no shrinkage is safe if the noise has p ≤ 2 effective dimensions."""
    if len(rows) > _STEIN_ROWS:
        rows = namespace(rows).asarray(rows)[standardize(rows).representatives(_STEIN_ROWS)]
    matrix = Gram(kernel, rows).dense()
    centred = matrix - matrix.mean(axis=0) - matrix.mean(axis=1)[:, None] + matrix.mean()
    inverse_dimension = safe_divide((centred**2).sum(), centred.trace() ** 2)
    return namespace(matrix).maximum(1 - (2 * inverse_dimension) ** 2, 0)


def _minimize_on_simplex(curvature: Array, gain: Array) -> Array:
    """Minimise αᵀDα - 2αᵀg over α ≥ 0 with Σα ≤ 1, by solving on every face.

    Unlike `quadrature`'s active-set solver it traces, but it suits only a few coordinates.
    """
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
