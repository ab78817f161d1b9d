"""A site's latent coordinates, in which its prior has no bounds and hardly depends on others."""

from typing import Any

import jax
import jax.numpy as jnp

from bayeskme.interop.coordinates import (
    Coordinates,
    VagueCoordinates,
    core,
    element,
    family,
    is_bounded,
)
from bayeskme.numerics.precision import Array

_EDGES = (1e-300, 1 - 1e-16)  # of an interval; nearer to a bound, float64 cannot tell points apart
_HEAVY = ("Cauchy", "StudentT")  # their tails are powers, which asinh makes exponential


def both_coordinates(site: Coordinates, given: Array, is_latent: Array) -> tuple[Array, ...]:
    """A site's own coordinates, its latent ones, and log |d own / d latent|, from either kind."""
    fn, support = core(site.fn), element(site.support)
    if support.is_discrete or isinstance(site, VagueCoordinates):
        return given, given, jnp.zeros(())
    if family(fn) == "LogUniform":
        ends, logs = (
            (jnp.log(fn.low), jnp.log(fn.high)),
            jnp.where(is_latent, given, jnp.log(given)),
        )
        logs, latent, slopes = _probit(*ends, logs, is_latent)
        return jnp.where(is_latent, jnp.exp(logs), given), latent, slopes + logs.sum()
    if is_bounded(support):
        return _probit(support.lower_bound, support.upper_bound, given, is_latent)
    if family(fn) == "MultivariateNormal":
        root = jnp.broadcast_to(fn.scale_tril, (*given.shape, given.shape[-1]))
        solved = jax.scipy.linalg.solve_triangular(root, (given - fn.loc)[..., None], lower=True)
        latent = jnp.where(is_latent, given, solved[..., 0])
        own = jnp.where(is_latent, fn.loc + (root @ latent[..., None])[..., 0], given)
        return own, latent, jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum()
    shift, scale = _location_and_scale(fn, support, given.shape)
    if family(fn) in _HEAVY:
        latent = jnp.where(is_latent, given, jnp.arcsinh((given - shift) / scale))
        own = jnp.where(is_latent, shift + scale * jnp.sinh(latent), given)
        return own, latent, jnp.log(scale * jnp.cosh(latent)).sum()
    latent = jnp.where(is_latent, given, (given - shift) / scale)
    return jnp.where(is_latent, shift + scale * latent, given), latent, jnp.log(scale).sum()


def _probit(low: Array, high: Array, given: Array, is_latent: Array) -> tuple[Array, Array, Array]:
    """A uniform site becomes a standard normal one."""
    finite = jnp.isfinite(span := high - low)
    share = jnp.clip((given - low) / span, *_EDGES)
    latent = jnp.where(is_latent | ~finite, given, jax.scipy.special.ndtri(share))
    own = jnp.where(is_latent & finite, low + span * jax.scipy.special.ndtr(latent), given)
    slopes = jnp.log(span) + jax.scipy.stats.norm.logpdf(latent)
    return own, latent, jnp.where(finite, slopes, 0).sum()


def _location_and_scale(fn: Any, support: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Of the site's coordinates, which are logarithms if it is positive. Any guess is valid."""
    shift: Array = 0.0
    scale: Array = 1.0
    if fn.event_shape == ():
        if hasattr(fn, "loc") and hasattr(fn, "scale"):
            shift, scale = fn.loc, fn.scale
        elif family(fn) == "InverseGamma":
            shift = jnp.log(fn.rate)
        elif hasattr(support, "lower_bound") and hasattr(fn, "scale"):
            shift = jnp.log(fn.scale)
        elif hasattr(support, "lower_bound") and hasattr(fn, "rate"):
            shift = -jnp.log(fn.rate)
    elif family(fn) == "GaussianRandomWalk":
        scale = jnp.asarray(fn.scale)[..., None]
    return jnp.broadcast_to(shift, shape), jnp.broadcast_to(scale, shape)
