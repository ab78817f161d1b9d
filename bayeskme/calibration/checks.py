"""Can the simulator produce the observation at all, and do its runs follow the prior?"""

import numpy as np
import scipy

from bayeskme.calibration.data.summaries import MAX_OUTPUTS, learn_summaries
from bayeskme.calibration.study import Study
from bayeskme.numerics.randomness import generator, subset
from bayeskme.numerics.robust import squash, standardize, whitening

MAX_RUNS = 2000  # in a test of misfit, whose least p-value is then 0.0005
_NEIGHBOURS = 3  # more than one, so that a single odd run beside the observation cannot hide it
_PRIOR_LEVEL = 1e-4  # runs that fail the test are refused, so a false alarm must be very rare
_PRIOR_DRAWS = 4000


def comparable(outputs: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The runs and, last, the observation: free of units, and with their far tails drawn in."""
    return squash(standardize(np.vstack([outputs, observed])).values)


def summarized(study: Study, theta: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """`comparable`, after long outputs are replaced by learned summaries."""
    rows = np.vstack([outputs, study.observed])
    if outputs.shape[1] > MAX_OUTPUTS:
        summaries = learn_summaries(theta, rows, study.layout)
        rows = np.column_stack([summaries.values, summaries.misfit])
    return comparable(rows[:-1], rows[-1])


def novelty_p_value(rows: np.ndarray) -> float:
    """The conformal p-value of the last row: the share of rows that are at least as isolated.

    If the rows are exchangeable, p ≤ α has probability at most α.
    """
    gaps = isolation(rows[np.append(subset(len(rows) - 1, MAX_RUNS), -1)], _NEIGHBOURS)
    return float(np.mean(gaps >= gaps[-1] * (1 - 1e-9)))


def misspecification_p_value(study: Study) -> float:
    """`novelty_p_value` of the observation among the runs, in the Mahalanobis distance.

    That distance shows an observation whose values are each usual, but never seen together. The
    level is exact for runs from the prior. Runs gathered near the observation make it conservative.
    """
    kept = np.flatnonzero(~study.failed)
    kept = kept[subset(len(kept), MAX_RUNS)]
    theta = study.prior.rounded(study.theta[kept])
    rows = summarized(study, theta, study.outputs[kept])
    return novelty_p_value(rows @ whitening(rows))


def is_out_of_range(outputs: np.ndarray, observed: np.ndarray) -> bool:
    """Whether the observation, and no run, lies further beyond the rest than their whole range."""
    rows, far = np.vstack([outputs, observed]), set[int]()
    for values in (rows, -rows) if len(rows) > 2 else ():
        low, second, top = np.sort(values, axis=0)[[0, -2, -1]]
        far.update(values.argmax(axis=0)[top - second > second - low + 1e-6 * np.abs(second)])
    return far == {len(outputs)}


def follows_prior(study: Study) -> bool:
    """Kolmogorov-Smirnov tests of the runs against the prior, in each column and in density."""
    prior = study.prior
    runs, fresh = (
        np.column_stack([theta, prior.log_prob(theta).round(8)])
        for theta in (study.theta, prior.sample(_PRIOR_DRAWS, generator(0)))
    )
    p_values = scipy.stats.ks_2samp(runs, fresh, method="asymp").pvalue
    return bool(p_values.min() * len(p_values) > _PRIOR_LEVEL)


def isolation(rows: np.ndarray, neighbours: int) -> np.ndarray:
    """Each row's summed distance to its nearest neighbours."""
    return scipy.spatial.KDTree(rows).query(rows, min(neighbours + 1, len(rows)))[0].sum(axis=1)
