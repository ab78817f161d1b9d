"""The quantum mean embedding (Kübler et al. 2019), simulated classically: it gives no speed-up."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.learning.coherent import CoherentFeatures
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import read_samples
from bayeskme.numerics.randomness import Key, generator
from bayeskme.numerics.robust import standardize

_CANDIDATES = 64  # rows tried as the reference point


@dataclass(frozen=True, eq=False, repr=False)
class QuantumEmbedding(Summarized):
    """A sample as the unit vector `state` = μ / ‖μ‖. Make them with `quantum_embed`.

    Each method gives the exact value, or with `shots`, an estimate from swap tests that are each
    repeated that many times.
    """

    state: np.ndarray
    features: CoherentFeatures
    classical: Embedding
    reference: np.ndarray  # one row, of shape (1, d)

    def overlap(
        self, other: "QuantumEmbedding", *, shots: int | None = None, key: Key = 0
    ) -> float:
        """⟨ν_P|ν_Q⟩, the cosine between two embeddings. One swap test."""
        return _swap_test(self.state, self._partner(other).state, shots, generator(key, 0))

    def norm(self, *, shots: int | None = None, key: Key = 0) -> float:
        """‖μ‖ = μ(x₀) / ⟨φ(x₀)|ν⟩ at the reference point x₀. One swap test."""
        return self._norm(shots, generator(key, 1))

    def inner(self, other: "QuantumEmbedding", *, shots: int | None = None, key: Key = 0) -> float:
        """⟨μ_P, μ_Q⟩: the overlap times both norms. Three swap tests."""
        first, second, overlap = self._measure(other, shots, key)
        return first * second * overlap

    def mmd_squared(
        self, other: "QuantumEmbedding", *, shots: int | None = None, key: Key = 0
    ) -> float:
        """‖μ_P - μ_Q‖², which is the biased MMD². Three swap tests."""
        first, second, overlap = self._measure(other, shots, key)
        return (first - second) ** 2 + 2 * first * second * (1 - overlap)

    def plot(self, ax: Any = None) -> Any:
        """Draw the function μ that the state encodes."""
        return self.classical.plot(ax)

    def _summary(self) -> Summary:
        title = f"Quantum embedding of {len(self.classical.points):,} points"
        return Summary(title, {"norm": self.norm(), **self.features._summary().facts})

    def _norm(self, shots: int | None, rng: np.random.Generator) -> float:
        height = float(self.classical.at(self.reference)[0])
        overlap = _swap_test(self.features.mean(self.reference), self.state, shots, rng)
        return height / max(overlap, height)  # a mean of unit vectors is no longer than 1

    def _measure(
        self, other: "QuantumEmbedding", shots: int | None, key: Key
    ) -> tuple[float, float, float]:
        overlap = self.overlap(other, shots=shots, key=key)
        return self.norm(shots=shots, key=key), other._norm(shots, generator(key, 2)), overlap

    def _partner(self, other: "QuantumEmbedding") -> "QuantumEmbedding":
        if not isinstance(other, QuantumEmbedding):
            raise TypeError(f"`other` must be a QuantumEmbedding, not {type(other).__name__}.")
        ours, theirs = self.features, other.features
        if not (
            (ours.schema, ours.levels) == (theirs.schema, theirs.levels)
            and np.array_equal(ours.origin, theirs.origin)
            and ours.kernel.equals(theirs.kernel)
        ):
            raise ValueError(
                "`other` is a state in a different basis. Embed both samples in one call: "
                "`p, q = quantum_embed(x, y)`."
            )
        return other


def quantum_embed(*samples: Any, kernel: Kernel | None = None) -> tuple[QuantumEmbedding, ...]:
    """One state per sample, all in one basis, truncated to suit their pooled range.

    `kernel` is Gaussian, with any lengthscales. States of over 24 qubits are refused.
    """
    checks.require_concrete(samples, kernel, what="`quantum_embed`")
    if not samples:
        raise TypeError("`quantum_embed` needs at least one sample.")
    matrices, schema = read_samples({f"samples[{i}]": data for i, data in enumerate(samples)})
    features = CoherentFeatures.covering(matrices, schema, kernel)
    return tuple(_prepare(points, features) for points in matrices)


def _prepare(points: np.ndarray, features: CoherentFeatures) -> QuantumEmbedding:
    weights = np.full(len(points), 1 / len(points))
    classical = Embedding(features.kernel, points, weights, features.schema)
    candidates = points[standardize(points).representatives(_CANDIDATES)]
    # The larger the reference's overlap with the state, the less shot noise in the norm.
    reference = candidates[[np.argmax(classical.at(candidates))]]
    mean = features.mean(points)
    return QuantumEmbedding(mean / np.linalg.norm(mean), features, classical, reference)


def _swap_test(
    first: np.ndarray, second: np.ndarray, shots: int | None, rng: np.random.Generator
) -> float:
    """Each shot reads 0 with probability (1 + overlap²) / 2. A positive kernel fixes the sign."""
    overlap = float(np.clip(first @ second, 0, 1))
    if shots is None:
        return overlap
    if checks.count(shots, "shots") > 10**18:
        raise ValueError("`shots` must be at most 10**18; leave it out for the exact value.")
    zeros = rng.binomial(shots, (1 + overlap**2) / 2)
    return float(np.sqrt(max(2 * (zeros / shots) - 1, 0)))
