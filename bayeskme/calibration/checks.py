"""Can the simulator produce the observation at all, and do its runs follow the prior?"""

import numpy as np
import scipy

from bayeskme.calibration.features import standardized, tamed
from bayeskme.calibration.study import Study
from bayeskme.calibration.summaries import MAX_OUTPUTS, learn_summaries
from bayeskme.numerics.randomness import generator, subset

_MAX_RUNS = 2000
_NEIGHBOURS = 3


def misspecification_p_value(study: Study) -> float:
    """The share of runs that lie as far from their nearest neighbours as the observation does.

    The observation is scored just as a run is, so for runs from the prior a right model gives
    p ≤ α with probability at most α. Runs gathered near the observation make it conservative.
    """
    kept = np.flatnonzero(~study.failed)
    kept = kept[subset(len(kept), _MAX_RUNS)]
    x, observed = study.outputs[kept], study.observed
    if x.shape[1] > MAX_OUTPUTS:
        x, observed = learn_summaries(study.prior.rounded(study.theta[kept]), x, observed)
    gaps = isolation(np.vstack([x, observed]), _NEIGHBOURS)
    return float(np.mean(gaps >= gaps[-1] * (1 - 1e-9)))


def follows_prior(study: Study) -> bool:
    """Whether the runs' parameters pass for draws from the prior, in each column and in density."""
    prior = study.prior
    runs, fresh = (
        np.column_stack([theta, prior.log_prob(theta).round(8)])
        for theta in (study.theta, prior.sample(4000, generator(0)))
    )
    p_values = scipy.stats.ks_2samp(runs, fresh, method="asymp").pvalue
    return bool(p_values.min() * len(p_values) > 1e-4)


def isolation(rows: np.ndarray, neighbours: int) -> np.ndarray:
    """Each row's summed distance to its nearest neighbours, in units that suit the rows."""
    rows = standardized(tamed(rows))
    if not rows.size:
        return np.zeros(len(rows))
    # Whitening shows a row whose values are each usual, but never seen together.
    values, vectors = np.linalg.eigh(rows.T @ rows / len(rows))
    rows = rows @ (vectors / np.sqrt(np.maximum(values, 1e-8)))
    return scipy.spatial.KDTree(rows).query(rows, min(neighbours + 1, len(rows)))[0].sum(axis=1)
