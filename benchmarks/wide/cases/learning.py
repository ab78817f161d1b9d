"""Learning on distributions. `n` counts the points of all bags, domains or diagrams together."""

import numpy as np
import pandas as pd
import scipy.linalg
from scipy.spatial.distance import pdist
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC, OneClassSVM

from bayeskme import learning
from benchmarks.wide import plain
from benchmarks.wide.case import case

SCALES = (0.25, 0.5, 1, 2)


def _bags(data):
    """2√n bags of unequal sizes, each shifted by its label: as arrays, as held, and the labels."""
    count = int(2 * data.n**0.5)
    sizes = 2 + data.rng.multinomial(data.n - 2 * count, data.rng.dirichlet(np.full(count, 2.0)))
    shifts = data.rng.permutation(np.linspace(-1, 1, count))
    bags = [data.rows(size, shift) for size, shift in zip(sizes, shifts, strict=True)]
    return bags, data.held(*bags), shifts


def _sums(matrix, bags):
    starts = np.cumsum([0] + [len(bag) for bag in bags[:-1]])
    return np.add.reduceat(np.add.reduceat(matrix, starts, axis=1), starts)


def _products(bags, scales):
    """The matrix of inner products between the bags at each lengthscale."""
    x, sizes = np.concatenate(bags), np.array([len(bag) for bag in bags])
    x = x / plain.lengthscale(x)
    distances = plain.squared_distances(x, x)
    return [_sums(np.exp(distances / (-2 * s**2)), bags) / np.outer(sizes, sizes) for s in scales]


def _outer(products, width):
    distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    return np.exp(-distances / (2 * width**2 * np.median(distances)))


def _best_ridge(grams, y):
    """The matrix with the least leave-one-out error, and its ridge's coefficients."""
    best, y = (np.inf,), y - y.mean()
    for gram in grams:
        values, vectors = np.linalg.eigh(gram)
        inverses = 1 / (values[:, None] + len(y) * np.logspace(-8, 1, 19))
        solutions = vectors @ (inverses * (vectors.T @ y)[:, None])
        errors = ((solutions / (vectors**2 @ inverses)) ** 2).sum(axis=0)
        if errors.min() < best[0]:
            best = errors.min(), gram, solutions[:, errors.argmin()]
    return best[1:]


def _best_for_bags(bags, y):
    grams = [g for p in _products(bags, SCALES) for g in (p, *(_outer(p, w) for w in (0.5, 1, 2)))]
    return _best_ridge(grams, y)


def _nystroem(bags, scale, size):
    x = np.concatenate(bags)
    x = x / (scale * plain.lengthscale(x))
    features = Nystroem(gamma=0.5, n_components=min(size, len(x)), random_state=0).fit_transform(x)
    sizes = np.array([len(bag) for bag in bags])
    return np.add.reduceat(features, sizes.cumsum() - sizes) / sizes[:, None]


@case()
def split_bags(data):
    """Always on a frame."""
    ids = data.rng.integers(int(2 * data.n**0.5), size=data.n)
    frame = pd.DataFrame(data.rows()).add_prefix("c").assign(bag=ids, y=ids % 2)

    def grouped():
        groups = frame.groupby("bag", sort=False)
        return [bag for _, bag in groups[list(frame.columns[:-2])]], groups["y"].first()

    return lambda: learning.split_bags(frame, "bag", label="y"), grouped


@case(large=20_000, power=2)
def bag_gram(data):
    bags, held, _ = _bags(data)
    return lambda: [learning.bag_gram(held)], lambda: _products(bags, [1])


@case()
def BagFeatures(data):
    bags, held, _ = _bags(data)
    return lambda: [learning.BagFeatures().fit_transform(held)], lambda: _nystroem(bags, 1, 256)


@case(large=20_000, power=2)
def SupportMeasureClassifier(data):
    bags, held, shifts = _bags(data)

    def dense():
        search = GridSearchCV(SVC(kernel="precomputed"), {"C": [1, 10, 100, 1000]})
        return search.fit(_best_for_bags(bags, 1.0 * (shifts > 0))[0], shifts > 0)

    return lambda: learning.SupportMeasureClassifier().fit(held, shifts > 0), dense


@case(large=20_000, power=2)
def DistributionRegressor(data):
    bags, held, y = _bags(data)
    return lambda: learning.DistributionRegressor().fit(held, y), lambda: _best_for_bags(bags, y)


@case(large=20_000)
def BayesianDistributionRegressor(data):
    """The plain side takes the bags' means as exact, so its intervals ignore a bag's size."""
    bags, held, y = _bags(data)

    def dense():
        fits = [BayesianRidge(compute_score=True).fit(_nystroem(bags, s, 128), y) for s in SCALES]
        return max(fits, key=lambda fit: fit.scores_[-1])

    return lambda: learning.BayesianDistributionRegressor().fit(held, y), dense


@case(large=20_000, power=2)
def OneClassSupportMeasure(data):
    bags, held, _ = _bags(data)

    def dense():
        gram = np.mean([_outer(products, 1) for products in _products(bags, SCALES[:3])], axis=0)
        return OneClassSVM(kernel="precomputed").fit(gram)

    return lambda: learning.OneClassSupportMeasure().fit(held), dense


def _domains(data):
    """Ten domains, each with an offset: the rows by domain, the table as held, and outcomes."""
    domain = np.arange(data.n) * 10 // data.n
    true = data.rows()
    x = true + data.rng.normal(size=(10, 1))[domain]
    return np.split(x, 10), data.held(np.c_[x, domain]), data.response(true)


def _dense_domains(parts, y):
    """Ridge regression over 4 lengthscales, 5 widths and 17 penalties, holding out domains."""
    x, domain = np.concatenate(parts), np.repeat(np.arange(10), len(parts[0]))
    (products,), base, best = _products(parts, [1]), plain.lengthscale(x), (np.inf,)
    ridges = len(x) * np.logspace(-7, 1, 17)
    for scale in (0.5, 1, 2, 4):
        inner = plain.gram(x, x, scale * base)
        for width in (0.5, 1, 2, 4, np.inf):
            gram, errors = inner * _outer(products, width)[np.ix_(domain, domain)], 0
            for held in domain % 5 == np.arange(5)[:, None]:
                values, vectors = np.linalg.eigh(gram[np.ix_(~held, ~held)])
                path = vectors @ ((vectors.T @ y[~held])[:, None] / (values[:, None] + ridges))
                errors += ((gram[np.ix_(held, ~held)] @ path - y[held, None]) ** 2).sum(axis=0)
            if errors.min() < best[0]:
                best = errors.min(), gram, ridges[errors.argmin()]
    return np.linalg.solve(best[1] + best[2] * np.eye(len(x)), y)


@case(large=10_000)
def DomainRegressor(data):
    parts, table, y = _domains(data)
    return lambda: learning.DomainRegressor(-1).fit(table, y), lambda: _dense_domains(parts, y)


@case(large=10_000, widths=(10,))
def DomainClassifier(data):
    parts, table, y = _domains(data)
    return (
        lambda: learning.DomainClassifier(-1).fit(table, y > 0),
        lambda: _dense_domains(parts, np.sign(y)),
    )


@case(large=20_000)
def DICA(data):
    """Both sides try four weights on invariance, in five folds."""
    parts, table, y = _domains(data)
    x, domain = np.concatenate(parts), np.repeat(np.arange(10), len(parts[0]))

    def solutions(k, outcomes, labels, weights):
        n, members = len(k), labels == np.unique(labels)[:, None]
        means = members @ k / members.sum(axis=1)[:, None]
        wanted = k @ np.linalg.solve(outcomes + n * 1e-4 * np.eye(n), outcomes) @ k / n
        costs = (w * np.cov(means.T, bias=True) + k + 0.1 * np.eye(n) for w in weights)
        return [scipy.linalg.eigh(wanted, c, subset_by_index=[n - 3, n - 1])[1] for c in costs]

    def dense():
        k, outcomes = (plain.gram(v, v, plain.lengthscale(v)) for v in (x, y[:, None]))
        weights, errors = np.array([1, 10, 100, 1000]), np.zeros(4)
        for seen in domain % 5 != np.arange(5)[:, None]:
            pairs = np.ix_(seen, seen)
            for i, axes in enumerate(solutions(k[pairs], outcomes[pairs], domain[seen], weights)):
                found = k[:, seen] @ axes
                slopes = np.linalg.lstsq(found[seen], y[seen])[0]
                errors[i] += ((found[~seen] @ slopes - y[~seen]) ** 2).sum()
        return k @ solutions(k, outcomes, domain, weights[[errors.argmin()]])[0]

    return lambda: [learning.DICA(-1).fit_transform(table, y)], dense


@case(large=20_000, power=2)
def distributional_variance(data):
    parts, _, _ = _domains(data)
    held = data.held(np.concatenate(parts), np.repeat(np.arange(10), len(parts[0])))

    def dense():
        (products,) = _products(parts, [1])
        return products.diagonal().mean() - products.mean()

    return lambda: learning.distributional_variance(*held, unbiased=False), dense


@case(large=2000, widths=(1,))
def generate_causal_pairs(data):
    """`n` pairs."""
    return lambda: learning.generate_causal_pairs(data.n), None


@case(large=2000, widths=(1,))
def CauseEffectClassifier(data):
    """Training on `n` generated pairs, then one answer."""
    x = data.rows(500)
    pair = data.held(np.c_[x, data.response(x)])
    return lambda: learning.CauseEffectClassifier(num_pairs=data.n).fit().predict([pair]), None


def _diagrams(data):
    bags, _, shifts = _bags(data)
    diagrams = [
        np.c_[bag[:, 0], bag[:, 0] + data.rng.exponential(np.exp(shift), len(bag))]
        for bag, shift in zip(bags, shifts, strict=True)
    ]
    return diagrams, data.held(*diagrams), shifts > 0


def _persistence_grams(diagrams, lengthscales=(1,), thresholds=(1,), widths=(1,)):
    bars = np.concatenate(diagrams)
    threshold = np.median([np.median(d[:, 1] - d[:, 0]) for d in diagrams])
    base = np.median([np.median(pdist(d)) for d in diagrams])
    for lengthscale in lengthscales:
        gram = plain.gram(bars, bars, lengthscale * base)
        for multiple in thresholds:
            weights = np.arctan(((bars[:, 1] - bars[:, 0]) / (multiple * threshold)) ** 5)
            products = _sums(gram * np.outer(weights, weights), diagrams)
            yield from (_outer(products, width) for width in widths)


@case(large=20_000, power=2, widths=(1,))
def PersistenceKernel(data):
    diagrams, held, _ = _diagrams(data)
    return (
        lambda: learning.PersistenceKernel().fit_transform(held),
        lambda: next(_persistence_grams(diagrams)),
    )


@case(large=10_000, power=2, widths=(1,))
def PersistenceClassifier(data):
    diagrams, held, y = _diagrams(data)

    def dense():
        searches = (
            GridSearchCV(SVC(kernel="precomputed"), {"C": [1, 10, 100]}).fit(gram, y)
            for gram in _persistence_grams(diagrams, (1, 4, 16), (1, 3), (1, 4))
        )
        return max(searches, key=lambda search: search.best_score_)

    return lambda: learning.PersistenceClassifier().fit(held, y), dense


@case(widths=(1, 2))
def quantum_embed(data):
    """A state grows exponentially with the columns. A classical MMD² is not the same job."""
    held = data.held(data.rows(), data.rows(shift=0.3))

    def ours():
        p, q = learning.quantum_embed(*held)
        return p.mmd_squared(q, shots=10_000)

    return ours, None
