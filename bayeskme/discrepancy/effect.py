"""An interval on a squared distance between embeddings, from no difference to a large one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.partition import cell_members
from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.randomness import generator
from bayeskme.posteriors.bands import Spread, pointwise_critical, student_critical


class Effect(NamedTuple):
    """An unbiased estimate, its standard deviation under no difference, and each unit's
    first-order influence on it. `degrees` is the number of units in the smallest sample, less 1.
    `ceiling` is the most that the true value can be.
    """

    estimate: Array
    noise: Array
    influence: Array
    degrees: int
    ceiling: Array = np.inf

    @staticmethod
    def average(effects: Sequence["Effect"]) -> "Effect":
        """The mean of estimates from disjoint sets of units."""
        if len(effects) == 1:
            return effects[0]
        estimates, noises, influences, degrees, ceilings = zip(*effects, strict=True)
        size = len(effects)
        return Effect(
            np.mean(estimates),
            np.linalg.norm(noises) / size,
            np.concatenate(influences) / size,
            sum(degrees),
            ceilings[0],
        )

    def interval(self, prob: float) -> tuple[Array, Array]:
        """The values θ that the estimate is not too far from, when its variance is the noise's
        plus a part proportional to θ. The interval always holds the estimate.
        """
        xp, size = namespace(self), len(self.influence)
        critical = student_critical(pointwise_critical(checks.probability(prob)), self.degrees)
        scaled = size * self.influence
        below, above = Spread(0.0, scaled.var(), scaled.min(), scaled.max(), size).bounds(
            critical, None
        )
        centre = xp.maximum(self.estimate, 0)

        def solve(signal_margin: Array, noise_margin: Array, side: int) -> Array:
            """The θ with (centre - θ)² = noise_margin² + slope θ."""
            slope = safe_divide(signal_margin**2, xp.maximum(self.estimate, self.noise))
            return (
                centre
                + slope / 2
                + side * safe_sqrt(slope**2 / 4 + slope * centre + noise_margin**2)
            )

        # At worst the noise is a chi-squared with one degree of freedom.
        skewed = xp.maximum((pointwise_critical((1 + prob) / 2) ** 2 - 1) / 2**0.5, critical)
        lower, upper = solve(below, skewed * self.noise, -1), solve(above, critical * self.noise, 1)
        upper = xp.minimum(upper, xp.maximum(self.ceiling, self.estimate))
        return xp.where(lower > 0, lower, xp.minimum(self.estimate, 0))[()], upper


def value_range(kernel: Kernel) -> Array:
    """The kernel's greatest value less its least; infinite if unknown."""
    return np.inf if kernel.bounds is None else kernel.bounds[1] - kernel.bounds[0]


def disjoint_parts(units: np.ndarray, count: int) -> list[np.ndarray]:
    """The rows of `count` random sets of whole units, for `Effect.average`; all if below 2."""
    return cell_members((generator(0).permutation(units.max() + 1) % max(count, 1))[units])


def sum_by_unit(values: Array, units: np.ndarray) -> Array:
    """The sum of the values in each unit."""
    xp = namespace(values)
    return xp.bincount(units, values, **({} if xp is np else {"length": int(units.max()) + 1}))
