"""The precision boundary.

Concrete values live in NumPy float64, and only their heavy loops enter JAX, inside a float64
scope. Traced values stay in the caller's trace and dtype. Formulas are written once, against
`namespace(...)`, and serve both.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import scipy

from bayeskme.numerics.conversions import replace_converter, separate_conversions

Array: TypeAlias = Any  # NumPy when concrete, JAX when traced

_NO_MESH = jax.sharding.AbstractMesh((), ())
with jax.core.eval_context():
    _TOP_LEVEL = jax.extend.core.find_top_trace(())


def _is_closure(node: object) -> bool:
    return isinstance(node, jax.tree_util.Partial)


def inside_trace() -> bool:
    """Whether a caller's `jit`, `grad` or `vmap` is running, whatever its values."""
    return jax.extend.core.find_top_trace(()) is not _TOP_LEVEL


def is_traced(*trees: Any) -> bool:
    """Whether any value belongs to a caller's `jit`, `grad` or `vmap`.

    A user's function, held as a `Partial`, may close over such values. It counts as traced
    whenever a trace is running.
    """
    return inside_trace() and any(
        isinstance(leaf, jax.core.Tracer) or _is_closure(leaf)
        for leaf in jax.tree.leaves(trees, is_leaf=_is_closure)
    )


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any value is traced, else `numpy`."""
    return jnp if is_traced(*trees) else np


def scientific(*trees: Any) -> Any:
    """`jax.scipy` if any value is traced, else `scipy`."""
    return jax.scipy if is_traced(*trees) else scipy


def as_float(value: Any) -> Array:
    """A float64 NumPy copy of a concrete value, or a traced one in the caller's float type."""
    if not is_traced(value):
        return np.array(_fetch(value), dtype=np.float64)
    value = jnp.asarray(value, dtype=float)
    sharding = jax.typeof(value).sharding
    if any(sharding.spec):  # every device needs all of the rows
        return jax.sharding.reshard(value, sharding.update(spec=jax.sharding.PartitionSpec()))
    return value


def to_host(tree: Any) -> Any:
    """Replace concrete JAX arrays, which decay to float32 outside the scope, by NumPy ones."""
    return jax.tree.map(
        lambda a: np.asarray(_fetch(a)) if eqx.is_array(a) and not is_traced(a) else a, tree
    )


def _fetch(value: Any) -> Any:
    """The value, with the parts that other hosts hold."""
    if not isinstance(value, jax.Array) or value.is_fully_addressable:
        return value
    from jax.experimental.multihost_utils import process_allgather

    with float64_scope():
        return process_allgather(value, tiled=True)


@contextmanager
def float64_scope() -> Iterator[None]:
    """Run JAX on concrete values in float64, apart from any trace or mesh of the caller's.

    A user's function may run here: the NumPy arrays that it reads stay usable in float32.
    """
    no_mesh = jax.sharding.use_abstract_mesh(_NO_MESH) if inside_trace() else jax.set_mesh(None)
    with (
        no_mesh,
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        separate_conversions(),
    ):
        yield


@contextmanager
def broadcasting() -> Iterator[None]:
    """Let a formula broadcast as NumPy does, whatever the caller's `jax_numpy_rank_promotion`.

    `@broadcasting()` decorates the public calls that trace.
    """
    replace_converter()  # the caller may trace the arrays in our kernels and results in both modes
    with jax.numpy_rank_promotion("allow"):
        yield


def in_float64(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that may use JAX: in float64 if concrete, as it is if traced."""
    if is_traced(args):
        return function(*args)
    with float64_scope():
        return to_host(function(*args))


def branch(condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """An `if` whose condition may be traced."""
    if is_traced(condition):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def constant(value: Array) -> Array:
    """The value, with no gradient flowing through it."""
    return jax.lax.stop_gradient(value) if is_traced(value) else value


def safe_sqrt(value: Array) -> Array:
    """The root of max(value, 0), with gradient 0 instead of NaN at 0."""
    if not is_traced(value):
        return np.sqrt(np.maximum(value, 0))
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """The ratio, or 0 where the denominator is 0."""
    xp = namespace(numerator, denominator)
    return xp.where(denominator == 0, 0, numerator / xp.where(denominator == 0, 1, denominator))


def matmul(left: Array, right: Array) -> Array:
    """A matrix product that a GPU may not round to a shorter float."""
    if is_traced(left, right):
        return jnp.matmul(left, right, precision="highest")
    return left @ right
