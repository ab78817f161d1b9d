"""Three kinds of simulator behind one call: parameters and seeds in, finished runs out."""

import inspect
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from bayeskme.calibration.data.records import Record, to_record
from bayeskme.calibration.runs import Run
from bayeskme.interop.distributions import is_distribution
from bayeskme.interop.models import forward, output_sites, without
from bayeskme.interop.priors import as_model
from bayeskme.numerics import checks
from bayeskme.numerics.programs import Program

Job = tuple[Record, np.random.SeedSequence]


class JaxSimulator:
    """A simulator `fn(key, params)` of one run, to be compiled and vmapped.

    `fn` is any callable that JAX can trace. Each calibration reads it afresh, and compiles it again
    only if it has changed. It makes `batch_size` runs at once: lower that if memory is short.
    """

    def __init__(self, fn: Callable[[Any, dict], Any], *, batch_size: int = 64) -> None:
        if not callable(fn):
            raise TypeError(f"`fn` must be a function `fn(key, params)`, not {fn!r}.")
        self.fn, self.batch_size = fn, checks.count(batch_size, "batch_size")

    def __call__(self, rng: np.random.Generator, params: dict) -> Any:
        """One run, as a plain simulator makes it."""
        return self.fn(_key(rng.integers(2**32, size=2, dtype=np.uint32)), params)


class NumPyroSimulator(JaxSimulator):
    """A NumPyro model of no arguments, run forwards with the prior's sites fixed.

    `outputs` names the site, or sites, that make up one run's output. By default they are the
    sites with `obs=`, or else the last one.
    """

    def __init__(
        self,
        model: Callable[[], Any],
        outputs: str | Sequence[str] | None = None,
        *,
        batch_size: int = 64,
    ) -> None:
        self.model, self.outputs = model, output_sites(model, outputs)
        super().__init__(partial(forward, model, tuple(self.outputs)), batch_size=batch_size)


def _key(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


class Vectorized:
    """A `JaxSimulator` as one calibration sees it: each process traces it once, on first use."""

    def __init__(self, simulator: JaxSimulator) -> None:
        self.fn, self.batch_size, self._id = simulator.fn, simulator.batch_size, uuid.uuid4()

    def __call__(self, jobs: Sequence[Job]) -> list[Record]:
        padded = [*jobs, *[jobs[-1]] * (self.batch_size - len(jobs))]
        words = np.stack([seed.generate_state(2) for _, seed in padded])
        params = {name: np.stack([values[name] for values, _ in padded]) for name in jobs[0][0]}
        known = _compiled_for(self._id)
        layout = tuple((name, value.shape, value.dtype) for name, value in params.items())
        if layout not in known:
            batch = jax.vmap(lambda words, params: self.fn(_key(words), params))
            known[layout] = _compile(Program(batch, words, params))
        outputs = jax.device_get(known[layout](words, params))
        rows = (jax.tree.map(lambda a, i=i: a[i], outputs) for i in range(len(jobs)))
        return [to_record(row, "simulator") for row in rows]


@lru_cache(maxsize=8)
def _compiled_for(calibration: uuid.UUID) -> dict[tuple, Callable]:
    """Kept outside `Vectorized`, which a worker receives anew with every batch."""
    return {}


_compile = lru_cache(maxsize=8)(jax.jit)


def resolve(prior: Any, simulator: Any, observed: Any) -> tuple[Any, Any]:
    """The prior and the simulator, where either may have come as a whole NumPyro model."""
    if simulator is not None and not callable(simulator):
        raise TypeError(
            "`simulator` must be a function `simulator(rng, params)`, a `JaxSimulator` or a "
            f"NumPyro model, not {simulator!r:.80}."
        )
    if simulator is not None and (simulator is prior or _takes_no_arguments(simulator)):
        names = list(observed) if isinstance(observed, Mapping) else None
        simulator = NumPyroSimulator(simulator, names)
    if not isinstance(simulator, NumPyroSimulator):
        return prior, simulator
    # An output is never a parameter, whether or not the prior is the very same function.
    if isinstance(prior, Mapping) and (both := [n for n in simulator.outputs if n in prior]):
        raise ValueError(f"`prior` has sites {both}, which are the model's outputs. Remove them.")
    if callable(prior) and not is_distribution(prior):
        prior = without(as_model(prior), simulator.outputs)
    return prior, simulator


def _takes_no_arguments(function: Callable) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # compiled functions have no signature
        return False
    return all(p.default is not p.empty and p.name not in ("rng", "params") for p in parameters)


def run_each(simulator: Any, jobs: Sequence[Job], x64: bool) -> Iterator[Run]:
    """Make the runs in order, in the user's JAX mode. An exception fails only its own runs."""
    vectorized = isinstance(simulator, Vectorized)
    step = simulator.batch_size if vectorized else 1
    for start in range(0, len(jobs), step):
        group = jobs[start : start + step]
        outputs: Sequence[Record | None]
        try:
            with jax.enable_x64(x64):
                outputs = simulator(group) if vectorized else [_call(simulator, *group[0])]
            reason = ""
        except Exception:
            outputs, reason = [None] * len(group), traceback.format_exc()
        for (parameters, _), output in zip(group, outputs, strict=True):
            yield Run(parameters, output, reason)


def _call(simulator: Callable, parameters: Record, seed: np.random.SeedSequence) -> Record:
    params = {name: value.copy()[()] for name, value in parameters.items()}
    return to_record(simulator(np.random.default_rng(seed), params), "simulator")
