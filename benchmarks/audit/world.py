"""Random populations with known truth, and samples from them as users hold them.

A case draws a clean sample, then spoils it:

    units = world.units(rng)                       # clusters, or None
    x = world.inputs(rng, units=units)             # a frame
    y = world.outcome(rng, x, units=units)         # with mean world.mean(x)
    x, y, groups = world.as_held(rng, x, y, units=units)

Clusters act through a Gaussian copula, so they leave each row's distribution, and so the truth,
as it is. Copies and a wild value do not change the truth either.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

CHOICES = {
    "rows": (20, 50, 200, 600),
    "columns": (1, 3, 10, 30),
    "signal": ("smooth", "wiggly", "stepped"),
    "values": ("normal", "skewed", "heavy", "rare binary", "count", "zero-inflated"),
}
FLAWS = ("unequal_noise", "imbalance", "rounding", "repeats", "wild", "rare_category", "clusters")
FLAW_CHANCE = 0.2
_TIED = ("rare binary", "count", "zero-inflated")
_LEVELS = (np.arange(2000) + 0.5) / 2000
_CATEGORIES = np.array(["common", "usual", "scarce", "rare"])
_CATEGORY_SHARES = np.array([0.6, 0.33, 0.05, 0.02])


@dataclass(frozen=True)
class Conditions:
    """What is crossed. `imbalance` makes samples unequal in size, and inputs unevenly spread."""

    rows: int = 200
    columns: int = 1
    signal: str = "smooth"
    values: str = "normal"
    unequal_noise: bool = False
    imbalance: bool = False
    rounding: bool = False
    repeats: bool = False
    wild: bool = False
    rare_category: bool = False
    clusters: bool = False

    @staticmethod
    def draw(rng: np.random.Generator) -> "Conditions":
        chosen = {name: options[rng.integers(len(options))] for name, options in CHOICES.items()}
        return Conditions(**chosen, **{name: bool(rng.random() < FLAW_CHANCE) for name in FLAWS})

    @property
    def labels(self) -> list[str]:
        """Each single condition that holds."""
        held = {name: value for name, value in asdict(self).items() if value is not False}
        if self.repeats and (self.rounding or self.values in _TIED):
            held["repeats among ties"] = held.pop("repeats")  # where copies can pass for chance
        return [name if value is True else f"{name}={value}" for name, value in held.items()]

    @property
    def easy(self) -> bool:
        """Whether the data is smooth and normal, with no wild value, and 200 rows or more."""
        normal = self.values == "normal" and not self.wild
        return self.signal == "smooth" and normal and self.rows >= 200


class World:
    """One population under some conditions. Its curves, shapes and units are drawn at random."""

    def __init__(self, conditions: Conditions, rng: np.random.Generator) -> None:
        self.conditions, self.rows, d = conditions, conditions.rows, conditions.columns
        self._loadings = rng.uniform(-0.7, 0.7, d)  # of one factor, which correlates the columns
        self._units = 10 ** rng.uniform(-2, 3, d)
        self._origins = self._units * rng.normal(0, 5, d)
        self._step = rng.choice([0.1, 0.5, 1.0])  # of rounding, in standard deviations
        self._within = rng.uniform(0.2, 0.7)  # the correlation inside a cluster
        self._rate = rng.uniform(0.02, 0.1)  # of a rare event
        self._shape = rng.uniform()  # from the mildest to the harshest of its kind of values
        self._strength = rng.uniform(0.5, 2)  # the signal's standard deviation, over the noise's
        self._curves = rng.integers(2**31)

    def sizes(self) -> tuple[int, int]:
        """The rows of two samples."""
        return (
            (self.rows, max(self.rows // 6, 8)) if self.conditions.imbalance else (self.rows,) * 2
        )

    def units(self, rng: np.random.Generator, rows: int | None = None) -> np.ndarray | None:
        """Each row's cluster, of unequal sizes; None without that condition."""
        if not self.conditions.clusters:
            return None
        rows = rows or self.rows
        count = min(max(rows // int(rng.integers(3, 15)), 8), rows)
        extra = rng.choice(count, rows - count, p=rng.dirichlet(np.full(count, 2.0)))
        return np.sort(np.concatenate([np.arange(count), extra]))

    def normals(
        self, rng: np.random.Generator, rows: int, width: int, units: np.ndarray | None = None
    ) -> np.ndarray:
        """Standard normal columns, correlated within each unit."""
        own = rng.normal(size=(rows, width))
        if units is None:
            return own
        shared = rng.normal(size=(units.max() + 1, width))[units]
        return self._within**0.5 * shared + (1 - self._within) ** 0.5 * own

    def table(
        self,
        rng: np.random.Generator,
        rows: int | None = None,
        units: np.ndarray | None = None,
        shift: float = 0.0,
        memory: float = 0.0,
    ) -> pd.DataFrame:
        """A sample whose columns all have the kind of `values`; `shift` moves their locations.

        `memory` is the correlation of consecutive rows, as in a time series.
        """
        latent, categories = self._latent(rng, rows or self.rows, units)
        for row in range(1, len(latent) if memory else 0):
            latent[row] = memory * latent[row - 1] + (1 - memory**2) ** 0.5 * latent[row]
        return self._frame(self._values(special.ndtr(latent), shift, 1.0), categories)

    def inputs(
        self, rng: np.random.Generator, rows: int | None = None, units: np.ndarray | None = None
    ) -> pd.DataFrame:
        """Continuous covariates in odd units, and perhaps a text column `kind`."""
        latent, categories = self._latent(rng, rows or self.rows, units)
        if self.conditions.imbalance:
            latent = (np.exp(0.6 * latent) - 1.2) / 0.8
        return self._frame(self._rounded(latent), categories)

    def signal(self, x: pd.DataFrame, curve: int = 0) -> np.ndarray:
        """A function of up to three columns, of about unit variance. Each `curve` is another."""
        rng, t = np.random.default_rng([self._curves, curve]), self.standard(x)[:, :3]
        count, kind = t.shape[1], self.conditions.signal
        if kind == "stepped":
            cuts, jumps = rng.uniform(-1, 1, (2, count)), rng.choice([-1.0, 1.0], (2, count))
            parts = 1.4 * (((t[:, None] > cuts) - special.ndtr(-cuts)) * jumps).sum(axis=1)
        else:
            frequency = rng.uniform(*((0.5, 1.5) if kind == "smooth" else (3, 6)), count)
            parts = 1.3 * np.sin(frequency * t + rng.uniform(0, 2 * np.pi, count))
            parts = parts + rng.normal(0, 0.4, count) * np.tanh(t)
        total = parts.sum(axis=1) / count**0.5
        if count > 1:
            total = total + rng.normal(0, 0.3) * np.tanh(t[:, 0]) * np.tanh(t[:, 1])
        if "kind" in x:
            effects = dict(zip(_CATEGORIES, rng.normal(0, 0.6, len(_CATEGORIES)), strict=True))
            total = total + np.array([effects[kind] for kind in x["kind"]])
        return total

    def outcome(
        self,
        rng: np.random.Generator,
        x: pd.DataFrame,
        units: np.ndarray | None = None,
        curve: int = 0,
    ) -> np.ndarray:
        """One value of the kind of `values` for each row, which depends on x through `signal`."""
        levels = special.ndtr(self.normals(rng, len(x), 1, units))
        return self.quantiles(x, levels, curve)[:, 0]

    def quantiles(self, x: pd.DataFrame, levels: Any = _LEVELS, curve: int = 0) -> np.ndarray:
        """The outcome's quantiles, a row for each row of x. By default they stand for its law."""
        spread = np.exp(0.8 * np.tanh(self.standard(x)[:, :1]) * self.conditions.unequal_noise)
        return self._values(levels, self._strength * self.signal(x, curve)[:, None], spread)

    def mean(self, x: pd.DataFrame, curve: int = 0) -> np.ndarray:
        """E[outcome | x]."""
        return self.quantiles(x, curve=curve).mean(axis=1)

    def standard(self, x: pd.DataFrame) -> np.ndarray:
        """The numeric columns, without their odd units and origins."""
        return (x.iloc[:, : self.conditions.columns].to_numpy(float) - self._origins) / self._units

    def as_held(self, rng: np.random.Generator, *tables: Any, units: Any = None) -> tuple:
        """The row-aligned frames or arrays, then the units, with any copies and wild value."""
        tables, rows = [table.copy() for table in tables], len(tables[0])
        if self.conditions.wild:
            _add_wild_value(rng, tables[rng.integers(len(tables))], self.conditions.columns)
        if not self.conditions.repeats:
            return *tables, units
        taken = [
            rng.integers(rows, size=rows),  # a bootstrap
            np.arange(rows) // 2,  # a join that doubled every row
            np.arange(rows) % (rows - rows // 4),  # a part appended twice
        ][rng.integers(3)]
        if units is not None and len(np.unique(units[taken])) < 4:
            taken = np.arange(2 * rows) // 2
        return *(_take(table, taken) for table in tables), None if units is None else units[taken]

    def _latent(self, rng: np.random.Generator, rows: int, units: Any) -> tuple[np.ndarray, Any]:
        normals = self.normals(rng, rows, self.conditions.columns + 2, units)
        factor, choice, own = normals[:, :1], special.ndtr(normals[:, 1]), normals[:, 2:]
        latent = self._loadings * factor + (1 - self._loadings**2) ** 0.5 * own
        categories = _CATEGORIES[np.searchsorted(_CATEGORY_SHARES.cumsum()[:-1], choice)]
        return latent, categories if self.conditions.rare_category else None

    def _frame(self, values: np.ndarray, categories: Any) -> pd.DataFrame:
        names = [f"x{j}" for j in range(values.shape[1])]
        frame = pd.DataFrame(self._origins + self._units * values, columns=names)
        return frame if categories is None else frame.assign(kind=categories)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return np.round(values / self._step) * self._step if self.conditions.rounding else values

    def _values(self, levels: Any, location: Any, spread: Any) -> np.ndarray:
        """Quantiles of the kind of `values`."""
        kind, shape, z = self.conditions.values, self._shape, special.ndtri(levels)
        if kind == "rare binary":
            return 1.0 * (levels > 1 - special.expit(special.logit(self._rate) + 0.6 * location))
        if kind == "count":
            rate = np.exp(2 * (1 - shape) - 0.5 + 0.4 * location) + 0 * z
            top = int(stats.poisson.isf(1e-9, rate.max()))
            term, total, counts = np.exp(-rate), np.exp(-rate), np.zeros(rate.shape)
            for k in range(1, top + 1):
                counts += levels > total
                term = term * rate / k
                total = total + term
            return counts
        if kind == "zero-inflated":
            zeros = special.expit(2 * shape - 0.5 - 0.5 * location)
            beyond = special.ndtri(np.clip((levels - zeros) / (1 - zeros), 1e-12, 1))
            return self._rounded((levels > zeros) * np.exp(0.3 * location + 0.7 * spread * beyond))
        if kind == "skewed":
            z = (np.exp((0.5 + 0.5 * shape) * z) - 1) / (0.6 + 1.2 * shape)
        if kind == "heavy":  # Tukey's h, with the tails of a Student distribution of 1 / h degrees
            z = z * np.exp(z**2 / (2 * (5 - 2.5 * shape))) / 1.4
        return self._rounded(location + spread * z)


def _take(table: Any, rows: np.ndarray) -> Any:
    return table.iloc[rows].reset_index(drop=True) if hasattr(table, "iloc") else table[rows]


def _add_wild_value(rng: np.random.Generator, table: Any, columns: int) -> None:
    """Put one numeric cell 30 to a million standard deviations out, as a slip of the hand does."""
    row, far = rng.integers(len(table)), rng.choice([-1, 1]) * 10 ** rng.uniform(1.5, 6)
    if hasattr(table, "iloc"):
        column = rng.integers(min(columns, table.shape[1]))
        table.iloc[row, column] += far * (table.iloc[:, column].std() or 1.0)
    else:
        cells = table.reshape(len(table), -1)
        cells[row, rng.integers(cells.shape[1])] += far * (table.std() or 1.0)
