"""Carrying out a calibration: from given, stored and new runs to a fit."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayeskme.calibration.data.observation import Observation
from bayeskme.calibration.data.records import numeric
from bayeskme.calibration.result import Calibration
from bayeskme.calibration.running.execution import Runner
from bayeskme.calibration.running.ledger import Ledger, rows_of
from bayeskme.calibration.running.simulators import resolve
from bayeskme.calibration.runs import Run, Runs
from bayeskme.calibration.storage.checkpoint import Checkpoint
from bayeskme.calibration.storage.resumption import Diverged, Plan, not_stored, recheck
from bayeskme.calibration.study import Method, Study
from bayeskme.interop.priors import Prior
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator

MIN_RUNS = 10  # the default method needs this many for one parameter
_QUIET_SECONDS = 3  # work that is over sooner shows no progress bar
_WAIT_SECONDS = 1  # for a checkpoint's other writer, which may only be telling a run


@dataclass(frozen=True)
class Work:
    """A calibration's checked arguments."""

    prior: Prior
    observation: Observation
    runner: Runner
    method: Method
    name: str
    key: Key
    progress: bool

    def fit(
        self,
        given: Sequence[Run],
        budget: int,
        path: Any = None,
        *,
        extension: bool = False,
        trusted: bool = False,
    ) -> Calibration:
        """The fit from these runs and `budget` others, among which the stored ones count.

        In an `extension`, given runs that are stored too do not. A `trusted` simulator is known
        to be the one that made the stored runs.
        """
        with closing(self.runner):
            if path is None:
                return self._solve(given, budget, None)
            checkpoint = Checkpoint(path, self.prior, self.observation.record)
            if self.runner.simulator is None:
                checkpoint.refresh()
                return self._solve(not_stored(given, checkpoint) + checkpoint.rows, 0, None)
            with checkpoint.writing(_WAIT_SECONDS):
                others = not_stored(given, checkpoint)
                budget += extension * (len(given) - len(others))
                obstacle = None if trusted else recheck(checkpoint, self.runner, self.observation)
                settings = {
                    "method": self.name,
                    "num_simulations": budget,
                    "given": len(others),
                    "key": int(generator(self.key).integers(2**63)),
                    "extension": extension,
                }

                def carry_on(replay: bool) -> Calibration:
                    plan = Plan(checkpoint, settings, obstacle, replay=replay)
                    left = max(budget - len(plan.earlier), 0)
                    return self._solve(others + plan.earlier, left, plan)

                with suppress(Diverged):
                    return carry_on(replay=True)
                return carry_on(replay=False)

    def _solve(self, given: Sequence[Run], budget: int, plan: Plan | None) -> Calibration:
        observation, budget = self.observation, 0 if self.runner.simulator is None else budget
        if len(given) + budget < MIN_RUNS:
            raise ValueError(
                f"Calibration needs at least {MIN_RUNS} runs, but has {len(given) + budget}. Give "
                "a `simulator` and a larger `num_simulations`, or a table of `runs`."
            )
        ledger = Ledger(self.prior, observation, self.runner, self.key, given, plan)
        study = Study(
            self.prior, observation.flat, ledger.simulate, budget, self.key, observation.layout
        )
        with (
            _keeping_runs(ledger, len(given) + budget),
            _progress_bar(ledger, study, self.progress),
        ):
            if given:
                study.start_from(*ledger.given())
            if not budget:
                ledger.require_success()
            fit = Calibration(study, self.method, self.name, ledger, observation, self.key)
        if plan is not None:
            plan.finish()
        return fit


def extend(
    fit: Calibration,
    size: int,
    simulator: Any,
    executor: Executor | None,
    checkpoint: Any,
    progress: bool,
    batch_size: int | None,
    timeout: float | None,
) -> Calibration:
    """See `Calibration.extend`."""
    ledger, budget = fit._ledger, checks.count(size, "num_simulations")
    own = ledger.runner
    simulator = own.simulator if simulator is None else resolve(None, simulator, fit.observed)[1]
    if simulator is None:
        raise ValueError("This fit was made without a simulator, so `extend` needs `simulator=`.")
    runner = Runner(simulator, executor, batch_size, own.timeout if timeout is None else timeout)
    # The fit for another observation has no claim on the first one's checkpoint.
    inherited = checkpoint is None and fit._observation is ledger.observation
    work = Work(
        fit.study.prior, fit._observation, runner, fit.method, fit.method_name, fit._key, progress
    )
    return work.fit(
        fit.runs.rows,
        budget,
        ledger.path if inherited else checkpoint,
        extension=True,
        trusted=inherited and simulator is own.simulator,
    )


def read_runs(runs: Runs | None, prior: Prior) -> list[Run]:
    """The rows of a user's table, with their parameters shaped as the prior's sites."""
    if runs is not None and not isinstance(runs, Runs):
        raise TypeError(
            f"`runs` must be `bk.Runs(parameters, outputs)`, not {type(runs).__name__}."
        )
    if not runs:
        return []
    columns, values = numeric(runs.parameters), {}
    for site in prior.sites:
        entries = [f"{site.name}[{', '.join(map(str, at))}]" for at in np.ndindex(site.shape)]
        if site.name in columns:
            array = columns[site.name]
        elif set(entries) <= set(columns):
            array = np.stack([columns[entry] for entry in entries], axis=1)
        else:
            raise ValueError(f"`runs` lacks the prior's site {site.name!r}; it has {[*columns]}.")
        if array[0].size != len(entries) or not np.isfinite(array).all():
            raise ValueError(
                f"`runs` must give site {site.name!r} finite values of shape {site.shape}, but has "
                f"shape {array.shape[1:]} and {np.sum(~np.isfinite(array))} missing value(s)."
            )
        values[site.name] = array.reshape(-1, *site.shape)
    return [
        run._replace(parameters=row) for run, row in zip(runs.rows, rows_of(values), strict=True)
    ]


@contextmanager
def _keeping_runs(ledger: Ledger, total: int) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        runs = error.runs = ledger.runs  # type: ignore[attr-defined]
        held = "this exception's `.runs` (in a notebook, `sys.last_value.runs`)"
        if runs.failed.all():
            raise
        if ledger.path is None:
            error.add_note(
                f"The {len(runs):,} finished runs are {held}. To carry on, pass them as `runs=`, "
                f"with `num_simulations={total - len(runs)}`."
            )
        elif ledger.unsaved:
            error.add_note(
                f"{len(ledger.unsaved):,} finished run(s) are NOT in {ledger.path}. All "
                f"{len(runs):,} are {held}. The same call makes the missing ones again; to avoid "
                f"that, pass `runs=` these, a new path and `num_simulations={total - len(runs)}`."
            )
        else:
            error.add_note(
                f"The finished runs are in {ledger.path}. The same call carries on from them."
            )
        raise


@contextmanager
def _progress_bar(ledger: Ledger, study: Study, show: bool) -> Iterator[None]:
    from tqdm import tqdm

    options = {"delay": _QUIET_SECONDS, "miniters": 0, "disable": not show, "leave": False}
    with tqdm(total=study.budget or None, unit="run", **options) as bar:
        failures = itertools.count(1)

        def advance(run: Run) -> None:
            # A simulator that is simply broken should show long before a slow round ends.
            if run.traceback:
                bar.set_postfix_str(f"{next(failures)} failed: {run.reason:.60}", refresh=False)
            bar.update()

        def report(activity: str) -> None:
            if not show:
                return
            bar.set_description(activity, refresh=False)
            # tqdm skips an update that closely follows another, and no later one may come.
            usual, bar.mininterval = bar.mininterval, 0
            bar.update(0)
            bar.mininterval = usual

        silent, ledger.on_progress, study.report = study.report, advance, report
        yield
        study.report = silent
