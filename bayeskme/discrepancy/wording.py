"""Places in the data, in the user's own words."""

import numpy as np

from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.randomness import subset
from bayeskme.numerics.robust import standardize

_SHOWN_COLUMNS = 4
_TYPICAL_ROWS = 1000


def describe_rows(points: np.ndarray, data: np.ndarray, schema: Schema) -> list[list[str]]:
    """Each point as terms like "mass = 3700", for the columns in which it is least typical."""
    rows = np.concatenate([points, data[subset(len(data), _TYPICAL_ROWS)]])
    unusual = np.where(schema.categorical, 1.0, np.abs(standardize(rows).values[: len(points)]))
    columns = [
        [f"{label} = {value if levels else format(value, '.5g')}" for value in values]
        for label, levels, values in zip(
            schema.labels, schema.levels, schema.decode(points).values(), strict=True
        )
    ]
    shown = np.sort(np.argsort(-unusual, axis=1)[:, :_SHOWN_COLUMNS], axis=1)
    more = ["..."] * (schema.width > _SHOWN_COLUMNS)
    return [[columns[j][i] for j in chosen] + more for i, chosen in enumerate(shown)]
