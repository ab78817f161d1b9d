"""A NumPyro prior as a density over flat coordinates."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.interop.coordinates import Coordinates, VagueCoordinates, components, core, family
from bayeskme.interop.distributions import is_distribution
from bayeskme.interop.latent import both_coordinates
from bayeskme.interop.models import forwards_only, this_step, visit_sites
from bayeskme.numerics import checks
from bayeskme.numerics.batching import in_batches
from bayeskme.numerics.precision import Array, float64_scope
from bayeskme.numerics.programs import digest

_BATCH = 1024  # rows per compiled call, so that nothing recompiles
# Optimising programs that seldom run, and above all random numbers, takes longer than it saves.
_QUICK = {"xla_backend_optimization_level": 0}
_LIGHT = {"xla_backend_optimization_level": 1}  # the density runs as fast as at higher levels


class Site(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of its value
    flat_shape: tuple[int, ...]  # of its coordinates; a simplex has one fewer
    start: int
    discrete: bool
    family: str  # the name of its distribution
    fixed: bool = False  # a `Delta` or a substituted value, which has no coordinates
    vague: bool = False  # whether it needs `VagueCoordinates`

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + math.prod(self.flat_shape))

    def coordinates(self, fn: Any) -> Coordinates:
        return VagueCoordinates(fn) if self.vague else Coordinates(fn)


class Prior:
    """A model function or dict of distributions, over `(n, width)` matrices of coordinates.

    Real and bounded sites are their own coordinates. Others are unconstrained, so a positive site
    is its logarithm. A discrete site is its value plus uniform noise that rounds away. A `Delta`
    has a value but no coordinates.
    """

    def __init__(self, prior: Any) -> None:
        self.model = as_model(prior)
        with float64_scope():
            self.sites = _find_sites(self.model)
        self.width = self.sites[-1].columns.stop
        self.discrete = np.concatenate(
            [np.full(math.prod(s.flat_shape), s.discrete) for s in self.sites]
        )
        self._compile()
        probes, values = in_batches(self._draw, _BATCH, np.arange(_BATCH))
        if vague := [s for s in self.sites if VagueCoordinates.suit(s.family, values[s.name])]:
            self.sites = [s._replace(vague=s in vague and not s.fixed) for s in self.sites]
            self._compile()
            probes, values = in_batches(self._draw, _BATCH, np.arange(_BATCH))
        for site in self.sites:
            _require_spread(site, probes[:, site.columns])
        self.examples: dict[str, np.ndarray] = values  # draws that show each site's range

    def _compile(self) -> None:
        self._draw = jax.jit(jax.vmap(self._draw_one), compiler_options=_QUICK)
        self._evaluate = jax.jit(jax.vmap(self._evaluate_one, (0, None)), compiler_options=_LIGHT)
        self._flatten = jax.jit(jax.vmap(self._flatten_one), compiler_options=_QUICK)
        self._last: _Points | None = None

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """The coordinates of `size` draws."""
        return self.jittered(in_batches(self._draw, _BATCH, rng.integers(2**62, size=size))[0], rng)

    def log_prob(self, coordinates: np.ndarray) -> np.ndarray:
        """The log density of the coordinates; -inf outside the support."""
        return self._at(coordinates).log_prob.copy()

    def values(self, coordinates: np.ndarray) -> dict[str, np.ndarray]:
        """The parameters that the coordinates stand for."""
        values = in_batches(self._evaluate, _BATCH, coordinates, False).values
        return {site.name: values[site.name] for site in self.sites}

    def coordinates(self, values: Mapping[str, Any]) -> np.ndarray:
        """The inverse of `values`."""
        kinds = {site.name: int if site.discrete else float for site in self.sites}
        return in_batches(
            self._flatten, _BATCH, {n: np.asarray(values[n], kind) for n, kind in kinds.items()}
        )

    def to_latent(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unbounded, non-centred coordinates u, and log |d coordinates / du|."""
        points = self._at(coordinates)
        return points.latent.copy(), points.log_jacobian.copy()

    def from_latent(self, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `to_latent`, with the same log Jacobian."""
        points = self._last = in_batches(self._evaluate, _BATCH, latent, True)
        return points.own.copy(), points.log_jacobian.copy()

    def _at(self, coordinates: np.ndarray) -> "_Points":
        """A sampler asks several things in turn about the same rows, so the last are kept."""
        points = self._last
        if points is None or not np.array_equal(points.own, coordinates):
            points = self._last = in_batches(self._evaluate, _BATCH, coordinates, False)
        return points

    def rounded(self, coordinates: np.ndarray) -> np.ndarray:
        """The coordinates without the discrete sites' noise: what a simulator sees."""
        return np.where(self.discrete, np.round(coordinates), coordinates)

    def jittered(self, coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.rounded(coordinates) + self.discrete * rng.uniform(-0.5, 0.5, coordinates.shape)

    def _visit(self, model: Callable, visit: Callable[[Site, dict], tuple]) -> dict[str, Any]:
        sites = {site.name: site for site in self.sites}
        return visit_sites(model, sites, lambda message: visit(sites[message["name"]], message))

    def _draw_one(self, seed: Array) -> tuple[Array, dict[str, Array]]:
        from numpyro import handlers

        def draw(site: Site, message: dict) -> tuple:
            if site.fixed:
                value, raw = _fixed_value(message), jnp.zeros(0)
            else:
                key, shape = message["kwargs"]["rng_key"], message["kwargs"]["sample_shape"]
                value, raw = site.coordinates(message["fn"]).draw(key, shape)
            return value, (value, raw)

        records = self._visit(handlers.seed(self.model, jax.random.key(seed)), draw)
        values = {name: value for name, (value, _) in records.items()}
        return _row([raw for _, raw in records.values()]), values

    def _flatten_one(self, values: dict[str, Array]) -> Array:
        def flatten(site: Site, message: dict) -> tuple:
            if site.fixed:
                return _fixed_value(message), jnp.zeros(0)
            value = this_step(message, values[site.name])
            return value, site.coordinates(message["fn"]).of(value)

        return _row(self._visit(self.model, flatten).values())

    def _evaluate_one(self, row: Array, is_latent: Array) -> "_Points":
        """One program reads either kind of coordinates, since compiling is most of its cost."""

        # Each transform is made as its site is reached: a support may depend on earlier sites.
        def evaluate(site: Site, message: dict) -> tuple:
            if site.fixed:
                value, none = _fixed_value(message), jnp.zeros(0)
                return value, _Points(value, none, none, none, none)
            coordinates = site.coordinates(message["fn"])
            given = this_step(message, row[site.columns].reshape(site.flat_shape))
            own, latent, log_jacobian = both_coordinates(coordinates, given, is_latent)
            value, log_prob = coordinates.evaluate(own)
            return value, _Points(value, own, latent, log_prob, log_jacobian)

        records = self._visit(self.model, evaluate)
        values, own, latent, log_probs, log_jacobians = zip(*records.values(), strict=True)
        total = _row(log_probs).sum()
        return _Points(
            dict(zip(records, values, strict=True)),
            _row(own),
            _row(latent),
            jnp.where(jnp.isfinite(total), total, -jnp.inf),
            _row(log_jacobians).sum(),
        )


class _Points(NamedTuple):
    values: Any
    own: Array  # the coordinates
    latent: Array
    log_prob: Array
    log_jacobian: Array


def _row(parts: Iterable[Array]) -> Array:
    return jnp.concatenate([jnp.ravel(part).astype(float) for part in parts])


def _fixed_value(message: dict) -> Array:
    if message["value"] is not None:
        return jnp.asarray(message["value"])
    fn = message["fn"]
    return jnp.broadcast_to(core(fn).v, fn.shape(message["kwargs"]["sample_shape"]))


def _require_spread(site: Site, draws: np.ndarray) -> None:
    """Refuse a site whose coordinates' draws are not numbers, or are all the same."""
    if not np.isfinite(draws).all():
        raise ValueError(
            f"`prior` site {site.name!r} has draws that are NaN, infinite or outside its support. "
            "Check its arguments, narrow it if it overflows, and let it depend on no output."
        )
    # Neighbouring floats are rounding error, not spread.
    flat = np.ptp(draws, axis=0) <= 4 * np.spacing(np.abs(draws).max(axis=0))
    if flat.any() and not site.discrete:
        where = f" in entries {np.flatnonzero(flat).tolist()}" * (not flat.all())
        raise ValueError(
            f"`prior` site {site.name!r} has no spread{where}: every draw is the same. Widen it, "
            "or hold a value fixed with a site of its own, `dist.Delta(value)`."
        )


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


def as_model(prior: Any) -> Callable[[], Any]:
    """A prior, in either of its forms, as a NumPyro model of no arguments."""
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
    pinned: set[str] = set()

    def note(message: dict) -> None:
        if message["type"] == "sample" and message["value"] is not None:
            pinned.add(message["name"])

    def visit(key: Array) -> None:
        seeded = handlers.substitute(handlers.seed(forwards_only(model), key), substitute_fn=note)
        for name, message in handlers.trace(seeded).get_trace().items():
            if message["type"] != "sample":
                continue
            _require_parameter(name, message)
            fn, shape = message["fn"], jnp.shape(message["value"])
            fixed = name in pinned or family(core(fn)) == "Delta"
            flat_shape = (0,) if fixed else Coordinates(fn).transform.inverse_shape(shape)
            start, discrete = sites[-1].columns.stop if sites else 0, fn.support.is_discrete
            sites.append(Site(name, shape, flat_shape, start, discrete, family(core(fn)), fixed))

    try:
        jax.eval_shape(lambda: visit(jax.random.key(0)))
    except NotImplementedError as error:
        raise ValueError(
            "`prior` has a site that cannot be drawn from. Give each a proper distribution."
        ) from error
    if all(site.fixed for site in sites):
        raise ValueError(
            "`prior` has no `numpyro.sample` sites that vary, so there is nothing to calibrate."
        )
    return sites


def _require_parameter(name: str, message: dict) -> None:
    fn = message["fn"]
    if message["is_observed"]:
        raise ValueError(
            f"`prior` has an observed site or factor, {name!r}, which drawing from it "
            "would ignore. Keep only the parameters' own distributions."
        )
    if fn.support.is_discrete and fn.event_shape:
        raise ValueError(
            f"`prior` site {name!r} has counts that constrain each other; use scalar ones."
        )
    atoms = [family(part) == "Delta" or part.support.is_discrete for part in components(fn)]
    if any(atoms) and not fn.support.is_discrete and family(core(fn)) != "Delta":
        raise ValueError(
            f"`prior` site {name!r} is a mixture with point masses, which has no density. Choose "
            "the component with a `Bernoulli` or `Categorical` site of its own."
        )
