"""Did a run fail because of its parameters, or because the machine did?

A run is fixed by its parameters and seed. So a failure is the run's own if it happens again while
a control, a run that once succeeded, still succeeds. Failures are held back until that is known.
"""

import itertools
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from bayeskme.calibration.data.records import fingerprint
from bayeskme.calibration.running.execution import Runner
from bayeskme.calibration.running.simulators import Job
from bayeskme.calibration.runs import Run

_STREAK = 10  # failures in a row that halt a round; 1 in 1,000 where half of all runs fail
_REPEATS = 3  # of a new kind of failure; a machine that fails 1 run in 5 passes under 1% of times
_CONTROLS = 5, 60  # the fewest and most that must fail in a row before the work stops
_FALSE_STOP = 1e-4  # the chance that so many fail at the simulator's usual rate
_PAUSE = 0.01  # seconds after the first failed control; it doubles
_PATIENCE = 2.0, 600.0  # an outage is waited out for as long as a run takes, within these seconds
_CONTROL = -1  # a control's number


class Account(Protocol):
    """Where runs are judged and kept."""

    runner: Runner
    on_progress: Callable[[Run], object]

    def judge(self, index: int, run: Run) -> Run: ...
    def keep(self, index: int, run: Run) -> None: ...
    def save(self) -> None: ...
    def controls(self) -> Iterator[Run]: ...


@dataclass
class History:
    """What one calibration's rounds have shown of its simulator."""

    confirmed: set[tuple] = field(default_factory=set)  # kinds of failure that are runs' own
    seeded: bool = True  # whether a run comes out the same each time
    successes: int = 0
    failures: int = 0
    recent_failures: int = 0  # since the last success, so perhaps the machine's

    def count(self, run: Run) -> None:
        if run.lost:
            self.recent_failures += 1
        else:
            self.successes += 1
            self.failures, self.recent_failures = self.failures + self.recent_failures, 0

    @property
    def telling_streak(self) -> int:
        """How many controls must fail: a simulator with noise of its own fails some by chance."""
        rate = (self.failures + 0.5) / (self.failures + self.successes + 1)
        least, most = _CONTROLS
        return min(max(math.ceil(math.log(_FALSE_STOP, rate)), least), most)


def job_of(run: Run) -> Job:
    """What makes the run again. One whose seed is not known gets another."""
    return run.parameters, np.random.SeedSequence(**run.seed or {"entropy": 0})


def kind_of(run: Run) -> tuple[str, ...]:
    """Where a failure was raised, and its first words. Numbers in it vary from run to run."""
    place = re.findall(r'File ".*", line \d+', run.traceback)[-1:]
    return (*place, *re.findall(r"\b[A-Za-z]{2,}\b", run.reason)[:4])


def outage(run: Run) -> RuntimeError:
    return RuntimeError(
        "`simulator` now fails at parameters where it succeeded before, so the fault lies with the "
        "machine or the code. These failures were not counted, and their runs will be made again "
        f"when you carry on. The last:\n\n{run.traceback}"
    )


class Triage:
    """Makes one round's runs.

    `held` is left with the failures that could not be judged, since no run has ever succeeded.
    """

    def __init__(self, account: Account, jobs: Mapping[int, Job], history: History) -> None:
        self.held: dict[int, Run] = {}
        self._account, self._jobs, self._history = account, jobs, history
        self._control: Run | None = None  # one that has succeeded twice
        self._relapses = 0  # outages since a run was last kept
        self._waiting, self._streak = dict(jobs), _STREAK
        self._attempts: Counter[int] = Counter()
        self._passing: set[tuple] = set()  # kinds of failure that went away on another attempt

    def make(self) -> None:
        while self._waiting:
            self._work()
            if self.held and any(self._account.controls()):
                self._sort_out()

    def _work(self) -> None:
        """Make the waiting runs, until so many in a row have failed that the machine may have."""
        order, halted = list(self._waiting), False
        places = {index: place for place, index in enumerate(order)}

        def receive(index: int, run: Run) -> None:
            nonlocal halted
            del self._waiting[index]
            self._receive(index, run)
            if index in self.held and not halted:
                near = order[max(places[index] - self._streak, 0) : places[index] + self._streak]
                if len(_longest_streak(near, self.held)) >= self._streak:
                    halted = any(self._account.controls())

        again = all(index in self._attempts for index in order)
        self._account.runner.run(
            dict(self._waiting), receive, self._account.save, stop=lambda: halted, alone=again
        )
        self._streak *= 1 + halted  # where most runs fail, false alarms must stay few

    def _receive(self, index: int, run: Run) -> None:
        run = self._account.judge(index, run)
        if index not in self._attempts:
            self._account.on_progress(run)
        self._attempts[index] += 1
        self._history.count(run)
        if run.lost:
            self.held[index] = run
        else:
            self.held.pop(index, None)
            self._relapses = 0
            self._account.keep(index, run)

    def _sort_out(self) -> None:
        """Keep the held failures that are the runs' own, and make the others wait again."""
        kinds = defaultdict(list)
        for index in sorted(self.held):
            kinds[kind_of(self.held[index])].append(index)
        if (control := self._repeat_a_few(kinds)).lost:
            self._await_the_machine(control)
            self._passing.update(kinds)
            self._attempts.update({i: -self._attempts[i] for i in self.held})
        for kind, indices in kinds.items():
            if any(index not in self.held for index in indices):
                self._passing.add(kind)
            for index in filter(self.held.__contains__, indices):
                run = self.held.pop(index)
                # Where the seed does not fix a run, NaN may be a random outcome of the model.
                doubtful = kind in self._passing and (self._history.seeded or run.output is None)
                if doubtful and self._attempts[index] <= _REPEATS:
                    self._waiting[index] = self._jobs[index]
                else:
                    self._account.keep(index, run)
        self._history.confirmed = (self._history.confirmed | kinds.keys()) - self._passing
        self._account.save()

    def _repeat_a_few(self, kinds: Mapping[tuple, list[int]]) -> Run:
        """Make some failed runs of each kind again, beside a control, whose repeat is returned."""
        known, control = self._history.confirmed, self._control or next(self._account.controls())
        wanted = {k: 1 if k in known else _REPEATS for k in kinds.keys() - self._passing}
        jobs, repeats = {_CONTROL: job_of(control)}, list[Run]()

        def receive(index: int, run: Run) -> None:
            if index == _CONTROL:
                repeats.append(self._check(control, run))
            else:
                self._receive(index, run)

        while True:
            for kind, indices in kinds.items():
                if wanted.get(kind) and all(index in self.held for index in indices):
                    # The middle of a streak is the likeliest to be the machine's doing.
                    streak = _longest_streak(list(self._jobs), dict.fromkeys(indices))
                    chosen = [*dict.fromkeys([streak[len(streak) // 2], indices[-1], *indices])]
                    jobs |= {index: self._jobs[index] for index in chosen[: wanted[kind]]}
                    wanted[kind] = max(wanted[kind] - len(chosen), 0)
            if not jobs:
                return repeats[0]
            self._account.runner.run(jobs, receive, self._account.save, alone=True)
            if repeats[0].lost:
                return repeats[0]
            jobs = {}

    def _await_the_machine(self, failed: Run) -> None:
        """Return once a control succeeds, or raise if none does for a while."""
        runner, (least, most) = self._account.runner, _PATIENCE
        end = time.monotonic() + min(max(runner.typical_seconds, least), most)
        needed = self._history.telling_streak
        self._relapses += 1
        if self._relapses > needed:
            raise outage(failed)
        controls = itertools.cycle(list(itertools.islice(self._account.controls(), needed)))
        for tried, control in enumerate(controls, 1):
            time.sleep(max(min(_PAUSE * 2**tried, end - time.monotonic()), 0))
            if not (run := self._check(control, runner.each([job_of(control)])[0])).lost:
                return
            if tried >= needed and time.monotonic() >= end:
                raise outage(run)

    def _check(self, control: Run, again: Run) -> Run:
        """Judge a control's repeat, and note whether the seed fixes the output."""
        again = self._account.judge(_CONTROL, again)
        if not again.lost:
            self._control = control
            if control.seed and fingerprint(again.output) != fingerprint(control.output):
                self._history.seeded = False
        return again


def _longest_streak(order: list[int], failed: Mapping[int, object]) -> list[int]:
    groups = itertools.groupby(order, failed.__contains__)
    return max(([*group] for bad, group in groups if bad), key=len, default=[])
