"""Kernels, embeddings and their error bars."""

import itertools

import numpy as np

import bayeskme as bk
from benchmarks.wide import plain
from benchmarks.wide.case import case

QUERIES = 200


@case()
def default_kernel(data):
    x = data.rows()
    held = data.held(x)
    return lambda: bk.kernels.default_kernel(held), lambda: plain.lengthscale(x)


@case(large=10_000, power=2, memory_power=2)
def gram(data):
    x, scale = data.rows(), 2 * data.d**0.5
    held, kernel = data.held(x), bk.kernels.Gaussian(scale)
    return lambda: kernel.gram(held), lambda: plain.gram(x, x, scale)


@case()
def fourier_features(data):
    x, scale = data.rows(), 2 * data.d**0.5
    held, kernel = data.held(x), bk.kernels.Gaussian(scale)

    def by_hand():
        angles = x @ (np.random.default_rng(0).normal(size=(data.d, 128)) / scale)
        return [np.hstack([np.cos(angles), np.sin(angles)]) / 128**0.5]

    return lambda: bk.kernels.fourier_features(kernel, held, 256), by_hand


@case(widths=(1, 10))
def polynomial_features(data):
    x = data.rows()
    held, kernel = data.held(x), bk.kernels.Polynomial(2)

    def by_hand():
        rows = np.column_stack([x, np.ones(len(x))])
        i, j = np.transpose(list(itertools.combinations_with_replacement(range(data.d + 1), 2)))
        return rows[:, i] * rows[:, j] * np.where(i == j, 1, 2**0.5)

    return lambda: bk.kernels.polynomial_features(kernel, held), by_hand


@case()
def embed(data):
    x, z = data.rows(), data.rows(QUERIES)
    held_x, held_z = data.held(x, z)
    return (
        lambda: bk.embed(held_x)(held_z),
        lambda: plain.gram(z, x, plain.lengthscale(x)).mean(axis=1),
    )


@case()
def embed_distribution(data):
    """A normal distribution's exact embedding, at n points."""
    import numpyro.distributions as dist

    z, scale = data.rows(), 2 * data.d**0.5
    mean, deviation = np.zeros(data.d), np.linspace(1, 2, data.d)
    held, normal = data.held(z), dist.Normal(mean, deviation)

    def by_hand():
        width = np.sqrt(scale**2 + deviation**2)
        return np.prod(scale / width) * np.exp(-0.5 * (((z - mean) / width) ** 2).sum(axis=1))

    return lambda: bk.embed_distribution(normal, kernel=bk.kernels.Gaussian(scale))(held), by_hand


@case()
def error_bound(data):
    """Nothing compares: by hand it is a formula in n, with no data to read."""
    held = data.held(data.rows())
    return lambda: bk.error_bound(held), None


def _plain_mmd(x, y, scale):
    within = [(plain.gram(a, a, scale).sum() - len(a)) / (len(a) * (len(a) - 1)) for a in (x, y)]
    return sum(within) - 2 * plain.gram(x, y, scale).mean()


@case(large=100_000, power=2)
def mmd_squared(data):
    x, y = data.rows(data.n // 2), data.rows(data.n // 2, shift=0.2)
    held_x, held_y = data.held(x, y)
    return (
        lambda: bk.mmd_squared(held_x, held_y),
        lambda: _plain_mmd(x, y, plain.lengthscale(np.vstack([x, y]))),
    )


@case(large=30_000, power=2)
def mmd_squared__jit(data):
    import jax

    x, y, scale = data.rows(data.n // 2), data.rows(data.n // 2, shift=0.2), 2 * data.d**0.5
    compiled = jax.jit(lambda x, y: bk.mmd_squared(x, y, kernel=bk.kernels.Gaussian(scale)))

    def ours():
        with jax.enable_x64():
            return float(compiled(x, y))

    return ours, lambda: _plain_mmd(x, y, scale)


def plain_band(values, rng):
    """A Gaussian band for the mean of each row of `values`, by simulating the largest z-score."""
    covariance = np.cov(values) / values.shape[1]
    deviation = np.sqrt(covariance.diagonal())
    spectrum, vectors = np.linalg.eigh(covariance / np.outer(deviation, deviation))
    draws = (vectors * np.sqrt(np.maximum(spectrum, 0))) @ rng.normal(size=(len(values), 4096))
    margin = np.quantile(np.abs(draws).max(axis=0), 0.95) * deviation
    return values.mean(axis=1) - margin, values.mean(axis=1) + margin


@case()
def posterior__band(data):
    x, z = data.rows(), data.rows(QUERIES)
    held_x, held_z = data.held(x, z)
    return (
        lambda: bk.posterior(held_x).band(held_z),
        lambda: plain_band(plain.gram(z, x, plain.lengthscale(x)), data.rng),
    )


@case()
def posterior__interval(data):
    x, z = data.rows(), data.rows(QUERIES)
    held_x, held_z = data.held(x, z)

    def by_hand():
        values = plain.gram(z, x, plain.lengthscale(x))
        mean, margin = values.mean(axis=1), 1.96 * values.std(axis=1) / len(x) ** 0.5
        return mean - margin, mean + margin

    return lambda: bk.posterior(held_x).interval(held_z), by_hand


@case()
def posterior__groups(data):
    x, z, groups = data.rows(), data.rows(QUERIES), data.rng.integers(20, size=data.n)
    held_x, held_z, held_groups = data.held(x, z, groups)

    def by_hand():
        members = groups[:, None] == np.unique(groups)
        values = plain.gram(z, x, plain.lengthscale(x)) @ (members / members.sum(axis=0))
        return plain_band(values, data.rng)

    return lambda: bk.posterior(held_x, groups=held_groups).band(held_z), by_hand
