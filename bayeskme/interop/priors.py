"""A NumPyro prior as a density over flat coordinates."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.interop.distributions import is_distribution
from bayeskme.interop.latent import both_coordinates
from bayeskme.numerics import checks
from bayeskme.numerics.precision import Array, float64_scope, in_float64
from bayeskme.numerics.programs import digest

_BATCH = 1024  # rows per compiled call, so that nothing recompiles


class Site(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of its value
    flat_shape: tuple[int, ...]  # of its coordinates; a simplex has one fewer
    start: int
    discrete: bool

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + math.prod(self.flat_shape))


class Prior:
    """A model function or dict of distributions, over `(n, width)` matrices of coordinates.

    Real and bounded sites are their own coordinates. Others are unconstrained, so a positive site
    is its logarithm. A discrete site is its value plus uniform noise that rounds away.
    """

    def __init__(self, prior: Any) -> None:
        self.model = _as_model(prior)
        with float64_scope():
            self.sites = _find_sites(self.model)
        self.width = self.sites[-1].columns.stop
        self.discrete = np.concatenate(
            [np.full(math.prod(s.flat_shape), s.discrete) for s in self.sites]
        )
        evaluate = jax.jit(jax.vmap(self._evaluate_one, (0, None)))
        self._evaluate, self._evaluate_latent = (partial(_with, evaluate, b) for b in (False, True))
        # Optimising the random number generator would take far longer than it ever saves.
        quick = {"xla_backend_optimization_level": 0}
        self._draw = jax.jit(jax.vmap(self._draw_one), compiler_options=quick)
        self._flatten = jax.jit(jax.vmap(partial(self._coordinates, 0)))

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """The coordinates of `size` draws."""
        return self.jittered(_batched(self._draw, rng.integers(2**62, size=size)), rng)

    def log_prob(self, coordinates: np.ndarray) -> np.ndarray:
        """The log density of the coordinates; -inf outside the support."""
        return _batched(self._evaluate, coordinates).log_prob

    def values(self, coordinates: np.ndarray) -> dict[str, np.ndarray]:
        """The parameters that the coordinates stand for."""
        values = _batched(self._evaluate, coordinates).values
        return {site.name: values[site.name] for site in self.sites}

    def coordinates(self, values: Mapping[str, Any]) -> np.ndarray:
        """The inverse of `values`."""
        kinds = {site.name: int if site.discrete else float for site in self.sites}
        return _batched(
            self._flatten, {n: np.asarray(values[n], kind) for n, kind in kinds.items()}
        )

    def to_latent(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unbounded, non-centred coordinates u, and log |d coordinates / du|."""
        point = _batched(self._evaluate, coordinates)
        return point.other, point.log_jacobian

    def from_latent(self, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `to_latent`, with the same log Jacobian."""
        point = _batched(self._evaluate_latent, latent)
        return point.other, point.log_jacobian

    def rounded(self, coordinates: np.ndarray) -> np.ndarray:
        """The coordinates without the discrete sites' noise: what a simulator sees."""
        return np.where(self.discrete, np.round(coordinates), coordinates)

    def jittered(self, coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.rounded(coordinates) + self.discrete * rng.uniform(-0.5, 0.5, coordinates.shape)

    def _draw_one(self, seed: Array) -> Array:
        return self._coordinates(seed, {})

    def _coordinates(self, seed: Array, values: dict[str, Array]) -> Array:
        from numpyro import handlers

        model = handlers.substitute(handlers.seed(self.model, jax.random.key(seed)), values)
        trace = handlers.trace(model).get_trace()
        parts = [_transform(trace[s.name]["fn"]).inv(trace[s.name]["value"]) for s in self.sites]
        return jnp.concatenate([jnp.ravel(part).astype(float) for part in parts])

    def _evaluate_one(self, row: Array, is_latent: Array) -> "_Point":
        """One program reads either kind of coordinates, since compiling is most of its cost."""
        from numpyro import handlers

        sites, values, terms = {site.name: site for site in self.sites}, {}, []
        others, jacobians = [], []

        # Each transform is made as its site is reached: a support may depend on earlier sites.
        def fill(message: dict) -> Array:
            if message["type"] != "sample":
                return None
            site, fn = sites[message["name"]], message["fn"]
            raw, transform = row[site.columns].reshape(site.flat_shape), _transform(fn)
            raw, latent, log_jacobian = both_coordinates(fn, raw, is_latent)
            others.append(jnp.where(is_latent, raw, latent).ravel())
            jacobians.append(log_jacobian)
            value = jnp.round(raw).astype(int) if site.discrete else transform(raw)
            density = fn.log_prob(value).sum() + transform.log_abs_det_jacobian(raw, value).sum()
            terms.append(jnp.where(jnp.all(fn.support(value)), density, -jnp.inf))
            values[site.name] = value
            return value

        handlers.substitute(self.model, substitute_fn=fill)()
        total = sum(terms)
        total = jnp.where(jnp.isfinite(total), total, -jnp.inf)
        return _Point(values, total, jnp.concatenate(others), sum(jacobians))


class _Point(NamedTuple):
    values: dict[str, Array]
    log_prob: Array
    other: Array  # the other kind of coordinates
    log_jacobian: Array


def _with(function: Callable, flag: bool, rows: Array) -> Any:
    return function(rows, flag)


def read_prior(prior: Any, name: str = "prior") -> Prior:
    """The `Prior` of an argument. Distributions that were read lately are not compiled again.

    A model function always is, since it may read variables that have changed.
    """
    checks.require_concrete(prior, what=f"`{name}`")
    try:
        if not _is_sites(prior):
            return Prior(prior)
        return _of_sites(tuple(prior.items()), tuple(map(digest, jax.tree.leaves(dict(prior)))))
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace("`prior`", f"`{name}`"),)
        raise


@lru_cache(maxsize=8)
def _of_sites(sites: tuple, contents: tuple) -> Prior:
    """`contents` only keys the cache, since a distribution's arrays can be edited in place."""
    return Prior(dict(sites))


def _is_sites(prior: Any) -> bool:
    return bool(isinstance(prior, Mapping) and prior and all(map(is_distribution, prior.values())))


def _as_model(prior: Any) -> Callable[[], Any]:
    import numpyro

    if _is_sites(prior):
        sites = dict(prior)
        return lambda: [numpyro.sample(name, fn) for name, fn in sites.items()]
    if not callable(prior) or is_distribution(prior):
        raise TypeError(
            "`prior` must be a NumPyro model function or a dict of NumPyro distributions, like "
            f"{{'rate': dist.LogNormal(0, 1)}}, not {prior!r}."
        )
    try:
        inspect.signature(prior).bind()
    except TypeError:
        raise TypeError(
            "`prior` must be a model of no arguments; fix its data with `functools.partial`."
        ) from None
    return prior


def _find_sites(model: Callable[[], Any]) -> list[Site]:
    from numpyro import handlers

    sites: list[Site] = []

    def visit(key: Array) -> None:
        for name, message in handlers.trace(handlers.seed(model, key)).get_trace().items():
            if message["type"] != "sample":
                continue
            if message["is_observed"]:
                raise ValueError(
                    f"`prior` has an observed site or factor, {name!r}, which drawing from it "
                    "would ignore. Keep only the parameters' own distributions."
                )
            fn, shape = message["fn"], jnp.shape(message["value"])
            if fn.support.is_discrete and fn.event_shape:
                raise ValueError(
                    f"`prior` site {name!r} has counts that constrain each other; use scalar ones."
                )
            start = sites[-1].columns.stop if sites else 0
            sites.append(
                Site(
                    name, shape, _transform(fn).inverse_shape(shape), start, fn.support.is_discrete
                )
            )

    try:
        jax.eval_shape(lambda: visit(jax.random.key(0)))
    except NotImplementedError as error:
        raise ValueError(
            "`prior` has a site that cannot be drawn from. Give each a proper distribution."
        ) from error
    if not sites:
        raise ValueError("`prior` has no `numpyro.sample` sites, so there is nothing to calibrate.")
    return sites


def _transform(fn: Any) -> Any:
    from numpyro.distributions import biject_to, transforms

    support = fn.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    bounded = hasattr(support, "lower_bound") and hasattr(support, "upper_bound")
    return (
        transforms.IdentityTransform() if bounded or support.is_discrete else biject_to(fn.support)
    )


def _batched(function: Callable, rows: Any) -> Any:
    size = len(jax.tree.leaves(rows)[0])
    batches = np.minimum(np.arange(max(1, -(-size // _BATCH)) * _BATCH), size - 1).reshape(
        -1, _BATCH
    )
    parts = [in_float64(function, jax.tree.map(lambda a, at=at: a[at], rows)) for at in batches]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:size], *parts)
