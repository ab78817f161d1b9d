"""Kernels that are a function of the dot product."""

import abc
from typing import Any

import equinox as eqx

from bayeskme.kernels.base import Kernel, require_numeric
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array, is_traced, matmul, namespace

_LARGEST_EXPONENT = 350  # so that a value's square is finite too


class DotProduct(Kernel):
    @abc.abstractmethod
    def profile(self, dot: Array) -> Array:
        """The kernel's value, given xᵀy."""

    def pairwise(self, x: Array, y: Array) -> Array:
        return self.profile(matmul(x, y.T))

    def diagonal(self, x: Array) -> Array:
        return self.profile((x * x).sum(axis=1))

    def bind(self, schema: Schema) -> Kernel:
        require_numeric(self, schema)
        return self

    @property
    def numpy_safe(self) -> bool:
        return True


class Linear(DotProduct):
    """xᵀy. Its embedding holds the mean and nothing else."""

    def profile(self, dot: Array) -> Array:
        return dot


class Polynomial(DotProduct):
    """(xᵀy + offset)^degree. Its embedding holds the moments up to that degree."""

    degree: int = eqx.field(static=True)
    offset: Array

    def __init__(self, degree: int = 2, offset: Any = 1.0) -> None:
        self.degree = checks.count(degree, "degree")
        self.offset = checks.positive(offset, "offset", or_zero=True)

    def profile(self, dot: Array) -> Array:
        return (dot + self.offset) ** self.degree


class ExponentialDot(DotProduct):
    """exp(xᵀy / lengthscale²). Its embedding is the moment-generating function."""

    lengthscale: Array

    def __init__(self, lengthscale: Any = 1.0) -> None:
        self.lengthscale = checks.positive(lengthscale, "lengthscale")
        if self.lengthscale.ndim:
            raise ValueError("`lengthscale` is one number here; rescale columns with `.after`.")

    def profile(self, dot: Array) -> Array:
        exponent = dot / self.lengthscale**2
        if not is_traced(exponent) and exponent.max() > _LARGEST_EXPONENT:
            raise ValueError(
                f"ExponentialDot overflows: xᵀy / lengthscale² reaches {exponent.max():.3g}. "
                "Standardise the data, or raise `lengthscale`."
            )
        return namespace(exponent).exp(exponent)

    @property
    def is_characteristic(self) -> bool:
        return True  # among the distributions that have an embedding
