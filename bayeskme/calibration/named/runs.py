"""The runs that a named method works from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayeskme.calibration.checks import MAX_RUNS, follows_prior, novelty_p_value, summarized
from bayeskme.calibration.study import Study

LEAST_RUNS = 20  # the fewest among which the test of misfit can reach 5%


class Table(NamedTuple):
    """The successful runs' parameters, and their `comparable` outputs above the observation's."""

    theta: np.ndarray
    rows: np.ndarray
    p_value: float

    @property
    def out_of_reach(self) -> bool:
        """Whether the observation is stranger than every run, so that no weights can be trusted."""
        return round(self.p_value * (min(len(self.theta), MAX_RUNS) + 1)) == 1


def tabulate(study: Study, rng: np.random.Generator, compare: Callable = summarized) -> Table:
    """Spend what is left of the budget on the prior, and test the observation among the runs."""
    if study.budget:
        study.run(study.prior.sample(study.budget, rng))
    theta, outputs = successes(study)
    rows = compare(study, theta, outputs)
    return Table(theta, rows, novelty_p_value(rows))


def require_prior_runs(study: Study, method: str) -> None:
    """Refuse a table of runs whose parameters plainly do not follow the prior."""
    if len(study.theta) >= LEAST_RUNS and not follows_prior(study):
        raise ValueError(
            f"method={method!r} needs runs drawn from `prior`, and these were not. Use "
            "method='kernel_bayes' or 'auto', which correct for where the runs were made."
        )


def successes(study: Study) -> tuple[np.ndarray, np.ndarray]:
    """The parameters that the simulator saw, and the outputs, of the runs that did not fail."""
    kept = ~study.failed
    if kept.sum() < LEAST_RUNS:
        raise ValueError(
            f"This method needs at least {LEAST_RUNS} successful runs, but has {kept.sum()}. "
            "Raise `num_simulations`."
        )
    return study.prior.rounded(study.theta[kept]), study.outputs[kept]
