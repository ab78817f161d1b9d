"""A number with a standard error."""

from typing import NamedTuple

from bayeskme.numerics import checks
from bayeskme.posteriors.bands import pointwise_critical, student_critical


class Estimate(NamedTuple):
    """A number, `mean`, with its `standard_error` and `interval`.

    `degrees` is the number of independent units less 1; few of them widen the interval.
    """

    name: str
    mean: float
    standard_error: float
    degrees: float

    def interval(self, prob: float = 0.95) -> tuple[float, float]:
        """`(lower, upper)`, holding the true value with probability `prob`."""
        critical = student_critical(pointwise_critical(checks.probability(prob)), self.degrees)
        return (
            self.mean - critical * self.standard_error,
            self.mean + critical * self.standard_error,
        )

    def __repr__(self) -> str:
        lower, upper = self.interval()
        value = f"{self.mean:.4g} ± {self.standard_error:.2g}"
        return f"{self.name}: {value}, 95% interval [{lower:.4g}, {upper:.4g}]"
