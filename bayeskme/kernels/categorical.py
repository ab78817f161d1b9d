"""The kernel for categories."""

from typing import Any

from bayeskme.kernels.radial import UnitStationary
from bayeskme.numerics import checks
from bayeskme.numerics.precision import Array, is_traced, namespace


class Categorical(UnitStationary):
    """A product over columns of 1 where two rows agree and `similarity` where they differ.

    With the default of 0, its embedding is the table of category frequencies.
    """

    similarity: Array

    def __init__(self, similarity: Any = 0.0) -> None:
        self.similarity = checks.positive(similarity, "similarity", or_zero=True)
        if not is_traced(self.similarity) and (self.similarity.ndim or self.similarity >= 1):
            raise ValueError(f"`similarity` must be one number below 1, not {similarity!r}.")

    def pairwise(self, x: Array, y: Array) -> Array:
        xp = namespace(x, y, self)
        values = xp.ones((), x.dtype)
        for j in range(x.shape[1]):
            values = xp.where(x[:, j, None] == y[:, j], values, values * self.similarity)
        return values.astype(x.dtype)
