"""The effect on quantiles, and on the distribution as a whole."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayeskme.causal.bases import kernel_basis
from bayeskme.causal.counterfactual.adjustment import Adjustment
from bayeskme.discrepancy.effect import Effect, value_range
from bayeskme.embeddings import signed
from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.plots import axes, plot_function
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import read
from bayeskme.numerics.randomness import normal
from bayeskme.posteriors.bands import pointwise_critical, student_critical
from bayeskme.regression.features import Nystrom

_RANK = 100
_DRAWS = 2000  # for a band's critical value
_SHOWN_ROWS = 300


@dataclass(frozen=True, eq=False)
class AdjustedOutcomes:
    """All outcomes, their adjustment, and the share of treated rows that it cannot speak for."""

    y: np.ndarray
    adjustment: Adjustment
    unsupported: float

    @property
    def controls(self) -> np.ndarray:
        return self.y[self.adjustment.regression.seen]

    @cached_property
    def predicted(self) -> np.ndarray:
        """Every row's predicted outcome without treatment, as a column.

        Weights that balance its mean can still miss its tails, which biases other summaries.
        """
        return self.adjustment.regression.predict(self.controls[:, None])

    @property
    def relative_bias(self) -> float:
        """The expected squared bias in the mean of a function of the outcome, per unit variance."""
        return self.adjustment.bias_variance / self.y.var()


@dataclass(frozen=True, eq=False, repr=False)
class QuantileEffects(Summarized):
    """The treated's quantiles at `levels`, less what they would have been without treatment."""

    levels: np.ndarray
    outcomes: AdjustedOutcomes

    @property
    def effect(self) -> np.ndarray:
        """One effect for each of `levels`."""
        return self._observed(self.levels) - self._counterfactual(self.levels)

    def interval(self, prob: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Pointwise bounds, from inverting an interval on each distribution function (Woodruff)."""
        y, adjustment = self.outcomes.y, self.outcomes.adjustment
        units = adjustment.regression.units
        q, critical = self.levels, pointwise_critical(checks.probability(prob))
        observed, counterfactual = self._observed(q), self._counterfactual(q)
        terms = adjustment.target[:, None] * ((y[:, None] <= observed) - q)
        clustered = np.array([(np.bincount(units, t) ** 2).sum() for t in terms.T])
        own = np.maximum(clustered, q * (1 - q) * adjustment.target.max())
        influence = adjustment.influence(1.0 * (self.outcomes.controls[:, None] <= counterfactual))
        # Residuals vanish in a tail that few controls reach; the weights show its real noise.
        floor = q * (1 - q) * (adjustment.weights @ adjustment.weights)
        other = np.maximum((influence**2).sum(axis=0), floor)
        other += q * (1 - q) * self.outcomes.relative_bias
        other += (adjustment.contrast @ (self.outcomes.predicted <= counterfactual)) ** 2
        critical = student_critical(critical, adjustment.degrees)
        first, second = critical * own**0.5, critical * other**0.5 + self.outcomes.unsupported
        below, above = (
            np.hypot(
                self._observed(q + side * first) - observed,
                self._counterfactual(q - side * second) - counterfactual,
            )
            for side in (-1, 1)
        )
        return observed - counterfactual - below, observed - counterfactual + above

    def plot(self, ax: Any = None) -> Any:
        """Draw the effects with their 95% intervals."""
        ax = axes(ax)
        ax.vlines(self.levels, *self.interval(), label="95% interval")
        ax.plot(self.levels, self.effect, "o", label="effect on the treated")
        ax.axhline(0, color="0.3", linewidth=0.8)
        ax.set(xlabel="quantile", ylabel="effect")
        ax.legend()
        return ax

    def _summary(self) -> Summary:
        intervals = list(zip(*self.interval(), strict=True))
        table = {"quantile": [*self.levels], "effect": [*self.effect], "95% interval": intervals}
        return Summary("Quantile effects on the treated", table=table)

    def _observed(self, levels: np.ndarray) -> np.ndarray:
        treated = self.outcomes.y[self.outcomes.adjustment.target > 0]
        return np.quantile(treated, levels.clip(0, 1), method="inverted_cdf")

    def _counterfactual(self, levels: np.ndarray) -> np.ndarray:
        y, weights = self.outcomes.y, self.outcomes.adjustment.weights
        found = signed.quantiles(self.outcomes.controls[:, None], weights[None], levels[:, None])
        # Past either end, the controls do not bound the quantile.
        return np.select([levels <= 0, levels >= 1], [y.min(), y.max()], found[:, 0, 0])


@dataclass(frozen=True, eq=False, repr=False)
class DistributionEffect(Summarized):
    """How far, and where, the treated's outcomes differ from their counterfactual.

    `witness` is their embedding less the counterfactual one: positive at outcomes that the
    treatment made more common.
    """

    witness: Embedding
    basis: Nystrom
    covariance: np.ndarray
    _mmd: Effect
    outcomes: AdjustedOutcomes

    @staticmethod
    def of(outcomes: AdjustedOutcomes, counterfactual: Embedding) -> "DistributionEffect":
        kernel, y, adjustment = counterfactual.kernel, outcomes.y[:, None], outcomes.adjustment
        basis = kernel_basis(kernel, y, _RANK)
        features = basis(y)
        influence = adjustment.influence(features[adjustment.regression.seen], features)
        gap, sampling = adjustment.contrast @ features, influence.T @ influence
        covariance = sampling + outcomes.relative_bias * np.atleast_2d(np.cov(features.T))
        missed = adjustment.contrast @ basis(outcomes.predicted)
        covariance += np.outer(missed, missed)
        mmd = Effect(
            gap @ gap - sampling.trace(),
            2**0.5 * np.linalg.norm(covariance),
            -2 * influence @ gap * (covariance.trace() / (sampling.trace() + 1e-300)) ** 0.5,
            max(int(adjustment.degrees), 1),
            2 * value_range(kernel),
        )
        witness = Embedding(kernel, y, adjustment.contrast, counterfactual.schema)
        return DistributionEffect(witness, basis, covariance, mmd, outcomes)

    @property
    def mmd_squared(self) -> float:
        """The squared norm of the witness less its noise, so it can be negative."""
        return float(self._mmd.estimate)

    def interval(self, prob: float = 0.95) -> tuple[float, float]:
        """An interval on the MMD²."""
        lower, upper = map(float, self._mmd.interval(prob))
        if not self.outcomes.unsupported:
            return lower, upper
        ceiling = float(self._mmd.ceiling)
        slack = self.outcomes.unsupported * ceiling**0.5
        least = min(max(max(lower, 0) ** 0.5 - slack, 0) ** 2, lower)
        return least, min((upper**0.5 + slack) ** 2, max(ceiling, upper))

    def band(self, z: Any, prob: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on the witness that hold at all the outcomes `z` at once."""
        z, adjustment = read(z, "z", self.witness.schema)[0], self.outcomes.adjustment
        values, vectors = np.linalg.eigh(self.covariance)
        root = self.basis(z) @ (vectors * values.clip(0) ** 0.5)
        # Half an unseen row of the largest weight keeps the band open where no outcome fell.
        unseen = np.abs(adjustment.contrast).max() / 2 * self.basis(self.basis.points).max()
        deviation = np.linalg.norm(root, axis=1) + 1e-300
        # Unlike `simultaneous_critical`, draws in the features take time linear in the queries.
        peaks = np.abs(root / deviation[:, None] @ normal(0, (len(values), _DRAWS))).max(axis=0)
        critical = np.quantile(peaks, checks.probability(prob))
        margin = student_critical(critical, adjustment.degrees) * np.hypot(deviation, unseen)
        if self.outcomes.unsupported:
            margin += self.outcomes.unsupported * value_range(self.witness.kernel)
        centre = self.witness.at(z)
        return centre - margin, centre + margin

    def plot(self, ax: Any = None) -> Any:
        """Draw the witness with its 95% band."""
        shown = self.outcomes.y[np.argsort(-np.abs(self.witness.weights))[:_SHOWN_ROWS], None]
        label = "witness (treated - counterfactual)"
        ax = plot_function(ax, self.witness.at, self.band, shown, self.witness.schema, label)
        ax.axhline(0, color="0.3", linewidth=0.8)
        return ax

    def _summary(self) -> Summary:
        lower, upper = self.interval()
        return Summary(f"MMD² {self.mmd_squared:.3g}, 95% interval [{lower:.3g}, {upper:.3g}]")
