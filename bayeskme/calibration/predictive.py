"""A calibrated simulator's outputs at posterior draws: from new runs, or from finished ones."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import scipy

from bayeskme.calibration.execution import Runner
from bayeskme.calibration.ledger import POSTERIOR, predictive_runs
from bayeskme.calibration.records import Record
from bayeskme.calibration.runs import stack
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator
from bayeskme.numerics.robust import whitening

_ATTEMPTS = 20  # at replacing failed predictive runs
_CATEGORY_GAP = 10  # posterior standard deviations, so that another category is never near


def new_outputs(fit: Any, num_draws: int, key: Key, executor: Executor | None) -> Any:
    """The outputs of new runs at posterior draws."""
    size, simulator = checks.count(num_draws, "num_draws"), fit._ledger.runner.simulator
    if simulator is None:
        raise ValueError("New runs need a `simulator`; `nearby_outputs` reuses finished ones.")
    runner, rng = Runner(simulator, executor, None), generator(key, POSTERIOR)
    records: list[Record] = []
    for attempt in range(_ATTEMPTS):
        values = fit.study.prior.values(fit._draw(size - len(records), rng))
        runs = predictive_runs(runner, values, key, attempt)
        records += filter(None, (fit._observation.usable(r.output, rng) for r in runs.rows))
        if len(records) == size:
            return stack(records, np.zeros(size, bool))
        if not records and (attempt + 1) * size >= _ATTEMPTS:
            break
    reason = runs.first_traceback or "The output has NaN."
    raise ValueError(f"`simulator` keeps failing at posterior draws:\n\n{reason}")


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
