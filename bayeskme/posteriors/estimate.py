"""A number with an error bar."""

import equinox as eqx
import numpy as np

from bayeskme.interop.summary import Summarized, Summary, show
from bayeskme.numerics import checks
from bayeskme.numerics.precision import Array
from bayeskme.posteriors.bands import pointwise_critical, student_critical


class Estimate(Summarized, eqx.Module):
    """A number, `estimate`, with its `standard_error` and `interval`; or an array of them.

    `degrees` is the standard error's degrees of freedom; few of them widen the interval.
    """

    name: str = eqx.field(static=True)
    estimate: Array
    standard_error: Array
    degrees: Array

    __getattribute__ = object.__getattribute__  # as in `Kernel`: a bound method is no pytree

    @property
    def mean(self) -> Array:
        """The estimate, as the mean of its posterior."""
        return self.estimate

    def interval(self, prob: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)`, holding the true value with probability `prob`."""
        return self._bounds(checks.probability(prob))

    def _bounds(self, prob: float) -> tuple[Array, Array]:
        """Student's interval. A subclass whose error is skewed gives its own."""
        margin = student_critical(pointwise_critical(prob), self.degrees) * self.standard_error
        return self.estimate - margin, self.estimate + margin

    def _summary(self) -> Summary:
        values, errors, *bounds = map(
            np.ravel, (self.estimate, self.standard_error, *self.interval())
        )
        intervals = list(zip(*bounds, strict=True))
        if len(values) == 1:
            value = f"{values[0]:.4g} ± {errors[0]:.2g}"
            return Summary(f"{self.name}: {value}, 95% interval {show(intervals[0])}")
        table: dict[str, list] = {
            "estimate": list(values),
            "standard error": list(errors),
            "95% interval": intervals,
        }
        return Summary(self.name, table=table)
