"""Covariance and cross-covariance operators, in memory linear in n."""

from collections.abc import Callable
from typing import Any

import equinox as eqx

from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.summary import Summarized, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics.inputs import read, read_weights, same_length, same_rows
from bayeskme.numerics.precision import Array, broadcasting, namespace, safe_sqrt
from bayeskme.numerics.rowwise import apply_to_rows

Function = Embedding | Callable[[Array], Array]


class CovarianceOperator(Summarized, eqx.Module):
    """The map from f to y ↦ Cov(f(X), l(Y, y)). Make one with `covariance_operator`.

    `source` and `target` are the plain embeddings of the paired rows of X and Y.
    """

    source: Embedding
    target: Embedding
    centered: bool = eqx.field(static=True)

    __hash__ = object.__hash__  # so that `jax.jit(operator)` works

    @broadcasting()
    def __call__(self, f: Function) -> Embedding:
        """Apply it to an `Embedding`, or to a function of all rows of x at once."""
        values, shares = _values(f, self.source, "f"), self.source.weights
        if self.centered:  # weights that sum to 0 centre Y's features too
            values = values - (values @ shares)[..., None]
        return self.target.with_weights(values * shares)

    @broadcasting()
    def bilinear(self, f: Function, g: Function) -> Array:
        """⟨g, C f⟩: the covariance of f(X) and g(Y), or their mean product if uncentred."""
        values = _values(g, self.target, "g")
        if self.centered:  # changes nothing but the rounding
            values = values - (values @ self.target.weights)[..., None]
        return (self(f).weights * values).sum(axis=-1)

    def adjoint(self) -> "CovarianceOperator":
        """The operator from functions of y to functions of x."""
        return CovarianceOperator(self.target, self.source, self.centered)

    def hilbert_schmidt_norm(self) -> Array:
        """The Hilbert-Schmidt norm. If centred, its square is the biased HSIC."""
        square = paired(self.source, self.target).squared_norm()
        if self.centered:
            a, b = (side.at(side.points) for side in (self.source, self.target))
            square = square - 2 * (a * b).mean() + a.mean() * b.mean()
        return safe_sqrt(square)

    def _summary(self) -> Summary:
        kind, rows = "Centred" if self.centered else "Uncentred", len(self.source.points)
        kernels = {"kernel_x": self.source.kernel, "kernel_y": self.target.kernel}
        return Summary(f"{kind} covariance operator, from {rows:,} rows", kernels)


def covariance_operator(
    x: Any,
    y: Any = None,
    *,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    centered: bool = True,
) -> CovarianceOperator:
    """The cross-covariance operator from functions of `x` to functions of `y`, with divisor n.

    Without `y`, it is the covariance operator of `x`, and `kernel_y` defaults to `kernel_x`.
    """
    same_rows(x=x, y=y)
    source = _plain(x, "x", kernel_x)
    if y is None and kernel_y is None:
        return CovarianceOperator(source, source, centered)
    target = _plain(x if y is None else y, "y", kernel_y)
    same_length("y", len(target.points), len(source.points))
    return CovarianceOperator(source, target, centered)


def paired(first: Embedding, second: Embedding) -> Embedding:
    """The rows of both side by side, under the product kernel and with the first's weights."""
    schema, width = first.schema.beside(second.schema), first.schema.width
    kernel = first.kernel.on(*schema.names[:width]) * second.kernel.on(*schema.names[width:])
    points = namespace(first.points, second.points).column_stack([first.points, second.points])
    return Embedding(kernel.bind(schema), points, first.weights, schema)


def _plain(data: Any, name: str, kernel: Kernel | None) -> Embedding:
    points, schema = read(data, name)
    kernel = choose_kernel(kernel, [points], schema, name=f"kernel_{name}")
    return Embedding(kernel, points, read_weights(None, len(points)), schema)


def _values(f: Function, side: Embedding, name: str) -> Array:
    """The function at one side's rows, which make the last axis."""
    if isinstance(f, Embedding):
        return side.aligned(f, name).at(side.points)
    if not callable(f):
        raise TypeError(f"`{name}` must be an Embedding or a function, not {type(f).__name__}.")
    values = apply_to_rows(f, side.points, side.schema)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    return namespace(values).moveaxis(values, 0, -1)
