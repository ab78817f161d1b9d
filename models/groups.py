"""Families of groups whose distributions are Gaussian mixtures, so their embeddings are exact."""

from typing import NamedTuple

import numpy as np


class Mixture(NamedTuple):
    """Components with independent columns: `(k,)` shares, and `(k, d)` means and scales."""

    shares: np.ndarray
    means: np.ndarray
    scales: np.ndarray

    @staticmethod
    def normal(mean, scale=1.0):
        return Mixture(np.ones(1), mean[None], scale * np.ones_like(mean)[None])

    def sample(self, rng, rows):
        picks = rng.choice(len(self.shares), rows, p=self.shares)
        return rng.normal(self.means[picks], self.scales[picks])

    def embedding_at(self, z, lengthscale, blur=0.0):
        """Under a Gaussian kernel; with `blur`, averaged over z ± that standard deviation."""
        spread = lengthscale**2 + self.scales**2 + np.asarray(blur)[..., None, :] ** 2
        gaps = z[:, None] - self.means
        return (lengthscale / spread**0.5 * np.exp(-(gaps**2) / (2 * spread))).prod(
            axis=2
        ) @ self.shares

    def at(self, z, lengthscale):
        return self.embedding_at(z, lengthscale, np.zeros(z.shape[1]))

    def squared_norm(self, lengthscale):
        return self.shares @ self.embedding_at(self.means, lengthscale, self.scales)


def identical(rng, groups, d):
    return [Mixture.normal(np.zeros(d))] * groups


def shifts(rng, groups, d):
    """Along one or two random directions, by 0.2 to 0.6 standard deviations."""
    directions = np.linalg.qr(rng.normal(size=(d, d)))[0][: rng.integers(1, 3)]
    moves = rng.normal(0, rng.uniform(0.2, 0.6), (groups, len(directions))) @ directions
    return [Mixture.normal(move) for move in moves]


def scales(rng, groups, d):
    """All columns stretched by a common factor, whose logarithm has a deviation of 0.1 to 0.4."""
    factors = rng.lognormal(0, rng.uniform(0.1, 0.4), groups)
    return [Mixture.normal(np.zeros(d), factor) for factor in factors]


def mixture_shares(rng, groups, d):
    """Two or three shared components, about four deviations apart, in Dirichlet shares."""
    count = rng.integers(2, 4)
    means, shares = rng.normal(0, (8 / d) ** 0.5, (count, d)), np.full(count, rng.uniform(2, 6))
    return [Mixture(own, means, np.ones((count, d))) for own in rng.dirichlet(shares, groups)]


def clusters(rng, groups, d):
    """Three kinds of group, about 1 to 2 deviations apart."""
    means = rng.normal(0, rng.uniform(1, 2) / (2 * d) ** 0.5, (3, d))
    return [Mixture.normal(mean) for mean in means[rng.integers(3, size=groups)]]


def unrelated(rng, groups, d):
    """Each with its own two components, far from the other groups' in place and in scale."""
    return [
        Mixture(
            rng.dirichlet([2, 2]),
            rng.normal(0, 3, d) + rng.normal(size=(2, d)),
            rng.lognormal(-0.5, 0.5, (2, d)),
        )
        for _ in range(groups)
    ]


def one_outlying(rng, groups, d):
    """`shifts`, but the first group lies 3 to 8 deviations away."""
    direction = rng.normal(size=d)
    far = Mixture.normal(rng.uniform(3, 8) * direction / np.linalg.norm(direction))
    return [far, *shifts(rng, groups - 1, d)]


def drift(rng, times, d):
    """A location, a scale or a mixture's share that follows a random smooth curve of time."""
    cycles, phases = rng.uniform(0.5, 3, 3), rng.uniform(0, 2 * np.pi, 3)
    curve = np.sin(2 * np.pi * cycles * np.arange(times)[:, None] / 100 + phases).sum(axis=1) / 1.2
    direction, kind = rng.normal(size=d), rng.integers(3)
    direction /= np.linalg.norm(direction)
    if kind == 0:
        return [Mixture.normal(0.7 * value * direction) for value in curve]
    if kind == 1:
        return [Mixture.normal(np.zeros(d), np.exp(0.3 * value)) for value in curve]
    shares, means = 1 / (1 + np.exp(-curve)), np.outer([-2, 2], direction)
    return [Mixture(np.array([share, 1 - share]), means, np.ones((2, d))) for share in shares]


def skewed(rng, groups, d):
    """A bulk with a long tail on one side. The tail's share and the whole scale vary by group."""
    steps, spread = np.array([0.0, 1.0, 3.0, 8.0]), rng.uniform(0.1, 0.4)
    means, scales = np.outer(steps, rng.uniform(0.3, 1, d)), np.outer(0.4 + steps / 2, np.ones(d))
    decays, factors = rng.beta(4, 8, groups), rng.lognormal(0, spread, groups)
    shares = decays[:, None] ** np.arange(4)
    return [
        Mixture(own / own.sum(), factor * means, factor * scales)
        for own, factor in zip(shares, factors, strict=True)
    ]


def sites_and_donors(rng, sites, donors, d):
    """For each site, the distribution about which its donors vary, and those donors.

    Sites differ in the shares of two kinds of cell. Donors are shifted along another direction.
    """
    means, step = rng.normal(0, (4 / d) ** 0.5, (2, d)), np.eye(d)[0] * rng.uniform(0.2, 0.6)
    found = []
    for shares in rng.dirichlet([3, 3], sites):
        own = [Mixture(shares, means + rng.normal() * step, np.ones((2, d))) for _ in range(donors)]
        found.append((Mixture(shares, means, np.hypot(np.ones((2, d)), step)), own))
    return found


def surface(rng, places, d):
    """At places in the unit square: a bump in location, a slope in scale, and a little noise."""
    centre, height = rng.uniform(0.2, 0.8, 2), rng.uniform(1, 2.5)
    bump = height * np.exp(
        -((places - centre) ** 2).sum(axis=1) / (2 * rng.uniform(0.15, 0.3) ** 2)
    )
    factors = np.exp((places - 0.5) @ rng.normal(0, 0.6, 2))
    moves = np.outer(bump + rng.normal(0, rng.uniform(0, 0.2), len(places)), np.ones(d) / d**0.5)
    return [Mixture.normal(*pair) for pair in zip(moves, factors, strict=True)]


RELATED = (shifts, scales, mixture_shares, clusters)
