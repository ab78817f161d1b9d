"""An interval on a squared distance between embeddings, from no difference to a large one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.partition import cell_members, ranks_within, renumbered
from bayeskme.numerics.precision import Array, namespace, safe_divide, safe_sqrt
from bayeskme.numerics.randomness import generator
from bayeskme.posteriors.bands import Spread, pointwise_critical, student_critical

_PART_UNITS = 32  # the fewest of each kind that a part gets, if there are as many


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
    def average(effects: Sequence["Effect"], parts: "Parts", degrees: int) -> "Effect":
        """The mean of the estimates from each part."""
        if len(effects) == 1:
            return effects[0]
        estimates, noises, influences, _, ceilings = zip(*effects, strict=True)
        units = np.concatenate([np.unique(parts.units[rows]) for rows in parts.rows])
        influence = np.bincount(units, np.concatenate(influences)) / len(effects)
        noise = np.sqrt(np.mean(np.square(noises)) / parts.independent)
        return Effect(np.mean(estimates), noise, influence, degrees, ceilings[0])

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


class Parts(NamedTuple):
    """Sets of rows that cover the data, so that an effect averaged over them takes linear time.

    `independent` is how many estimates from disjoint units they are worth.
    """

    rows: list[np.ndarray]
    units: np.ndarray
    independent: int

    @staticmethod
    def deal(units: np.ndarray, pieces: np.ndarray, kinds: np.ndarray, count: int) -> "Parts":
        """Each of `count` parts gets its share of the units of each kind.

        Where those are too few to go round, parts share the units and divide their pieces' rows.
        """
        if count == 1:
            return Parts([np.arange(len(units))], units, 1)
        parts: list[list[np.ndarray]] = [[] for _ in range(count)]
        shuffled, sets = generator(0).permutation(len(units)), []
        for members in cell_members(renumbered(kinds[shuffled])):
            rows = shuffled[members]
            own = renumbered(units[rows])
            sets.append(int(np.clip((own.max() + 1) // _PART_UNITS, 1, count)))
            dealt = generator(0).permutation(own.max() + 1)[own] % sets[-1]
            for first, chosen in enumerate(cell_members(dealt)):
                sharing = parts[first :: sets[-1]]
                layers = _layers(renumbered(pieces[rows[chosen]]), len(sharing))
                for part, layer in zip(sharing, layers, strict=True):
                    part.append(rows[chosen[layer]])
        return Parts([np.sort(np.concatenate(part)) for part in parts], units, min(sets))


def _layers(pieces: np.ndarray, count: int) -> list[np.ndarray]:
    """`count` sets of rows that each hold a share of every piece; short pieces repeat rows."""
    order, sizes = np.argsort(pieces, kind="stable"), np.bincount(pieces)
    lengths = np.maximum(sizes, count)
    piece = np.repeat(np.arange(len(sizes)), lengths)
    turn = ranks_within(piece)
    rows = order[(sizes.cumsum() - sizes)[piece] + turn % sizes[piece]]
    return [rows[layer] for layer in cell_members(turn % count)]
