"""The posterior over a structural curve."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from bayeskme.causal.bases import Table
from bayeskme.causal.estimate import Estimate
from bayeskme.causal.iv.priors import Space
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.precision import Array, is_traced
from bayeskme.numerics.robust import standardize
from bayeskme.posteriors.bands import student_critical
from bayeskme.posteriors.process import GaussianProcess

_WEAK, _UNIDENTIFIED = 10.0, 3.0  # first-stage F


class Component(NamedTuple):
    """One space's share of the posterior, with the mean and covariance of its coefficients."""

    space: Space
    weight: float
    amplitude: float
    mean: np.ndarray
    covariance: np.ndarray


class StructuralCurve(GaussianProcess):
    """The function posterior over x ↦ E[outcome | do(treatment = x)], at average controls.

    `strength` is the effective first-stage F statistic: under 10, the instruments are weak.
    """

    components: list[Component]
    treatment: Table
    centre: float
    scale: float
    strength: float
    degrees: int
    method: str = eqx.field(static=True)

    @property
    def schema(self) -> Schema:
        return self.treatment.schema

    @property
    def sites(self) -> Array:
        return self.treatment.rows

    @property
    def label(self) -> str:
        return "structural_curve"

    @property
    def weak(self) -> bool:
        """Whether `strength` is under 10."""
        return self.strength < _WEAK

    @property
    def identified(self) -> bool:
        """Whether the instruments move the treatment more than noise would."""
        return self.strength >= _UNIDENTIFIED

    def contrast(self, x: Any, baseline: Any) -> Estimate:
        """The effect of treatment `x` instead of `baseline`, each averaged over its rows."""
        first, second = (
            read(rows, name, self.schema)[0] for name, rows in (("x", x), ("baseline", baseline))
        )
        return self._difference("contrast", first, second, 1.0)

    def average_derivative(self, column: Hashable | None = None) -> Estimate:
        """The curve's slope along one column of the treatment, averaged over the data.

        `column` is its name or position, and is needed only if there are several.
        """
        names = self.schema.names
        if column not in names and (column is not None or len(names) > 1):
            raise ValueError(f"`column` must name one of the treatment's columns, {list(names)}.")
        j = 0 if column is None else names.index(column)
        if self.schema.categorical[j]:
            raise TypeError(
                f"`column` {names[j]!r} holds categories, which have no slope; use `contrast`."
            )
        rows = self.sites[standardize(self.sites).representatives(500)]
        step = 0.1 * (self.sites[:, j].std() or 1) * np.eye(len(names))[j]
        return self._difference("average derivative", rows + step, rows - step, 2 * step[j])

    def mean_at(self, z: Array) -> Array:
        return self.centre + self.scale * self._parts(z)[1]

    def variance_at(self, z: Array) -> Array:
        parts, mean = self._parts(z)
        variance = sum(
            c.weight
            * (
                ((f @ c.covariance) * f).sum(axis=1)
                + c.amplitude * c.space.unseen(z, False)
                + (f @ c.mean - mean) ** 2
            )
            for c, f in parts
        )
        return self.scale**2 * np.maximum(variance, 0)

    def covariance_at(self, z: Array) -> Array:
        parts, mean = self._parts(z)
        return self.scale**2 * sum(
            c.weight
            * (
                f @ c.covariance @ f.T
                + c.amplitude * c.space.unseen(z, True)
                + np.outer(*[f @ c.mean - mean] * 2)
            )
            for c, f in parts
        )

    def bounds_at(self, z: Array, critical: Array) -> tuple[Array, Array]:
        return super().bounds_at(z, student_critical(critical, self.degrees))

    def __repr__(self) -> str:
        verdict = (
            "NOT IDENTIFIED: the instruments do not move the treatment"
            if not self.identified
            else "WEAK instruments"
            if self.weak
            else "strong instruments"
        )
        slopes = [
            self.average_derivative(name)._replace(name=f"average slope in {label}")
            for name, label, levels in zip(
                self.schema.names, self.schema.labels, self.schema.levels, strict=True
            )
            if levels is None
        ]
        head = f"Structural curve by {self.method!r} IV regression, from {len(self.sites):,} rows"
        return "\n  ".join(
            [head, f"first-stage F = {self.strength:.3g}: {verdict}", *map(repr, slopes[:5])]
        )

    def _parts(self, z: Array) -> tuple[list[tuple[Component, np.ndarray]], np.ndarray]:
        if is_traced(z):
            raise TypeError("`z` cannot be traced here: evaluate the curve outside `jit`.")
        parts = [(component, component.space(z)) for component in self.components]
        return parts, np.sum([c.weight * (f @ c.mean) for c, f in parts], axis=0)

    def _difference(
        self, name: str, first: np.ndarray, second: np.ndarray, divisor: float
    ) -> Estimate:
        rows = np.concatenate([first, second])
        weights = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)]) / divisor
        parts, mean = self._parts(rows)
        variance = 0.0
        for c, f in parts:
            summed = weights @ f
            unseen = c.amplitude * c.space.unseen_variance(rows, weights)
            between = (summed @ c.mean - weights @ mean) ** 2
            variance += c.weight * (summed @ c.covariance @ summed + unseen + between)
        error = self.scale * max(variance, 0) ** 0.5
        return Estimate(name, float(self.scale * weights @ mean), float(error), self.degrees)
