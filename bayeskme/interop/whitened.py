"""A NumPyro Gaussian that samplers and guides explore in standard normal coordinates.

A smooth function's values at close points lie in a sliver that no step size can follow. NumPyro
moves in the coordinates that a site's support maps from, so here that map is the whitening one.
Importing this file imports NumPyro.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints, transforms

from bayeskme.interop.distributions import covariance_root
from bayeskme.numerics.precision import Array, namespace


class WhitenedNormal(dist.MultivariateNormal):
    """A `MultivariateNormal` whose support is reached by u ↦ loc + scale_tril @ u."""

    @staticmethod
    def of(mean: Array, covariance: Array) -> "WhitenedNormal":
        """With the rounding error of the caller's float type as a nugget, so draws have density."""
        eps = float(jnp.finfo(jnp.result_type(float)).eps)
        xp = namespace(mean, covariance)
        largest = xp.abs(mean).reshape(-1, len(covariance)).max(axis=0)
        nugget = xp.diag(eps * covariance.diagonal() + (eps * largest) ** 2)
        return WhitenedNormal(mean, scale_tril=jnp.asarray(covariance_root(covariance + nugget)))

    @property
    def support(self) -> Any:
        return _Whitened(self.loc, self.scale_tril, 1)

    def expand(self, batch_shape: Any) -> Any:
        """Independent copies, which stay whitened when `to_event` joins them."""
        loc = jnp.broadcast_to(self.loc, super().expand(batch_shape).shape())
        return WhitenedNormal(loc, scale_tril=self.scale_tril)

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Any:
        joined = super().to_event(reinterpreted_batch_ndims)
        return self if joined is self else _Joined(self, joined.reinterpreted_batch_ndims)


class _Joined(dist.Independent):
    """NumPyro would wrap the support, and then overlook that it may depend on other sites."""

    @property
    def support(self) -> Any:
        return _Whitened(self.base_dist.loc, self.base_dist.scale_tril, self.event_dim)


class _Whitened(constraints.greater_than):
    """All real values.

    `loc` and `root` may depend on other sites. NumPyro rebuilds a support for each draw only if it
    has an array as a bound, so this one has a lower bound of -inf.
    """

    def __init__(self, loc: Array, root: Array, event_dim: int) -> None:
        self.loc, self.root, self.event_dim = loc, root, event_dim

    @property
    def lower_bound(self) -> Array:
        return jnp.array(-jnp.inf)

    def __call__(self, value: Array) -> Array:
        return constraints.independent(constraints.real, self.event_dim)(value)

    def __repr__(self) -> str:
        return "WhitenedReals()"

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(self.loc, jnp.shape(prototype))

    def tree_flatten(self) -> tuple:
        return (self.loc, self.root), (("loc", "root"), {"event_dim": self.event_dim})


class _Colouring(transforms.Transform):
    """From standard normal coordinates to the values."""

    domain = codomain = constraints.real_vector

    def __init__(self, loc: Array, root: Array) -> None:
        self.loc, self.root = loc, root

    def __call__(self, x: Array) -> Array:
        return self.loc + jnp.einsum("...ij,...j->...i", self.root, x, precision="highest")

    def _inverse(self, y: Array) -> Array:
        def solve(root: Array, offset: Array) -> Array:
            return jax.scipy.linalg.solve_triangular(root, offset, lower=True)

        return jnp.vectorize(solve, signature="(n,n),(n)->(n)")(self.root, y - self.loc)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        """log det `root`, as a ratio of densities: that cancels the rounding in the site's own."""
        coloured = dist.MultivariateNormal(self.loc, scale_tril=self.root, validate_args=False)
        return jax.scipy.stats.norm.logpdf(x).sum(axis=-1) - coloured.log_prob(y)

    def tree_flatten(self) -> tuple:
        return (self.loc, self.root), (("loc", "root"), {})


@biject_to.register(_Whitened)
def _colouring(support: _Whitened) -> Any:
    transform, outer = _Colouring(support.loc, support.root), support.event_dim - 1
    return transforms.IndependentTransform(transform, outer) if outer else transform
