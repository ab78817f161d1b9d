"""The observed rows, the kernels that compare simulations with them, and the MMD of a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import median_lengthscale
from bayeskme.numerics import checks
from bayeskme.numerics.distances import summed_differences
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.precision import Array, constant, matmul, namespace, safe_sqrt
from bayeskme.numerics.robust import standardize

BATCH = 32  # rows per step; the cost of a row grows with this, and its information barely does
_FEW_COLUMNS = 4  # up to here, distances come from differences and not from a product
_BULK = 5  # lengthscales, where the widest default kernel has fallen below 5%
Pairwise = Callable[[Array, Array], Array]


class Observed(NamedTuple):
    """Rows in an order that only their contents decide, with each column's median and unit."""

    rows: np.ndarray
    schema: Schema
    centre: np.ndarray
    lengthscale: np.ndarray  # infinite for a constant column

    @property
    def bulk(self) -> np.ndarray:
        """Which rows lie within a few lengthscales of the centre."""
        distances = np.linalg.norm((self.rows - self.centre) / self.lengthscale, axis=1)
        return distances <= max(_BULK, np.median(distances))


def read_observed(observed: Any) -> Observed:
    """Concrete, numeric rows with some spread."""
    checks.require_concrete(observed, what="`observed`")
    rows, schema = read(observed, "observed")
    if schema.categorical.any():
        names = [schema.names[j] for j in schema.categorical.nonzero()[0]]
        raise TypeError(
            f"`observed` has categories in columns {names}, and no gradient flows through those. "
            "Keep the numeric columns, or use `bk.calibrate`."
        )
    checks.enough_rows(len(rows), "observed", 2, "a distribution to be matched")
    table = standardize(rows)
    if not table.scale.any():
        raise ValueError("`observed` repeats one row, so it has no spread to match. Give raw rows.")
    return Observed(rows[table.row_order()], schema, table.centre, median_lengthscale(rows))


class MultiScale(Kernel):
    """The mean of Gaussian kernels at 2, 1, 1/2, ... lengthscales, `depth` of them."""

    lengthscale: Array
    depth: int = eqx.field(static=True, default=4)

    def pairwise(self, x: Array, y: Array) -> Array:
        if x.shape[1] <= _FEW_COLUMNS:
            return self.profile(summed_differences(lambda d: d * d, x, y, self.lengthscale))
        # `squared_distances` would take differences as well, since `vmap` runs both its branches.
        x, y = ((rows - constant(x.mean(axis=0))) / self.lengthscale for rows in (x, y))
        distances = (x * x).sum(axis=1)[:, None] + (y * y).sum(axis=1) - 2 * matmul(x, y.T)
        return self.profile(namespace(distances).maximum(distances, 0))

    def profile(self, distances: Array) -> Array:
        """The kernel at these squared distances."""
        terms = [namespace(distances).exp(-distances / 8)]
        for _ in range(self.depth - 1):
            terms.append(terms[-1] ** 4)  # halves the lengthscale without another exponential
        return sum(terms) / self.depth

    @property
    def numpy_safe(self) -> bool:
        return True


def energy(lengthscale: Array) -> Pairwise:
    """Minus the distance. Its MMD has no bandwidth, so it pulls equally hard from any distance."""
    return lambda x, y: -safe_sqrt(summed_differences(jnp.square, x, y, lengthscale))


def systematic_sample(rows: Array, cumulative: Array, offset: Array, size: int = BATCH) -> Array:
    """Evenly spaced rows, by cumulative weight. Over an `offset` in [0, 1) they are unbiased."""
    levels = (jnp.arange(size) + offset) / size * cumulative[-1]
    return rows[jnp.searchsorted(cumulative, levels, method="scan_unrolled")]


def batch_loss(pairwise: Pairwise, simulated: Array, observed: Array, mass: Array = 1.0) -> Array:
    """An unbiased estimate of ‖mass·μ_model - μ_data‖², less the data's own constant term."""
    size = len(simulated)
    # XLA fuses nothing across a product. Without one, it would run the generator for every pair.
    simulated = matmul(np.eye(size, dtype=simulated.dtype), simulated)
    # Each pair appears twice among the simulated rows, so one side can carry both gradients.
    fixed = jax.lax.stop_gradient(simulated)
    within = pairwise(2 * simulated - fixed, fixed)
    within = jnp.where(np.eye(size, dtype=bool), 0, within).sum() / (size * (size - 1))
    return mass**2 * within - 2 * mass * pairwise(simulated, observed).mean()
