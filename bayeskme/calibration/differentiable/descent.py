"""The stochastic-gradient loop that every fit here shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.numerics.precision import Array

# Distinct keys give independent numbers, so counting replaces the hashing of `jax.random.split`,
# which would cost more than a step's arithmetic. The first word steps by the golden ratio.
_STRIDE = np.array([0x9E3779B9, 0], np.uint32)


class Descent(NamedTuple):
    """Where a descent ended, and its means over the last three quarters of the steps."""

    last: Array
    average: Array
    gradient: Array  # along each direction
    drift: Array  # each direction's mean gradient over its root mean square; near 0 once settled
    active: Array  # whether each coordinate ever had a gradient
    losses: Array  # the mean loss in each part of the whole run


def adam(rate: Any) -> Any:
    """Adam with a short memory, which follows even a very faint gradient."""
    import optax

    return optax.adam(rate, b1=0.5, eps=1e-30)


def descend(
    loss: Callable[[Array, Array], Array],
    start: Array,
    basis: Array,
    key: Array,
    optimizer: Any,
    steps: Array,
    parts: int = 4,
) -> Descent:
    """Run Optax on `loss(position, key)` for `parts` times `steps` steps, along `basis`.

    `basis` has one direction per column, or is a vector of one scale per coordinate. `steps` may
    be traced, so that a longer run does not recompile.
    """
    along = jnp.matmul if basis.ndim == 2 else jnp.multiply

    def step(count: Array, carry: tuple) -> tuple:
        position, previous, state, sums = carry
        value, raw = jax.value_and_grad(loss)(position, key + count.astype(key.dtype) * _STRIDE)
        gradient = along(basis.T, raw)
        valid = jnp.isfinite(value + gradient @ gradient)
        value, raw, gradient = (jnp.where(valid, a, 0) for a in (value, raw, gradient))
        position = jnp.where(valid, position, previous)  # back out of where the generator fails
        update, state = optimizer.update(gradient, state)
        terms = position - start, gradient, gradient**2, abs(raw), value
        moved = position + valid * along(basis, update)
        return moved, position, state, jax.tree.map(jnp.add, sums, terms)

    def part(carry: tuple, index: Array) -> tuple:
        zeros = (jnp.zeros_like(start),) * 4 + (jnp.zeros(()),)
        *state, sums = jax.lax.fori_loop(index * steps, (index + 1) * steps, step, (*carry, zeros))
        return tuple(state), jax.tree.map(lambda total: total / steps, sums)

    means: tuple
    (_, last, _), means = jax.lax.scan(
        part, (start, start, optimizer.init(start)), jnp.arange(parts)
    )
    shift, gradient, power, size = (a[parts // 4 :].mean(axis=0) for a in means[:4])
    drift = jnp.where(power > 0, gradient / jnp.sqrt(power), 0)
    return Descent(last, start + shift, gradient, drift, size > 0, means[4])
