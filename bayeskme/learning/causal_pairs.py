"""Random cause-effect pairs, from which the direction classifier learns."""

import numpy as np
import scipy

from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator


def generate_causal_pairs(num_pairs: int, *, key: Key = 0) -> list[np.ndarray]:
    """Samples of 80 to 1,000 rows, in each of which the first column causes the second.

    Causes are multimodal, flat, skewed, discrete or a time that is sampled evenly. Noise runs from
    slight to dominant, and is additive, multiplicative, drifting or passed through the mechanism.
    Some pairs are sizes tied by a power law. Some have a hidden confounder, sensor noise,
    rounding, a floor or outliers.
    """
    rng = generator(key)
    sizes = np.exp(rng.uniform(np.log(80), np.log(1000), checks.count(num_pairs, "num_pairs", 0)))
    return [_pair(rng, int(size)) for size in sizes]


def z_scores(values: np.ndarray) -> np.ndarray:
    """One vector at mean 0 and variance 1, without the cost of `robust.z_scores`' guards."""
    centred = values - values.mean()
    return centred / np.sqrt(centred @ centred / len(centred))


def _pair(rng: np.random.Generator, size: int) -> np.ndarray:
    cause, noise = _cause(rng, size), _noise(rng, size)
    if rng.random() < 0.1:  # a trend or a season, about which the effect wanders
        cause = z_scores(np.floor(np.linspace(0, rng.choice([12, 50, size]), size, endpoint=False)))
        noise = z_scores(noise + rng.exponential() * z_scores(_noise(rng, size).cumsum()))
    if rng.random() < 0.3:
        hidden = rng.uniform(0, 0.7) * _noise(rng, size)
        cause, noise = z_scores(cause + hidden), z_scores(noise + rng.choice([-1, 1]) * hidden)
    cause = _coarsened(rng, cause)
    noise *= np.exp(rng.uniform(np.log(0.12), np.log(5)))
    # As often as the cause, so that ties alone give nothing away.
    pair = np.column_stack([cause, _coarsened(rng, _effect(rng, cause, noise))])
    if rng.random() < 0.15:
        pair += rng.uniform(0, 0.15, 2) * rng.normal(size=pair.shape)
    if rng.random() < 0.15:
        pair += 4 * rng.normal(size=pair.shape) * (rng.random(pair.shape) < 0.005)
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
    if kind < 0.3:
        effect = signal + noise
    elif kind < 0.45:
        driver = signal if rng.random() < 0.5 else _mechanism(rng, cause)
        effect = signal + noise * np.exp(rng.uniform(-1, 1) * np.clip(driver, -2.5, 2.5))
    elif kind < 0.65:
        logs = z_scores(np.log(cause - cause.min() + rng.exponential(0.7) + 0.02))
        effect = _skewed(rng, rng.choice([-1, 1, 1]) * logs + noise)
    elif kind < 0.8:
        effect = _skewed(rng, signal + noise)
    else:
        effect = _monotone(rng, z_scores(signal + noise))
    return z_scores(effect)


def _skewed(rng: np.random.Generator, logs: np.ndarray) -> np.ndarray:
    """A quantity whose causes multiply."""
    return np.exp(rng.uniform(0.2, 1.1) * z_scores(logs).clip(-4, 4))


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


def _coarsened(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    """Now and then piled up at a floor, and now and then rounded."""
    if rng.random() < 0.12:
        floor = np.quantile(values, rng.uniform(0.05, 0.6))
        values = z_scores(np.maximum(values, floor)) if floor < values.max() else values
    if rng.random() < 0.3:
        # Values of variance 1 span at least 2, so a step below 1 leaves several levels.
        values = z_scores(np.floor(values / rng.uniform(0.05, 0.9) + rng.random()))
    return values
