"""The front door: from a prior, a simulator and data to a checked posterior."""

import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from bayeskme.calibration.data.observation import Observation
from bayeskme.calibration.methods import NAMED
from bayeskme.calibration.result import Calibration
from bayeskme.calibration.running.execution import Runner
from bayeskme.calibration.running.pitfalls import require_resolution, warn_of_own_seed
from bayeskme.calibration.running.simulators import resolve
from bayeskme.calibration.runs import Runs
from bayeskme.calibration.study import Method
from bayeskme.calibration.surrogate.solve import solve
from bayeskme.calibration.work import Work, read_runs
from bayeskme.interop.priors import read_prior
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key

_SPREAD_DRAWS = 200  # enough to know a standard deviation to 5%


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
    timeout: float | None = None,
) -> Calibration:
    """The posterior over a simulator's parameters, from at most `num_simulations` new runs.

    Args:
        prior: a dict of NumPyro distributions, or a NumPyro model function.
        simulator: `simulator(rng, params)`, a `JaxSimulator` or a NumPyro model. None makes no
            runs and works from `runs`. A run that raises or gives NaN counts as failed.
        observed: a number, array, series, frame or dict that looks like the output of one run.
            Columns are matched by name and rows by position. Dates and text only label the rows.
            The first axis is steps, trials or subjects, and NaN is a value that was not seen.
        num_simulations: the most new runs to make, failed ones included. A few more tell the
            machine's failures, which do not count, from the parameters'.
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
        timeout: the seconds after which a run counts as failed.

    Any exception that stops the work, Ctrl-C included, carries the finished runs as `.runs`.
    """
    checks.require_concrete(prior, observed, observation_noise, key, what="`calibrate`")
    name, chosen = _choose_method(method)
    budget = checks.count(num_simulations, "num_simulations", 0)
    observation = Observation(observed, summary, observation_noise)
    prior, simulator = resolve(prior, simulator, observed)
    runner, space = Runner(simulator, executor, batch_size, timeout), read_prior(prior)
    warn_of_own_seed(simulator)
    require_resolution(simulator, space.examples)
    work = Work(space, observation, runner, chosen, name, key, progress)
    fit = work.fit(read_runs(runs, space), budget, checkpoint)
    if not fit.solution.point_estimate:
        require_resolution(simulator, space.examples, lambda: fit.sample(_SPREAD_DRAWS, key=key))
    return fit


def _choose_method(method: str | Method) -> tuple[str, Method]:
    if callable(method):
        return getattr(method, "__name__", type(method).__name__), method
    methods: dict[str, Method] = {"auto": solve, **NAMED}
    checks.one_of(method, "method", methods)
    return method, methods[method]
