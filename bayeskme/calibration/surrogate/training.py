"""What each learned likelihood is given, and what it gives back."""

from typing import NamedTuple, Protocol

import numpy as np

from bayeskme.calibration.data.layout import Layout

OBSERVED = np.zeros(1, int)  # the observation's row among the queries


class Training(NamedTuple):
    """Runs to learn from, and the `queries` whose likelihoods are wanted: the observation first."""

    theta: np.ndarray
    outputs: np.ndarray
    queries: np.ndarray
    distant: tuple[np.ndarray, np.ndarray]  # the parameters and outputs of the runs far away
    layout: Layout
    final: bool  # whether the answer rests on this fit, and not only the next round's runs
    rng: np.random.Generator

    def with_outputs(self, rows: np.ndarray) -> "Training":
        """For other values of the runs and then the queries, such as their summaries."""
        return self._replace(outputs=rows[: len(self.theta)], queries=rows[len(self.theta) :])

    @property
    def num_landmarks(self) -> int:
        """For a Gaussian process in θ: one for every three runs, within what there is time for."""
        most = (200 if len(self.theta) < 2000 else 400) if self.final else 100
        return int(np.clip(len(self.theta) // 3, 10, most))

    @property
    def rows(self) -> np.ndarray:
        """The runs' outputs and then the queries."""
        return np.vstack([self.outputs, self.queries])


class Likelihood(Protocol):
    def __call__(self, theta: np.ndarray, queries: np.ndarray = OBSERVED) -> np.ndarray:
        """log p(query | θ) up to a constant for each query, with shape `(len(queries), m)`.

        `theta` has shape `(1, m, parameters)`, or a first axis with a set for each query.
        """
