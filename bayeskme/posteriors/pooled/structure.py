"""What groups share: the parents that they nest in, and a smooth function of their inputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from bayeskme.kernels.default import starting_lengthscale
from bayeskme.kernels.radial import Matern
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inverse import cholesky
from bayeskme.numerics.precision import Array, namespace, scientific
from bayeskme.numerics.randomness import subset
from bayeskme.posteriors.functionals import Domain
from bayeskme.posteriors.pooled.grouping import Grouping
from bayeskme.regression.features import Nystrom, Trend, trend_widths
from bayeskme.regression.ridge import FeatureRidge

_LANDMARKS, _CANDIDATES = 128, 2048  # for the kernel over inputs
_TOLERANCE = 1e-4  # of that kernel's trace
_POWERS, _NODES = 4, 9  # a leader's degree, and the quadrature over its error
_REACH = 3.0  # deviations of its score, within which a leader is about linear
_HORIZON = 0.5  # of each input's range: further out, no lengthscale or trend has been tested
_MOST_PARENTS = 2000  # each is a feature, and a fit is cubic in those


class Target(NamedTuple):
    """A distribution that is asked about: a group, a parent, or an unseen group.

    Attributes:
        design: Its features.
        unseen: For each component, the share of its prior variance that no feature carries.
        group: Its number, if it has rows of its own.
        alone: Whether it has its own departure, as a group does and a parent does not.
        remote: Whether its inputs lie beyond the horizon of a forecast.
    """

    design: np.ndarray
    unseen: np.ndarray
    group: int | None = None
    alone: bool = True
    remote: bool = False


class Leader(NamedTuple):
    """The shared part of the first mode's score, as a function of the other features.

    A distribution that drifts one way traces a curve among embeddings, so the other axes follow
    powers of that score. As features, these need far fewer numbers than a function of time does.
    """

    ridge: FeatureRidge
    scores: np.ndarray

    def powers(
        self, design: np.ndarray, unseen: np.ndarray | float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Their posterior means at each row of `design`, and the sum of their variances."""
        ones, fitted = np.ones((len(design), 1)), self.ridge.fitted(self.scores)
        mean = self.ridge.predict(self.scores, design, ones) - fitted.mean()
        deviation = np.sqrt(self.ridge.variance(design, ones) + unseen)
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
        values = (mean[:, None] + deviation[:, None] * nodes[None]) / max(fitted.std(), 1e-12)
        # Bounded like the kernel's own values, so that a forecast cannot run away.
        powers = np.polynomial.legendre.legvander(np.tanh(values / _REACH), _POWERS)[..., 1:]
        means = weights @ powers / weights.sum()
        return means, (weights @ powers**2 / weights.sum() - means**2).sum(axis=1)


@dataclass(frozen=True)
class Structure:
    """Features of the groups, in components that each have one prior variance.

    Each outer level gives indicators. Inputs give a linear trend, and the features of a kernel
    of this `kind` and `lengthscale`. A `leader` adds its powers.
    """

    grouping: Grouping
    lengthscale: np.ndarray | None = None
    kind: type = Matern
    leader: Leader | None = None

    @staticmethod
    def of(grouping: Grouping) -> "Structure":
        """At the inputs' median lengthscale."""
        parents = sum(len(level.names) for level in grouping.levels[:-1])
        advice = "Pool within a few of them at a time, or leave the outer columns out of `by`."
        checks.dense_size(parents, "The outer levels of `by`", advice, _MOST_PARENTS)
        if grouping.inputs is None:
            return Structure(grouping)
        rows, schema = grouping.inputs.rows, grouping.inputs.schema
        return Structure(
            grouping, np.repeat(starting_lengthscale(rows, schema), trend_widths(schema))
        )

    @property
    def titles(self) -> list[str]:
        """The components."""
        outer = [level.title for level in self.grouping.levels[:-1]]
        return (
            outer
            + ["trend", "inputs"] * (self.lengthscale is not None)
            + ["curve"] * bool(self.leader)
        )

    @property
    def optional(self) -> list[bool]:
        """Whether each component may vanish, and then the groups' own departures.

        With inputs, all but the outer levels and the leading axes' smooth function may.
        """
        outer = [False] * (len(self.grouping.levels) - 1)
        if self.lengthscale is None:
            return [*outer, False]
        return [*outer, True, bool(self.leader), *[True] * bool(self.leader), True]

    def _reaches(self, inputs: np.ndarray) -> bool:
        """Whether one row of inputs is near enough to the groups' for a forecast."""
        return bool((self._trend(inputs) == self._held(self._trend(inputs))).all())

    @cached_property
    def design(self) -> np.ndarray:
        """The features of each group."""
        return np.hstack([np.empty((len(self.grouping.sizes), 0)), *self._parts])

    @cached_property
    def components(self) -> np.ndarray:
        """The component of each feature."""
        return np.repeat(np.arange(len(self._parts)), [part.shape[1] for part in self._parts])

    def seen(self, group: int) -> Target:
        return Target(self.design[group], np.zeros(len(self.titles)), group)

    def unseen(self, parents: list[int], inputs: np.ndarray | None, alone: bool = True) -> Target:
        """A new group in the given outer members, from the outermost on, and in new ones below.

        Without `inputs` it is at the groups' average. Unless `alone`, it is the last parent itself.
        """
        outer = self.grouping.levels[:-1]
        parts = [np.zeros(len(level.names)) for level in outer]
        for part, member in zip(parts, parents, strict=False):
            part[member] = 1
        unseen = [1.0 * (alone and depth >= len(parents)) for depth in range(len(outer))]
        if self.lengthscale is not None:
            placed = self._parts[len(outer) :][:2] if inputs is None else self._placed(inputs)
            parts += [part.mean(axis=0) for part in placed]
            unseen += [0.0, 0.0 if inputs is None else max(1 - float(parts[-1] @ parts[-1]), 0)]
        design = np.concatenate([np.empty(0), *parts])
        if self.leader:
            last = self.leader.ridge.penalty[-1]
            powers, variance = self.leader.powers(design[None], unseen[-1] / last)
            powers = self._parts[-1].mean(axis=0) if inputs is None else powers[0]
            design, unseen = np.append(design, powers), [*unseen, variance[0]]
        remote = inputs is not None and not self._reaches(inputs)
        return Target(design, np.array(unseen), None, alone, remote)

    def design_under(self, lengthscale: Array) -> Array:
        """`design` for another lengthscale, at the same landmarks. It traces."""
        kernel, points, xp = self.kind(lengthscale), self._smooth.points, namespace(lengthscale)
        root = cholesky(Gram(kernel, points).dense(), _TOLERANCE)
        cross = Gram(kernel, points, self._coordinates(self._inputs.rows)).dense()
        smooth = scientific(root).linalg.solve_triangular(root, cross, lower=True).T
        at = self.titles.index("inputs")
        return xp.hstack([*self._parts[:at], smooth, *self._parts[at + 1 :]])

    @cached_property
    def _parts(self) -> list[np.ndarray]:
        outer = self.grouping.levels[:-1]
        parts = [1.0 * (level.of_group[:, None] == range(len(level.names))) for level in outer]
        parts += [] if self.grouping.inputs is None else self._placed(self._inputs.rows)
        return parts + ([self.leader.powers(np.hstack(parts))[0]] if self.leader else [])

    def _placed(self, inputs: np.ndarray) -> list[np.ndarray]:
        trend = self._held(self._trend(inputs))
        return [trend / trend.shape[1] ** 0.5, self._smooth(self._coordinates(inputs))]

    def _held(self, trend: np.ndarray) -> np.ndarray:
        """The trend stops at the horizon, since an embedding cannot follow a line for ever."""
        seen = self._trend(self._inputs.rows)
        margin = _HORIZON * np.ptp(seen, axis=0)
        return trend.clip(seen.min(axis=0) - margin, seen.max(axis=0) + margin)

    @property
    def _inputs(self) -> Domain:
        return cast(Domain, self.grouping.inputs)

    @cached_property
    def _trend(self) -> Trend:
        return Trend.of(self._inputs.rows, self._inputs.schema)

    @cached_property
    def _coordinates(self) -> Trend:
        """Centred inputs in their own units, with an indicator for each category."""
        return Trend.of(self._inputs.rows, self._inputs.schema, scaled=False)

    @cached_property
    def _smooth(self) -> Nystrom:
        distinct = np.unique(self._coordinates(self._inputs.rows), axis=0)
        candidates = distinct[subset(len(distinct), _CANDIDATES)]
        return Nystrom.among(self.kind(self.lengthscale), candidates, _LANDMARKS, 0, _TOLERANCE)
