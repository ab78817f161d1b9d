"""Calibration without a loop: ask for parameters, run them anywhere, and tell the outputs."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bayeskme.calibration.data.observation import MismatchError, Observation
from bayeskme.calibration.data.records import fingerprint, is_finite, to_record
from bayeskme.calibration.result import Calibration
from bayeskme.calibration.rounds import Proposal
from bayeskme.calibration.running.execution import Runner
from bayeskme.calibration.running.ledger import Ledger, rows_of
from bayeskme.calibration.runs import Run, Runs
from bayeskme.calibration.storage.checkpoint import Checkpoint
from bayeskme.calibration.storage.journal import Entry
from bayeskme.calibration.storage.resumption import not_stored
from bayeskme.calibration.study import Solution, Study
from bayeskme.calibration.surrogate.solve import conclude, solve
from bayeskme.calibration.surrogate.steering import Steering
from bayeskme.calibration.work import MIN_RUNS, Work, read_runs
from bayeskme.interop.priors import read_prior
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator

_PROPOSALS, _SEEDS = 20, 21  # streams of the key
_PRIME = 2**31 - 19  # seeds go up to it, so that they fit any language's signed integer
_WAIT_SECONDS = 600  # for other writers; each tell of a job array takes a few milliseconds
_GROWTH = 1.25  # of the successful runs between refits, which cost about a second each
_PRIOR_SHARE = 0.15  # of requests, so that a region that early runs missed can still be found
_ROUND_SHARE = 1 / 8  # of the runs, as in `calibrate`


class Request(NamedTuple):
    """A run to make. `params` holds NumPy values by site; `seed` is a positive int below 2³¹."""

    id: int
    params: dict[str, Any]
    seed: int


class Campaign(Summarized):
    """A calibration whose runs you make yourself: `ask`, `tell`, and then `result`.

    Args:
        prior: as in `calibrate`, like `observed`, `summary`, `observation_noise` and `runs`.
        checkpoint: a file that keeps every request and output. Any number of processes may open
            it at once, and each sees what the others have asked and told.
        key: an int or JAX key, which fixes the seeds, and the posterior from given runs.
    """

    def __init__(
        self,
        prior: Any,
        observed: Any,
        *,
        checkpoint: str | os.PathLike | None = None,
        key: Key = 0,
        summary: Callable[[Any], Any] | None = None,
        observation_noise: Any = None,
        runs: Runs | None = None,
    ) -> None:
        checks.require_concrete(prior, observed, observation_noise, key, what="`Campaign`")
        space, observation = read_prior(prior), Observation(observed, summary, observation_noise)
        runner = Runner(None, None, None)
        self._work = Work(space, observation, runner, _solve_in_order, "auto", key, False)
        self._given = read_runs(runs, space)
        self._offset, self._stride = generator(key, _SEEDS).integers(1, _PRIME, 2).tolist()
        self._guard = threading.RLock()
        self._guide: _Guide | None = None
        self._store = Checkpoint(checkpoint, space, observation.record)
        self._store.refresh(outputs=False)

    def ask(self, size: int) -> list[Request]:
        """`size` new runs to make, placed by all the outputs that have been told so far."""
        size, prior, store = checks.count(size, "size"), self._work.prior, self._store
        with self._guard:
            store.refresh()
            if self._guide is None or not self._guide.holds_for(store.runs):
                self._guide = _Guide(self._work, not_stored(self._given, store))
            proposal = self._guide.proposal(store.runs)
            with store.writing(_WAIT_SECONDS):
                first = store.next_id
                rng = generator(self._work.key, _PROPOSALS, first)
                theta = prior.sample(size, rng)
                if proposal and (steered := rng.random(size) >= _PRIOR_SHARE).any():
                    theta[steered] = proposal(int(steered.sum()), rng)
                rows = [
                    {"id": number, "parameters": values, "seed": self._seed(number)}
                    for number, values in enumerate(rows_of(prior.values(theta)), first)
                ]
                # These ids end whatever a call of `calibrate` had planned for them.
                store.add({"requests": rows, "plan": None, "first": first})
        return [*map(_request, rows)]

    def tell(self, id: int, output: Any) -> None:
        """Store the output of a request. It is on the disk when this returns.

        None or NaN says that the simulator fails at these parameters. If the machine failed,
        tell nothing. A failure may be told again as a success; a success stands.
        """
        with self._guard:
            number, store = self.request(id).id, self._store
            run = self._read(store.requests[number], output)
            with store.writing(_WAIT_SECONDS, outputs=False):
                if number in store.answered:
                    store.refresh()
                told = store.runs.get(number)
                if told is None or (told.failed and not run.failed):
                    store.add_runs({number: run})
                elif not run.failed and fingerprint(told.output) != fingerprint(run.output):
                    raise ValueError(
                        f"Request {number} already has another output, which stands. Check `id`, "
                        "and that the simulator takes all its randomness from the request's seed."
                    )

    def request(self, id: int) -> Request:
        """The request of this id, whichever process asked for it."""
        number = checks.count(id, "id", 0)
        with self._guard:
            self._store.refresh(outputs=False)
            if number not in self._store.requests:
                raise ValueError(
                    f"`id` {number} was never asked for in this campaign. Give the `.id` of a "
                    "request; to tell it from another process, open the same `checkpoint`."
                )
            return _request(self._store.requests[number])

    @property
    def pending(self) -> list[Request]:
        """The requests that have no output yet. They may be made at any time, or never."""
        with self._guard:
            self._store.refresh()
            return [
                _request(r) for i, r in self._store.requests.items() if i not in self._store.runs
            ]

    @property
    def runs(self) -> Runs:
        """The given runs, then the finished ones by id."""
        with self._guard:
            self._store.refresh()
            return Runs.from_rows(not_stored(self._given, self._store) + self._store.rows)

    def result(self) -> Calibration:
        """The posterior from the runs so far, in whatever order they were told."""
        if len(runs := self.runs) < MIN_RUNS:
            raise ValueError(
                f"A posterior needs at least {MIN_RUNS} runs, but {len(runs)} have been told. "
                "`ask` for more, and `tell` their outputs."
            )
        fit = self._work.fit(runs.rows, 0)
        fit.method, fit._ledger.path = solve, self._store.path  # for `given` and `extend`
        return fit

    def _seed(self, number: int) -> int:
        """Equal steps around a prime never come back, so requests do not share a seed."""
        return (self._offset + number * self._stride) % _PRIME + 1

    def _read(self, request: Entry, output: Any) -> Run:
        if output is None:
            return Run(request["parameters"], None, "The run was told with no output.")
        record, observation = to_record(output, "output"), self._work.observation
        if observation.summary is None and is_finite(record):
            try:
                observation.vector(observation.measured(record, None))
            except MismatchError as error:
                raise ValueError(f"`output` was not stored: {error}") from None
        usable = observation.usable(record, generator(0)) is not None
        return Run(request["parameters"], record, usable=usable)

    def _summary(self) -> Summary:
        runs = self.runs
        return Summary(
            f"Campaign with {len(runs):,} finished runs ({runs.failed.sum():,} failed) and "
            f"{len(self.pending):,} pending"
        )


def _request(row: Entry) -> Request:
    params = {name: value.copy()[()] for name, value in row["parameters"].items()}
    return Request(row["id"], params, row["seed"])


class _Guide:
    """The default method's steering, fed with runs in the order that this process sees them."""

    def __init__(self, work: Work, given: list[Run]) -> None:
        prior, observation = work.prior, work.observation
        self._ledger = Ledger(prior, observation, work.runner, work.key, [], None)
        study = Study(
            prior, observation.flat, self._ledger.simulate, 0, work.key, observation.layout
        )
        self._steering = Steering(study, 0)
        self._seen: dict[int, bool] = {}  # whether each run had failed
        self._fitted = 0
        if given:
            study.append(*self._ledger.add(given))

    def holds_for(self, runs: dict[int, Run]) -> bool:
        """Whether the runs have only been added to, as steering requires."""
        return all(i in runs and not (bad and runs[i].usable) for i, bad in self._seen.items())

    def proposal(self, runs: dict[int, Run]) -> Proposal | None:
        """Where to run next; None stands for the prior."""
        steering, study = self._steering, self._steering.study
        if new := sorted(runs.keys() - self._seen.keys()):
            study.append(*self._ledger.add([runs[i] for i in new]))
            self._seen |= {i: not runs[i].usable for i in new}
        good = int(np.sum(~study.failed))
        if good >= max(2 * steering.fewest, _GROWTH * self._fitted):
            steering.expect(2 * good)  # how many runs there will be is not known
            if self._fitted:
                steering.refit()
            else:
                steering.zoom()
            self._fitted = good
        return steering.last


def _solve_in_order(study: Study) -> Solution:
    """The default method, with the latest runs as two rounds that show how far they move it."""
    size, step = len(study.theta), int(_ROUND_SHARE * len(study.theta))
    before, last = slice(size - 2 * step, size - step), slice(size - step, size)
    growing = study.replace(study.observed, slice(before.start))
    steering = Steering(growing, int(np.sum(~study.failed)))
    steering.zoom()
    growing.append(study.theta[before], study.outputs[before])
    steering.refit()
    growing.append(study.theta[last], study.outputs[last])
    if steering.last is None:  # the earlier runs were too few to learn from
        steering.zoom()
    return conclude(steering)
