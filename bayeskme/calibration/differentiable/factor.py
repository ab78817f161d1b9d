"""MMD-Bayes (Chérief-Abdellatif and Alquier, 2020) as a NumPyro factor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.calibration.differentiable.model import jax_key, simulate_row
from bayeskme.calibration.differentiable.objective import (
    BATCH,
    MultiScale,
    Observed,
    batch_loss,
    read_observed,
)
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.kernels.base import Kernel, require_kernel
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.precision import Array, broadcasting, namespace
from bayeskme.numerics.randomness import Key, subset

_SIMULATED_PER_ROW = 10  # the fixed simulations then add a tenth to the sampling variance
_TAIL = 0.05  # its weight: small, since distant rows pull on the fit through it


class LogTailed(MultiScale):
    """`MultiScale` with a logarithmic tail, so that a chain far from the data still has a slope.

    It is conditionally positive definite, which is all that an MMD needs.
    """

    def profile(self, distances: Array) -> Array:
        return super().profile(distances) - _TAIL * namespace(distances).log(1 + distances / 4)


@dataclass(frozen=True, repr=False, eq=False)
class MMDFactor(Summarized):
    """Call it on the parameters inside a NumPyro model, in place of a likelihood."""

    generator: Callable
    data: Observed
    kernel: Kernel
    temperature: float
    key: np.ndarray

    def __call__(self, params: Any, name: str = "mmd") -> None:
        """Add `log_density(params)` to the running model, as a factor of this name."""
        import numpyro

        numpyro.factor(name, self.log_density(params))

    @broadcasting()
    def log_density(self, params: Any) -> Array:
        """-temperature·MMD², up to a constant. It reuses its random numbers, as NUTS requires."""
        rows = self.data.rows
        # Small blocks keep the cost linear. Each spans the data, and together they use every row.
        slots = BATCH * max(32, _SIMULATED_PER_ROW * len(rows) // BATCH)
        observed = rows[np.arange(slots) * len(rows) // slots].reshape(BATCH, -1, rows.shape[1])
        keys = jax.random.split(self.key, slots)
        simulated = jax.vmap(lambda k: simulate_row(self.generator, params, k, self.data.schema))(
            keys
        )
        losses = jax.vmap(lambda x, y: batch_loss(self.kernel.pairwise, x, y), (0, 1))(
            simulated.reshape(-1, BATCH, rows.shape[1]), jnp.asarray(observed, simulated.dtype)
        )
        return -self.temperature * losses.mean()

    def _summary(self) -> Summary:
        title = f"MMD-Bayes factor on {len(self.data.rows):,} rows"
        return Summary(title, {"temperature": self.temperature})


def mmd_factor(
    generator: Callable,
    observed: Any,
    *,
    kernel: Kernel | None = None,
    temperature: float | None = None,
    key: Key = 0,
) -> MMDFactor:
    """The factor exp(-temperature·MMD²) between `generator(key, params)` and the observed rows.

    The default temperature gives a shift of the data a posterior as wide as its sampling error.
    No temperature does so for all parameters at once, so intervals have no promised coverage.
    """
    data = read_observed(observed)
    kernel = (
        LogTailed(data.lengthscale) if kernel is None else require_kernel(kernel).bind(data.schema)
    )
    if temperature is None:
        checks.require_concrete(kernel, what="`kernel`", remedy="Give `temperature` as well.")
        temperature = _shift_temperature(kernel, data)
    temperature = checks.positive(temperature, "temperature")[()]
    return MMDFactor(generator, data, kernel, temperature, jax_key(key))


def _shift_temperature(kernel: Kernel, data: Observed) -> float:
    """n·H/V, for the curvature H and gradient variance V of the MMD² under a small shift.

    The posterior variance 1/(temperature·H) is then the sampling variance V/(n·H²). Both come from
    finite differences, since a user's kernel may have no second derivative.
    """
    rows = data.rows[subset(len(data.rows), 256)]
    curvature = variance = 0.0
    for shift in np.diag(1e-2 * data.lengthscale)[np.isfinite(data.lengthscale)]:
        here, up, down = (Gram(kernel, rows + s, rows).dense() for s in (0, shift, -shift))
        curvature += 2 * (2 * here - up - down).mean()
        variance += (up - down).mean(axis=1).var()
    return len(data.rows) * curvature / variance
