"""The front door: from a prior, a simulator and data to a checked posterior."""

import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import numpy as np

from bayeskme.calibration.checkpoint import Checkpoint
from bayeskme.calibration.execution import Runner
from bayeskme.calibration.ledger import Ledger, rows_of
from bayeskme.calibration.methods import NAMED
from bayeskme.calibration.observation import Observation
from bayeskme.calibration.pitfalls import require_resolution, warn_of_own_seed
from bayeskme.calibration.records import numeric
from bayeskme.calibration.result import Calibration
from bayeskme.calibration.runs import Run, Runs
from bayeskme.calibration.simulators import resolve
from bayeskme.calibration.study import Method, Study
from bayeskme.calibration.surrogate.solve import solve
from bayeskme.interop.priors import Prior, read_prior
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator

_QUIET_SECONDS = 3  # work that is over sooner shows no progress bar
_SPREAD_DRAWS = 200  # enough to know a standard deviation to 5%
_MIN_RUNS = 10  # the default method needs this many for one parameter


def calibrate(
    prior: Any,
    simulator: Any,
    observed: Any,
    *,
    num_simulations: int = 1000,
    method: str | Method = "auto",
    executor: Executor | None = None,
    key: Key = 0,
    summary: Callable[[Any], Any] | None = None,
    observation_noise: Any = None,
    runs: Runs | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool = True,
    batch_size: int | None = None,
) -> Calibration:
    """The posterior over a simulator's parameters, from at most `num_simulations` new runs.

    Args:
        prior: a dict of NumPyro distributions, or a NumPyro model function.
        simulator: `simulator(rng, params)`, a `JaxSimulator` or a NumPyro model. None makes no
            runs and works from `runs`. A run that raises or gives NaN counts as failed.
        observed: a number, array, series, frame or dict that looks like the output of one run.
            Columns are matched by name and rows by position. Dates and text only label the rows.
            The first axis is steps, trials or subjects, and NaN is a value that was not seen.
        num_simulations: the most new runs to make, failed ones included.
        method: "auto", a named method, or a function from a `Study` to a `Solution`.
        executor: where to make the runs. It never changes the answer.
        key: an int or JAX key, which fixes the runs and the posterior.
        summary: a function of one output. It is applied to `observed` and to every run.
        observation_noise: the standard deviation of Gaussian measurement error that the simulator
            leaves out: a number, an array, or a dict by output. It is added before `summary`.
        runs: finished runs to start from. They do not count towards `num_simulations`.
        checkpoint: a file that keeps every finished batch. The same call resumes from it.
        progress: whether to show a bar once the work has taken a few seconds.
        batch_size: runs per task and per save. By default, about half a second's worth.

    Any exception that stops the work, Ctrl-C included, carries the finished runs as `.runs`.
    """
    checks.require_concrete(prior, observed, observation_noise, key, what="`calibrate`")
    name, chosen = _choose_method(method)
    budget = checks.count(num_simulations, "num_simulations", 0)
    observation = Observation(observed, summary, observation_noise)
    prior, simulator = resolve(prior, simulator, observed)
    runner, space = Runner(simulator, executor, batch_size), read_prior(prior)
    warn_of_own_seed(simulator)
    require_resolution(simulator, space.examples)
    given, store = _read_runs(runs, space), None
    if checkpoint is not None:
        plan = {"method": name, "num_simulations": budget, "given": len(given)}
        plan["key"] = int(generator(key).integers(2**63))
        store = Checkpoint(checkpoint, space, observation.record, plan)
        given, budget = given + store.earlier, max(budget - len(store.earlier), 0)
        if simulator is None:
            given += store.replayed.values()
    budget = 0 if simulator is None else budget
    if len(given) + budget < _MIN_RUNS:
        raise ValueError(
            f"Calibration needs at least {_MIN_RUNS} runs, but has {len(given) + budget}. Give a "
            "`simulator` and a larger `num_simulations`, or a table of `runs`."
        )
    ledger = Ledger(space, observation, runner, key, given, store)
    study = Study(space, observation.flat, ledger.simulate, budget, key, observation.layout)
    with _keeping_runs(ledger, len(given) + budget, store), _progress_bar(ledger, study, progress):
        if given:
            study.start_from(*ledger.given())
        if not budget:
            ledger.require_success()
        fit = Calibration(study, chosen, name, ledger, observation, key)
        if not fit.solution.point_estimate:
            require_resolution(
                simulator, space.examples, lambda: fit.sample(_SPREAD_DRAWS, key=key)
            )
        return fit


def _choose_method(method: str | Method) -> tuple[str, Method]:
    if callable(method):
        return getattr(method, "__name__", type(method).__name__), method
    methods: dict[str, Method] = {"auto": solve, **NAMED}
    checks.one_of(method, "method", methods)
    return method, methods[method]


def _read_runs(runs: Runs | None, prior: Prior) -> list[Run]:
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
def _keeping_runs(ledger: Ledger, total: int, store: Checkpoint | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        runs = error.runs = ledger.runs  # type: ignore[attr-defined]
        if not runs.failed.all():
            error.add_note(
                f"The finished runs are in {store.path}. The same call carries on from them."
                if store
                else f"The {len(runs):,} finished runs are this exception's `.runs` (in a "
                "notebook, `sys.last_value.runs`). To carry on, pass them as `runs=`, with "
                f"`num_simulations={total - len(runs)}`."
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
            bar.set_description(activity, refresh=False)
            bar.update(0)

        silent, ledger.on_progress, study.report = study.report, advance, report
        yield
        study.report = silent
