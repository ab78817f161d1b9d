"""The coordinates of one site of a prior, and their density."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.numerics.precision import Array

_LOG_LIMIT = np.log(1e36)  # a vague site's values stay where float32 can hold them too
_LINEAR = 3.0  # a logarithm up to about this size is its own coordinate; larger ones are drawn in
_VAST = 200.0  # a range of logarithms beyond float32's, which is 176
_ROUNDED = 1e-15  # a share below this is lost when it is taken from 1
_MOST_ROUNDED = 0.02  # of the draws; losing fewer moves no probability by more than that


def core(fn: Any) -> Any:
    """The distribution without the wrappers that only give it a shape or a mask."""
    while family(fn) in ("Independent", "ExpandedDistribution", "MaskedDistribution"):
        fn = fn.base_dist
    return fn


def family(fn: Any) -> str:
    return type(fn).__name__


def element(support: Any) -> Any:
    """The constraint on each independent part of a value."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def is_bounded(support: Any) -> bool:
    return hasattr(support, "lower_bound") and hasattr(support, "upper_bound")


def components(fn: Any) -> list[Any]:
    """The distributions that a mixture, or a mixture of mixtures, is made of; else just itself."""
    if family(inner := core(fn)) == "MixtureSameFamily":
        return components(inner.component_distribution)
    parts = getattr(inner, "component_distributions", ())
    return [leaf for part in parts for leaf in components(part)] or [inner]


def support_of(fn: Any) -> Any:
    """A constraint that holds every draw. NumPyro gives a mixture that of its first component."""
    from numpyro.distributions import constraints

    support, parts = element(fn.support), components(fn)
    if len(parts) == 1 or getattr(core(fn), "_support", None) is not None:  # one that was given
        return fn.support
    supports = [element(part.support) for part in parts]
    if all(other is support for other in supports):
        return fn.support
    bounds = [
        reduce(widest, [getattr(other, name) for other in supports])
        for name, widest in (("lower_bound", jnp.minimum), ("upper_bound", jnp.maximum))
        if all(hasattr(other, name) for other in supports)
    ]
    if len(bounds) == 2:
        kind = constraints.integer_interval if support.is_discrete else constraints.interval
        return kind(*bounds)
    if not bounds:
        return fn.support
    if support.is_discrete:
        return constraints.integer_greater_than(*bounds)
    above = hasattr(support, "lower_bound")
    return (constraints.greater_than if above else constraints.less_than)(*bounds)


def log_density(fn: Any, value: Array) -> Array:
    """`fn.log_prob`, and -inf outside its support, within mixtures and transforms too."""
    if family(fn) == "ExpandedDistribution":
        return log_density(fn.base_dist, value)
    if family(fn) == "Independent":
        axes = tuple(range(-fn.reinterpreted_batch_ndims, 0))
        return log_density(fn.base_dist, value).sum(axis=axes)
    if family(fn) == "MixtureGeneral":
        parts = jnp.broadcast_arrays(*[log_density(d, value) for d in fn.component_distributions])
        weights = jax.nn.log_softmax(fn.mixing_distribution.logits)
        return jax.nn.logsumexp(weights + jnp.stack(parts, axis=-1), axis=-1)
    if family(fn) == "TransformedDistribution" and not fn.event_shape:
        before, slopes = value, 0.0
        for transform in reversed(fn.transforms):
            after, before = before, transform.inv(before)
            slopes += transform.log_abs_det_jacobian(before, after)
        return jnp.where(fn.support(value), log_density(fn.base_dist, before) - slopes, -jnp.inf)
    return jnp.where(fn.support(value), fn.log_prob(value), -jnp.inf)


class Coordinates:
    """A real, bounded or discrete site is its own coordinates. Any other is unconstrained."""

    def __init__(self, fn: Any) -> None:
        from numpyro.distributions import biject_to, transforms

        self.fn, self.support = fn, support_of(fn)
        own = is_bounded(element(self.support)) or self.support.is_discrete
        self.transform = transforms.IdentityTransform() if own else biject_to(self.support)

    def draw(self, key: Array, sample_shape: tuple[int, ...]) -> tuple[Array, Array]:
        """A value and its coordinates."""
        value = self.fn(rng_key=key, sample_shape=sample_shape)
        return value, self.of(value)

    def of(self, value: Array) -> Array:
        return self.transform.inv(value)

    def evaluate(self, raw: Array) -> tuple[Array, Array]:
        """The value at these coordinates, and their log density."""
        if self.support.is_discrete:
            value = jnp.round(raw).astype(int)
            return value, log_density(self.fn, value).sum()
        value = self.transform(raw)
        slopes = self.transform.log_abs_det_jacobian(raw, value)
        return value, log_density(self.fn, value).sum() + slopes.sum()


class VagueCoordinates(Coordinates):
    """For a site like Gamma(0.001, 0.001), half of whose draws no float can hold.

    Draws and densities are exact in z, the logarithm or the stick-breaking logits. The coordinates
    are asinh(z / 3), which leaves room for the values near 1 among logarithms in the thousands.
    """

    POSITIVE = ("Gamma", "Chi2", "InverseGamma", "LogNormal")
    SHARES = ("Beta", "BetaProportion", "Dirichlet")

    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        self.law = core(fn)
        self.family = family(self.law)

    @classmethod
    def suit(cls, name: str, values: np.ndarray) -> bool:
        """Whether these ordinary draws from the family `name` have run out of range."""
        if name in cls.SHARES:
            rounded = (1 - values if name != "Dirichlet" else values) < _ROUNDED
            return bool(rounded.mean(axis=0).max() > _MOST_ROUNDED or (values < 1e-300).any())
        with np.errstate(all="ignore"):
            return name in cls.POSITIVE and not np.ptp(np.log(values), axis=0).max() < _VAST

    def draw(self, key: Array, sample_shape: tuple[int, ...]) -> tuple[Array, Array]:
        law, shape = self.law, self.fn.shape(sample_shape)
        if self.family == "LogNormal":
            z = law.loc + law.scale * jax.random.normal(key, shape)
        elif self.family in self.POSITIVE:
            logs = jax.random.loggamma(key, law.concentration, shape)
            z = self._sign * (logs - jnp.log(law.rate))
        else:
            shape = shape if self.family == "Dirichlet" else (*shape, 2)
            z = self._logits(jax.random.loggamma(key, self._concentrations, shape))
        raw = jnp.arcsinh(z / _LINEAR)
        return self.evaluate(raw)[0], raw

    def of(self, value: Array) -> Array:
        def log(x: Array) -> Array:
            """A value that was rounded to 0 or infinity is still in the support."""
            logs = jnp.log(x)
            return jnp.where(jnp.isinf(logs), jnp.sign(logs) * _LOG_LIMIT, logs)

        if self.family in self.POSITIVE:
            return jnp.arcsinh(log(value) / _LINEAR)
        shares = value if self.family == "Dirichlet" else jnp.stack([value, 1 - value], axis=-1)
        return jnp.arcsinh(self._logits(log(shares)) / _LINEAR)

    def evaluate(self, raw: Array) -> tuple[Array, Array]:
        z, law, gammaln = _LINEAR * jnp.sinh(raw), self.law, jax.scipy.special.gammaln
        slopes = jnp.log(_LINEAR * jnp.cosh(raw)).sum()
        if self.family in self.SHARES:
            logs, alpha = self._log_shares(z), self._concentrations
            density = (alpha * logs - gammaln(alpha)).sum(axis=-1) + gammaln(alpha.sum(axis=-1))
            shares = jnp.clip(jnp.exp(logs), np.exp(-_LOG_LIMIT), 1 - _ROUNDED)
            return shares if self.family == "Dirichlet" else shares[..., 0], density.sum() + slopes
        if self.family == "LogNormal":
            density = jax.scipy.stats.norm.logpdf(z, law.loc, law.scale)
        else:
            logs = self._sign * z + jnp.log(law.rate)
            density = law.concentration * logs - jnp.exp(logs) - gammaln(law.concentration)
        return jnp.exp(jnp.clip(z, -_LOG_LIMIT, _LOG_LIMIT)), density.sum() + slopes

    @property
    def _sign(self) -> int:
        return -1 if self.family == "InverseGamma" else 1

    @property
    def _concentrations(self) -> Array:
        if self.family == "Dirichlet":
            return jnp.asarray(self.law.concentration, float)
        pair = jnp.broadcast_arrays(self.law.concentration1, self.law.concentration0)
        return jnp.stack(pair, axis=-1).astype(float)

    def _logits(self, logs: Array) -> Array:
        """The log odds of each share against those after it."""
        z = logs[..., :-1] - jax.lax.cumlogsumexp(logs, logs.ndim - 1, reverse=True)[..., 1:]
        return z if self.family == "Dirichlet" else z[..., 0]

    def _log_shares(self, z: Array) -> Array:
        z = z if self.family == "Dirichlet" else z[..., None]
        zero, left = jnp.zeros_like(z[..., :1]), jax.nn.log_sigmoid(-z).cumsum(axis=-1)
        return jnp.concatenate([jax.nn.log_sigmoid(z), zero], -1) + jnp.concatenate(
            [zero, left], -1
        )
