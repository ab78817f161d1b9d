"""Stein kernels, whose mean under the target is zero."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from bayeskme.discrepancy.scores import Scored
from bayeskme.kernels.base import require_kernel
from bayeskme.kernels.default import median_lengthscale
from bayeskme.kernels.radial import Gaussian, InverseMultiquadric
from bayeskme.numerics.distances import squared_distances
from bayeskme.numerics.partition import cell_members
from bayeskme.numerics.precision import Array, broadcasting, is_traced, matmul, namespace
from bayeskme.numerics.robust import standardize
from bayeskme.regression.features import inverse_root

_LANDMARKS = 256
_CHUNK = 2048


class SteinKernels(eqx.Module):
    """The Langevin Stein kernels of a radial kernel at several multiples of its lengthscale.

    A row is a point x followed by its score s, the gradient of the log density. Between (x, s) and
    (y, t) the value is s·t k + s·∇_y k + t·∇_x k + ∇_x·∇_y k (Liu, Lee and Jordan, 2016). As the
    kernel of a `Gram`, it stands for the first multiple.
    """

    lengthscale: Array  # one for all columns, or one each
    multiples: Array
    gaussian: bool = eqx.field(static=True)

    numpy_safe: ClassVar[bool] = True
    stationary: ClassVar[bool] = False

    @staticmethod
    @broadcasting()
    def of(
        scored: Scored, kernel: Any, multiples: Sequence[float]
    ) -> tuple["SteinKernels", Array, list[str]]:
        """The family, its rows, and its names. The default works in coordinates without units."""
        points, scores, schema = scored
        xp = namespace(points, scores)
        points = points - xp.median(points, axis=0)
        if kernel is None:
            scale = median_lengthscale(points)
            if not is_traced(scale) and np.isinf(scale).any():
                raise ValueError(
                    f"`draws` never move in {np.isinf(scale).sum()} coordinate(s), so they cannot "
                    "follow a density. Drop constants, or check whether the sampler is stuck."
                )
            names = [f"InverseMultiquadric({m:g} median distances)" for m in multiples]
            rows = xp.hstack([points / scale, scores * scale])
            return SteinKernels(np.ones(1), np.array(multiples), False), rows, names
        bound = require_kernel(kernel).bind(schema)
        if not isinstance(bound, Gaussian | InverseMultiquadric):
            raise TypeError(
                f"`kernel` must be an InverseMultiquadric or a Gaussian, not {kernel!r}: a Stein "
                "discrepancy needs its second derivatives."
            )
        family = SteinKernels(bound.lengthscale.ravel(), np.ones(1), isinstance(bound, Gaussian))
        return family, xp.hstack([points, scores]), [repr(bound)]

    def __len__(self) -> int:
        return len(self.multiples)

    def blocks(self, x: Array, y: Array) -> Sequence[Array]:
        xp, metric = namespace(self, x, y), self.lengthscale**-2.0
        (a, s), (b, t) = xp.split(x, 2, axis=1), xp.split(y, 2, axis=1)
        distances = squared_distances(a, b, self.lengthscale)
        same = len(metric) == 1
        bends = distances * metric if same else squared_distances(a, b, self.lengthscale**2)
        a, b, agreement = a * metric, b * metric, matmul(s, t.T)
        drift = (s * a).sum(axis=1)[:, None] + (t * b).sum(axis=1) + metric.mean() * a.shape[1]
        drift = drift - matmul(s, b.T) - matmul(a, t.T)
        blocks = []
        for rate in self.multiples**-2.0:
            value, slope, curvature = self._profile(rate * distances)
            blocks.append(value * agreement + rate * (slope * drift - rate * curvature * bends))
        return [block[None] for block in blocks]

    def pairwise(self, x: Array, y: Array) -> Array:
        return self.blocks(x, y)[0][0]

    def diagonal(self, x: Array) -> Array:
        width = x.shape[1] // 2
        trace = width * ((self.multiples[0] * self.lengthscale) ** -2.0).mean()
        return (x[:, width:] ** 2).sum(axis=1) + trace

    def landmark_gram(self, rows: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Like `pooled_gram`, for test functions in the span of a few landmarks. Linear in n."""
        points, scores = np.split(rows, 2, axis=1)
        landmarks = points[standardize(points).representatives(_LANDMARKS)]
        rates, metric = self.multiples**-2.0, self.lengthscale**-2.0
        sums = np.zeros((len(self), slots.max() + 1, *landmarks.shape))
        for slot, member in enumerate(cell_members(slots)):
            for at in np.array_split(member, -(-len(member) // _CHUNK)):
                distances = squared_distances(landmarks, points[at], self.lengthscale)
                for total, rate in zip(sums[:, slot], rates, strict=True):
                    value, slope, _ = self._profile(rate * distances)
                    pull = slope.sum(axis=1)[:, None] * landmarks - slope @ points[at]
                    total += value @ scores[at] + rate * metric * pull
        distances, grams = squared_distances(landmarks, landmarks, self.lengthscale), []
        for total, rate in zip(sums, rates, strict=True):
            whitener = inverse_root(self._profile(rate * distances)[0], 1e-8)
            features = (whitener.T @ total).reshape(len(total), -1)
            grams.append(features @ features.T)
        return np.stack(grams)

    def _profile(self, distances: Array) -> tuple[Array, Array, Array]:
        """φ, -2φ' and 4φ'' at squared distances."""
        xp = namespace(distances)
        if self.gaussian:
            value = xp.exp(-distances / 2)
            return value, value, value
        inverse = 1 / (1 + distances)
        value = xp.sqrt(inverse)
        return value, value * inverse, 3 * value * inverse * inverse
