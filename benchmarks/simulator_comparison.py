"""Probabilities of rival simulators against exact ones.

python -m benchmarks.simulator_comparison [pairs=development] [repeats=3] [runs=1000]
"""

import itertools
import warnings

import numpy as np
from scipy.special import expit

import bayeskme as bk
from benchmarks.common import main, row, timed
from models.rivals import DEVELOPMENT, VALIDATION, contested

TOLERANCE = 0.1


def probabilities(pairs: str = "validation", repeats: int = 3, runs: int = 1000) -> None:
    """the first rival's probability, on data that leaves it between 5% and 95%"""
    warnings.simplefilter("ignore", bk.MisfitWarning)
    row("data", "rivals", "exact", "found", "95% interval", "error in nats", "reliable", "seconds")
    row(*["---"] * 8)
    results = []
    for title, pair in {"validation": VALIDATION, "development": DEVELOPMENT}[pairs].items():
        first = next(iter(pair))
        cases = itertools.islice(contested(pair, np.random.default_rng(0)), repeats)
        for key, (observed, exact) in enumerate(cases):
            options = {"num_simulations": runs, "key": key, "progress": False}
            fits = {
                name: bk.calibrate(rival.prior, rival.simulator, observed, **options)
                for name, rival in pair.items()
            }
            seconds, found = timed(lambda fits=fits: bk.compare_simulators(fits))
            truth, chance = expit(exact), found.probabilities[first]
            lower, upper = found.interval()[first]
            error = found.log_bayes_factor(*pair).estimate - exact
            results.append((abs(chance - truth), error, lower <= truth <= upper))
            cells = f"{truth:.2f}", f"{chance:.2f}", f"{lower:.2f} to {upper:.2f}", f"{error:+.2f}"
            row(title, ", ".join(pair), *cells, found.reliable, seconds)
    gaps, errors, covered = np.transpose(results)
    print(
        f"\n{np.sum(gaps <= TOLERANCE)} of {len(gaps)} within {TOLERANCE}; mean gap "
        f"{gaps.mean():.3f}, largest {gaps.max():.3f}; root mean square error "
        f"{np.sqrt(np.mean(errors**2)):.2f} nats; {covered.sum():.0f} intervals covered"
    )


if __name__ == "__main__":
    main(probabilities)
