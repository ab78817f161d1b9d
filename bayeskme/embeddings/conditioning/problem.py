"""What a conditional's settings are chosen on, and which of them the user fixed."""

from typing import NamedTuple

from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import Array
from bayeskme.regression.features import principal_features
from bayeskme.regression.tuning import Problem


class Settings(NamedTuple):
    """What the user fixed. None was left to be chosen from the data."""

    kernel_x: Kernel | None
    kernel_y: Kernel | None
    regularization: Array | None

    @property
    def complete(self) -> bool:
        """Whether a regression on x has nothing left to tune."""
        return self.kernel_x is not None and self.regularization is not None


def regression_problem(
    x: Array,
    schema_x: Schema,
    y: Array,
    schema_y: Schema,
    kernel_y: Kernel | None = None,
    shares: Array | None = None,
    units: Array | None = None,
) -> Problem:
    """What a fit is tuned on: y's numeric columns, or else features of its categories."""
    if not schema_y.categorical.all():
        return Problem.of(x, schema_x, y[:, ~schema_y.categorical], shares, units=units)
    features = principal_features(choose_kernel(kernel_y, [y], schema_y), y)
    return Problem.of(x, schema_x, features, shares, pooled=True, units=units)
