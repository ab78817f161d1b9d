"""A kernel from a user's function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx

from bayeskme.kernels.base import Kernel, as_leaf
from bayeskme.numerics.precision import Array, as_float


class Custom(Kernel):
    """`function(*parameters, x, y)` for two rows of shape `(d,)`, written with `jax.numpy`.

    The function must be positive definite. Pass anything that may change as `parameters`: JAX
    compiles the function once, with the global variables that it saw then.
    """

    function: Callable[[Array, Array], Array]
    characteristic: bool = eqx.field(static=True)

    def __init__(self, function: Callable, *parameters: Any, characteristic: bool = False) -> None:
        self.function = as_leaf(function, *map(as_float, parameters))
        self.characteristic = characteristic

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.function(x, y)

    @property
    def is_characteristic(self) -> bool:
        return self.characteristic
