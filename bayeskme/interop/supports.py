"""The region that a search may visit: a box or a NumPyro constraint."""

from typing import Any, NamedTuple

import numpy as np

from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.precision import in_float64
from bayeskme.numerics.tiles import bucket


class Support(NamedTuple):
    """A box, or the image of a NumPyro `transform` for a shape such as the simplex."""

    lower: np.ndarray
    upper: np.ndarray
    transform: Any = None

    def fold(self, points: np.ndarray) -> np.ndarray:
        """Bring nearby rows inside; rows that stay outside become NaN.

        Reflecting, unlike clipping, keeps rows distinct and piles nothing on the boundary.
        """
        if self.transform is not None:
            extra = bucket(len(points), 2**40, smallest=2048) - len(points)
            padded = np.pad(points, ((0, extra), (0, 0)))
            free = in_float64(self.transform.inv, padded)
            valid = np.isfinite(free).all(axis=1, keepdims=True)
            return np.where(valid, in_float64(self.transform, free), np.nan)[: len(points)]
        points = np.where(points < self.lower, 2 * self.lower - points, points)
        points = np.where(points > self.upper, 2 * self.upper - points, points)
        return np.where((points < self.lower).any(axis=1, keepdims=True), np.nan, points)


def read_support(support: Any, schema: Schema) -> Support:
    """Read None (everywhere), `(lower, upper)`, a dict of such pairs by column, or a constraint."""
    if support is None:
        return _box(-np.inf, np.inf, schema)
    if isinstance(support, dict):
        if unknown := [name for name in support if name not in schema.names]:
            raise ValueError(f"`support` names {unknown}, but the columns are {schema.names}.")
        columns = [read_support(support.get(name), Schema.numeric(1)) for name in schema.names]
        return _box([c.lower[0] for c in columns], [c.upper[0] for c in columns], schema)
    if isinstance(support, tuple | list | np.ndarray) and len(support) == 2:
        return _box(support[0], support[1], schema)
    return _constraint(support, schema)


def _box(lower: Any, upper: Any, schema: Schema) -> Support:
    try:
        lower, upper = (np.broadcast_to(np.asarray(a, float), schema.width) for a in (lower, upper))
    except (TypeError, ValueError):
        raise ValueError(
            f"Each bound of `support` must be a number, or {schema.width} numbers, one per column."
        ) from None
    if not (lower < upper).all():
        raise ValueError(
            f"`support` is (lower, upper) and needs lower < upper, not {lower} and {upper}. "
            "Use np.inf for no bound."
        )
    free = schema.categorical
    return Support(np.where(free, -np.inf, lower), np.where(free, np.inf, upper))


def _constraint(support: Any, schema: Schema) -> Support:
    from numpyro.distributions import biject_to, constraints

    if not isinstance(support, constraints.Constraint):
        raise TypeError(
            f"`support` must be (lower, upper) or a NumPyro constraint such as `prior.support`, "
            f"not {support!r}."
        )
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    refusal = ValueError(
        f"`support` must be a continuous set of numbers or vectors, not {support}. "
        "Pass its members as `candidates` instead."
    )
    if support.is_discrete or support.event_dim > 1:
        raise refusal
    if support.event_dim == 0:
        bounds = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
        return _box(*bounds, schema)
    if schema.categorical.any():
        raise refusal
    try:
        return _box(-np.inf, np.inf, schema)._replace(transform=biject_to(support))
    except NotImplementedError:
        raise refusal from None
