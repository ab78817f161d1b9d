"""The account of one calibration's runs: each is seeded, made once, checked and kept."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np

from bayeskme.calibration.data.observation import MismatchError, Observation
from bayeskme.calibration.data.records import Record, is_finite
from bayeskme.calibration.running.execution import Runner
from bayeskme.calibration.running.triage import History, Triage
from bayeskme.calibration.runs import Run, Runs
from bayeskme.calibration.storage.resumption import Plan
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
    with closing(runner):
        runner.run({i: (row, seed(i)) for i, row in enumerate(rows_of(values))}, runs.__setitem__)
    return Runs.from_rows([runs[i] for i in sorted(runs)])


class Ledger:
    """Runs that were `given`, then new ones in the order that they were asked for or added."""

    def __init__(
        self,
        prior: Prior,
        observation: Observation,
        runner: Runner,
        key: Key,
        given: Sequence[Run],
        plan: Plan | None,
    ) -> None:
        self.prior, self.observation, self.runner = prior, observation, runner
        self.path = plan and plan.checkpoint.path
        self.on_progress: Callable[[Run], object] = lambda run: None
        self.unsaved: dict[int, Run] = {}
        self._plan, self._key = plan, key
        self._seed, self._noise = seeds(key, (SIMULATOR, len(given))), seeds(key, (NOISE,))
        self._runs: dict[int, Run] = dict(enumerate(given))
        self._vectors: dict[int, np.ndarray] = {}
        self._mismatches: list[MismatchError] = []
        self._outside = np.empty(0, int)
        self._history = History()
        self._given = self._asked = len(given)

    @property
    def runs(self) -> Runs:
        return Runs.from_rows([self._runs[index] for index in sorted(self._runs)])

    def given(self) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates and outputs of the given runs, less any that the prior rules out."""
        theta, outputs = self._take_in(range(self._given))
        if not len(theta):
            raise ValueError(
                "No row of `runs` has parameters inside the prior's support. Check their units."
            )
        if self._mismatches:
            self.require_success()
        return theta, outputs

    def add(self, runs: Sequence[Run]) -> tuple[np.ndarray, np.ndarray]:
        """Enter runs that were made elsewhere, and return what `given` would for them."""
        indices = self._next(len(runs))
        self._runs.update(zip(indices, runs, strict=True))
        return self._take_in(indices)

    def simulate(self, theta: np.ndarray) -> np.ndarray:
        """The outputs at these coordinates, from the checkpoint where it has them."""
        if not len(theta):
            return np.empty((0, len(self.observation.flat)))
        indices = self._next(len(theta))
        wanted = dict(zip(indices, rows_of(self.prior.values(theta)), strict=True))
        if self._plan is not None:
            stored = self._plan.replay({i - self._given: row for i, row in wanted.items()})
            for number, run in stored.items():
                run = self._runs[self._given + number] = self.judge(self._given + number, run)
                self._history.count(run)
                self.on_progress(run)
            if len(stored) < len(wanted):
                self._plan.begin()
        jobs = {i: (values, self._seed(i)) for i, values in wanted.items() if i not in self._runs}
        triage = Triage(self, jobs, self._history)
        try:
            triage.make()
        finally:
            self.save()
        self._runs.update(triage.held)  # not stored: the simulator may be simply broken
        self.require_success()
        return self._outputs(indices)

    def require_success(self) -> None:
        """Stop if no run so far has been of any use."""
        if self._vectors:
            return
        if self._mismatches:
            raise self._mismatches[0]
        first = self._runs[min(self._runs)].parameters
        raise ValueError(
            f"All {len(self._runs)} runs of `simulator` failed. The first, at "
            f"{ {name: value.tolist() for name, value in first.items()} }:\n\n"
            f"{self.runs.first_traceback}"
        )

    def numbers(self, size: int) -> np.ndarray:
        """The number of the run in each of a study's rows."""
        return np.delete(np.arange(size + len(self._outside)), self._outside)

    def measured(self, index: int) -> Record:
        """A successful run as it would have been observed."""
        return self._measured(index, self._runs[index].output or {})

    def judge(self, index: int, run: Run) -> Run:
        """The run, marked as usable or with the reason why not. A negative number is a trial."""
        if run.output is None:
            reason = run.traceback or "The run has no output."
        else:
            reason = self._compare(index, run.output)
        return run._replace(traceback=reason, usable=not reason)

    def keep(self, index: int, run: Run) -> None:
        """Enter a new run that has been judged. The next `save` stores it."""
        self._runs[index] = run
        if self._plan is not None:
            self.unsaved[index - self._given] = run
        if len(self._mismatches) >= _MISMATCHES:
            self.require_success()

    def save(self) -> None:
        if self._plan is not None and self.unsaved:
            self._plan.save(self.unsaved)
            self.unsaved = {}

    def controls(self) -> Iterator[Run]:
        """The runs that succeeded, latest first."""
        return (self._runs[i] for i in reversed(self._vectors) if i not in self._outside)

    def _next(self, size: int) -> range:
        self._asked += size
        return range(self._asked - size, self._asked)

    def _take_in(self, indices: range) -> tuple[np.ndarray, np.ndarray]:
        theta = self.prior.coordinates(Runs.from_rows([self._runs[i] for i in indices]).parameters)
        inside = np.isfinite(self.prior.log_prob(theta))
        self._outside = np.r_[self._outside, indices.start + np.flatnonzero(~inside)]
        for index in indices:
            self._runs[index] = self.judge(index, self._runs[index])
        rng = generator(self._key, JITTER, *filter(None, [indices.start]))
        return self.prior.jittered(theta[inside], rng), self._outputs(indices)[inside]

    def _measured(self, index: int, output: Record) -> Record:
        rng = np.random.default_rng(self._noise(abs(index))) if self.observation.noisy else None
        return self.observation.measured(output, rng)

    def _compare(self, index: int, output: Record) -> str:
        """Keep the run's vector, or return the reason why it has none."""
        try:
            vector = self.observation.vector(self._measured(index, output))
        except MismatchError as error:
            if is_finite(output):
                self._mismatches.append(error)
                return str(error)
            vector = np.array(np.nan)  # a bare NaN or None may stand for any shape
        except Exception:
            return traceback.format_exc()
        if not np.isfinite(vector).all():
            return "The output, or its summary, has NaN or infinite values."
        if index >= 0:
            self._vectors[index] = vector
        return ""

    def _outputs(self, indices: range) -> np.ndarray:
        blank = np.full(len(self.observation.flat), np.nan)
        return np.stack([self._vectors.get(index, blank) for index in indices])
