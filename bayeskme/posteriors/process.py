"""What every posterior over a function offers, given its mean and covariance."""

import abc
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.interop.arviz import to_arviz
from bayeskme.interop.distributions import covariance_root, multivariate_normal
from bayeskme.interop.plots import plot_function
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.precision import Array, safe_sqrt
from bayeskme.numerics.randomness import Key, normal
from bayeskme.posteriors.bands import pointwise_critical, simultaneous_critical

_JOINT_LIMIT = 5_000  # query rows


class GaussianProcess(eqx.Module):
    """A function posterior. Queries `z` are read like the data, and matched to its columns.

    A subclass gives the moments at a clean matrix, in the methods that end in `_at`.
    """

    __hash__ = object.__hash__  # so that `jax.jit(post.mean)` works

    def mean(self, z: Any) -> Array:
        """The posterior mean at each row of `z`."""
        return self.mean_at(self._read(z))

    def variance(self, z: Any) -> Array:
        """The posterior variance at each row of `z`."""
        return self.variance_at(self._read(z))

    def covariance(self, z: Any) -> Array:
        """The posterior covariance between the rows of `z`."""
        return self.covariance_at(self._read_joint(z))

    def interval(self, z: Any, prob: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)`, holding the function with probability `prob` at each row separately."""
        return self.bounds_at(self._read(z), pointwise_critical(checks.probability(prob)))

    def band(self, z: Any, prob: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)`, holding the function with probability `prob` at all rows at once."""
        return self.band_at(self._read(z), checks.probability(prob))

    def sample(self, z: Any, num_draws: int, *, key: Key) -> Array:
        """Draws of the function, with shape `(num_draws, len(z))`."""
        return self.sample_at(self._read(z), checks.count(num_draws, "num_draws"), key)

    def distribution(self, z: Any) -> Any:
        """The values at `z` as a NumPyro `MultivariateNormal`."""
        points = self._read_joint(z)
        return multivariate_normal(self.mean_at(points), self.covariance_at(points))

    def to_arviz(self, z: Any, num_draws: int = 1000, *, key: Key = 0) -> Any:
        """Draws at `z` for ArviZ, along the dimension "point"; `z` is kept as constant data."""
        points, schema = read(z, "z", self.schema)
        draws = self.sample(z, num_draws, key=key)
        groups = {"posterior": {self.label: draws}, "constant_data": {"z": points}}
        dims = {self.label: ["point"], "z": ["point", "column"]}
        return to_arviz(groups, dims, {"point": np.arange(len(points)), "column": schema.labels})

    def plot(self, ax: Any = None) -> Any:
        """Draw the mean and its 95% band: a curve, a map, or ranked rows for over two columns."""
        return plot_function(
            ax, self.mean_at, self.band_at, self.sites, self.schema, self.label, signed=self.signed
        )

    @property
    def label(self) -> str:
        """The function's name in plots and exports."""
        return "embedding"

    @property
    def signed(self) -> bool:
        """Whether plots should show where it departs from 0."""
        return False

    @property
    @abc.abstractmethod
    def schema(self) -> Schema:
        """The columns that it was fitted to."""

    @property
    @abc.abstractmethod
    def sites(self) -> Array:
        """The rows that it was fitted to."""

    @abc.abstractmethod
    def mean_at(self, z: Array) -> Array: ...

    @abc.abstractmethod
    def variance_at(self, z: Array) -> Array: ...

    @abc.abstractmethod
    def covariance_at(self, z: Array) -> Array: ...

    def rough_covariance_at(self, z: Array) -> Array:
        """A covariance with nearly the right correlations, which is all that a band needs."""
        return self.covariance_at(z)

    def bounds_at(self, z: Array, critical: Array) -> tuple[Array, Array]:
        """The bounds that correspond to a |z|-score of `critical`."""
        mean, margin = self.mean_at(z), critical * safe_sqrt(self.variance_at(z))
        return mean - margin, mean + margin

    def band_at(self, z: Array, prob: float = 0.95) -> tuple[Array, Array]:
        return self.bounds_at(z, simultaneous_critical(self.rough_covariance_at, z, prob))

    def sample_at(self, z: Array, num_draws: int, key: Key) -> Array:
        root = covariance_root(self.covariance_at(_joint(z)))
        return self.mean_at(z) + normal(key, (num_draws, len(z))) @ root.T

    def _read(self, z: Any) -> Array:
        return read(z, "z", self.schema)[0]

    def _read_joint(self, z: Any) -> Array:
        return _joint(self._read(z))


def _joint(z: Array) -> Array:
    advice = "`interval` and `band` have no limit."
    checks.dense_size(len(z), "The joint distribution at `z`", advice, _JOINT_LIMIT)
    return z
