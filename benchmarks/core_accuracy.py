"""Coverage of the error bars and risk of the shrinkage estimators, against exact embeddings."""

import itertools

import numpy as np

import bayeskme as bk
from benchmarks.common import main, row
from models.mixtures import SHAPES, Mixture, shrinkage_design

_PUBLISHED = "b-kmse", "r-kmse", "s-kmse"


def _queries(mixture, rng):
    """Typical rows, and the most outlying fifth of as many again from 5,000."""
    rows = mixture.sample(rng, 5000)
    outlying = np.argsort(-np.linalg.norm(rows - np.median(rows, axis=0), axis=1))
    return np.concatenate([rows[:32], rows[outlying[np.geomspace(1, 250, 8).astype(int) - 1]]])


def _coverage(mixture, n, repeats, scale=1.0, model="dirichlet"):
    rng = np.random.default_rng(n)
    z, results = _queries(mixture, rng), []
    kernel = bk.kernels.default_kernel(mixture.sample(rng, 500), scale=scale)
    truth = mixture.embedding(z, kernel.lengthscale)
    variance = mixture.embedding(z, kernel.lengthscale / 2**0.5) - truth**2
    oracle = 2 * 1.96 * np.sqrt(variance / n).mean()
    for _ in range(repeats):
        post = bk.posterior(mixture.sample(rng, n), kernel=kernel, model=model)
        (low, high), (floor, ceiling) = post.interval(z), post.band(z)
        inside, held = (low <= truth) & (truth <= high), (floor <= truth) & (truth <= ceiling)
        results.append([held.all(), (high - low).mean() / oracle, *inside])
    band, width, *points = np.mean(results, axis=0)
    return np.mean(points), min(points), band, width


def intervals(repeats=200, narrow=1, n=None, shape=None, d=None):
    """95% intervals and bands of the default posterior; lengthscale = median / narrow"""
    row("n", "shape", "d", "pointwise", "worst point", "band", "width / oracle")
    choices = (n, (10, 50, 200, 2000)), (shape, SHAPES), (d, (1, 5, 20))
    for size, name, width in itertools.product(*([one] if one else each for one, each in choices)):
        row(size, name, width, *_coverage(SHAPES[name](width), size, repeats, 1 / narrow))


def named_models(repeats=30):
    """95% intervals of each model, averaged over the five shapes in one column"""
    row("model", "n", "pointwise", "band", "width / oracle")
    for model in ("dirichlet", "rubenstein_scalar", "rubenstein_spectral", "flaxman"):
        for n in (20, 200):
            runs = [_coverage(shape(1), n, repeats, model=model) for shape in SHAPES.values()]
            row(model, n, *np.mean(runs, axis=0)[[0, 2, 3]])


def mmd_interval(repeats=300):
    """Coverage of the 95% interval on MMD², with y shifted by 0 to 3 lengthscales"""
    shifts = (0, 0.1, 0.3, 1, 3)
    row("sizes", "shape", "d", *shifts)
    for sizes, name, d in itertools.product(
        ((10, 10), (30, 120)), ("normal", "skewed", "multimodal"), (1, 10)
    ):
        rng, p = np.random.default_rng(d), SHAPES[name](d)
        kernel = bk.kernels.default_kernel(p.sample(rng, 500))
        scale, cells = kernel.lengthscale, []
        for shift in shifts:
            q = p.shifted(shift * scale / d**0.5)
            truth = 2 * (p.inner(p, scale) - p.inner(q, scale))
            samples = ((p.sample(rng, sizes[0]), q.sample(rng, sizes[1])) for _ in range(repeats))
            found = [
                bk.compare(x, y, kernel=kernel, num_permutations=199).interval() for x, y in samples
            ]
            cells.append(np.mean([low <= truth <= high for low, high in found]))
        row(sizes, name, d, *cells)


def _relative_risks(mixtures, n, scale, methods):
    rng, losses = np.random.default_rng(n), []
    for mixture in mixtures:
        x = mixture.sample(rng, n)
        kernel = bk.kernels.default_kernel(x, scale=scale)
        length, norm = kernel.lengthscale, mixture.inner(mixture, kernel.lengthscale)
        fits = [bk.embed(x, kernel=kernel)] + [
            bk.shrink(x, kernel=kernel, method=m) for m in methods
        ]
        losses.append(
            [
                e.squared_norm() - 2 * e.weights @ mixture.embedding(e.points, length) + norm
                for e in fits
            ]
        )
    return np.mean(losses, axis=0)[1:] / np.mean(losses, axis=0)[0]


def shrinkage_gain(repeats=20):
    """Risk relative to the plain mean's; n = 50, a quarter of the median lengthscale"""
    methods = ("auto", *_PUBLISHED)
    row("shape", "d", *methods, "auto / best published")
    rng = np.random.default_rng(0)
    shapes = {"paper's mixture": lambda d: shrinkage_design(d, rng)} | SHAPES
    for (name, shape), d in itertools.product(shapes.items(), (5, 10, 20)):
        risks = _relative_risks([shape(d) for _ in range(repeats)], 50, 0.25, methods)
        row(name, d, *risks, risks[0] / risks[1:].min())


def shrinkage_bound(repeats=50):
    """The paper's mixture, fitted by maximum likelihood with every row's true component known.

    Each fit is also scaled by the best factor in hindsight. Risks are over the best published one.
    """
    row("d", "weights unknown", "and means", "and covariances")
    rng = np.random.default_rng(0)
    for d in (5, 10, 20):
        mixtures, terms = [shrinkage_design(d, rng) for _ in range(repeats)], []
        for true in mixtures:
            counts = rng.multinomial(50, true.weights)
            parts = [rng.multivariate_normal(*p) for p in zip(*true[1:], counts, strict=True)]
            seen, x = counts > 0, np.concatenate(parts)
            means = np.array([p.mean(axis=0) for p in parts if len(p)])
            covariances = np.array([np.cov(p.T, bias=True) for p in parts if len(p)])
            fits = [true._replace(weights=counts / 50)]
            fits += [
                Mixture(counts[seen] / 50, means, c) for c in (true.covariances[seen], covariances)
            ]
            kernel = bk.kernels.default_kernel(x, scale=0.25)
            length, norm = kernel.lengthscale, true.inner(true, kernel.lengthscale)
            published = [bk.shrink(x, kernel=kernel, method=m) for m in _PUBLISHED]
            terms.append(
                [(f.inner(f, length), f.inner(true, length), norm) for f in fits]
                + [
                    (e.squared_norm(), e.weights @ true.embedding(x, length), norm)
                    for e in published
                ]
            )
        own, cross, norm = np.mean(terms, axis=0).T
        row(d, *(norm - cross**2 / own)[:3] / (own - 2 * cross + norm)[3:].min())


def shrinkage_safety(repeats=100):
    """The default's risk relative to the plain mean's, by n and lengthscale / median"""
    settings = list(itertools.product((10, 100), (0.25, 1, 4)))
    row("shape", "d", *settings)
    for (name, shape), d in itertools.product(SHAPES.items(), (1, 5)):
        row(name, d, *(_relative_risks([shape(d)] * repeats, *s, ["auto"])[0] for s in settings))


if __name__ == "__main__":
    main(intervals, named_models, mmd_interval, shrinkage_gain, shrinkage_bound, shrinkage_safety)
