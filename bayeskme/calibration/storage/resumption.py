"""How one call of `calibrate` takes up a checkpoint: which runs to replay, and may it trust them?

A method's choices follow from its key and its runs' outputs. So the same call asks for the stored
runs again, one by one, and ends at the same answer. For any other call they are a starting table.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bayeskme.calibration.data.observation import MismatchError, Observation
from bayeskme.calibration.data.records import Record, fingerprint, is_text
from bayeskme.calibration.running.execution import DIED, TIMED_OUT, Runner
from bayeskme.calibration.running.triage import job_of, kind_of, outage
from bayeskme.calibration.runs import Run
from bayeskme.calibration.storage.checkpoint import Checkpoint
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import generator

_MOST_CHECKED = 8  # runs; two coins that differ agree so often 1 time in 256
_MOST_FAILED = 3  # runs that are made again in vain before the check is given up
_COINCIDENCE = 0.05  # the chance that another simulator's outputs would be the same


class Diverged(Exception):
    """The method does not ask for the stored runs, as when `summary` has changed."""


class Plan:
    """The part of a checkpoint that one call makes, numbered from 0, and the runs `earlier`.

    `settings` identify the call. With `replay` off, every stored run counts as earlier. An
    `obstacle` is raised in place of making any new run.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: dict[str, Any],
        obstacle: Exception | None,
        *,
        replay: bool,
    ) -> None:
        self.checkpoint, self._settings, self._obstacle = checkpoint, settings, obstacle
        self._first, self._end, self._begun = checkpoint.next_id, np.inf, False
        end = np.inf
        for first, stored in sorted(checkpoint.plans.items(), reverse=True) if replay else ():
            if stored == settings:
                self._first, self._end, self._begun = first, end, True
            # The call that a fit was extended from can still be replayed, and so can its script.
            if self._begun or not (stored and stored["extension"]):
                break
            end = first
        ids = sorted(checkpoint.runs)
        self.earlier = [checkpoint.runs[i] for i in ids if i < self._first]
        self._unused = {i - self._first for i in ids if self._first <= i < self._end}

    def replay(self, wanted: Mapping[int, Record]) -> dict[int, Run]:
        """Those of the wanted runs that are stored."""
        runs = {n: self.checkpoint.runs[self._first + n] for n in wanted if n in self._unused}
        same = (fingerprint(run.parameters) == fingerprint(wanted[n]) for n, run in runs.items())
        if not all(same) or self._first + max(wanted) >= self._end:
            raise Diverged
        self._unused -= runs.keys()
        return runs

    def begin(self) -> None:
        """Prepare for new runs. A file that cannot be written fails here, before any is made."""
        if self._obstacle:
            raise self._obstacle
        if not self._begun:
            self.checkpoint.add({"plan": self._settings, "first": self._first})
            self._begun = True

    def save(self, runs: Mapping[int, Run]) -> None:
        self.checkpoint.add_runs({self._first + number: run for number, run in runs.items()})

    def finish(self) -> None:
        """Check that the method used every stored run, and say if they could not be checked."""
        if self._unused:
            raise Diverged
        if self._obstacle:
            warnings.warn(
                "`simulator` now fails where it succeeded before, so it is not known whether it "
                f"made the runs in {self.checkpoint.path}. They are used as they are.",
                stacklevel=checks.user_stacklevel(),
            )


def not_stored(given: Sequence[Run], checkpoint: Checkpoint) -> list[Run]:
    """The given runs, less those that the checkpoint holds too, which must not count twice."""

    def identity(run: Run) -> tuple:
        return str(run.seed), fingerprint(run.parameters), fingerprint(run.output)

    stored, others = Counter(map(identity, checkpoint.runs.values() if given else ())), []
    for run in given:
        stored[mark := identity(run)] -= 1
        if stored[mark] < 0:
            others.append(run)
    return others


def recheck(checkpoint: Checkpoint, runner: Runner, observation: Observation) -> Exception | None:
    """Refuse a simulator that has changed, and withdraw failures that it no longer gives.

    If the simulator fails on the stored runs, the error is returned: it matters only for new ones.
    """
    rng = generator(0)

    def works(run: Run) -> bool:
        return run.usable or observation.usable(run.output, rng) is not None

    good = {i: run for i, run in sorted(checkpoint.runs.items()) if works(run)}
    obstacle = _compare([run for run in good.values() if run.seed], runner, observation, checkpoint)
    kinds, mended = defaultdict(list), []
    for i in sorted(checkpoint.runs.keys() - good.keys()) if obstacle is None else ():
        run = checkpoint.runs[i]
        if run.seed and _is_safe(run, runner):
            kinds[kind_of(run)].append(i)
        elif not good and not run.seed and run.lost:
            mended.append(i)  # a simulator that never worked was simply broken
    again = runner.each([job_of(checkpoint.runs[ids[-1]]) for ids in kinds.values()])
    mended += [i for ids, run in zip(kinds.values(), again, strict=True) if works(run) for i in ids]
    if mended:
        checkpoint.add({"withdrawn": mended})
    return obstacle


def _is_safe(run: Run, runner: Runner) -> bool:
    """Whether the run can fail as it did without taking this process with it."""
    if run.traceback == TIMED_OUT:
        return runner.timeout is not None
    return runner.executor is not None or not run.reason.startswith((DIED, "SystemExit"))


def _compare(
    runs: list[Run], runner: Runner, observation: Observation, checkpoint: Checkpoint
) -> Exception | None:
    """Make the latest stored run again; and more of them if many runs share its output."""

    def seen(run: Run) -> Record:
        try:  # other parts, such as a run's duration, may well vary
            return observation.measured(run.output or {}, None)
        except MismatchError:
            return {}

    def again(run: Run) -> Run:
        (new,) = runner.each([job_of(run)])
        if new.lost and observation.usable(new.output, generator(0)) is None:
            return new._replace(traceback=new.traceback or "The output has NaN.")
        return new

    marks = [fingerprint(seen(run)) for run in runs]
    counts, chance, failures, changed = Counter(marks), 1.0, [], None
    for at in sorted(range(len(runs)), key=lambda i: (counts[marks[i]], -i))[:_MOST_CHECKED]:
        if (new := again(runs[at])).traceback:
            failures.append(new)
            if len(failures) == _MOST_FAILED:
                break
            continue
        if changed is None and not _agree(seen(new), seen(runs[at])):
            changed, chance = new, 1.0
        if changed and not _agree(seen(new), seen(again(new))):
            warnings.warn(
                "`simulator` gives other outputs for the same parameters and `rng`, so it is not "
                f"known whether it made the runs in {checkpoint.path}. They are used as they are.",
                stacklevel=checks.user_stacklevel(),
            )
            return None
        chance *= (counts[marks[at]] - 1) / len(runs)
        if chance < (_COINCIDENCE**2 if changed else _COINCIDENCE):  # a refusal must be surer
            break
    if failures and chance == 1:
        return outage(failures[-1])
    # A run that keeps failing while others succeed shows an edit too, unless it ran out of time.
    for run in failures[:1] if changed is None else ():
        if run.traceback != TIMED_OUT and all(again(run).traceback for _ in range(_MOST_FAILED)):
            changed = run
    if changed:
        raise ValueError(
            f"`checkpoint` {checkpoint.path} was made by another simulator: its run at "
            f"{ {name: value.tolist() for name, value in changed.parameters.items()}!s:.200} "
            "now gives another output. Give a new path. If the difference does not matter, also "
            "pass `runs=bk.load_runs(old_path)`."
        )
    return None


def _agree(first: Record, second: Record) -> bool:
    """Whether two outputs are equal, but for the rounding of another processor."""

    def close(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape != b.shape or is_text(a) or is_text(b) or "f" not in a.dtype.kind + b.dtype.kind:
            return np.array_equal(a, b)
        eps = max(float(np.finfo(x.dtype).eps) for x in (a, b) if x.dtype.kind == "f")
        size = np.abs(a[np.isfinite(a)].astype(float)).max(initial=0)
        return np.allclose(a, b, eps**0.5, 16 * eps * size, equal_nan=True)

    return first.keys() == second.keys() and all(close(a, second[n]) for n, a in first.items())
