"""The questions that a predictive distribution of Y given x answers."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from bayeskme.embeddings.conditioning.atoms import Atoms
from bayeskme.embeddings.conditioning.callback import apply_anywhere
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, read, same_length
from bayeskme.numerics.precision import Array, as_float, broadcasting, is_traced, namespace
from bayeskme.numerics.randomness import Key, generator
from bayeskme.numerics.robust import z_scores
from bayeskme.numerics.row_labels import same_rows


class Predictions:
    """Public methods for a class that gives `mean_at` and `atoms_at`, which agree."""

    if TYPE_CHECKING:
        y: Array
        schema_y: Schema
        scalar: bool

        def _queries(self, x_new: Any) -> Array: ...
        def mean_at(self, z: Array) -> Array: ...
        def atoms_at(self, z: Array) -> Iterator[tuple[slice, Atoms]]: ...

    @broadcasting()
    def mean(self, x_new: Any) -> Array:
        """E[Y | x] at each row of `x_new`."""
        self._require_numeric()
        return self._as_given(self.mean_at(self._queries(x_new)))

    @broadcasting()
    def expect(self, f: Callable[[Array], Array], x_new: Any) -> Array:
        """E[f(Y) | x] at each row of `x_new`. `f` takes many values of Y at once, as `(m, d)`."""
        parts = []
        for _, (points, weights) in self.atoms_at(self._queries(x_new)):
            values = apply_anywhere(f, points.reshape(weights.size, -1), self.y, self.schema_y)
            flat = weights[:, None] @ values.reshape(*weights.shape, -1)
            parts.append(flat.reshape(len(weights), *values.shape[1:]))
        return namespace(parts).concatenate(parts)

    @broadcasting()
    def cdf(self, x_new: Any, y: Any) -> Array:
        """P(Y ≤ y | x) for each column of Y.

        `y` broadcasts against `mean(x_new)`: give one number, a value for each row, or a grid
        along a further leading axis.
        """
        self._require_numeric()
        same_rows(x_new=x_new, y=y)
        z, width = self._queries(x_new), self.schema_y.width
        named = hasattr(y, "columns") or isinstance(y, dict)
        values = self._as_given(read(y, "y", self.schema_y)[0]) if named else as_float(y)
        xp, own = namespace(self, z, values), (len(z), width)[: 2 - self.scalar]
        if not is_traced(values) and np.isnan(values).any():
            raise ValueError("`y` has missing values. Drop or impute those rows first.")
        try:
            shape = np.broadcast_shapes(values.shape, own)
        except ValueError:
            shape = ()
        if shape[-len(own) :] != own:
            raise ValueError(
                f"`y` has shape {values.shape}, which does not broadcast to the predictions' "
                f"{own}. Put a grid of values on a further leading axis."
            )
        grid = xp.broadcast_to(values, shape).reshape(-1, len(z), width)
        parts = [xp.stack([a.below(at[rows]) for at in grid]) for rows, a in self.atoms_at(z)]
        return xp.concatenate(parts, axis=1).reshape(shape)

    @broadcasting()
    def quantile(self, x_new: Any, q: Any) -> Array:
        """Quantiles of each column of Y given x, with shape `q.shape + mean(x_new).shape`."""
        levels = read_levels(q, self, x_new)
        self._require_numeric()
        parts = [a.quantiles(levels.ravel()) for _, a in self.atoms_at(self._queries(x_new))]
        found = self._as_given(np.concatenate(parts, axis=1))
        return found.reshape(*levels.shape, *found.shape[1:])

    @broadcasting()
    def sample(self, x_new: Any, num_draws: int, *, key: Key) -> Array:
        """Draws of Y given x, with shape `(num_draws,) + mean(x_new).shape`."""
        checks.require_concrete(self, x_new, key, what="`sample`")
        z = self._queries(x_new)
        uniforms = generator(key).random((len(z), checks.count(num_draws, "num_draws")))
        draws = np.concatenate([a.draws(uniforms[rows]) for rows, a in self.atoms_at(z)], axis=1)
        if self.schema_y.categorical.any():
            columns = self.schema_y.decode(draws.reshape(-1, draws.shape[-1])).values()
            draws = np.column_stack(list(columns)).reshape(draws.shape)
        return self._as_given(draws)

    @broadcasting()
    def score(self, x_new: Any, y_new: Any) -> float:
        """A proper score of the predictions on held-out rows; lower is better.

        It is the average of E‖Y - y‖ - E‖Y - Y'‖ / 2. For one numeric column that is the CRPS, in
        Y's units. For several it is the energy score, in the training columns' standard
        deviations. Two categories are at distance 1, which gives half the Brier score.
        """
        checks.require_concrete(self, x_new, y_new, what="`score`")
        same_rows(x_new=x_new, y_new=y_new)
        z, y = self._queries(x_new), read(y_new, "y_new", self.schema_y)[0]
        same_length("y_new", len(y), len(z))
        units = z_scores(self.y).scale, self.schema_y.categorical
        return float(sum(a.scores(y[rows], *units).sum() for rows, a in self.atoms_at(z)) / len(z))

    def _as_given(self, values: Array) -> Array:
        """Without the column axis, if Y came without one."""
        return values[..., 0] if self.scalar else values

    def _require_numeric(self) -> None:
        if self.schema_y.categorical.any():
            raise TypeError(
                "`y` holds categories, which have no mean or quantile. Use `expect` or `sample`."
            )


def read_levels(q: Any, *data: Any) -> np.ndarray:
    """The levels of quantiles, which like their `data` must be concrete."""
    checks.require_concrete(q, *data, what="`quantile`")
    levels = checks.positive(q, "q", or_zero=True)
    if levels.max() > 1:
        raise ValueError(f"`q` must lie between 0 and 1, not {q!r}.")
    return levels
