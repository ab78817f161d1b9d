"""K2-ABC: weigh each run by the MMD between its rows and the observed ones."""

from dataclasses import dataclass

import equinox as eqx
import jax
import numpy as np

from bayeskme.calibration.checks import comparable, novelty_p_value
from bayeskme.calibration.named import runs
from bayeskme.calibration.named.draws import least_tolerance, smoothed, uninformed
from bayeskme.calibration.smc import effective_size
from bayeskme.calibration.study import Solution, Study
from bayeskme.discrepancy.mmd import mmd_squared
from bayeskme.kernels.base import Kernel, require_kernel
from bayeskme.kernels.default import default_kernel
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, in_float64

_SPLITS = 30
_SMALL = 256  # rows of a set whose kernel matrices are held whole
_BATCH = 128
_MAX_PAIRS = 1e11


@dataclass(frozen=True)
class K2ABC:
    """K2-ABC (Park et al., 2016), for an observation whose rows are independent draws.

    Args:
        kernel: The kernel between rows. None is free of units.
    """

    kernel: Kernel | None = None

    def __call__(self, study: Study) -> Solution:
        rng, observed = study.rng(), _as_set(study)
        given = None if self.kernel is None else require_kernel(self.kernel, "kernel")
        if (pairs := (len(study.theta) + study.budget) * len(observed) ** 2) > _MAX_PAIRS:
            raise ValueError(
                f"method='k2_abc' is limited to {_MAX_PAIRS:.0e} for the runs times the square of "
                f"the rows of `observed`, but has {pairs:.0e}. Use the default method."
            )
        runs.require_prior_runs(study, "k2_abc")
        runs.run_prior(study, study.budget, rng)
        theta, outputs = runs.successes(study)
        sets = outputs.reshape(len(outputs), *observed.shape)
        p_value = novelty_p_value(comparable(_quantiles(sets), _quantiles(observed[None])))
        if runs.out_of_reach(p_value, len(theta)):
            return uninformed(study, p_value, rng)
        # A column that is constant in the observation has to take its scale from the runs.
        varies = np.ptp(observed, axis=0).all()
        kernel = given or default_kernel(observed if varies else np.vstack([observed, sets[:, 0]]))
        distances = _distances(kernel.bind(Schema.numeric(observed.shape[1])), sets, observed)
        tolerance = max(
            least_tolerance(distances, len(theta) ** 0.5), _noise(observed, kernel, rng) / 8
        )
        weights = np.exp((distances.min() - distances) / tolerance)
        return Solution(smoothed(study, theta, weights, rng), effective_size(weights), p_value)


def _as_set(study: Study) -> np.ndarray:
    shape = study.observed_shape
    if not shape or shape[0] < 4:
        raise ValueError(
            "method='k2_abc' needs `observed` to be one array of at least 4 independent rows. "
            "For a dict, a series or a few summaries, use method='auto' or 'kernel_abc'."
        )
    return study.observed.reshape(shape[0], -1)


def _distances(kernel: Kernel, sets: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Each set's unbiased MMD² from the observation, up to a constant."""
    if len(observed) > _SMALL:
        return np.array([mmd_squared(rows, observed, kernel=kernel) for rows in sets])
    # Batches of one shape compile once.
    batches = np.resize(sets, (-(-len(sets) // _BATCH), _BATCH, *observed.shape))
    kernel = kernel.bind(Schema.numeric(observed.shape[1]))
    parts = [in_float64(_small_distances, kernel, batch, observed) for batch in batches]
    return np.concatenate(parts)[: len(sets)]


@eqx.filter_jit
def _small_distances(kernel: Kernel, sets: Array, observed: Array) -> Array:
    def distance(rows: Array) -> Array:
        within = kernel.pairwise(rows, rows)
        pairs = len(rows) * (len(rows) - 1)
        return (within.sum() - within.trace()) / pairs - 2 * kernel.pairwise(rows, observed).mean()

    return jax.lax.map(distance, sets)


def _quantiles(sets: np.ndarray) -> np.ndarray:
    return np.hstack(list(np.quantile(sets, [0.1, 0.3, 0.5, 0.7, 0.9], axis=1)))


def _noise(observed: np.ndarray, kernel: Kernel, rng: np.random.Generator) -> float:
    """The spread of MMD² between sets from one source. A tolerance far below it gains nothing."""
    halves = (np.array_split(rng.permutation(observed), 2) for _ in range(_SPLITS))
    return float(np.std([mmd_squared(x, y, kernel=kernel) for x, y in halves]) / 2)
