"""The pooled model's hyperparameters as NumPyro sites, and their likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from bayeskme.interop.coordinates import element
from bayeskme.interop.distributions import is_distribution
from bayeskme.numerics import checks
from bayeskme.numerics.precision import Array, as_float, broadcasting, is_traced, namespace
from bayeskme.posteriors.functionals import Domain
from bayeskme.posteriors.pooled.blocks import Block
from bayeskme.posteriors.pooled.fit import Fit
from bayeskme.posteriors.pooled.structure import Structure
from bayeskme.regression.features import trend_widths

LENGTHSCALE = "lengthscale"
_DEVIATION_SCALE = 2**0.5  # of the half-normal prior, which then has the tail of the fit's own
_LENGTHSCALE_SPREAD = 1.0  # of the log-normal prior: 95% lies within a factor of 7 of the fit's
_FINER = 2.0  # the landmarks over inputs resolve a lengthscale so much shorter than the fit's
_LEAST_VARIANCE = 1e-12  # a variance's inverse is a penalty, so 0 needs a stand-in

Values = Mapping[str, Array]  # by site


@dataclass(frozen=True)
class Hyperparameters:
    """For each block of axes, a standard deviation of each part; and the inputs' lengthscales.

    The axes themselves, and each unusual group's extra variance, stay as they were fitted.
    """

    fit: Fit

    @cached_property
    def deviations(self) -> list[str]:
        """The sites of standard deviations, in the order of a block's `variances`."""
        names: list[str] = []
        # From the end, so that an outer level with one of our names is the one that gives way.
        for title in reversed([*self.fit.structure.titles, "between", "within"]):
            name = f"sd_{title}"
            while name in names:
                name += "_"
            names.append(name)
        return names[::-1]

    @cached_property
    def fitted(self) -> dict[str, np.ndarray]:
        """Every site's value in the fit."""
        rows = [
            np.insert(b.variances, -2, np.zeros(len(self.deviations) - len(b.variances)))
            for b in self.fit.blocks
        ]
        values = dict(zip(self.deviations, np.sqrt(rows).T, strict=True))
        if (lengthscale := self.fit.structure.lengthscale) is None:
            return values
        own = lengthscale[np.cumsum(self._input_widths) - self._input_widths]
        return values | {LENGTHSCALE: np.where(np.isfinite(own), own, 1.0)}

    def read_priors(self, priors: Any) -> dict[str, Any]:
        """For every site, a NumPyro distribution or a fixed value of the site's own shape."""
        import numpyro.distributions as dist

        if not isinstance(priors := {} if priors is None else priors, Mapping):
            raise TypeError(f"`priors` must be a dict by site, of some of {list(self.fitted)}.")
        if unknown := [name for name in priors if name not in self.fitted]:
            raise ValueError(f"`priors` names {unknown}, but the sites are {list(self.fitted)}.")
        defaults = dict.fromkeys(self.deviations, dist.HalfNormal(_DEVIATION_SCALE))
        if LENGTHSCALE in self.fitted:
            centre = np.log(self.fitted[LENGTHSCALE])
            defaults[LENGTHSCALE] = dist.LogNormal(centre, _LENGTHSCALE_SPREAD)
        return {
            name: _read_prior(prior, name, len(self.fitted[name]))
            for name, prior in (defaults | dict(priors)).items()
        }

    def blocks(self, values: Values) -> list[Block]:
        """The fit's blocks under other values of the sites. It traces."""
        variances, design = self._variances(values), self._design(values)
        return [
            replace(block, design=design * used[None], components=self._components, variances=own)
            for block, used, own in zip(self.fit.blocks, self._used, variances, strict=True)
        ]

    @broadcasting()
    def log_likelihood(self, values: Values) -> Array:
        """The sum of the `blocks`' log evidence, up to a constant, as one small JAX program.

        Float32 cannot resolve a change in a sum that grows with the rows. So each term is measured
        from its value in the fit, and the spread within groups is taken apart from the rest.
        """
        blocks, variances, design = self.fit.blocks, self._variances(values), self._design(values)
        widths = np.array([block.observed.means.shape[1] for block in blocks])
        real = np.arange(widths.max())[None] < widths[:, None]
        means, origin = np.zeros((*real.shape, len(design))), np.zeros(real.shape)
        means[real] = np.hstack([block.observed.means for block in blocks]).T
        origin[real] = np.concatenate([b.ridge.log_evidence(b.observed.means, 1.0) for b in blocks])

        def evidence(axis: Array, used: Array, own: Array, extra: Array) -> Array:
            observed = blocks[-1].observed._replace(means=axis[:, None], degrees=0.0)
            shared = {"design": design * used[None], "components": self._components}
            block = replace(blocks[-1], observed=observed, variances=own, extra=extra, **shared)
            return block.log_evidence

        # The inner map leaves a block's factorisation shared by its axes.
        terms = jax.vmap(jax.vmap(evidence, (0, None, None, None)))(
            means, self._used, variances, np.stack([block.extra for block in blocks])
        )
        ratios = jnp.log(np.array([block.observed.within for block in blocks]) / variances[:, -1])
        degrees = widths * [block.observed.degrees for block in blocks]
        spread = (degrees * (ratios - jnp.expm1(ratios))).sum() / 2
        return jnp.where(real, terms - origin, 0).sum() + spread

    def _variances(self, values: Values) -> Array:
        deviations = [as_float(values[name]) for name in self.deviations]
        return namespace(deviations).stack(deviations, axis=1) ** 2 + _LEAST_VARIANCE

    def _design(self, values: Values) -> Array:
        structure = self.fit.structure
        if structure.lengthscale is None:
            return structure.design
        given = as_float(values[LENGTHSCALE])
        xp, columns = namespace(given), np.repeat(np.arange(len(given)), self._input_widths)
        # A constant input has an infinite lengthscale, and keeps it.
        lengthscale = xp.where(np.isfinite(structure.lengthscale), given[columns], np.inf)
        return xp.hstack([self._finer.design_under(lengthscale), structure.design[:, self._curve]])

    @cached_property
    def _finer(self) -> Structure:
        structure = self.fit.structure
        if structure.lengthscale is None:
            return structure
        return replace(structure, lengthscale=structure.lengthscale / _FINER, leader=None)

    @cached_property
    def _curve(self) -> np.ndarray:
        """Which of the fit's features are the leader's powers."""
        return self.fit.structure.components >= len(self._finer.titles)

    @cached_property
    def _components(self) -> np.ndarray:
        return np.append(self._finer.components, self.fit.structure.components[self._curve])

    @cached_property
    def _used(self) -> np.ndarray:
        """For each block, 1 at the features that it has. The leading one has no curve."""
        return np.stack([1.0 * (self._components < len(b.variances) - 2) for b in self.fit.blocks])

    @property
    def _input_widths(self) -> np.ndarray:
        return np.array(trend_widths(cast(Domain, self.fit.structure.grouping.inputs).schema))


def _read_prior(prior: Any, name: str, size: int) -> Any:
    what = f"priors[{name!r}]"
    if not is_distribution(prior):
        prior = checks.positive(prior, what, or_zero=name not in (LENGTHSCALE, "sd_within"))
    shape = prior.shape() if is_distribution(prior) else np.shape(prior)
    if shape not in ((), (1,), (size,)) or getattr(prior, "event_shape", ()) not in ((), (size,)):
        each = "column of `inputs`" if name == LENGTHSCALE else "block of axes"
        raise ValueError(
            f"`{what}` has shape {shape}. Give a scalar, or shape ({size},) for each {each}."
        )
    if not is_distribution(prior):
        return namespace(prior).broadcast_to(prior, (size,))
    if prior.support.is_discrete or not _is_positive(prior.support):
        raise ValueError(
            f"`{what}` must be a continuous distribution on positive numbers, such as "
            f"`HalfNormal` or `LogNormal`, not {type(prior).__name__}."
        )
    return prior if prior.event_shape else prior.expand([size])


def _is_positive(support: Any) -> bool:
    lower = getattr(element(support), "lower_bound", -np.inf)
    return is_traced(lower) or bool(np.all(np.asarray(lower) >= 0))
