"""A calibrated simulator's outputs at posterior draws: from new runs, or from finished ones."""

import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import scipy

from bayeskme.calibration.data.observation import Observation, is_continuation
from bayeskme.calibration.data.records import UNNAMED, Record, numeric
from bayeskme.calibration.display.outputs import is_blank
from bayeskme.calibration.running.execution import Runner
from bayeskme.calibration.running.ledger import NOISE, POSTERIOR, PREDICTIVE, predictive_runs
from bayeskme.calibration.running.simulators import JaxSimulator, NumPyroSimulator, resolve
from bayeskme.calibration.runs import stack
from bayeskme.interop.interventions import forward_by_name, read_sites
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator
from bayeskme.numerics.robust import whitening

_ATTEMPTS = 20  # at replacing failed predictive runs
_CATEGORY_GAP = 10  # posterior standard deviations, so that another category is never near

Noise = Callable[[int], dict[str, np.random.Generator]]


def new_outputs(
    fit: Any, num_draws: int, key: Key, simulator: Any, executor: Executor | None, noise: bool
) -> Any:
    """The outputs of new runs of the fitted simulator, or of another one, at posterior draws.

    Row i has the parameters of `fit.sample`'s row i, and random numbers that depend on `key` and i
    alone. Two simulators' rows are therefore paired: common random numbers.
    """
    size, fitted = checks.count(num_draws, "num_draws"), fit._ledger.runner.simulator
    if simulator is None and fitted is None:
        raise ValueError("New runs need a `simulator`; `nearby_outputs` reuses finished ones.")
    runnable = _runnable(fitted if simulator is None else simulator, fitted, fit.study.prior)
    runner = Runner(runnable, executor, None, fit._ledger.runner.timeout)
    errors = _noise(list(fit._observation.noise) if noise else [], key)
    if simulator is None:
        return _replacing_failures(fit, runner, size, key, errors)
    return _keeping_failures(fit, runner, size, key, errors)


def _replacing_failures(fit: Any, runner: Runner, size: int, key: Key, noise: Noise) -> Any:
    """The posterior is conditional on success, so a failed run's row goes to a new draw."""
    rng, records = generator(key, POSTERIOR), dict[int, Record]()
    for attempt in range(_ATTEMPTS):
        rows = [row for row in range(size) if row not in records]
        values = fit.study.prior.values(fit._draw(len(rows), rng))
        runs = predictive_runs(runner, values, key, attempt)
        for row, run in zip(rows, runs.rows, strict=True):
            if record := fit._observation.usable(run.output, noise(attempt * size + row)):
                records[row] = record
        if len(records) == size:
            return stack([records[row] for row in range(size)], np.zeros(size, bool))
        if not records and (attempt + 1) * size >= _ATTEMPTS:
            break
    reason = runs.first_traceback or "The output has NaN."
    raise ValueError(f"`simulator` keeps failing at posterior draws:\n\n{reason}")


def _keeping_failures(fit: Any, runner: Runner, size: int, key: Key, noise: Noise) -> Any:
    """To replace a changed simulator's failures would bias the prediction, and break the pairs."""
    runs = predictive_runs(runner, fit.sample(size, key=key), key, 0)
    failed = np.array([is_blank(run.output) for run in runs.rows])
    reason = runs.first_traceback or "The output is NaN."
    if failed.all():
        raise ValueError(f"`simulator` failed at every posterior draw:\n\n{reason}")
    if failed.any():
        warnings.warn(
            f"{failed.sum():,} of {size:,} runs of `simulator` failed, and their rows are NaN. The "
            f"rest may not be typical. The first: {reason.strip().splitlines()[-1]:.200}",
            stacklevel=4,
        )
    observation, unfit = fit._observation, set[str]()
    usual = numeric(next(run.output for run in fit.runs.rows if not run.failed))
    records: list[Record | None] = [None] * size
    for row in np.flatnonzero(~failed).tolist():
        run = observation.renamed(runs.rows[row].output or {}, usual)
        records[row] = _noisy(observation, run, noise(row), unfit)
    if unfit:
        warnings.warn(
            f"{sorted(unfit)} have no observation noise, which was given entry by entry for "
            "another shape. Add it in `simulator`, and pass `noise=False`.",
            stacklevel=4,
        )
    return stack(records, failed)


def _noisy(
    observation: Observation, run: Record, rngs: dict[str, np.random.Generator], unfit: set[str]
) -> Record:
    """A changed simulator's run, with noise on the outputs that were observed, at any length.

    Outputs whose noise was given for each entry of another length are added to `unfit`.
    """
    run = dict(run)
    for name, rng in rngs.items():
        own = observation.column if name == UNNAMED and observation.column in run else name
        if own not in numeric(run) or not is_continuation(run[own], observation.record[name]):
            continue
        sd = observation.noise[name]
        if sd.ndim == run[own].ndim > 0 and len(sd) not in (1, len(run[own])):
            unfit.add(own)
        else:
            run[own] = observation.with_noise({name: run[own]}, {name: rng})[name]
    return run


def _noise(names: list[str], key: Key) -> Noise:
    """A generator for each output of each row, so that a longer one starts with the same noise."""
    entropy = generator(key, PREDICTIVE, NOISE, 0).integers(2**63, size=2).tolist()
    return lambda row: {
        name: np.random.default_rng([*entropy, row, k]) for k, name in enumerate(names)
    }


def _runnable(simulator: Any, fitted: Any, prior: Any) -> Any:
    """The simulator as a `Runner` takes it.

    A bare NumPyro model gives the fitted model's outputs, and any sites that the fitted one lacks.
    """
    resolved = resolve(None, simulator, None)[1]
    if not isinstance(resolved, NumPyroSimulator):
        return resolved
    sites, parameters = read_sites(resolved.model), [site.name for site in prior.sites]
    if not sites.keys() & set(parameters):
        raise ValueError(
            f"`simulator` has none of the parameters {parameters}, so the posterior would play no "
            f"part. Its sites are {list(sites)}; use the prior's names."
        )
    outputs = list(resolved.outputs)
    if resolved is not simulator:
        hidden = set(parameters)
        if isinstance(fitted, NumPyroSimulator):
            hidden |= read_sites(fitted.model).keys() - fitted.outputs.keys()
        outputs = [name for name in sites if name not in hidden] or outputs
    used = tuple(name for name in parameters if sites.get(name))
    run = partial(forward_by_name, resolved.model, tuple(outputs), used)
    return JaxSimulator(run, batch_size=resolved.batch_size)


def nearby_outputs(fit: Any, num_draws: int, key: Key) -> Any:
    """The finished run nearest to each posterior draw, with draws on the first axis."""
    size = checks.count(num_draws, "num_draws")
    return stack(
        nearest_runs(fit, fit._draw(size, generator(key, POSTERIOR))), np.zeros(size, bool)
    )


def nearest_runs(fit: Any, theta: np.ndarray) -> list[Record]:
    """The successful run nearest to each row, in the posterior's Mahalanobis distance."""
    prior, good = fit.study.prior, np.flatnonzero(~fit.study.failed)
    metric = whitening(prior.jittered(prior.coordinates(fit._typical), generator(0)))
    metric[prior.discrete] *= _CATEGORY_GAP
    tree = scipy.spatial.KDTree(prior.rounded(fit.study.theta[good]) @ metric)
    rows = good[tree.query(prior.rounded(theta) @ metric)[1]]
    numbers = fit._ledger.numbers(len(fit._original.theta))[rows]
    return [fit._ledger.measured(number) for number in numbers]
