"""Plain traits of a row, in which a difference between groups can be put into words."""

from typing import NamedTuple

import numpy as np

from bayeskme.embeddings.embedding import Embedding
from bayeskme.numerics.randomness import subset

_KNOTS = 4096  # rows from which a column's ranks are read
_CATEGORIES = 8  # of a column; the commonest
_NAMED = 3  # traits in one description
_OUTWARD = " further out"
_NOTABLE = 0.5  # of the strongest trait's change


class Traits(NamedTuple):
    """Each column's level and spread, by ranks, and each common category, with variance 1.

    Attributes:
        words: For each trait, what to say if it falls and if it rises.
        columns: The column that each belongs to.
        values: Each at the rows that were asked for.
    """

    words: list[tuple[str, str]]
    columns: np.ndarray
    values: np.ndarray

    @staticmethod
    def at(mixture: Embedding, rows: np.ndarray) -> "Traits":
        schema, usual = mixture.schema, mixture.points[subset(len(mixture.points), _KNOTS)]
        found = []
        for j, (label, levels) in enumerate(zip(schema.labels, schema.levels, strict=True)):
            column = np.concatenate([usual[:, j], mixture.points[rows, j]])
            if levels is not None and schema.nominal[j]:
                counts = np.bincount(column.astype(int))
                for code in np.argsort(-counts)[:_CATEGORIES]:
                    name = f"{label} = {levels[code]}"
                    found.append(((f"less {name}", f"more {name}"), j, 1.0 * (column == code)))
                continue
            knots = np.sort(usual[:, j])
            below, through = knots.searchsorted(column), knots.searchsorted(column, "right")
            ranks = (below + through) / len(knots) - 1
            found.append(((f"lower {label}", f"higher {label}"), j, ranks))
            if len(np.unique(knots)) > 2:
                found.append(((f"{label} nearer its middle", label + _OUTWARD), j, ranks**2))
        words, columns, traits = zip(*found, strict=True)
        known, values = np.split(np.column_stack(traits), [len(usual)])
        scales = np.where(known.std(axis=0) > 0, known.std(axis=0), 1)
        return Traits(
            [*words], np.array(columns), (values - known.mean(axis=0)[None]) / scales[None]
        )

    def describe(self, changes: np.ndarray, least: float) -> str:
        """The largest changes above `least`, with one for each column at most."""
        # A large shift also takes rows further out, so a column's level is named first.
        is_spread = np.array([rising.endswith(_OUTWARD) for _, rising in self.words])
        order = np.argsort(-abs(changes) * np.where(is_spread, _NOTABLE, 1), kind="stable")
        order = order[np.sort(np.unique(self.columns[order], return_index=True)[1])]
        order = order[abs(changes[order]) > max(least, _NOTABLE * abs(changes[order[0]]))]
        terms = [self.words[at][int(changes[at] > 0)] for at in order[:_NAMED]]
        more = f" and {len(order) - _NAMED} more" * (len(order) > _NAMED)
        return ", ".join(terms) + more or "another shape, or other links between columns"
