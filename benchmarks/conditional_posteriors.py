"""Coverage and width of the posteriors over conditional quantities."""

import itertools

import numpy as np

import bayeskme as bk
from benchmarks.common import main, row
from benchmarks.tables import split

CURVES = {
    "smooth": lambda x: np.sin(x[:, 0]) + 0.5 * x[:, 1 % x.shape[1]] * x[:, -1],
    "wiggly": lambda x: np.sin(3 * x.sum(axis=1) / x.shape[1] ** 0.5),
    "kinked": lambda x: np.abs(x[:, 0]) + np.tanh(3 * x[:, -1]),
}


def coverage(repeats=40, only=None, n=None):
    """95% intervals and bands on E[Y | x] and E[Y² | x], with noise that varies tenfold"""
    rates = "Y", "quiet half", "noisy half", "band", "Y²", "Y² band"
    row("curve", "d", "n", *rates, "width", "half-width", "band's", "Y²'s")
    sizes = ((1, n), (3, n)) if n else ((1, 100), (1, 500), (3, 400))
    for curve, (d, n) in itertools.product([only] if only else CURVES, sizes):
        rng, hits = np.random.default_rng(n), []
        for _ in range(repeats):
            x, z = rng.uniform(-2, 2, (n, d)), rng.uniform(-2, 2, (100, d))
            noise, spread = (0.1 * 10 ** ((a[:, 0] + 2) / 4) for a in (x, z))
            c = bk.conditional(x, CURVES[curve](x) + noise * rng.standard_normal(n))
            truth, post = CURVES[curve](z), bk.conditional_posterior(c)
            squared = bk.conditional_posterior(c, np.square)
            cases = (
                (post.interval(z), truth),
                (post.band(z), truth),
                (squared.interval(z), truth**2 + spread**2),
                (squared.band(z), truth**2 + spread**2),
            )
            inside, band, square, square_band = (
                (low <= t) & (t <= high) for (low, high), t in cases
            )
            quiet = z[:, 0] < 0
            hits.append(
                [
                    inside.mean(),
                    inside[quiet].mean(),
                    inside[~quiet].mean(),
                    band.all(),
                    square.mean(),
                    square_band.all(),
                    (post.variance(z).mean() / np.mean((post.mean(z) - truth) ** 2)) ** 0.5,
                    *(np.mean(high - low) / 2 for (low, high), _ in cases[:3]),
                ]
            )
        row(curve, d, n, *np.mean(hits, axis=0))


def embedding_coverage(repeats=40):
    """95% intervals and bands on y ↦ E[k(y, Y) | x], at a random x, with the same noise"""
    row("curve", "d", "n", "interval", "band", "half-width", "BayesIMP interval", "its half-width")
    for curve, (d, n) in itertools.product(CURVES, ((1, 100), (3, 300))):
        rng, hits = np.random.default_rng(n), []
        for _ in range(repeats):
            x = rng.uniform(-2, 2, (n + 1, d))
            mean, noise = CURVES[curve](x), 0.1 * 10 ** ((x[:, 0] + 2) / 4)
            y = rng.normal(mean, noise)[1:]
            c, grid = bk.conditional(x[1:], y), np.linspace(y.min(), y.max(), 40)
            ratio = 1 + (noise[0] / c.kernel_y.lengthscale) ** 2
            truth = c.kernel_y.gram((grid - mean[0]) / ratio**0.5, [0])[:, 0] / ratio**0.5
            post = bk.conditional_embedding_posterior(c, x[:1])
            named = bk.conditional_embedding_posterior(c, x[:1], model="bayesimp")
            bounds = np.array([post.interval(grid), post.band(grid), named.interval(grid)])
            inside = (bounds[:, 0] <= truth) & (truth <= bounds[:, 1])
            half = np.diff(bounds, axis=1).mean(axis=(1, 2)) / 2
            hits.append([inside[0].mean(), inside[1].all(), half[0], inside[2].mean(), half[2]])
        row(curve, d, n, *np.mean(hits, axis=0))


def tables(only="diamonds", n=2000):
    """On real tables: the 95% interval on the mean, over the one that predicts a new value"""
    row("table", "n", "median ratio", "share below 1", "ratio of mean widths")
    for name in only.split(","):
        x, y, z, _ = split(name, 0, most=n)
        c = bk.conditional(x, y)
        ours = np.ptp(bk.conditional_posterior(c).interval(z), axis=0)
        predictive = np.ptp(c.quantile(z, [0.025, 0.975]), axis=0)
        ratios = ours / predictive
        row(name, len(y), np.median(ratios), np.mean(ratios < 1), ours.mean() / predictive.mean())


if __name__ == "__main__":
    main(coverage, embedding_coverage, tables)
