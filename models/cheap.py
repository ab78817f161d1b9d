"""A calibration method that costs next to nothing, for studying the runs rather than the fit."""

import numpy as np

import bayeskme as bk

_ROUNDS, _KEPT = 3, 10


def nearest_runs(study: bk.Study) -> bk.Solution:
    """Each round, and then the answer, lies between the runs whose outputs are nearest the data."""
    rng = study.rng()

    def draw(size: int, rng: np.random.Generator) -> np.ndarray:
        distances = np.linalg.norm(study.outputs - study.observed, axis=1)
        best = study.theta[np.argsort(distances, kind="stable")[:_KEPT]]
        return rng.dirichlet(np.full(len(best), 0.3), size) @ best

    for part in np.array_split(np.arange(study.budget), _ROUNDS):
        study.run((draw if len(study.theta) else study.prior.sample)(len(part), rng))
    return bk.Solution(draw, _KEPT, fit_p_value=1.0, expects_misfit=True)
