"""Pooled posteriors against exact embeddings: python -m benchmarks.pooling <study> [seed=N]."""

import numpy as np
import scipy

import bayeskme as bk
from benchmarks.common import main, row
from models import groups as families

_SCORED = 8  # groups of each data set
_FAMILIES = (families.identical, *families.RELATED, families.unrelated, families.one_outlying)


def _design(rng, family):
    """10 to 200 groups of 1 to 50 rows in 1 to 10 columns, and two more that are unseen."""
    count, typical = (int(np.exp(rng.uniform(*np.log(r)))) for r in ((10, 200), (2, 25)))
    truths = family(rng, count + 2, rng.choice([1, 2, 5, 10]))
    return truths, _sample(rng, truths[:-2], rng.integers(1, 2 * typical + 1, count))


def _sample(rng, truths, sizes):
    rows = [truth.sample(rng, size) for truth, size in zip(truths, sizes, strict=True)]
    return np.concatenate(rows), np.repeat(np.arange(len(sizes)), sizes)


class _Scorer:
    """Squared distances from weights on the rows to exact embeddings."""

    def __init__(self, kernel, x):
        self.x, self.lengthscale = x, kernel.lengthscale
        self.embed = lambda weights: bk.embed(x, kernel=kernel, weights=np.array(weights))

    def risks(self, weights, truths):
        cross = np.array([truth.at(self.x, self.lengthscale) for truth in truths])
        norms = np.array([truth.squared_norm(self.lengthscale) for truth in truths])
        return ((self.embed(weights)(self.x) - 2 * cross) * weights).sum(axis=1) + norms

    def coverage(self, rng, post, truth, near=None):
        """Of intervals and a band, at the group's rows and others'; of a mean and a median."""
        z = np.concatenate([(near or truth).sample(rng, 10), rng.choice(self.x, 10)])
        exact, first = truth.at(z, self.lengthscale), truth.means[:, 0]
        inside = [
            (low <= exact) & (exact <= high) for low, high in (post.interval(z), post.band(z))
        ]
        low, high = post.expect(lambda rows: rows[:, 0]).interval()
        ends = np.array(post.quantile(0.5, 0).interval())[:, None]
        below = scipy.special.ndtr((ends - first) / truth.scales[:, 0]) @ truth.shares
        mean = truth.shares @ first
        return inside[0].mean(), inside[1].all(), low <= mean <= high, below[0] <= 0.5 <= below[1]


def groups(repeats=40, seed=0):
    """Mean risk over the plain means' and over shrinkage's, and the coverage of 95% bounds."""
    row("Groups", "Risk / plain", "Risk / shrink", "Interval, band, mean, median", "Unseen")
    for index, family in enumerate(_FAMILIES):
        risks, seen, unseen = [], [], []
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, index, repeat])
            truths, (x, by) = _design(rng, family)
            pooled = bk.pooled_posterior(x, by)
            scored, scorer = (
                range(1 if family is families.one_outlying else _SCORED),
                _Scorer(pooled.kernel, x),
            )
            posts, plain = (
                [pooled[g] for g in scored],
                [(by == g) / (by == g).sum() for g in scored],
            )
            shrunk = [_shrunk(x, own, pooled.kernel) for own in plain]
            weights = [post.embedding.weights for post in posts] + plain + shrunk
            risks.append(
                scorer.risks(weights, truths[: len(posts)] * 3).reshape(3, -1).mean(axis=1)
            )
            seen += [scorer.coverage(rng, *pair) for pair in zip(posts[:3], truths, strict=False)]
            unseen.append(scorer.coverage(rng, pooled.predict(), truths[-1], truths[-2]))
        ours, plain, shrunk = np.transpose(risks)
        ratios = (ours / plain).mean(), (ours / shrunk).mean()
        if family is families.one_outlying:  # one group's ratio is too noisy to average
            ratios = ours.sum() / plain.sum(), ours.sum() / shrunk.sum()
        row(
            family.__name__, *ratios, *(np.mean(found, axis=0).round(3) for found in (seen, unseen))
        )


def _shrunk(x, own, kernel):
    """The weights of `shrink(target=pooled)` on all rows. A lone row gets the pooled mean."""
    if (own > 0).sum() < 2:
        return np.full(len(x), 1 / len(x))
    fit = bk.shrink(x[own > 0], kernel=kernel, target=bk.embed(x, kernel=kernel))
    return (1 - fit.amount) * own + fit.amount / len(x)


def drift(repeats=20, seed=0):
    """100 times of 10 rows, against the moving window that is best in hindsight."""
    row(
        "Columns",
        "Risk / best window",
        "Interval, band, mean, median",
        "Forecasts of 1 to 20 steps",
    )
    times, scored = np.arange(100), np.arange(2, 100, 5)
    for d in (1, 2, 5, 10):
        ratios, seen, ahead = [], [], []
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, d, repeat])
            truths = families.drift(rng, 120, d)
            x, by = _sample(rng, truths[:100], np.full(100, 10))
            pooled = bk.pooled_posterior(x, by, inputs=by)
            scorer, posts = _Scorer(pooled.kernel, x), [pooled[t] for t in scored]
            windows = [abs(by - t) <= reach for reach in times[1:25] for t in scored]
            weights = [p.embedding.weights for p in posts] + [w / w.sum() for w in windows]
            risks = (
                scorer.risks(weights, [truths[t] for t in scored] * 25).reshape(25, -1).mean(axis=1)
            )
            ratios.append(risks[0] / risks[1:].min())
            seen += [scorer.coverage(rng, posts[i], truths[scored[i]]) for i in (0, 7, 13)]
            ahead += [scorer.coverage(rng, pooled.predict(t), truths[t]) for t in (100, 105, 119)]
        row(d, np.mean(ratios), *(np.mean(found, axis=0).round(3) for found in (seen, ahead)))


if __name__ == "__main__":
    main(groups, drift)
