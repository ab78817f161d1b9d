"""Learning the distribution of Y given x from pairs."""

from typing import Any

from bayeskme.embeddings.arguments import (
    is_column,
    optional_kernel,
    optional_penalty,
    require_given,
)
from bayeskme.embeddings.conditioning.conditional_embedding import ConditionalEmbedding
from bayeskme.embeddings.conditioning.extrapolation import (
    ExtrapolationWarning as ExtrapolationWarning,
)
from bayeskme.embeddings.conditioning.problem import Settings, regression_problem
from bayeskme.embeddings.conditioning.support import Support
from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import read, read_groups, same_length
from bayeskme.numerics.precision import broadcasting
from bayeskme.numerics.row_labels import same_rows
from bayeskme.regression.smoother import fit_smoother
from bayeskme.regression.tuning import tuned_smoother


@broadcasting()
def conditional(
    x: Any,
    y: Any,
    *,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    regularization: Any = None,
    groups: Any = None,
) -> ConditionalEmbedding:
    """Learn the distribution of `y` given `x`, by kernel ridge regression of y's features on x.

    It works under `jit`, `grad` and `vmap` if `kernel_x` and `regularization` are given.

    Args:
        x: The inputs.
        y: The outputs, row for row.
        kernel_x: None learns a Gaussian kernel with one lengthscale per column.
        kernel_y: The kernel of the embeddings that come out; None is free of units.
        regularization: λ in K + nλI; None selects it from the data.
        groups: A label per row for the independent units, which tuning leaves out whole. Copies
            of a row, as from a bootstrap, count as one row unless nothing is left to tune.

    Returns:
        A `ConditionalEmbedding`, with `.mean(z)`, `.expect(f, z)`, `.quantile(z, q)` and more.
    """
    same_rows(x=x, y=y, groups=groups)
    (inputs, schema_x), (outputs, schema_y) = read(x, "x"), read(y, "y")
    same_length("y", len(outputs), len(inputs))
    checks.enough_rows(len(inputs), "x", 2, "conditioning")
    kernel_x = optional_kernel(kernel_x, "kernel_x", schema_x)
    kernel_y = optional_kernel(kernel_y, "kernel_y", schema_y)
    regularization = optional_penalty(regularization, "regularization")
    require_given((inputs, outputs, kernel_y), kernel_x=kernel_x, regularization=regularization)
    given, scalar = Settings(kernel_x, kernel_y, regularization), is_column(y, schema_y)
    units = None if groups is None else read_groups({"groups": (groups, len(inputs))})[0]
    if units is not None and not units.any():
        raise ValueError("`groups` names a single unit, but leaving one out needs at least 2.")
    if kernel_x is not None and regularization is not None:
        # A trace cannot look for copies, and it must give the same answer.
        smoother, copies = fit_smoother(kernel_x, inputs, regularization, units=units), None
    else:
        problem = regression_problem(inputs, schema_x, outputs, schema_y, kernel_y, units=units)
        smoother, copies = tuned_smoother(problem, kernel_x, regularization), problem.copies
    support = Support.of(outputs, schema_y, smoother, copies)
    return ConditionalEmbedding(
        smoother, outputs, schema_x, schema_y, given, scalar, support, copies
    )


def require_conditional(value: Any) -> ConditionalEmbedding:
    """Refuse anything that is not a conditional embedding."""
    if not isinstance(value, ConditionalEmbedding):
        raise TypeError(
            f"`conditional` must come from bk.conditional, not be a {type(value).__name__}."
        )
    return value
