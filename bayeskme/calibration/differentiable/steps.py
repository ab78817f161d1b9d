"""Step sizes measured by how far they move simulated rows, so that no unit matters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.numerics.precision import Array

_DENSE = 64  # up to this many parameters, correlations between their effects are undone
_PROBES = np.array([-1, -0.5, 0.5, 1])  # of a step; the halves show whether its effect bends
_MOST_MOVED, _MOST_BENT = 0.75, 0.25  # a move of 1 after damping; a share of the move
_ROUNDING = 1e-13  # of a row, relative to its size


def step_basis(rows: Callable[[Array], Array], position: Array, sizes: list[int]) -> Array:
    """Directions for `descend`, each of which moves `rows(position)` by about 1.

    `rows` must reuse its random numbers. `sizes` are the lengths of the parameter arrays.
    """
    here = rows(position)
    rounding = _ROUNDING * (1 + jnp.nanmedian(jnp.linalg.norm(here, axis=1)))

    def movement(step: Array) -> Array:
        return jnp.where(jnp.isfinite(here), rows(position + step) - here, 0)

    reach = jax.vmap(lambda direction: _reach(movement, direction, rounding))
    if len(position) > _DENSE:
        member = np.repeat(np.eye(len(sizes)), sizes, axis=1)
        signs = jax.random.rademacher(jax.random.key(0), position.shape, float)
        return reach(member * signs)[0] @ member

    def adapt(directions: Array, _: None) -> tuple[Array, Array]:
        lengths, effects = reach(directions)
        scaled = lengths[:, None] * directions
        norms = jnp.maximum(jnp.linalg.norm(effects, axis=1, keepdims=True), rounding)
        # A direction that bends before it has much effect is left alone. Mixed into the others at
        # equal effect, it would limit their steps, and be dragged along by them.
        units = effects / norms * jnp.minimum(4 * norms / norms.max(), 1) ** 2
        values, vectors = jnp.linalg.eigh(jnp.fill_diagonal(units @ units.T, 1, inplace=False))
        whiten = (vectors / jnp.sqrt(jnp.maximum(values, 1e-8))) @ vectors.T
        return whiten @ (scaled / norms), scaled

    # The first pass measures the parameters, and the second their decorrelated combinations.
    return jax.lax.scan(adapt, jnp.eye(len(position)), length=2)[1][-1].T


def _reach(movement: Callable[[Array], Array], direction: Array, rounding: Array) -> tuple:
    """Bisect for the longest step with a nearly linear effect of at most 1. Returns both."""

    def halve(carry: tuple, width: Array) -> tuple:
        exponent = carry[0] + width
        moves = jax.vmap(movement)(_PROBES[:, None] * 2**exponent * direction)
        # A few rows far out in a heavy tail may not set the step for all.
        sizes = jnp.linalg.norm(moves, axis=-1, keepdims=True).max(axis=0)
        moves /= 1 + sizes / 3
        full, half = moves[::3], moves[1:3]
        moved, bent = (jnp.sqrt((a**2).sum(axis=-1).mean(axis=-1)) for a in (full, full - 2 * half))
        fine = jnp.all((moved <= _MOST_MOVED) & (bent <= _MOST_BENT * moved + rounding))
        fine &= jnp.isfinite(sizes).all()  # an overflow would pass for no movement at all
        found = exponent, (full[1] - full[0]).ravel()
        return jax.tree.map(lambda new, old: jnp.where(fine, new, old), found, carry), None

    nothing = jnp.zeros(jax.eval_shape(movement, direction).size)
    (exponent, effect), _ = jax.lax.scan(halve, (-64.0, nothing), 64 / 2.0 ** np.arange(10))
    return jnp.where(abs(effect).max() > rounding, 2**exponent, 0), effect
