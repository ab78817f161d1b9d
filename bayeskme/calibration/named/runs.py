"""Making runs, and asking whether the observation is like any of them."""

import numpy as np
import scipy

from bayeskme.calibration.checks import follows_prior
from bayeskme.calibration.study import Study
from bayeskme.calibration.summaries import MAX_OUTPUTS, learn_summaries
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import standardize

LEAST_RUNS = 20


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


def comparable(outputs: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs and the observation, free of units and with their far tails drawn in."""
    rows = 3 * np.arcsinh(standardize(np.vstack([outputs, observed])).values / 3)
    return rows[:-1], rows[-1]


def summarized(
    theta: np.ndarray, outputs: np.ndarray, observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`comparable`, after long outputs are replaced by learned summaries."""
    if outputs.shape[1] > MAX_OUTPUTS:
        outputs, observed = learn_summaries(theta, outputs, observed)
    return comparable(outputs, observed)


def novelty_p_value(runs: np.ndarray, observed: np.ndarray) -> float:
    """The share of `comparable` rows that lie as far from their neighbours as the observation."""
    rows = np.vstack([runs[subset(len(runs), 2000)], observed])
    gaps = scipy.spatial.KDTree(rows).query(rows, k=[2, 3, 4])[0].mean(axis=1)
    return float(np.mean(gaps >= gaps[-1] * (1 - 1e-9)))


def out_of_reach(p_value: float, runs: int) -> bool:
    """Whether the observation is stranger than every run, so that no weights can be trusted."""
    return p_value < 1.5 / (min(runs, 2000) + 1)
