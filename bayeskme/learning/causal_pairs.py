"""Random cause-effect pairs, from which the direction classifier learns."""

import numpy as np
import scipy

from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator


def generate_causal_pairs(num_pairs: int, *, key: Key = 0) -> list[np.ndarray]:
    """Samples of 80 to 1,000 rows, in each of which the first column causes the second.

    Causes are multimodal, flat, skewed or discrete. Noise is additive, multiplicative or passed
    through the mechanism. Some pairs have a weak hidden confounder, sensor noise or rounding.
    """
    rng = generator(key)
    sizes = np.exp(rng.uniform(np.log(80), np.log(1000), checks.count(num_pairs, "num_pairs", 0)))
    return [_pair(rng, int(size)) for size in sizes]


def z_scores(values: np.ndarray) -> np.ndarray:
    """The values at mean 0 and variance 1."""
    centred = values - values.mean()
    return centred / np.sqrt(centred @ centred / len(centred))


def _pair(rng: np.random.Generator, size: int) -> np.ndarray:
    cause, noise = _cause(rng, size), _noise(rng, size)
    if rng.random() < 0.2:
        hidden = rng.uniform(0, 0.5) * rng.normal(size=size)
        cause, noise = z_scores(cause + hidden), z_scores(noise + rng.choice([-1, 1]) * hidden)
    if rng.random() < 0.15:
        cause = _rounded(rng, cause)
    effect = _effect(rng, cause, np.exp(rng.uniform(np.log(0.1), np.log(2))) * noise)
    if rng.random() < 0.15:  # as often as the cause, so that ties alone give nothing away
        effect = _rounded(rng, effect)
    pair = np.column_stack([cause, effect])
    if rng.random() < 0.2:
        pair += rng.uniform(0, 0.15, 2) * rng.normal(size=pair.shape)
    return pair


def _cause(rng: np.random.Generator, size: int) -> np.ndarray:
    kind = rng.random()
    if kind < 0.4:
        count = rng.integers(1, 5)
        part = rng.choice(count, size, p=rng.dirichlet(np.full(count, 2.0)))
        values = rng.normal(rng.normal(0, 1.5, count)[part], rng.uniform(0.4, 1.5, count)[part])
    elif kind < 0.65:
        values = rng.beta(rng.uniform(0.8, 4), rng.uniform(0.8, 4), size)
    elif kind < 0.8:
        values = rng.gamma(rng.uniform(0.7, 6), size=size)
    elif kind < 0.93:
        values = rng.lognormal(0, rng.uniform(0.2, 1.2), size)
    else:
        values = rng.standard_t(rng.uniform(3, 10), size)
    return z_scores(values)


def _noise(rng: np.random.Generator, size: int) -> np.ndarray:
    kind = rng.random()
    if kind < 0.45:
        values = rng.normal(size=size)
    elif kind < 0.6:
        values = rng.beta(rng.uniform(1, 4), rng.uniform(1, 4), size)
    elif kind < 0.8:
        values = rng.standard_t(rng.uniform(3, 10), size)
    else:
        values = rng.choice([-1, 1]) * rng.gamma(rng.uniform(1, 8), size=size)
    return z_scores(values)


def _effect(rng: np.random.Generator, cause: np.ndarray, noise: np.ndarray) -> np.ndarray:
    signal, kind = _mechanism(rng, cause), rng.random()
    if kind < 0.4:
        effect = signal + noise
    elif kind < 0.6:
        driver = signal if rng.random() < 0.5 else _mechanism(rng, cause)
        effect = signal + noise * np.exp(rng.uniform(-1, 1) * np.clip(driver, -2.5, 2.5))
    elif kind < 0.75:
        effect = (signal - signal.min() + rng.exponential()) * np.exp(np.clip(0.4 * noise, -4, 4))
    else:
        effect = _monotone(rng, z_scores(signal + noise))
    return z_scores(effect)


def _mechanism(rng: np.random.Generator, cause: np.ndarray) -> np.ndarray:
    kind = rng.random()
    if kind < 0.2:
        return rng.choice([-1, 1]) * cause
    if kind < 0.7:
        return rng.choice([-1, 1]) * _monotone(rng, cause)
    angles = np.outer(cause, rng.normal(0, rng.uniform(0.4, 1.5), 6)) + rng.uniform(0, 2 * np.pi, 6)
    return z_scores(np.cos(angles) @ rng.normal(size=6) + 0.5 * rng.normal() * cause)


def _monotone(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    """A random increasing function: a power, a logarithm or a saturation."""
    if rng.random() < 0.35:
        return z_scores(np.tanh(rng.uniform(0.3, 1.2) * (values - rng.normal(0, 0.8))))
    positive = values - values.min() + rng.uniform(0.05, 1)
    return z_scores(scipy.special.boxcox(positive, rng.uniform(-0.5, 3)))


def _rounded(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    # Values of variance 1 span at least 2, so a step below 1 leaves several levels.
    return z_scores(np.floor(values / rng.uniform(0.1, 0.9) + rng.random()))
