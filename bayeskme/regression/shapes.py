"""The distribution of standardised residuals: Student's t, or a Gaussian mixture."""

from math import lgamma
from typing import NamedTuple

import numpy as np

from bayeskme.numerics.folds import deal_folds, splits
from bayeskme.numerics.mixture import Mixture, fit_mixture, spread_labels
from bayeskme.numerics.precision import namespace

_DEGREES = (3.0, 5.0, 8.0, 15.0, 30.0, 80.0, 1000.0)
_SIZES = (2, 3, 4, 6, 8, 11, 15)


class Student(NamedTuple):
    """A centred multivariate t. `whitener` is the inverse root of its scale matrix."""

    whitener: np.ndarray
    degrees: float

    @property
    def num_parameters(self) -> int:
        return len(self.whitener) * (len(self.whitener) + 1) // 2 + 1

    def log_prob(self, z: np.ndarray) -> np.ndarray:
        width, nu = len(self.whitener), self.degrees
        constant = lgamma((nu + width) / 2) - lgamma(nu / 2) - width / 2 * np.log(nu * np.pi)
        constant += np.log(self.whitener.diagonal()).sum()
        return constant - (nu + width) / 2 * namespace(z).log1p(self.distances(z) / nu)

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        normals = rng.standard_normal((size, len(self.whitener))) @ np.linalg.inv(self.whitener).T
        return normals / np.sqrt(rng.chisquare(self.degrees, (size, 1)) / self.degrees)

    def distances(self, z: np.ndarray) -> np.ndarray:
        return ((z @ self.whitener.T) ** 2).sum(axis=1)


def fit_shape(z: np.ndarray, max_components: int, rng: np.random.Generator) -> Student | Mixture:
    """The shape with the best penalised likelihood."""

    def score(shape: Student | Mixture) -> float:
        return shape.log_prob(z).sum() - shape.num_parameters * np.log(len(z)) / 3

    student = _fit_student(z)
    best: Student | Mixture = student
    sizes = [k for k in _SIZES if k <= max_components and k * student.num_parameters < len(z) / 4]
    failures = 0
    for size in sizes:
        starts = [spread_labels(z, size, rng)]
        if size <= 3:  # components may also share a centre and differ in scale
            starts.append(student.distances(z).argsort().argsort() * size // len(z))
        rival = max((fit_mixture(z, labels) for labels in starts), key=score)
        best, failures = (rival, 0) if score(rival) > score(best) else (best, failures + 1)
        if failures == 2:
            break
    # Fresh residuals lie further out than those that the shape was fitted to.
    optimism = np.sqrt(1 + 3 * best.num_parameters / z.size)
    if isinstance(best, Student):
        return best._replace(whitener=best.whitener / optimism)
    return best._replace(roots=best.roots * optimism).with_tails(0.5 / len(z), 3.0)


def _fit_student(z: np.ndarray) -> Student:
    weights, width = np.ones(len(z)), z.shape[1]
    for _ in range(5):
        whitener = np.linalg.inv(
            np.linalg.cholesky(_shrunk_covariance(z * np.sqrt(weights)[:, None]))
        )
        options = [Student(whitener / np.sqrt(s), nu) for nu in _DEGREES for s in (1, 1 - 2 / nu)]
        best = max(options, key=lambda option: option.log_prob(z).sum())
        weights = (best.degrees + width) / (best.degrees + best.distances(z))
        weights /= weights.mean()
    return best


def _shrunk_covariance(z: np.ndarray) -> np.ndarray:
    """Second moments, shrunk towards their diagonal by as much as held-out likelihood prefers."""
    amounts = np.array([1e-9, 1e-3, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 1.0])[:, None, None]

    def shrunk(rows: np.ndarray) -> np.ndarray:
        moments = rows.T @ rows / len(rows)
        return (1 - amounts) * moments + amounts * np.diag(moments.diagonal() + 1e-12)

    loss = np.zeros(len(amounts))
    for kept, rows in splits(deal_folds(len(z), 4)):
        options, held = shrunk(z[kept]), z[rows]
        loss += len(held) * np.linalg.slogdet(options)[1] + (
            np.linalg.inv(options) * (held.T @ held)
        ).sum(axis=(1, 2))
    return shrunk(z)[loss.argmin()]
