"""A calibration's posterior as a normalised density, and its mode."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from bayeskme.calibration import smc
from bayeskme.calibration.data.records import as_frame, to_record
from bayeskme.calibration.questions.draws import DrawDensity, closest_mixture
from bayeskme.calibration.questions.mode import climb
from bayeskme.calibration.rounds import Particles
from bayeskme.calibration.study import Solution, Study
from bayeskme.interop.coordinates import log_density
from bayeskme.interop.models import this_step, visit_sites
from bayeskme.interop.priors import Prior
from bayeskme.numerics.precision import Array, in_float64
from bayeskme.numerics.randomness import generator, subset
from bayeskme.numerics.threads import blas_threads
from bayeskme.numerics.tiles import bucket

DRAWS = 4096  # they give a normalising constant to about 0.01 nats, and a spread to 1%
_BRIDGE_STEPS = 20  # of a fixed-point iteration that settles in a handful
_EDGE_DRAWS, _TAIL = 1024, 0.01  # the likelihood at this quantile marks the posterior's edge
_MARGIN = 3.0  # nats beyond that edge, so that a fit has runs on both sides of it
_MOST_RUNS = 10_000  # the fits' time and memory grow with them
_ROUNDING = 1e-5  # of a value that is still in the support, as shares in float32 sum to 1


class PosteriorDensity:
    """The density of what `draw(size, rng)` gives, as the prior's density times a ratio.

    The ratio is the same in every parametrisation, so no Jacobian enters it. The default method's
    is its learned likelihood, normalised by bridge sampling. Any other method's comes from a
    mixture that is fitted to its draws. It is 0 wherever `allowed` rules the coordinates out.
    """

    def __init__(
        self,
        study: Study,
        solution: Solution,
        draw: Callable[[int, np.random.Generator], np.ndarray],
        allowed: Callable[[np.ndarray], np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        if solution.point_estimate:
            raise ValueError(
                "This calibration is a point estimate, with no posterior spread or density. "
                "Calibrate with method='auto'; `runs=fit.runs` reuses the runs."
            )
        self.study, self.prior, self.allowed = study, study.prior, allowed
        self._key = int(rng.integers(2**63))  # so that no answer depends on what was asked before
        self._source, self.draws = solution.draw, draw(DRAWS, rng)
        self.prior_draws = self.prior.sample(DRAWS, rng)

    def log_ratio(self, theta: np.ndarray) -> np.ndarray:
        """The log of the posterior's density over the prior's, at rows of coordinates."""
        return self._unnormalized(theta) - self._log_constant

    def log_prob(self, params: Any) -> np.ndarray:
        """The log density at a dict or frame of values, which may have leading axes."""
        values, batch = _read_values(params, self.prior)
        with np.errstate(all="ignore"):
            theta = self.prior.coordinates(values)
            logs = self._at_coordinates(theta)
        # Coordinates exist for some values that the prior excludes, like 1.5 for a count.
        restored = self.prior.values(theta)
        for name, given in values.items():
            same = np.isclose(restored[name], given, _ROUNDING, _ROUNDING)
            logs[~same.reshape(len(logs), -1).all(axis=1)] = -np.inf
        return logs.reshape(batch)[()]

    @cached_property
    def mode(self) -> dict[str, np.ndarray]:
        """The values at which `log_prob` is highest, within the range of the draws."""
        with blas_threads():
            best = climb(self._at_coordinates, self.prior.rounded(self.draws), self.prior.discrete)
        return {name: value[0] for name, value in self.prior.values(best[None]).items()}

    @cached_property
    def near_runs(self) -> np.ndarray:
        """The rows of the successful runs in and around the posterior, chosen by θ alone."""
        rows = np.flatnonzero(~self.study.failed)
        logs = self._unnormalized(self.study.theta[rows])
        edge = np.quantile(self._unnormalized(self.draws[:_EDGE_DRAWS]), _TAIL) - _MARGIN
        size = max(np.sum(logs >= edge), 3 * self.study.least_runs)
        near = np.sort(rows[np.argsort(-logs, kind="stable")[:size]])
        return near[subset(len(near), _MOST_RUNS)]

    def _at_coordinates(self, theta: np.ndarray) -> np.ndarray:
        """The log density of the values that these coordinates stand for."""
        rows = np.minimum(np.arange(bucket(len(theta), 2**40, smallest=DRAWS)), len(theta) - 1)
        logs = in_float64(self._prior_density, self.prior.values(theta[rows]))[: len(theta)]
        logs = logs + self.log_ratio(theta)
        return np.where(np.isnan(logs), -np.inf, logs)

    @cached_property
    def _prior_density(self) -> Callable[[dict], Array]:
        prior = self.prior
        sites = {site.name: site for site in prior.sites}

        def one(values: dict) -> Array:
            def visit(message: dict) -> tuple:
                value = this_step(message, values[message["name"]])
                fixed = sites[message["name"]].fixed
                return value, jnp.zeros(()) if fixed else log_density(message["fn"], value).sum()

            return sum(term.sum() for term in visit_sites(prior.model, sites, visit).values())

        return jax.jit(jax.vmap(one))

    def _unnormalized(self, theta: np.ndarray) -> np.ndarray:
        logs = np.full(len(theta), -np.inf)
        inside = np.isfinite(self.prior.log_prob(theta)) & np.isfinite(theta).all(axis=1)
        if inside.any():
            inside[inside] = self.allowed(self.prior.rounded(theta[inside]))
        if inside.any():
            logs[inside] = self._likelihood(theta[inside])
        return logs

    @cached_property
    def _likelihood(self) -> smc.LogDensity:
        source = self._source
        if isinstance(source, Particles):
            return lambda theta: source.source.log_likelihoods(theta, source.power)[0]
        with blas_threads():
            return DrawDensity.fit(self.prior, self.draws, generator(self._key, 2)).log_ratio

    @cached_property
    def _log_constant(self) -> float:
        """By bridge sampling between half of the draws and a mixture over the other half."""
        prior, rng = self.prior, generator(self._key, 3)
        seen, fresh = np.array_split(prior.to_latent(self.draws)[0], 2)
        with blas_threads():
            mixture = closest_mixture(seen, rng)

        def log_weights(latent: np.ndarray) -> np.ndarray:
            theta, log_jacobian = prior.from_latent(latent)
            logs = prior.log_prob(theta) + self._unnormalized(theta) + log_jacobian
            return np.nan_to_num(logs - mixture.log_prob(latent), nan=-np.inf, neginf=-np.inf)

        return bridge(log_weights(fresh), log_weights(mixture.sample(len(fresh), rng)))


def bridge(at_target: np.ndarray, at_proposal: np.ndarray) -> float:
    """The log of a target's normalising constant, by Meng and Wong's optimal bridge.

    The arguments are log (target / proposal) at equally many draws from each.
    """
    constant = float(np.median(at_target))
    for _ in range(_BRIDGE_STEPS):
        up, down = at_proposal - constant, constant - at_target
        constant += np.log(scipy.special.expit(up).sum() / scipy.special.expit(down).sum())
    return constant


def _read_values(params: Any, prior: Prior) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """Every site's values on one leading axis, and the shape that this axis stands for."""
    if not isinstance(params, Mapping) and as_frame(params) is None:
        raise TypeError(
            "`params` must be a dict or frame of values by site, like what `sample` gives, not "
            f"{type(params).__name__}."
        )
    given, names = to_record(params, "params"), [site.name for site in prior.sites]
    given = {s.name: prior.examples[s.name][0] for s in prior.sites if s.fixed} | given
    if set(given) != set(names):
        raise ValueError(f"`params` has {[*params]}, but the prior's sites are {names}.")
    leading = []
    for site in prior.sites:
        value = given[site.name]
        split = value.ndim - len(site.shape)
        if split < 0 or value.shape[split:] != site.shape:
            raise ValueError(
                f"`params[{site.name!r}]` has shape {value.shape}, which must end in the site's "
                f"own shape, {site.shape}."
            )
        if value.dtype.kind not in "biuf" or np.isnan(value).any() or not value.size:
            raise ValueError(f"`params[{site.name!r}]` must hold numbers, with none missing.")
        leading.append(value.shape[:split])
    try:
        batch = np.broadcast_shapes(*leading)
    except ValueError:
        raise ValueError(
            f"`params` has leading shapes {dict(zip(names, leading, strict=True))}, which do not "
            "broadcast. Give each site as many values, or one."
        ) from None
    return {
        s.name: np.broadcast_to(given[s.name], batch + s.shape).reshape(-1, *s.shape)
        for s in prior.sites
    }, batch
