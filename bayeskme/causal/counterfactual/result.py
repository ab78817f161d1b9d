"""The effect of a treatment on the treated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayeskme.causal.counterfactual.distribution import (
    AdjustedOutcomes,
    DistributionEffect,
    QuantileEffects,
)
from bayeskme.causal.counterfactual.overlap import BoundedEstimate, Overlap
from bayeskme.discrepancy.result import TestResult
from bayeskme.embeddings import signed
from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.plots import axes, plain
from bayeskme.interop.summary import Summarized, Summary, show
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator


@dataclass(frozen=True, eq=False, repr=False)
class Counterfactual(Summarized):
    """The effect on the treated. Make one with `counterfactual`.

    Attributes:
        embedding: The outcomes that the treated would have had without treatment.
        overlap: How well the controls cover the treated.
        method: How the controls were weighted.
    """

    embedding: Embedding
    overlap: Overlap
    method: str
    _outcomes: AdjustedOutcomes
    _run_test: Callable[[], TestResult]

    @property
    def mean_effect(self) -> float:
        """The treated's mean outcome, less what it would have been without treatment."""
        return self._mean.estimate

    def interval(self, prob: float = 0.95) -> tuple[float, float]:
        """An interval on the mean effect."""
        return self._mean.interval(prob)

    @cached_property
    def test(self) -> TestResult:
        """The test of no distributional effect. It is the same for every `method`."""
        return self._run_test()

    @property
    def p_value(self) -> float:
        """That of `test`: small if the treatment changes the outcome's distribution."""
        return float(self.test.p_value)

    @cached_property
    def distribution_effect(self) -> DistributionEffect:
        """The MMD² between the treated's outcomes and their counterfactual, and its witness."""
        return DistributionEffect.of(self._outcomes, self.embedding)

    def quantile_effects(self, q: Any = (0.1, 0.25, 0.5, 0.75, 0.9)) -> QuantileEffects:
        """The effects on the treated's quantiles at the levels `q`."""
        levels = [checks.probability(level, "q") for level in np.ravel(q).tolist()]
        if not levels:
            raise ValueError("`q` is empty. Give at least one level, like 0.5.")
        return QuantileEffects(np.array(levels), self._outcomes)

    def sample(self, num_draws: int, *, key: Key) -> np.ndarray:
        """Draws of the treated's outcome without treatment. Each is some control's outcome."""
        uniforms = generator(key).random((checks.count(num_draws, "num_draws"), 1))
        return signed.draws(self.embedding.points, self.embedding.weights[None], uniforms).ravel()

    def plot(self, ax: Any = None) -> Any:
        """Draw the distribution functions of the treated, their counterfactual and the controls."""
        ax, outcomes, levels = axes(ax), self._outcomes, np.linspace(0.005, 0.995, 199)
        treated, controls = outcomes.y[outcomes.adjustment.target > 0], outcomes.controls
        points, weights = self.embedding.points, self.embedding.weights[None]
        counterfactual = signed.quantiles(points, weights, levels[:, None]).ravel()
        ax.plot(np.quantile(treated, levels), levels, label="treated")
        ax.plot(counterfactual, levels, label="treated, had they not been")
        ax.plot(np.quantile(controls, levels), levels, ":", color="0.5", label="controls")
        name = plain(self.embedding.schema.names[0] or "outcome")
        ax.set(xlabel=name, ylabel="share at or below")
        ax.locator_params(axis="x", nbins=5)
        ax.set_title("NO OVERLAP" * (not self.overlap.adequate), color="C3")
        ax.legend()
        return ax

    def _summary(self) -> Summary:
        controls = len(self.embedding.points)
        rows = f"{len(self._outcomes.y) - controls:,} treated rows, from {controls:,} controls"
        facts = {
            "mean effect": f"{self.mean_effect:.4g}, 95% interval {show(self.interval())}",
            "p-value": f"{self.p_value:.3g} (no effect on the distribution)",
            "overlap": self.overlap,
        }
        return Summary(f"Effect on {rows} ({self.method})", facts)

    @cached_property
    def _mean(self) -> BoundedEstimate:
        y, adjustment = self._outcomes.y, self._outcomes.adjustment
        centred = (y - y.mean())[:, None]
        influence = adjustment.influence(centred[adjustment.regression.seen], centred)
        error = ((influence**2).sum() + adjustment.bias_variance) ** 0.5
        effect = float(adjustment.contrast @ centred[:, 0])
        slack = self.overlap.unsupported * np.ptp(y)
        return BoundedEstimate("mean effect", effect, error, adjustment.degrees, slack)
