"""A site's latent coordinates, in which its prior has no bounds and hardly depends on others."""

from typing import Any

import jax
import jax.numpy as jnp

from bayeskme.numerics.precision import Array

_EDGE = 1e-15  # of an interval's length; nearer to a bound, float64 cannot tell points apart


def both_coordinates(fn: Any, given: Array, is_latent: Array) -> tuple[Array, Array, Array]:
    """A site's own coordinates, its latent ones, and log |d own / d latent|, from either kind."""
    support = fn.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    while type(fn).__name__ in ("Independent", "ExpandedDistribution", "MaskedDistribution"):
        fn = fn.base_dist
    if support.is_discrete:
        return given, given, 0.0
    if hasattr(support, "lower_bound") and hasattr(support, "upper_bound"):
        return _probit(support.lower_bound, support.upper_bound, given, is_latent)
    if type(fn).__name__ == "MultivariateNormal":
        root = jnp.broadcast_to(fn.scale_tril, (*given.shape, given.shape[-1]))
        solved = jax.scipy.linalg.solve_triangular(root, (given - fn.loc)[..., None], lower=True)
        latent = jnp.where(is_latent, given, solved[..., 0])
        own = jnp.where(is_latent, fn.loc + (root @ latent[..., None])[..., 0], given)
        return own, latent, jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum()
    shift, scale = _location_and_scale(fn, support, given.shape)
    latent = jnp.where(is_latent, given, (given - shift) / scale)
    return jnp.where(is_latent, shift + scale * latent, given), latent, jnp.log(scale).sum()


def _probit(low: Array, high: Array, given: Array, is_latent: Array) -> tuple[Array, Array, Array]:
    """A uniform site becomes a standard normal one."""
    finite = jnp.isfinite(span := high - low)
    share = jnp.clip((given - low) / span, _EDGE, 1 - _EDGE)
    latent = jnp.where(is_latent | ~finite, given, jax.scipy.special.ndtri(share))
    own = jnp.where(is_latent & finite, low + span * jax.scipy.special.ndtr(latent), given)
    slopes = jnp.log(span) + jax.scipy.stats.norm.logpdf(latent)
    return own, latent, jnp.where(finite, slopes, 0).sum()


def _location_and_scale(fn: Any, support: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Of the site's coordinates, which are logarithms if it is positive. Any guess is valid."""
    shift, scale = 0.0, 1.0
    if fn.event_shape == ():
        if hasattr(fn, "loc") and hasattr(fn, "scale"):
            shift, scale = fn.loc, fn.scale
        elif hasattr(support, "lower_bound") and hasattr(fn, "scale"):
            shift = jnp.log(fn.scale)
        elif hasattr(support, "lower_bound") and hasattr(fn, "rate"):
            shift = -jnp.log(fn.rate)
    elif type(fn).__name__ == "GaussianRandomWalk":
        scale = jnp.asarray(fn.scale)[..., None]
    return jnp.broadcast_to(shift, shape), jnp.broadcast_to(scale, shape)
