"""Two mistakes that no run's output shows: a simulator's own seed, and float32's coarse steps."""

import dis
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType
from typing import Any

import jax
import numpy as np

from bayeskme.calibration.running.simulators import JaxSimulator, NumPyroSimulator

_SEEDING = {"default_rng", "RandomState", "Generator", "Random", "seed", "manual_seed", "PRNGKey"}
_LEAST_STEPS = 2  # in a standard deviation; rounding then adds 2% to the variance
_AMPLE_STEPS = 1e5  # in the prior's; a posterior that is narrower still has found a point


def warn_of_own_seed(simulator: Any) -> None:
    """Warn if the simulator ignores the random numbers that it is given, and seeds its own.

    By its outputs it is just a deterministic simulator, which is allowed. Only its code can tell.
    """
    if isinstance(simulator, NumPyroSimulator) or simulator is None:
        return
    function = inspect.unwrap(simulator.fn if isinstance(simulator, JaxSimulator) else simulator)
    bound = 0
    while isinstance(function, partial):
        bound += len(function.args)
        function = function.func
    if not inspect.isroutine(function):
        function, bound = inspect.unwrap(type(function).__call__), bound + 1
    code, bound = getattr(function, "__code__", None), bound + inspect.ismethod(function)
    if code is None or code.co_argcount <= bound or _reads(code, code.co_varnames[bound]):
        return
    names = set(_names(code, function.__globals__, set()))
    if names & _SEEDING or {"random", "key"} <= names:
        source = code.co_varnames[bound]
        warnings.warn(
            f"`simulator` ignores its argument `{source}` and seeds its own random numbers. With a "
            "fixed seed every run has the same noise, so it counts as deterministic and the "
            f"posterior is far too narrow. Draw the noise, or the seed, from `{source}`.",
            stacklevel=3,
        )


def _reads(code: CodeType, name: str) -> bool:
    """Whether the code uses an argument before it assigns to that name."""
    for step in dis.get_instructions(code):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        is_local = any(kind in step.opname for kind in ("FAST", "DEREF", "CLOSURE"))
        if is_local and name in names:
            return not (step.opname.startswith("STORE") and names[0] == name)
    return False


def _names(code: CodeType, scope: dict, seen: set[CodeType]) -> Iterator[str]:
    """The global names and attributes in the code, and in its module's functions that it calls."""
    seen.add(code)
    yield from code.co_names
    called = [scope.get(name) for name in code.co_names]
    helpers = [f.__code__ for f in called if inspect.isfunction(f) and f.__globals__ is scope]
    for inner in (*code.co_consts, *helpers):
        if isinstance(inner, CodeType) and inner not in seen:
            yield from _names(inner, scope, seen)


def require_resolution(
    simulator: Any,
    prior: Mapping[str, np.ndarray],
    posterior: Callable[[], Mapping[str, np.ndarray]] | None = None,
) -> None:
    """Refuse parameters that 32 bits blur, judged by the prior's draws or else the posterior's."""
    if not isinstance(simulator, JaxSimulator) or jax.dtypes.canonicalize_dtype(float).itemsize > 4:
        return
    for name, draws in prior.items():
        if not _is_coarse(draws, _AMPLE_STEPS):
            continue
        if _is_coarse(judged := posterior()[name] if posterior else draws, _LEAST_STEPS):
            raise ValueError(
                f"`simulator` runs in JAX's float32 and int32, which cannot resolve {name!r}: its "
                f"{'posterior' if posterior else 'prior'} is near {np.median(judged):.7g} with sd "
                f"{judged.std(axis=0).min():.2g}. Shift or rescale that parameter, or call "
                "`jax.config.update('jax_enable_x64', True)` first."
            )


def _is_coarse(draws: np.ndarray, steps: float) -> bool:
    """Whether some entry is out of range in 32 bits, or has fewer `steps` in its spread."""
    size = np.median(np.abs(draws), axis=0)
    if draws.dtype.kind != "f":
        return bool(np.any(size > np.iinfo(np.int32).max))
    with np.errstate(all="ignore"):
        step = np.maximum(np.spacing(np.float32(size)), np.finfo(np.float32).tiny)
        return bool(np.any((np.ptp(draws, axis=0) > 0) & ~(draws.std(axis=0) > steps * step)))
