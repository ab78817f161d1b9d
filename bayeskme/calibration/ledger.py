"""The account of one calibration's runs: each is seeded, made once, checked and kept."""

import traceback
from collections.abc import Callable, Sequence

import numpy as np

from bayeskme.calibration.checkpoint import Checkpoint
from bayeskme.calibration.execution import Runner
from bayeskme.calibration.observation import MismatchError, Observation
from bayeskme.calibration.records import Record, is_finite
from bayeskme.calibration.runs import Run, Runs
from bayeskme.interop.priors import Prior
from bayeskme.numerics.randomness import Key, generator

# Streams of a key. The method has stream 0.
SIMULATOR, NOISE, JITTER, POSTERIOR, PREDICTIVE = range(1, 6)
_MISMATCHES = 3  # this many misshapen runs, before any good one, mean that `observed` is wrong


def seeds(key: Key, stream: Sequence[int]) -> Callable[[int], np.random.SeedSequence]:
    """Each run's seed, which depends on nothing but the key, the stream and the run's number."""
    entropy = generator(key, *stream).integers(2**63, size=2).tolist()
    return lambda index: np.random.SeedSequence(entropy, spawn_key=(index,))


def rows_of(values: Record) -> list[Record]:
    size = len(next(iter(values.values())))
    return [{name: array[i, ...] for name, array in values.items()} for i in range(size)]


def predictive_runs(runner: Runner, values: Record, key: Key, *stream: int) -> Runs:
    """New runs at these parameters, which are no part of a calibration's account."""
    seed, runs = seeds(key, (PREDICTIVE, *stream)), dict[int, Run]()
    runner.run({i: (row, seed(i)) for i, row in enumerate(rows_of(values))}, runs.__setitem__)
    return Runs.from_rows([runs[i] for i in sorted(runs)])


class Ledger:
    """Runs that were `given`, then new ones in the order that the method asked for them."""

    def __init__(
        self,
        prior: Prior,
        observation: Observation,
        runner: Runner,
        key: Key,
        given: Sequence[Run],
        checkpoint: Checkpoint | None,
    ) -> None:
        self.prior, self.observation, self.runner = prior, observation, runner
        self.on_progress: Callable[[Run], object] = lambda run: None
        self._checkpoint, self._key = checkpoint, key
        self._seed, self._noise = seeds(key, (SIMULATOR, len(given))), seeds(key, (NOISE,))
        self._runs: dict[int, Run] = dict(enumerate(given))
        self._vectors: dict[int, np.ndarray] = {}
        self._mismatches: list[MismatchError] = []
        self._outside = np.empty(0, int)
        self._given = self._asked = self._saved = len(given)

    @property
    def runs(self) -> Runs:
        return Runs.from_rows([self._runs[index] for index in sorted(self._runs)])

    def given(self) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates and outputs of the given runs, less any that the prior rules out."""
        theta = self.prior.coordinates(self.runs.parameters)
        inside = np.isfinite(self.prior.log_prob(theta))
        if not inside.any():
            raise ValueError(
                "No row of `runs` has parameters inside the prior's support. Check their units."
            )
        self._outside = np.flatnonzero(~inside)
        for index in range(self._given):
            self._enter(index, self._runs[index])
        theta = self.prior.jittered(theta[inside], generator(self._key, JITTER))
        return theta, self._outputs(range(self._given))[inside]

    def simulate(self, theta: np.ndarray) -> np.ndarray:
        """The outputs at these coordinates, from the checkpoint where it has them."""
        if not len(theta):
            return np.empty((0, len(self.observation.flat)))
        indices = range(self._asked, self._asked + len(theta))
        self._asked = indices.stop
        wanted = dict(zip(indices, rows_of(self.prior.values(theta)), strict=True))
        self._replay(wanted, theta)
        jobs = {i: (values, self._seed(i)) for i, values in wanted.items() if i not in self._runs}
        try:
            self.runner.run(jobs, self._finish, self._save)
        finally:
            self._save()
        return self._outputs(indices)

    def require_success(self) -> None:
        """Stop if no run so far has been of any use."""
        if self._vectors:
            return
        if self._mismatches:
            raise self._mismatches[0]
        raise ValueError(
            f"All {len(self._runs)} runs of `simulator` failed. The first, at "
            f"{ {name: value.tolist() for name, value in self._runs[0].parameters.items()} }:\n\n"
            f"{self.runs.first_traceback}"
        )

    def numbers(self, size: int) -> np.ndarray:
        """The number of the run in each of a study's rows."""
        return np.delete(np.arange(size + len(self._outside)), self._outside)

    def measured(self, index: int) -> Record:
        """A successful run as it would have been observed."""
        noisy = self.observation.noisy
        rng = np.random.default_rng(self._noise(index)) if noisy else None
        return self.observation.measured(self._runs[index].output or {}, rng)

    def _replay(self, wanted: dict[int, Record], theta: np.ndarray) -> None:
        stored = self._checkpoint.replayed if self._checkpoint else {}
        moved = {}
        for row, (index, values) in enumerate(wanted.items()):
            if (run := stored.get(index - self._given)) is not None:
                self._finish(index, run)
                self._saved += 1
                if any(not np.array_equal(run.parameters[n], v) for n, v in values.items()):
                    moved[row] = run
        if moved:
            # Another machine's rounding changed the design. The stored one is as good.
            made = self.prior.coordinates(Runs.from_rows(list(moved.values())).parameters)
            theta[list(moved)] = made + (theta - self.prior.rounded(theta))[list(moved)]

    def _finish(self, index: int, run: Run) -> None:
        self._enter(index, run)
        self.on_progress(self._runs[index])
        if len(self._mismatches) >= _MISMATCHES:
            self.require_success()

    def _enter(self, index: int, run: Run) -> None:
        self._runs[index] = run
        if run.output is None:
            reason = run.traceback or "The run has no output."
        else:
            reason = self._compare(index, run.output)
        self._runs[index] = run._replace(traceback=reason, usable=not reason)

    def _compare(self, index: int, output: Record) -> str:
        """Keep the run's vector, or return the reason why it has none."""
        try:
            vector = self.observation.vector(self.measured(index))
        except MismatchError as error:
            if is_finite(output):
                self._mismatches.append(error)
                return str(error)
            vector = np.array(np.nan)  # a bare NaN or None may stand for any shape
        except Exception:
            return traceback.format_exc()
        if not np.isfinite(vector).all():
            return "The output, or its summary, has NaN or infinite values."
        self._vectors[index] = vector
        return ""

    def _save(self) -> None:
        if self._checkpoint is not None and len(self._runs) > self._saved:
            new = {i - self._given: run for i, run in self._runs.items() if i >= self._given}
            self._checkpoint.save(new)
            self._saved = len(self._runs)

    def _outputs(self, indices: range) -> np.ndarray:
        if indices.start >= self._given or self._mismatches:
            self.require_success()
        blank = np.full(len(self.observation.flat), np.nan)
        return np.stack([self._vectors.get(index, blank) for index in indices])
