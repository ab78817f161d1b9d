"""Data in several domains, and cause-effect pairs, with known answers."""

import numpy as np


def shifted_sites(rng, num_sites=20, size=60, noise=0.2):
    """Each site's instrument adds its own offset, and the outcome follows the true value.

    Returns rows of (reading, irrelevant reading, site), and outcomes. A single reading says
    little; the site's other readings give the offset away.
    """
    site = np.repeat(np.arange(num_sites), size)
    true = rng.normal(size=(len(site), 2))
    reading = true[:, 0] + rng.uniform(-2, 2, num_sites)[site]
    outcome = np.tanh(1.5 * true[:, 0]) + noise * rng.normal(size=len(site))
    return np.column_stack([reading, true[:, 1], site]), outcome


def subjects(rng, num_subjects=30, between=1.0, within=1.0, size=25):
    """Rows of (five readings, subject), and outcomes with an offset that nothing predicts.

    The outcome follows the subject's own level of one reading by `between`, and each row's value
    of another by `within`.
    """
    subject = np.repeat(np.arange(num_subjects), size)
    level, offset = rng.normal(size=(num_subjects, 5))[subject], rng.normal(size=num_subjects)
    x = 0.7 * level + rng.normal(size=level.shape)
    signal = between * np.tanh(level[:, 0]) + within * np.sin(x[:, 1])
    return np.column_stack([x, subject]), signal + offset[subject] + 0.4 * rng.normal(size=len(x))


def batch_effects(rng, num_batches=10, size=60):
    """Rows of (signal, two columns that drift with the batch, batch), and outcomes."""
    batch = np.repeat(np.arange(num_batches), size)
    signal = rng.normal(size=len(batch))
    drift = rng.normal(size=(num_batches, 2))[batch] + 0.3 * rng.normal(size=(len(batch), 2))
    return np.column_stack([signal, drift, batch]), signal + 0.2 * rng.normal(size=len(batch))


MECHANISMS = {
    "additive": lambda x, noise: x + x**3 / 3 + noise,
    "periodic": lambda x, noise: np.sin(2 * x) + 0.4 * noise,
    "multiplicative": lambda x, noise: (2 + np.tanh(x)) * (1 + 0.2 * noise),
    "post-nonlinear": lambda x, noise: np.exp(np.tanh(x) + 0.3 * noise),
    "linear, uniform noise": lambda x, noise: x + 2 * (noise % 1),
    "linear, normal noise": lambda x, noise: x + 0.7 * noise,
}


def cause_effect_pairs(rng, mechanism, num_pairs=50, size=500):
    """Randomly flipped pairs, and labels: 1 where the first column is the cause, else -1."""
    causes = (
        lambda: rng.normal(size=size),
        lambda: rng.uniform(-2, 2, size),
        lambda: rng.gumbel(-0.5, 0.8, size),
        lambda: (rng.binomial(12, 0.4, size) - 5) / 1.7,
    )
    labels, pairs = rng.choice([-1, 1], num_pairs), []
    for label in labels:
        x = causes[rng.integers(len(causes))]() * rng.uniform(0.7, 1.3)
        y = MECHANISMS[mechanism](x, rng.normal(size=size))
        pairs.append(np.column_stack([x, y])[:, ::label])
    return pairs, labels
