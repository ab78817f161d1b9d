"""Can the simulator produce the observation at all?"""

import numpy as np
import scipy

from bayeskme.calibration.features import standardized
from bayeskme.calibration.study import Study
from bayeskme.calibration.summaries import learn_summaries
from bayeskme.numerics.randomness import subset

_MAX_OUTPUTS = 32
_MAX_RUNS = 2000
_NEIGHBOURS = 3


def misspecification_p_value(study: Study) -> float:
    """The share of runs that lie as far from their nearest neighbours as the observation does.

    The observation is scored just as a run is, so the test is exact for runs from the prior.
    """
    kept = np.flatnonzero(~study.failed)
    kept = kept[subset(len(kept), _MAX_RUNS)]
    x, observed = study.outputs[kept], study.observed
    if x.shape[1] > _MAX_OUTPUTS:
        x, observed = learn_summaries(study.prior.rounded(study.theta[kept]), x, observed)
    rows = standardized(np.vstack([x, observed]))
    if not rows.size:
        return 1.0
    gaps = scipy.spatial.KDTree(rows).query(rows, min(_NEIGHBOURS + 1, len(rows)))[0].sum(axis=1)
    return float(np.mean(gaps >= gaps[-1] * (1 - 1e-9)))
