"""The default shrinkage: towards distributions fitted to the data, by cross-validated amounts."""

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt, scientific
from bayeskme.numerics.randomness import quasi_uniform
from bayeskme.numerics.ridge import cholesky
from bayeskme.numerics.robust import standardize

_POINTS = 2048  # per fitted distribution
_FOLDS = 10
_BLURS = (1.0, 0.5)  # 1 is a Gaussian; less keeps some of each row, so clusters and skew survive
_MIN_ROWS = 6  # below this, cross-validation is noise
MARGIN = 1.0


def shrink_to_fit(plain: Embedding) -> tuple[Embedding, Array]:
    """The best mixture of the plain mean, 0 and the fitted distributions; and the weight moved.

    The risk of plain + Σ α_t (target_t - plain) is, up to a constant, αᵀDα - 2αᵀg. D holds the
    inner products of the differences. g_t is the plain mean's optimism less that of target t:
    by how much each is higher at the rows that it was fitted to than at fresh ones.
    """
    xp, n = namespace(plain), len(plain.points)
    if n < _MIN_ROWS:
        return plain, np.float64(0)
    table = standardize(plain.points)
    rows = xp.asarray(plain.points)[table.row_order()]
    fit = _Fitter(plain, table.column_order())
    # With more rows than points, a fitted distribution would be the noisier of the two.
    blurs = _BLURS if n <= _POINTS // 2 else ()
    targets = [fit(rows, blur) for blur in blurs]

    own = plain.at(rows)
    diagonal = Gram(plain.kernel, rows).diagonal()
    at_rows = [target.at(rows) for target in targets]
    optimism = [(diagonal - own) / (n - 1), 0 * own]
    optimism += [seen - fit.held_out(rows, blur) for seen, blur in zip(at_rows, blurs, strict=True)]
    gains = optimism[0] - xp.stack(optimism[1:])

    with_plain = xp.stack([0 * own, *at_rows]).mean(axis=1)
    products = [[a.inner(b) if a is not b else a.squared_norm() for b in targets] for a in targets]
    among = xp.pad(xp.asarray(products).reshape(len(blurs), len(blurs)), (1, 0))
    curvature = among - with_plain[:, None] - with_plain + own.mean()

    gain = gains.mean(axis=1) - MARGIN * gains.std(axis=1) / n**0.5
    amounts = _minimize_on_simplex(curvature, gain)
    result = (1 - amounts.sum()) * plain
    for amount, target in zip(amounts[1:], targets, strict=True):
        if xp is not np or amount > 0:
            result = result + amount * target
    return result, amounts.sum()


class _Fitter:
    """Fits blurred copies of the rows, with the rows' mean and a Ledoit-Wolf covariance."""

    def __init__(self, plain: Embedding, column_order: Array) -> None:
        self.plain, self.order = plain, column_order
        half = scientific().special.ndtri(quasi_uniform(_POINTS // 2, plain.schema.width))
        self.normals = np.concatenate([half, -half])

    def __call__(self, rows: Array, blur: float) -> Embedding:
        xp, n = namespace(rows, self.order), len(rows)
        numeric = ~self.plain.schema.categorical
        mean, scale = rows.mean(axis=0), safe_sqrt(rows.var(axis=0)) * numeric
        scale = xp.where(rows.max(axis=0) > rows.min(axis=0), scale, 0)
        root = _correlation_root(safe_divide(rows - mean, scale)[:, self.order])
        noise = (self.normals @ root.T)[:, xp.argsort(self.order)] * scale
        parents = np.tile(np.arange(_POINTS // 2) * n // (_POINTS // 2), 2)
        points = mean + (1 - blur**2) ** 0.5 * (rows[parents] - mean) + blur * noise
        # Staying within each column's range keeps positive or bounded data so.
        points = xp.where(
            numeric, xp.clip(points, rows.min(axis=0), rows.max(axis=0)), rows[parents]
        )
        weights = 1 / (n * np.bincount(parents)[parents])
        return Embedding(self.plain.kernel, points, weights, self.plain.schema)

    def held_out(self, rows: Array, blur: float) -> Array:
        """At each row, the value of the distribution fitted without that row's fold."""
        fold = np.arange(len(rows)) % _FOLDS
        values = [self(rows[fold != k], blur).at(rows[fold == k]) for k in np.unique(fold)]
        return namespace(values).concatenate(values)[np.argsort(np.argsort(fold, kind="stable"))]


def _correlation_root(standardized: Array) -> Array:
    """The Cholesky factor of the Ledoit-Wolf correlation matrix."""
    xp, n = namespace(standardized), len(standardized)
    sample = standardized.T @ standardized / n
    identity = xp.diag(sample.diagonal())
    squares = standardized**2
    variances = (squares.T @ squares / n - sample**2) / n
    weight = safe_divide(variances.sum() - variances.trace(), ((sample - identity) ** 2).sum())
    shrunk = sample + xp.clip(weight, 0, 1) * (identity - sample)
    return cholesky(shrunk, 1e4 * xp.finfo(sample.dtype).eps)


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
