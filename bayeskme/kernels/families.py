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

    def names(self) -> list[str]:
        return [repr(kernel) for kernel in self.kernels]


class Ladder(eqx.Module):
    """Gaussian and Laplace kernels at a range of lengthscales, on standardised rows.

    Two different categories are 2 apart. Each kind computes its distances once.
    """

    gaussian: Array
    laplace: Array
    categorical: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def spanning(
        probe: Array, schema: Schema, rows: int, gaussians: int, laplaces: int
    ) -> "Ladder":
        """Lengthscales from below the nearest pairs of the probe rows to beyond typical ones."""
        xp, categorical = namespace(probe), tuple(schema.categorical.nonzero()[0].tolist())
        empty = Ladder(np.zeros(0), np.zeros(0), categorical)
        # More rows resolve finer detail.
        levels = np.array([np.clip(10 / rows, 0.005, 0.05), 0.5, 0.9])

        def span(distances: Array, size: int) -> Array:
            ordered = xp.sort(constant(distances).ravel())
            tied = (ordered <= 1e-4 if ordered.dtype == np.float64 else ordered <= 1e-2).sum()
            positions = xp.minimum(tied + levels * (len(ordered) - tied), len(ordered) - 1)
            near, typical, far = xp.where(tied < len(ordered), ordered[positions.astype(int)], 1)
            high = xp.clip(far, 2 * typical, 10 * typical)
            return high * (near / 2 / high) ** np.linspace(1, 0, size)

        gaussian = span(xp.sqrt(empty._distances(probe, probe, 2)), gaussians)
        laplace = (
            span(empty._distances(probe, probe, 1), laplaces) / 2**0.5 if laplaces else np.zeros(0)
        )
        return Ladder(gaussian, laplace, categorical)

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
            squared_distances(x, y, scale) if power == 2 else summed_differences(abs, x, y, scale)
        )
        return distances + total if self.categorical else distances
