"""Families of kernels, for tests that look at several scales at once."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.kernels.base import Kernel, require_kernel
from bayeskme.numerics.distances import squared_distances, summed_differences
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, constant, is_traced, namespace, safe_divide


class Listed(eqx.Module):
    """Kernels as the user gave them."""

    kernels: tuple[Kernel, ...]

    @staticmethod
    def of(kernel: Any, schema: Schema) -> "Listed":
        given = kernel if isinstance(kernel, list | tuple) and kernel else [kernel]
        return Listed(tuple(require_kernel(k).bind(schema) for k in given))

    def __len__(self) -> int:
        return len(self.kernels)

    @property
    def numpy_safe(self) -> bool:
        return all(kernel.numpy_safe for kernel in self.kernels)

    def blocks(self, x: Array, y: Array) -> Sequence[Array]:
        return [kernel.pairwise(x, y) for kernel in self.kernels]

    @property
    def handicaps(self) -> Array:
        return 0.0

    def names(self) -> list[str]:
        return [repr(kernel) for kernel in self.kernels]


class Ladder(eqx.Module):
    """Gaussian and Laplace kernels at a range of lengthscales, on standardised rows.

    The Laplace kernels measure each column in its `extent`, a capped range, which suits columns
    that are mostly at one value. Two different categories are 2 apart.
    """

    gaussian: Array
    laplace: Array
    extent: Array
    categorical: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def spanning(
        probe: Array, schema: Schema, rows: int, gaussians: int, laplaces: int
    ) -> "Ladder":
        """Lengthscales from below the nearest pairs of the probe rows to beyond typical ones."""
        xp, categorical = namespace(probe), tuple(schema.categorical.nonzero()[0].tolist())
        extent = constant(xp.clip(xp.ptp(probe[:, ~schema.categorical], axis=0), 1, 20) / 8)
        empty = Ladder(np.zeros(0), np.zeros(0), extent, categorical)
        # More rows resolve finer detail.
        levels = np.array([np.clip(4 / rows, 0.002, 0.05), 0.05, 0.5, 0.75])

        def span(distances: Array, size: int) -> Array:
            """One fine scale, the anchor, then evenly in logs up to a wide one."""
            ordered = xp.sort(constant(distances).ravel())
            tied = (ordered <= (1e-4 if ordered.dtype == np.float64 else 1e-2)).sum()
            at = xp.minimum(tied + levels * (len(ordered) - tied), len(ordered) - 1).astype(int)
            nearest, near, typical, far = xp.where(tied < len(ordered), ordered[at], 1)
            high = xp.clip(far, 1.3 * typical, 10 * typical)
            rest = high * (near / 2 / high) ** np.linspace(1, 0, size - 1)
            return xp.concatenate([xp.minimum(nearest / 2, near / 3)[None], rest])

        gaussian = span(xp.sqrt(empty._distances(probe, probe, 2)), gaussians)
        if not laplaces:
            return Ladder(gaussian, np.zeros(0), extent, categorical)
        laplace = span(empty._distances(probe, probe, 1), laplaces + 1)[1:] / 2**0.5
        return Ladder(gaussian, laplace, extent, categorical)

    @property
    def handicaps(self) -> Array:
        """What each kernel's z-score gives up when they are fused.

        Each kind's anchor, half the 5th percentile of distances, is favoured: it sees the local
        differences that the wider kernels, which largely agree with each other, all miss.
        """
        if not len(self.laplace):
            return 0.0
        # Wide Laplace kernels add little to wide Gaussian ones.
        handicaps = np.repeat([0.6, 1.2], [len(self.gaussian), len(self.laplace)])
        handicaps[[1, len(self.gaussian)]] = 0
        return handicaps[:, None]

    def __len__(self) -> int:
        return len(self.gaussian) + len(self.laplace)

    @property
    def numpy_safe(self) -> bool:
        return True

    def blocks(self, x: Array, y: Array) -> Sequence[Array]:
        xp, blocks = namespace(self, x, y), []
        for power, scales in ((2, self.gaussian), (1, self.laplace)):
            if len(scales):
                distances = self._distances(x, y, power, scales[0])
                rates = safe_divide(-1.0, power * (scales / scales[0]) ** power).astype(x.dtype)
                # The floor keeps clear of subnormal numbers, which are slow.
                blocks += [xp.exp(xp.maximum(rate * distances, -60)) for rate in rates]
        return blocks

    def names(self) -> list[str]:
        kinds = {"Gaussian": self.gaussian, "Laplace": self.laplace}
        return [
            kind if is_traced(s) else f"{kind}({s:.3g} robust scales)"
            for kind, scales in kinds.items()
            for s in scales
        ]

    def _distances(self, x: Array, y: Array, power: int, scale: Array = 1.0) -> Array:
        xp, scale = namespace(x, y, scale), namespace(scale).asarray(scale)
        numeric = np.setdiff1d(np.arange(x.shape[1]), self.categorical)
        step = ((2 / scale) ** power).astype(x.dtype)
        total = sum(step * (x[:, j, None] != y[:, j]) for j in self.categorical)
        if not len(numeric):
            return xp.asarray(total)
        x, y = (x[:, numeric], y[:, numeric]) if self.categorical else (x, y)
        distances = (
            squared_distances(x, y, scale)
            if power == 2
            else summed_differences(abs, x, y, scale * self.extent)
        )
        return distances + total if self.categorical else distances
