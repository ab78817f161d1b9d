"""The front doors for simulators r(x, θ) with inputs."""

import os
from concurrent.futures import Executor
from typing import Any

from bayeskme.calibration.calibrate import calibrate
from bayeskme.calibration.inputs.discrepancy import Discrepancy
from bayeskme.calibration.inputs.measurements import Measurements, read_measurements
from bayeskme.calibration.inputs.result import InputCalibration, InputMethod, at_inputs
from bayeskme.calibration.inputs.shift import Shift
from bayeskme.calibration.runs import Runs
from bayeskme.calibration.smc import effective_size
from bayeskme.embeddings.conditioning.density_ratio import fit_ratio, read_distribution
from bayeskme.embeddings.embedding import Embedding, embed
from bayeskme.interop.distributions import is_distribution
from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import read, read_vector
from bayeskme.numerics.randomness import Key

_LEAST_ROWS = 5
_MAX_ROWS = 2000  # each kernel costs an eigendecomposition


def calibrate_with_discrepancy(
    prior: Any,
    simulator: Any,
    x: Any,
    y: Any,
    *,
    groups: Any = None,
    kernel: Kernel | None = None,
    num_simulations: int = 1000,
    executor: Executor | None = None,
    key: Key = 0,
    runs: Runs | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool = True,
    timeout: float | None = None,
) -> InputCalibration:
    """Kennedy and O'Hagan's calibration: y = r(x, θ) + δ(x) + noise, with a Gaussian process δ.

    Args:
        prior: As in `calibrate`, like the arguments after `kernel`.
        simulator: `simulator(rng, params, x)`, or a `JaxSimulator` of `fn(key, params, x)`, which
            gives one number for each row of `x`.
        x: The inputs at which `y` was measured.
        y: One measurement for each row of `x`.
        groups: A label for each row, such as its batch. A group's errors share a random part.
        kernel: The shape of δ's covariance. None averages over kernels of five widths.
            The sizes of δ and of the noise are always inferred.
    """
    checks.require_concrete(x, y, kernel, what="`calibrate_with_discrepancy`")
    data = read_measurements(x, y, groups)
    checks.enough_rows(len(data.x), "x", _LEAST_ROWS, "a discrepancy")
    checks.dense_size(len(data.x), "A discrepancy", "Average nearby rows of `x`.", _MAX_ROWS)
    fit = calibrate(
        prior,
        at_inputs(simulator, x),
        data.observed(),
        method=InputMethod(simulator, data, Discrepancy(data, kernel)),
        num_simulations=num_simulations,
        executor=executor,
        key=key,
        runs=runs,
        checkpoint=checkpoint,
        progress=progress,
        timeout=timeout,
    )
    return InputCalibration(fit, "discrepancy")


def calibrate_under_shift(
    prior: Any,
    simulator: Any,
    x: Any,
    y: Any,
    *,
    target: Any = None,
    ratios: Any = None,
    groups: Any = None,
    num_simulations: int = 1000,
    executor: Executor | None = None,
    key: Key = 0,
    runs: Runs | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool = True,
    timeout: float | None = None,
) -> InputCalibration:
    """The parameters that predict best where the simulator will be used, even if it is wrong.

    Args:
        prior: As in `calibrate`, like the arguments after `groups`.
        simulator: As in `calibrate_with_discrepancy`.
        x: The inputs at which `y` was measured.
        y: One measurement for each row of `x`.
        target: The inputs that matter: rows like `x`, an `Embedding` or a NumPyro distribution.
            Density ratios are then estimated by kernel mean matching.
        ratios: In place of `target`: its density over that of `x`, at each row, up to a factor.
        groups: A label for each row, such as its batch. Errors may be related within a group.
    """
    checks.require_concrete(x, y, target, ratios, what="`calibrate_under_shift`")
    data = read_measurements(x, y, groups, ratios=ratios)
    fit = calibrate(
        prior,
        at_inputs(simulator, x),
        data.observed(),
        method=InputMethod(simulator, data, *_shift(data, target, ratios)),
        num_simulations=num_simulations,
        executor=executor,
        key=key,
        runs=runs,
        checkpoint=checkpoint,
        progress=progress,
        timeout=timeout,
    )
    return InputCalibration(fit, "shift")


def _shift(data: Measurements, target: Any, ratios: Any) -> tuple[Shift, list[str]]:
    """The weighted likelihood, and any reason to doubt its weights."""
    problems = []
    if (target is None) == (ratios is None):
        raise TypeError("Give either `target`, the inputs that matter, or their density `ratios`.")
    if ratios is None:
        if not isinstance(target, Embedding) and not is_distribution(target):
            read(target, "target", data.schema)  # so that an error names this argument
            target = embed(target)
        goal = read_distribution(target, "target", data.x, data.schema)
        estimate = fit_ratio(data.x, goal, None, None)
        ratios, size = estimate.weights, estimate.effective_sample_size
        problems += [f"`x` does not cover `target`: {estimate.overlap}."] * (not estimate.reliable)
    else:
        ratios = read_vector(ratios, "ratios", len(data.kept))[data.kept]
        if ratios.min() < 0 or not ratios.any():
            raise ValueError(
                "`ratios` are ratios of densities: none is negative, and not all are 0."
            )
        size = effective_size(ratios / ratios.max())
    if size < _LEAST_ROWS:
        raise ValueError(
            f"For the target, the rows of `x` are worth {size:.1f} measurements, and at least "
            f"{_LEAST_ROWS} are needed. Measure nearer to it, or use `calibrate_with_discrepancy`."
        )
    return Shift(ratios, data.units, size), problems
