"""A kernel mean embedding: a weighted sum of kernel functions."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from bayeskme.interop.distributions import covariance_root
from bayeskme.interop.plots import plot_function
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.kernels.gaussian_means import gaussian_mean, has_gaussian_mean
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema, align, read, read_weights, same_rows
from bayeskme.numerics.precision import Array, as_float, broadcasting, namespace, scientific
from bayeskme.numerics.randomness import quasi_uniform
from bayeskme.numerics.rowwise import apply_to_rows


class Embedding(Summarized, eqx.Module):
    """The function z ↦ Σ_i weights[..., i] k(points[i], z). Make one with `embed`.

    Embeddings under one `kernel` add, subtract and scale with `+`, `-`, `*` and `/`. The `weights`
    are signed and never normalised; their leading axes are draws or queries. If there are
    `covariances`, the first `len(covariances)` `points` are means of Gaussians, embedded exactly.
    """

    kernel: Kernel
    points: Array
    weights: Array
    schema: Schema = eqx.field(static=True)
    covariances: Array | None = eqx.field(default=None, kw_only=True)

    __array_ufunc__: ClassVar[None] = None  # so that `np.float64(2) * e` reaches __rmul__
    __hash__ = object.__hash__  # so that `jax.jit(e)` works

    def __call__(self, z: Any) -> Array:
        """The values at the rows of `z`, with shape `(..., len(z))`."""
        return self.at(read(z, "z", self.schema)[0])

    @broadcasting()
    def at(self, z: Array) -> Array:
        """The values at a clean matrix."""
        count = self._gaussians
        values = 0.0
        if count < len(self.points):
            columns = self.weights[..., count:]
            columns = columns.reshape(-1, columns.shape[-1]).T if columns.ndim > 1 else columns
            product = Gram(self.kernel, z, self.points[count:]) @ columns
            values = product.T.reshape(*self.weights.shape[:-1], len(z))
        return values + self._gaussian_part(z, np.zeros((z.shape[1],) * 2)) if count else values

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """The estimate of E f(X). `f` takes all rows at once, as an `(n, d)` array.

        Columns that came from a frame can also be taken by name: `lambda x: x["mass"]`. Categories
        come as their labels: `lambda x: x[:, 0] == "yes"`.
        """
        sample = self.discretized()
        values = apply_to_rows(f, sample.points, self.schema)
        return namespace(values, sample.weights).tensordot(sample.weights, values, 1)[()]

    @broadcasting()
    def inner(self, other: "Embedding") -> Array:
        """The inner product in the kernel's Hilbert space. Leading axes broadcast."""
        other = self.aligned(other)
        count = other._gaussians
        total = 0.0
        if count < len(other.points):
            total = (self.at(other.points[count:]) * other.weights[..., count:]).sum(axis=-1)
        for j, spread in enumerate(() if other.covariances is None else other.covariances):
            total = total + other.weights[..., j] * self._inner_gaussian(other.points[j], spread)
        return total

    def squared_norm(self) -> Array:
        """The inner product with itself. For `a - b`, that is the biased MMD²."""
        if self._gaussians:
            return self.inner(self)
        columns = self.weights.reshape(-1, len(self.points)).T
        norms = Gram(self.kernel, self.points).quadratic(
            columns if self.weights.ndim > 1 else self.weights
        )
        return norms.reshape(self.weights.shape[:-1])[()]

    @broadcasting()
    def discretized(self, size: int = 4096) -> "Embedding":
        """The same embedding with each Gaussian replaced by `size` quasi-random points."""
        count = self._gaussians
        if self.covariances is None:
            return self
        xp = namespace(self)
        half = scientific().special.ndtri(quasi_uniform(size // 2, self.schema.width))
        normals = np.concatenate([half, -half])
        if len(half) > 4 * self.schema.width:  # make the first two moments exact
            normals = normals @ np.linalg.inv(covariance_root(half.T @ half / len(half))).T
        clouds = [
            mean + normals @ covariance_root(covariance).T
            for mean, covariance in zip(self.points, self.covariances, strict=False)
        ]
        spread = xp.repeat(self.weights[..., :count] / len(normals), len(normals), axis=-1)
        weights = xp.concatenate([spread, self.weights[..., count:]], axis=-1)
        points = xp.concatenate([*clouds, self.points[count:]])
        return Embedding(self.kernel, points, weights, self.schema)

    def aligned(self, other: "Embedding", name: str = "other") -> "Embedding":
        """`other` in this embedding's columns. Refuses one with a different kernel."""
        if not isinstance(other, Embedding):
            raise TypeError(f"`{name}` must be an Embedding, not {type(other).__name__}.")
        points, schema = align(other.points, other.schema, self.schema, name)
        if not other.kernel.bind(schema).equals(self.kernel.bind(schema)):
            raise ValueError(
                f"`{name}` has a different kernel: {other.kernel} against {self.kernel}. Give "
                "both the same one, such as `kernel=first.kernel`."
            )
        covariances = other.covariances
        if covariances is not None and other.schema.named:
            order = np.array([other.schema.names.index(column) for column in schema.names])
            covariances = covariances[:, order][:, :, order]
        return Embedding(self.kernel, points, other.weights, schema, covariances=covariances)

    def __add__(self, other: "Embedding") -> "Embedding":
        if not isinstance(other, Embedding):
            return NotImplemented
        other = self.aligned(other)
        xp = namespace(self, other)
        leading = np.broadcast_shapes(self.weights.shape[:-1], other.weights.shape[:-1])
        pieces = [(e, slice(e._gaussians)) for e in (self, other)]
        pieces += [(e, slice(e._gaussians, None)) for e in (self, other)]
        weights = [xp.broadcast_to(e.weights, (*leading, len(e.points)))[..., s] for e, s in pieces]
        covariances = [e.covariances for e in (self, other) if e.covariances is not None]
        points = xp.concatenate([e.points[s] for e, s in pieces])
        fields = self.kernel, points, xp.concatenate(weights, axis=-1), other.schema
        return Embedding(*fields, covariances=xp.concatenate(covariances) if covariances else None)

    @broadcasting()
    def __mul__(self, factor: Any) -> "Embedding":
        if isinstance(factor, Embedding):
            return NotImplemented
        return self.with_weights(self.weights * as_float(factor)[..., None])

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Embedding":
        return self * (1 / divisor)

    def __neg__(self) -> "Embedding":
        return self * -1

    def __sub__(self, other: "Embedding") -> "Embedding":
        return self + -other if isinstance(other, Embedding) else NotImplemented

    def with_weights(self, weights: Array) -> "Embedding":
        """The same points with other weights."""
        fields = self.kernel, self.points, weights, self.schema
        return Embedding(*fields, covariances=self.covariances)

    def under(self, kernel: Kernel) -> "Embedding":
        """The same weighted points, embedded by another kernel."""
        source = self if has_gaussian_mean(kernel) else self.discretized()
        fields = source.points, source.weights, self.schema
        return Embedding(kernel.bind(self.schema), *fields, covariances=source.covariances)

    def plot(self, ax: Any = None) -> Any:
        """Draw the function over the range of its points, averaged over any leading axes."""
        average = self.with_weights(self.weights.reshape(-1, len(self.points)).mean(axis=0))
        sites = self.discretized(64).points
        return plot_function(ax, average.at, None, sites, self.schema, "embedding")

    def _summary(self) -> Summary:
        parts = {"Gaussians": self._gaussians, "points": len(self.points) - self._gaussians}
        content = " and ".join(f"{count:,} {kind}" for kind, count in parts.items() if count)
        batch = f", batch shape {self.weights.shape[:-1]}" if self.weights.ndim > 1 else ""
        title = f"Embedding of {content} in {self.schema.width} column(s){batch}"
        return Summary(title, {"kernel": self.kernel})

    @property
    def _gaussians(self) -> int:
        return 0 if self.covariances is None else len(self.covariances)

    def _gaussian_part(self, means: Array, covariance: Array) -> Array:
        """Inner products of this embedding's Gaussians with each N(means[i], covariance)."""
        return sum(
            self.weights[..., j, None]
            * gaussian_mean(self.kernel, self.points[j], own, means, covariance)
            for j, own in enumerate(self.covariances if self.covariances is not None else ())
        )

    def _inner_gaussian(self, mean: Array, covariance: Array) -> Array:
        count = self._gaussians
        values = gaussian_mean(self.kernel, mean, covariance, self.points[count:], 0 * covariance)
        total = self.weights[..., count:] @ values
        return total + self._gaussian_part(mean[None], covariance)[..., 0] if count else total


def embed(x: Any, *, kernel: Kernel | None = None, weights: Any = None) -> Embedding:
    """Embed a sample: the mean of k(x_i, ·), or its sum under signed (..., n) `weights`.

    `kernel=None` chooses one that is free of the columns' units.
    """
    same_rows(x=x, weights=weights if np.ndim(weights) == 1 else None)
    points, schema = read(x, "x", any_text=kernel is not None, listing=weights is not None)
    kernel = choose_kernel(kernel, [points], schema)
    return Embedding(kernel, points, read_weights(weights, len(points)), schema)


def error_bound(x: Any, *, kernel: Kernel | None = None, prob: float = 0.95) -> Array:
    """A bound on ‖embed(x) - μ‖ that holds with probability `prob`, for any distribution.

    It is (2 + √(2 log(1 / (1 - prob)))) √(sup k / n), for independent rows and a kernel that was
    not chosen from them.
    """
    points, schema = read(x, "x")
    # Every default kernel has values in [0, 1].
    bounds = (0, 1) if kernel is None else choose_kernel(kernel, [points], schema).bounds
    if bounds is None:
        raise ValueError(f"`kernel` must have a known maximum for this bound; {kernel} has none.")
    deviation = 2 + math.sqrt(-2 * math.log(1 - checks.probability(prob)))
    return deviation * (bounds[1] / len(points)) ** 0.5
