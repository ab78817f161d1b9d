"""What can be observed of a function: weighted sums of its values, plus Gaussian noise."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, align, read, read_weights
from bayeskme.numerics.precision import Array, as_float, is_traced, namespace, scientific


class Domain(eqx.Module):
    """Rows at which a function is of interest, and what their columns mean."""

    rows: Array
    schema: Schema = eqx.field(static=True)


class Functionals(NamedTuple):
    """The linear functionals f ↦ weights @ f(points); without weights, the values themselves.

    An inner product with an embedding is one: ⟨f, Σ w_i k(x_i, ·)⟩ = Σ w_i f(x_i).
    """

    points: Array
    weights: Array | None = None  # (functionals, points)

    @property
    def size(self) -> int:
        return len(self.points if self.weights is None else self.weights)

    def of(self, values: Array) -> Array:
        """Apply them to functions, whose values at the points run along the first axis."""
        return values if self.weights is None else self.weights @ values

    def joined(self, other: "Functionals") -> "Functionals":
        """These, then the other's."""
        points = namespace(self, other).concatenate([self.points, other.points])
        if self.weights is None and other.weights is None:
            return Functionals(points)
        blocks = [np.eye(f.size) if f.weights is None else f.weights for f in (self, other)]
        return Functionals(points, scientific(blocks).linalg.block_diag(*blocks))


def noise_matrix(noise: Array, size: int) -> Array:
    """The covariance that one variance, a variance for each observation, or a matrix stands for."""
    return noise if np.ndim(noise) == 2 else namespace(noise).diag(noise * np.ones(size))


def read_functionals(x: Any, weights: Any, like: Schema) -> tuple[Functionals, Schema]:
    """Rows, rows under `weights`, or an embedding, in the columns of `like`."""
    if isinstance(x, Embedding):
        if weights is not None:
            raise ValueError("An embedding `x` has its own weights; leave `weights` out.")
        sample = x.discretized()
        points, schema = align(sample.points, sample.schema, like, "x")
        return Functionals(points, sample.weights.reshape(-1, len(points))), schema
    points, schema = read(x, "x", like)
    if weights is not None:
        weights = read_weights(weights, len(points)).reshape(-1, len(points))
    return Functionals(points, weights), schema


def read_noise(noise: Any, size: int) -> Array:
    """One variance, one for each of `size` observations, or their covariance matrix."""
    if np.shape(noise) not in ((), (size,), (size, size)):
        raise ValueError(
            f"`noise` has shape {np.shape(noise)}. Give one variance, one for each of the {size} "
            f"observation(s), or a covariance matrix of shape {(size, size)}."
        )
    if np.ndim(noise) < 2:
        return checks.positive(noise, "noise", or_zero=True)
    matrix = as_float(noise)
    if not is_traced(matrix):
        rounding = 1e-6 * abs(matrix).max()  # the matrix may have been made in float32
        symmetric = np.isfinite(rounding) and abs(matrix - matrix.T).max() <= rounding
        lowest = np.linalg.eigvalsh(matrix)[0] if symmetric else -np.inf
        if not symmetric or lowest < -size * rounding:
            raise ValueError("`noise` must be a finite, symmetric, positive semi-definite matrix.")
        matrix = matrix - 2 * min(lowest, 0) * np.eye(size)
    return matrix
