"""Do the observed rows cover the rows that they have to stand for?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from bayeskme.causal.bases import Table
from bayeskme.interop.plots import axes
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.randomness import subset
from bayeskme.posteriors.estimate import Estimate

_MOST_BEYOND, _MOST_FAR = (
    0.4,
    0.05,
)  # shares of the target rows that a regression may extrapolate to
_ROWS_PER_STRAY, _MAX_STRAYS = 500, 2  # a few stray observed rows do not cover a region
_CHANCE = 1e-3  # under random assignment, below which rows that are beyond are no accident
_NEIGHBOURS = 1000


class BoundedEstimate(Estimate):
    """An estimate whose interval is wider by `slack`: the most that unobserved outcomes can add."""

    slack: float

    def _bounds(self, prob: float) -> tuple[float, float]:
        lower, upper = super()._bounds(prob)
        return float(lower - self.slack), float(upper + self.slack)


@dataclass(frozen=True, eq=False, repr=False)
class Overlap(Summarized):
    """How well the observed rows (controls, or logged actions) cover the target rows.

    Attributes:
        effective_sample_size: How many equally weighted observed rows would be as precise.
        beyond: The share of target rows with a propensity above the observed rows' range.
        far: The share that are also far from every observed row in the covariates.
        by_chance: Whether so few rows are beyond that random assignment could explain it.
        scores: The log odds of being a target row: of the observed rows, and of the targets.
    """

    effective_sample_size: float
    beyond: float
    far: float
    by_chance: bool
    scores: tuple[np.ndarray, np.ndarray]

    @staticmethod
    def of(
        table: Table,
        target: np.ndarray,
        logits: np.ndarray,
        weights: np.ndarray,
        shares: np.ndarray,
    ) -> "Overlap":
        """`target` marks the target rows of `table`; `shares` is how much each mark counts."""
        ordered = np.sort(np.append(logits[~target], -np.inf))
        edge = ordered[-1 - min(len(ordered) // _ROWS_PER_STRAY, _MAX_STRAYS)]
        beyond = target & (logits > edge + 1e-6)
        points = table.columns()
        far = _far_share(points[~target], points[beyond])
        share = float(beyond.sum() / max(target.sum(), 1))
        # In a small sample, a few rows come out on top by chance.
        ranks = np.arange(round(shares @ beyond))
        log_chance = np.log((shares @ target - ranks) / (shares.sum() - ranks)).sum()
        chance = bool(log_chance > np.log(_CHANCE) and (~target).any())
        scores = logits[~target], logits[target]
        return Overlap(float(1 / (weights @ weights)), share, far * share, chance, scores)

    @property
    def adequate(self) -> bool:
        """Whether the observed rows cover enough of the targets to speak for them all."""
        return self.by_chance or (self.beyond <= _MOST_BEYOND and self.far <= _MOST_FAR)

    @property
    def unsupported(self) -> float:
        """The share of target rows whose outcome the intervals treat as unknown."""
        return 0.0 if self.adequate else self.beyond

    def plot(self, ax: Any = None) -> Any:
        """Draw the propensities of the observed and the target rows."""
        ax = axes(ax)
        for scores, label in zip(self.scores, ("observed rows", "target rows"), strict=True):
            shares = np.full(len(scores), 1 / max(len(scores), 1))
            chances = scipy.special.expit(scores)
            ax.hist(chances, 25, range=(0, 1), weights=shares, alpha=0.5, label=label)
        ax.set(xlabel="propensity", ylabel="share of rows", yscale="log")
        ax.legend()
        return ax

    def _summary(self) -> Summary:
        size = f"effective sample size {self.effective_sample_size:,.0f}"
        if self.adequate:
            beyond = f"{self.beyond:.0%} of target rows beyond the observed ones"
            return Summary(f"adequate: {size}; {beyond}")
        return Summary(
            f"NO OVERLAP for {self.beyond:.0%} of target rows ({size}); the intervals let their "
            "outcomes lie anywhere in the observed range"
        )


def _far_share(observed: np.ndarray, targets: np.ndarray) -> float:
    """The share of targets over a standard deviation, and twice the usual gap, from all rows."""
    if not len(observed) or not len(targets):
        return float(len(targets) > 0)
    observed, targets = (rows[subset(len(rows), _NEIGHBOURS)] for rows in (observed, targets))
    own, across = (squared_distances(rows, observed, np.ones(())) for rows in (observed, targets))
    gaps = (own + np.diag(np.full(len(own), own.max()))).min(axis=1)
    return float((across.min(axis=1) > max(4 * np.quantile(gaps, 0.9), 1)).mean())
