"""Persistence diagrams and the quantum embedding. `rings` needs ripser."""

import numpy as np
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import bayeskme as bk
from benchmarks.common import main, row


def _circle(rng, radius, size, noise):
    angles = rng.uniform(0, 2 * np.pi, size)
    return radius * np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, noise, (size, 2))


def _cloud(rng, has_ring):
    """A noisy circle, around a few more points: a small ring, or a blob of the same spread."""
    outer = _circle(rng, rng.uniform(1, 1.5), rng.integers(60, 200), rng.uniform(0.03, 0.12))
    radius, size = rng.uniform(0.15, 0.3), rng.integers(20, 40)
    inner = _circle(rng, radius, size, 0.03) if has_ring else _circle(rng, 0, size, radius / 2**0.5)
    return np.concatenate([outer, inner])


def _at_defaults(kernel, train, test, labels):
    search = GridSearchCV(SVC(kernel="precomputed"), {"C": [0.01, 0.1, 1, 10, 100]})
    return search.fit(kernel.fit_transform(train), labels).score(kernel.transform(test), labels)


def rings(repeats=10, seed=0):
    """Test accuracy and its standard error, with 100 training and 100 test clouds a repeat"""
    from ripser import ripser

    labels, scores = np.arange(100) % 2, {}
    for repeat in range(repeats):
        rng = np.random.default_rng([seed, repeat])
        train, test = ([ripser(_cloud(rng, y))["dgms"] for y in labels] for _ in range(2))
        for level in "linear", "gaussian":
            for power in 5, 0:
                kernel = bk.learning.PersistenceKernel(second_level=level, power=power)
                tuned = bk.learning.PersistenceClassifier(second_level=level, power=power)
                plain = _at_defaults(kernel, train, test, labels)
                result = plain, tuned.fit(train, labels).score(test, labels)
                scores.setdefault((level, power), []).append(result)
    row("second level", "power", "paper's defaults", "self-tuned")
    for setting, results in scores.items():
        means, errors = np.mean(results, 0), np.std(results, 0, ddof=1) / repeats**0.5
        row(*setting, *(f"{m:.3f} ± {e:.3f}" for m, e in zip(means, errors, strict=True)))


def exactness():
    """The gap to the classical values without shot noise, 200 + 200 normal points"""
    row("columns", "lengthscale", "qubits", "inner product", "MMD²")
    rng = np.random.default_rng(0)
    for d, scale in (1, 1.0), (1, 0.005), (2, 0.1), (3, 1.0), (5, None), (6, None):
        x, y = rng.normal(size=(200, d)), rng.normal(0.5, size=(200, d))
        kernel = scale and bk.kernels.Gaussian(scale)
        p, q = bk.learning.quantum_embed(x, y, kernel=kernel)
        a, b = (bk.embed(z, kernel=p.features.kernel) for z in (x, y))
        gaps = abs(p.inner(q) - a.inner(b)), abs(p.mmd_squared(q) - (a - b).squared_norm())
        row(d, scale or "default", p.features.num_qubits, *gaps)


def shots(repeats=500):
    """Root mean squared error against shots per swap test, N(0, 1) against N(1, 1)"""
    rng = np.random.default_rng(0)
    p, q = bk.learning.quantum_embed(rng.normal(size=200), rng.normal(1, size=200))
    counts, errors = [10**2, 10**4, 10**6, 10**8], []
    row("shots", "overlap", "inner product", "MMD²")
    for count in counts:
        draws = [
            np.array([method(q, shots=count, key=key) for key in range(repeats)]) - method(q)
            for method in (p.overlap, p.inner, p.mmd_squared)
        ]
        errors.append(np.sqrt(np.mean(np.square(draws), axis=1)))
        row(count, *errors[-1])
    row("log-log slope", *np.polyfit(np.log(counts), np.log(errors), 1)[0])


if __name__ == "__main__":
    main(rings, exactness, shots)
