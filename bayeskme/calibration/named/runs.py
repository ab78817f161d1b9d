"""The runs that a named method works from."""

import numpy as np

from bayeskme.calibration.checks import MAX_RUNS, follows_prior
from bayeskme.calibration.study import Study

LEAST_RUNS = 20  # the fewest among which the test of misfit can reach 5%


def run_prior(study: Study, size: int, rng: np.random.Generator) -> None:
    """Simulate at `size` draws from the prior, which may be none."""
    if size:
        study.run(study.prior.sample(size, rng))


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


def out_of_reach(p_value: float, runs: int) -> bool:
    """Whether the observation is stranger than every run, so that no weights can be trusted."""
    return round(p_value * (min(runs, MAX_RUNS) + 1)) == 1
