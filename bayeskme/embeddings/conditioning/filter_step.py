"""The kernel Bayes filter's recursion, on low-rank features of the training rows."""

from typing import NamedTuple

import jax
import numpy as np
import scipy

from bayeskme.kernels.base import Kernel
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.lowrank import pivoted_cholesky
from bayeskme.numerics.precision import Array, in_float64, is_traced, matmul, namespace

_MAX_RANK = 192
_RATIO_SMOOTHING = 6  # a smoother ratio spreads each correction over more rows
_SHORTEST = 256  # steps that a scan is compiled for


class Features(NamedTuple):
    """Coordinates whose inner products are the kernel; `rows` are the training rows' own."""

    kernel: Kernel
    landmarks: np.ndarray
    whitener: np.ndarray
    rows: np.ndarray

    @staticmethod
    def of(kernel: Kernel, x: np.ndarray) -> "Features":
        low_rank = pivoted_cholesky(Gram(kernel, x), tolerance=1e-5, max_rank=_MAX_RANK)
        whitener = scipy.linalg.inv(low_rank.root).T
        return Features(kernel, x[low_rank.pivots], whitener, low_rank.factor)

    def at(self, z: Array) -> Array:
        return Gram(self.kernel, z, self.landmarks) @ self.whitener


class Recursion(NamedTuple):
    """One step maps weights on the n training states to the next weights.

    `forecast`, the weights and the observation may share a leading axis of separate runs.
    """

    states: Array  # (n, r): weights to the state's embedding
    forecast: Array  # (n, r): that embedding to weights for the next state
    seen: Array  # (n, s): features of the training observations
    regularization: Array

    def predict(self, weights: Array) -> Array:
        """The sum rule through the learnt transition."""
        return matmul(self.forecast, matmul(weights, self.states)[..., None])[..., 0]

    def correct(self, prior: Array, observation: Array) -> Array:
        """Importance-weighted Bayes' rule, about the prior's mean so that weights sum to 1."""
        xp, shares = namespace(self, prior, observation), _shares(prior)
        centre = matmul(shares, self.seen)
        scaled = (self.seen - centre[..., None, :]) * shares[..., None] ** 0.5
        system = matmul(scaled.swapaxes(-1, -2), scaled)
        system += self.regularization * xp.eye(self.seen.shape[1])
        solved = xp.linalg.solve(system, (observation - centre)[..., None])
        return shares + shares**0.5 * matmul(scaled, solved)[..., 0]


def _shares(prior: Array) -> Array:
    shares = namespace(prior).maximum(prior, 0) + 1e-12
    return shares / shares.sum(axis=-1, keepdims=True)


def forecaster(features: np.ndarray, starts: np.ndarray, regularization: float) -> np.ndarray:
    """`Recursion.forecast`, learnt from the moves out of the rows `starts`.

    It regresses the next state's embedding on the state, then finds the density ratio for that.
    """
    before, after = features[starts], features[starts + 1]
    move = Inverse.cholesky(before.T @ before, len(starts) * regularization).solve(before.T @ after)
    penalty = _RATIO_SMOOTHING * len(features) * regularization
    return features @ Inverse.cholesky(features.T @ features, penalty).solve(move.T)


def run_in_numpy(recursion: Recursion, prior: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """The weights after each step. Tuning changes the ranks too often to compile for each."""
    history = []
    for observation in observations:
        history.append(recursion.correct(prior, observation))
        prior = recursion.predict(history[-1])
    return np.array(history)


def run(recursion: Recursion, prior: Array, observations: Array, trusted: Array) -> Array:
    """The weights after each step, as one scan. A step that is not `trusted` only predicts."""
    steps, xp = len(observations), namespace(observations, trusted)
    length = steps if is_traced(observations) else max(_SHORTEST, 1 << (steps - 1).bit_length())
    padded = (
        xp.pad(observations, ((0, length - steps), (0, 0))),
        xp.pad(trusted, (0, length - steps)),
    )
    return in_float64(_scan, jax.tree.map(np.array, recursion), prior, *padded)[:steps]


@jax.jit
def _scan(recursion: Recursion, prior: Array, observations: Array, trusted: Array) -> Array:
    def step(prior: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        observation, use = inputs
        weights = jax.lax.cond(use, recursion.correct, lambda w, _: _shares(w), prior, observation)
        return recursion.predict(weights), weights

    return jax.lax.scan(step, prior, (observations, trusted))[1]
