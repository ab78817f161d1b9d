"""False findings and power of the witness locations."""

import numpy as np

import bayeskme as bk
from benchmarks.common import main, row


def false_findings(repeats=500):
    """How often any of three locations has p ≤ 0.05 under the null, with 40 + 60 rows"""
    rng = np.random.default_rng(0)
    for name, draw in {"normal": rng.standard_normal, "Cauchy": rng.standard_cauchy}.items():
        results = (
            bk.witness_locations(draw((40, 2)), draw((60, 2)), num_permutations=199, key=key)
            for key in range(repeats)
        )
        row(name, np.mean([result.p_value <= 0.05 for result in results]))


def bump(repeats=100):
    """How often the first location has p ≤ 0.05 and is within 0.5 of a bump in 40 of 200 rows"""
    rng, found = np.random.default_rng(0), []
    for key in range(repeats):
        x, y = rng.standard_normal((2, 200, 2))
        y[:40] = rng.normal([1, -1], 0.15, (40, 2))
        result = bk.witness_locations(x, y, num_permutations=199, key=key)
        found.append(result.p_value <= 0.05 and np.linalg.norm(result.points[0] - [1, -1]) < 0.5)
    row(np.mean(found))


if __name__ == "__main__":
    main(false_findings, bump)
