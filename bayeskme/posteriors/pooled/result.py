"""Every group's distribution with error bars, each sharpened by the others."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.interop.summary import Checked, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics.inputs import read
from bayeskme.numerics.randomness import Key
from bayeskme.posteriors.pooled.axes import Axes
from bayeskme.posteriors.pooled.fit import Fit
from bayeskme.posteriors.pooled.group import GroupPosterior
from bayeskme.posteriors.pooled.grouping import read_grouped
from bayeskme.posteriors.pooled.rows import Rows
from bayeskme.posteriors.pooled.structure import Target


class PooledPosterior(Checked, Mapping):
    """The result of `pooled_posterior`: a mapping from each group's name to its `GroupPosterior`.

    With nested groups a name is a tuple, such as `(site, donor)`. A shorter one, such as `site`,
    gives the distribution about which that parent's groups vary.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows, self._fit, self._grouping = rows, rows.fit, rows.fit.structure.grouping

    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping's would build every posterior

    def __len__(self) -> int:
        return len(self._grouping.names)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._grouping.names)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: Hashable) -> GroupPosterior:
        return self._rows.posterior(self._target(name), repr(name), tuple(self._problems()))

    @property
    def kernel(self) -> Kernel:
        """The kernel on rows that was given or chosen."""
        return self._rows.mixture.kernel

    def predict(self, inputs: Any = None, *, within: Hashable = None) -> GroupPosterior:
        """The posterior of a group that has not been seen.

        Args:
            inputs: Its time, place or dose, as one row; needed if the fit had `inputs`.
            within: The name of its parent, if groups are nested. None is a new parent too.
        """
        parents = [] if within is None else self._parents(within)
        if len(parents) == len(self._grouping.levels):
            raise ValueError(f"`within` must name a parent of groups, but {within!r} is a group.")
        target = self._fit.structure.unseen(parents, self._read_inputs(inputs))
        return self._rows.posterior(target, "an unseen group", tuple(self._problems()))

    def _read_inputs(self, inputs: Any) -> np.ndarray | None:
        schema = None if self._grouping.inputs is None else self._grouping.inputs.schema
        if (inputs is None) != (schema is None):
            fitted = "without `inputs`, so leave them out" if schema is None else "with `inputs`"
            raise ValueError(
                f"This was fitted {fitted}" + ", so give the new group's." * bool(schema)
            )
        if inputs is None:
            return None
        if isinstance(inputs, Mapping):
            inputs = {name: v if np.ndim(v) else [v] for name, v in inputs.items()}
        elif not hasattr(inputs, "columns") and np.ndim(inputs) < 2:
            inputs = [list(inputs) if np.ndim(inputs) else [inputs]]
        row = read(inputs, "inputs", schema)[0]
        if len(row) != 1:
            raise ValueError(f"`inputs` must be one row, but has {len(row)}. Predict each in turn.")
        return row

    @cached_property
    def _places(self) -> dict[Hashable, tuple[int, int]]:
        """The depth and number of every group and parent."""
        return {
            name: (depth, number)
            for depth, level in enumerate(self._grouping.levels)
            for number, name in enumerate(level.names)
        }

    def _parents(self, name: Hashable) -> list[int]:
        """The numbers of its ancestors from the outermost on, and then its own."""
        if name not in self._places:
            raise KeyError(
                f"No group is called {name!r}; the first are {self._grouping.names[:3]}. "
                "For a new group, use `.predict()`."
            )
        (depth, number), levels = self._places[name], self._grouping.levels
        group = np.argmax(levels[depth].of_group == number)
        return [int(level.of_group[group]) for level in levels[: depth + 1]]

    def _target(self, name: Hashable) -> Target:
        parents, structure = self._parents(name), self._fit.structure
        if len(parents) == len(self._grouping.levels):
            return structure.seen(parents[-1])
        return structure.unseen(parents, None, alone=False)

    def _problems(self) -> list[str]:
        reason = "No group has two rows, so differences between groups cannot be told from noise."
        return [reason] * (not self._fit.axes.degrees and self._grouping.inputs is None)

    def _summary(self) -> Summary:
        rows = len(self._grouping.of_row)
        title = f"Pooled posterior over {len(self):,} groups, from {rows:,} rows"
        return Summary(title, {"kernel": self.kernel})


def pooled_posterior(
    x: Any, by: Any, *, inputs: Any = None, kernel: Kernel | None = None, key: Key = 0
) -> PooledPosterior:
    """What is each group's distribution, given its few rows and all the other groups?

    The groups' embeddings are one Gaussian process, μ_g ~ GP(μ₀, B), and each plain mean is seen
    with its sampling covariance C / n_g as noise. B is learned, with heavy tails across groups.

    Args:
        x: One long table of all groups' rows.
        by: The column that names each row's group, or those labels. Several columns are nested,
            from the outermost to the innermost, as in `["site", "donor"]`.
        inputs: Columns of `x`, or values for each row, that place the groups in time, space or
            dose. Distributions are then smooth in them. They may also be in `by`.
        kernel: On the other columns of `x`. None chooses one that is free of units.
        key: Seeds the landmarks and the folds.
    """
    points, schema, grouping = read_grouped(x, by, inputs, kernel is not None)
    chosen = choose_kernel(kernel, [points], schema)
    axes = Axes.principal(chosen, points, grouping, key)
    weights = (axes.shares / grouping.counts)[grouping.of_row]
    mixture = Embedding(chosen, points, weights, schema)
    return PooledPosterior(Rows(mixture, Fit.of(axes, grouping, key)))
