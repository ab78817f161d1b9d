"""Bags with known labels, for learning on distributions."""

import numpy as np

SIZES = (3, 10, 30, 100, 1000)


def gamma_bags(rng: np.random.Generator, sizes, width: int = 1, noise: float = 0.1):
    """Each column is χ²(shape) / shape, so a bag's mean is 1 whatever its shape.

    The label is the shape, uniform on (2, 8), plus noise.
    """
    shapes = rng.uniform(2, 8, len(sizes))
    bags = [rng.chisquare(s, (n, width)) / s for s, n in zip(shapes, sizes, strict=True)]
    return bags, shapes + noise * rng.normal(size=len(sizes))


def shifted_bags(rng: np.random.Generator, sizes, width: int = 2, noise: float = 0.1):
    """Unit Gaussians about standard normal centres. The label is the first centre plus noise."""
    centres = rng.normal(size=(len(sizes), width))
    bags = [c + rng.normal(size=(n, width)) for c, n in zip(centres, sizes, strict=True)]
    return bags, centres[:, 0] + noise * rng.normal(size=len(sizes))


def correlated_bags(rng: np.random.Generator, sizes, correlation: float = 0.7):
    """Two standard normal columns, whose correlation is positive in class 1 and negative in 0."""
    labels = np.arange(len(sizes)) % 2
    bags = []
    for label, size in zip(labels, sizes, strict=True):
        rho = correlation * (2 * label - 1)
        bags.append(rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], size))
    return bags, labels


def mixture_groups(rng: np.random.Generator, sizes, num_anomalies: int):
    """Groups drawn from three clusters. The last few mix the same clusters in other proportions.

    A usual group has one of two sets of proportions. An anomalous one has their average, so that
    its points, taken singly, have exactly the distribution of the usual groups' points.
    """
    centres = np.array([[-1.0, -1.0], [1.0, -1.0], [0.0, 1.0]])
    usual = np.array([[0.33, 0.64, 0.03], [0.33, 0.03, 0.64]])
    anomalous = np.arange(len(sizes)) >= len(sizes) - num_anomalies
    bags = []
    for odd, size in zip(anomalous, sizes, strict=True):
        shares = usual.mean(axis=0) if odd else usual[rng.integers(2)]
        bags.append(centres[rng.choice(3, size, p=shares)] + 0.4 * rng.normal(size=(size, 2)))
    return bags, anomalous
