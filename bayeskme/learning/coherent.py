"""Coherent states of light, whose overlaps are the Gaussian kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from bayeskme.interop.summary import Summarized, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.radial import Gaussian
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, read

MAX_AMPLITUDES = 2**24  # of one state: 24 qubits, 134 MB
MAX_FACTORS = 500_000_000  # rows times the levels of the widest column: an exponential each
MAX_PRODUCTS = 100_000_000_000  # rows times amplitudes
_TAIL = 1e-10  # the probability that truncation may lose, which bounds the kernel's error
_BLOCK = 2**22  # entries held at once
_REMEDY = "Use fewer columns, a longer lengthscale, or `bk.embed`, which gives the same answers."


@dataclass(frozen=True, eq=False, repr=False)
class CoherentFeatures(Summarized):
    """Unit vectors φ(x) with ⟨φ(x)|φ(y)⟩ = k(x, y), for rows within `reach` of `origin`.

    Column c has amplitudes exp(-a²/2) aʲ/√j! for j < levels[c], where a is its distance from the
    origin in lengthscales. A row's state is the tensor product over its columns.
    """

    kernel: Gaussian
    schema: Schema
    origin: np.ndarray
    reach: np.ndarray  # in lengthscales
    levels: tuple[int, ...]

    @classmethod
    def covering(
        cls, samples: Sequence[np.ndarray], schema: Schema, kernel: Kernel | None
    ) -> "CoherentFeatures":
        """The fewest levels that cover the range of these clean samples."""
        if schema.categorical.any():
            label = schema.labels[schema.categorical.argmax()]
            raise TypeError(f"`samples` has categories in {label!r}; encode them as numbers.")
        kernel = choose_kernel(kernel, samples, schema)
        if not isinstance(kernel, Gaussian):
            raise TypeError(f"`kernel` must be Gaussian, as coherent states are, not {kernel}.")
        pooled = np.concatenate(samples)
        origin = pooled.min(axis=0) / 2 + pooled.max(axis=0) / 2
        reach = np.abs(pooled - origin).max(axis=0) / kernel.lengthscale
        levels = tuple(_levels(a, _TAIL / schema.width) for a in reach)
        _check_size(len(pooled), levels)
        return cls(kernel, schema, origin, reach, levels)

    @property
    def size(self) -> int:
        """The number of amplitudes in a state."""
        return math.prod(self.levels)

    @property
    def num_qubits(self) -> int:
        """How many qubits would hold a state."""
        return (self.size - 1).bit_length()

    def __call__(self, z: Any) -> np.ndarray:
        """The state of each row of `z`, with shape `(len(z), size)`."""
        checks.require_concrete(z, what="A coherent state")
        points = read(z, "z", self.schema)[0]
        if len(points) * self.size > 8 * MAX_AMPLITUDES:
            raise ValueError(
                f"`z` has {len(points):,} rows of {self.size:,} amplitudes, over the limit of "
                f"{8 * MAX_AMPLITUDES:,} in all. Pass fewer rows at a time."
            )
        if (np.abs(self._displacements(points)) > self.reach + 1e-9).any():
            raise ValueError(
                "`z` has rows outside the range that the states were truncated for. Pass it to "
                "`quantum_embed` as one more sample."
            )
        return self._product(points, range(self.schema.width))

    def mean(self, points: np.ndarray) -> np.ndarray:
        """The mean state of clean rows: one matrix product between two halves of the columns."""
        sizes = np.cumprod((1, *self.levels))
        cut = int(np.argmin(sizes + self.size // sizes))
        step = max(1, _BLOCK // max(sizes[cut], self.size // sizes[cut]))
        total = sum(
            self._product(block, range(cut)).T @ self._product(block, range(cut, len(self.levels)))
            for block in np.split(points, range(step, len(points), step))
        )
        return np.ravel(total) / len(points)

    def _summary(self) -> Summary:
        facts = {"levels": self.levels, "amplitudes": self.size, "qubits": self.num_qubits}
        return Summary("Coherent states", {**facts, "kernel": self.kernel})

    def _displacements(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) / self.kernel.lengthscale

    def _product(self, points: np.ndarray, columns: range) -> np.ndarray:
        displacements = self._displacements(points)
        states = np.ones((len(points), 1))
        for c in columns:
            factor = _amplitudes(displacements[:, c], self.levels[c])
            states = (states[:, :, None] * factor[:, None, :]).reshape(len(points), -1)
        return states


def _amplitudes(displacements: np.ndarray, levels: int) -> np.ndarray:
    """In logarithms, since exp(-a²/2) underflows past 38 lengthscales."""
    a, j = displacements[:, None], np.arange(levels)
    states = np.exp(scipy.special.xlogy(j, abs(a)) - a**2 / 2 - scipy.special.gammaln(j + 1) / 2)
    states[:, 1::2] *= np.sign(a)
    return states / np.linalg.norm(states, axis=1, keepdims=True)


def _levels(reach: float, tail: float) -> int:
    """The photon count is Poisson with mean reach²: keep all of it but `tail`."""
    mean = min(reach, MAX_AMPLITUDES**0.5) ** 2  # anything larger is refused anyway
    counts = np.arange(int(mean), int(mean + 10 * mean**0.5) + 40)
    return int(counts[np.argmax(scipy.special.pdtrc(counts, mean) <= tail)]) + 1


def _check_size(rows: int, levels: tuple[int, ...]) -> None:
    size = math.prod(levels)
    if size > MAX_AMPLITUDES:
        raise ValueError(
            f"`samples` needs at least {(size - 1).bit_length()} qubits, over the limit of "
            f"{MAX_AMPLITUDES.bit_length() - 1}. {_REMEDY}"
        )
    allowed = min(MAX_FACTORS // max(levels), MAX_PRODUCTS // size)
    if rows > allowed:
        raise ValueError(
            f"`samples` has {rows:,} rows, over the limit of {allowed:,} for states of "
            f"{size:,} amplitudes. {_REMEDY}"
        )
