"""Points, weights and mixtures that stand for an embedding."""

import numpy as np
import scipy

import bayeskme as bk
from benchmarks.wide import plain
from benchmarks.wide.case import case

_SIZE = 50


def _rows(data):
    x = data.rows()
    return x, data.held(x)


def _herded(pool, x, scale, sweeps):
    """Greedy herding among the pool's rows, then sweeps that swap each choice for the best."""
    target, chosen = plain.gram(pool, x, scale).mean(axis=1), np.zeros(_SIZE, int)
    pool, columns, total = pool / scale, np.zeros((_SIZE, len(pool))), np.zeros(len(pool))
    norms = (pool**2).sum(axis=1) / 2
    for turn in range(_SIZE * (1 + sweeps)):
        total -= columns[slot := turn % _SIZE]
        chosen[slot] = best = (total - min(turn + 1, _SIZE) * target).argmin()
        columns[slot] = np.exp(pool @ pool[best] - norms - norms[best])
        total += columns[slot]
    return chosen


@case()
def thin(data):
    """Beside herding on the whole Gram matrix, with as many sweeps of swaps."""
    x, held = _rows(data)
    return lambda: bk.thin(held, _SIZE), lambda: _herded(x, x, plain.lengthscale(x), 13).tolist()


@case()
def herd(data):
    """Beside herding among as many perturbed rows as ours tries."""
    x, held = _rows(data)

    def version():
        rng = np.random.default_rng(0)
        pool = rng.choice(x, 8 * 2048) + 0.1 * x.std(axis=0) * rng.normal(size=(8 * 2048, data.d))
        return pool[_herded(pool, x, plain.lengthscale(x), 1)].tolist()

    return lambda: bk.herd(bk.embed(held), _SIZE), version


@case()
def herd__candidates(data):
    (x, held), pool = _rows(data), data.rows(1000)
    held_pool = data.held(pool)
    return (
        lambda: bk.herd(bk.embed(held), _SIZE, candidates=held_pool),
        lambda: pool[_herded(pool, x, plain.lengthscale(x), 2)].tolist(),
    )


@case()
def quadrature(data):
    (x, held), nodes = _rows(data), data.rows(_SIZE)
    held_nodes = data.held(nodes)

    def version():
        scale = plain.lengthscale(x)
        matrix = plain.gram(nodes, nodes, scale) + 1e-9 * _SIZE * np.eye(_SIZE)
        return np.linalg.solve(matrix, plain.gram(nodes, x, scale).mean(axis=1) + 1e-9)

    return lambda: bk.quadrature(bk.embed(held), held_nodes).weights, version


@case()
def preimage(data):
    """Beside L-BFGS with exact gradients, from the best three of 1,024 rows."""
    x, held = _rows(data)

    def version():
        rows = x / (scale := plain.lengthscale(x))

        def objective(point):
            values = plain.gram(point[None], rows)[0] / len(rows)
            return -values.sum(), point * values.sum() - values @ rows

        starts = rows[np.argsort(-plain.gram(rows[:1024], rows).sum(axis=1))[:3]]
        fits = [scipy.optimize.minimize(objective, s, jac=True, method="L-BFGS-B") for s in starts]
        return min(fits, key=lambda fit: fit.fun).x * scale

    return lambda: bk.preimage(bk.embed(held)), version


@case(large=10_000, widths=(1, 10))  # a full covariance in 200 columns has 20,000 parameters
def mixture_preimage(data):
    """Nothing else fits a mixture by MMD; EM solves another problem, and not for signed weights."""
    _, held = _rows(data)
    return lambda: bk.mixture_preimage(bk.embed(held), 3), None
