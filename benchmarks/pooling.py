"""Pooled posteriors against exact embeddings: python -m benchmarks.pooling <study> [seed=N]."""

import time
from collections import defaultdict

import numpy as np
import scipy

import bayeskme as bk
from benchmarks.common import in_fresh_process, main, row
from models import groups as families

_SCORED = 8  # groups of each data set
_FAMILIES = (
    families.identical,
    *families.RELATED,
    families.unrelated,
    families.one_outlying,
    families.skewed,
)
_COLUMNS = (1, 2, 5, 10)
_RATES = "Interval, band, mean, median; width"


def _design(rng, family):
    """10 to 200 groups of 1 to 50 rows in 1 to 10 columns, and two more that are unseen."""
    count, typical = (int(np.exp(rng.uniform(*np.log(r)))) for r in ((10, 200), (2, 25)))
    truths = family(rng, count + 2, rng.choice(_COLUMNS))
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
        """A row for each method, whose weights for all the truths come one after another."""
        cross = np.array([truth.at(self.x, self.lengthscale) for truth in truths])
        norms = np.array([truth.squared_norm(self.lengthscale) for truth in truths])
        shape = (-1, *cross.shape)
        own = self.embed(weights)(self.x).reshape(shape)
        return ((own - 2 * cross) * np.reshape(weights, shape)).sum(axis=2) + norms

    def coverage(self, rng, post, truth, near=None):
        """Of intervals and a band, at the group's rows and others'; of a mean and a median."""
        z = np.concatenate([(near or truth).sample(rng, 10), rng.choice(self.x, 10)])
        exact, first = truth.at(z, self.lengthscale), truth.means[:, 0]
        bounds = post.interval(z), post.band(z)
        inside = [(low <= exact) & (exact <= high) for low, high in bounds]
        squares = np.mean([np.diff(bounds[0], axis=0)[0] ** 2 / 4, (post.mean(z) - exact) ** 2], 1)
        low, high = post.expect(lambda rows: rows[:, 0]).interval()
        ends = np.array(post.quantile(0.5, 0).interval())[:, None]
        below = scipy.special.ndtr((ends - first) / truth.scales[:, 0]) @ truth.shares
        mean = truth.shares @ first
        median = below[0] <= 0.5 <= below[1]
        return inside[0].mean(), inside[1].all(), low <= mean <= high, median, *squares


def _risks(pooled, scorer, names, members, truths):
    """The mean risk of the pooled posterior, of plain means and of shrinkage, for some groups."""
    plain = [own / own.sum() for own in members]
    shrunk = [_shrunk(scorer.x, own, pooled.kernel) for own in plain]
    weights = [pooled[name].embedding.weights for name in names] + plain + shrunk
    return scorer.risks(weights, truths[: len(plain)]).mean(axis=1)


def _shrunk(x, own, kernel):
    """The weights of `shrink(target=pooled)` on all rows. A lone row gets the pooled mean."""
    if (own > 0).sum() < 2:
        return np.full(len(x), 1 / len(x))
    fit = bk.shrink(x[own > 0], kernel=kernel, target=bk.embed(x, kernel=kernel))
    return (1 - fit.amount) * own + fit.amount / len(x)


def _ratios(risks):
    ours, plain, shrunk = np.transpose(risks)
    return (ours / plain).mean(), (ours / shrunk).mean()


def _rates(found):
    """The four coverages, then the intervals' half-width over 1.96 root mean squared errors."""
    *rates, halves, errors = np.mean(found, axis=0)
    return ", ".join(f"{rate:.2f}" for rate in rates) + f"; {(halves / errors) ** 0.5 / 1.96:.2f}"


def groups(repeats=40, seed=0, only=None):
    """Mean risk over the plain means' and over shrinkage's, and the coverage of 95% bounds."""
    row("Groups", "Risk / plain", "Risk / shrink", _RATES, "Unseen")
    for index, family in enumerate(_FAMILIES):
        if only not in (None, family.__name__):
            continue
        risks, seen, unseen = [], [], []
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, index, repeat])
            truths, (x, by) = _design(rng, family)
            pooled = bk.pooled_posterior(x, by)
            scored = range(1 if family is families.one_outlying else _SCORED)
            scorer = _Scorer(pooled.kernel, x)
            risks.append(_risks(pooled, scorer, scored, [by == g for g in scored], truths))
            seen += [scorer.coverage(rng, pooled[g], truths[g]) for g in scored[:3]]
            unseen.append(scorer.coverage(rng, pooled.predict(), truths[-1], truths[-2]))
        if family is families.one_outlying:  # one group's ratio is too noisy to average
            risks = [np.sum(risks, axis=0)]
        row(family.__name__, *_ratios(risks), _rates(seen), _rates(unseen))


def nested(repeats=40, seed=0):
    """4 to 20 sites of 2 to 8 donors, each with 1 to 20 rows."""
    risks, found = [], defaultdict(list)
    for repeat in range(repeats):
        rng = np.random.default_rng([seed, repeat])
        count, each = rng.integers(4, 21), rng.integers(2, 9)
        sites = families.sites_and_donors(rng, count + 1, each + 1, rng.choice(_COLUMNS))
        truths = [donor for _, donors in sites[:-1] for donor in donors[:-1]]
        x, by = _sample(rng, truths, rng.integers(1, 21, len(truths)))
        pooled = bk.pooled_posterior(x, np.c_[by // each, by % each])
        scorer, scored = _Scorer(pooled.kernel, x), range(_SCORED)
        names = [divmod(g, each) for g in scored]
        risks.append(_risks(pooled, scorer, names, [by == g for g in scored], truths))
        for site, (centre, donors) in enumerate(sites[:2]):
            found["A donor"].append(scorer.coverage(rng, pooled[site, 0], donors[0]))
            found["A site"].append(scorer.coverage(rng, pooled[site], centre))
            new = pooled.predict(within=site)
            found["A new donor at a known site"].append(scorer.coverage(rng, new, donors[-1]))
        found["A new site's donor"].append(scorer.coverage(rng, pooled.predict(), sites[-1][1][0]))
    row("Donors' risk / plain, and / shrink", *_ratios(risks))
    row("Target", _RATES)
    for target, rates in found.items():
        row(target, _rates(rates))


def surface(repeats=20, seed=0):
    """20 to 100 places with two coordinates, each with 1 to 20 rows."""
    risks, seen, unseen = [], [], []
    for repeat in range(repeats):
        rng = np.random.default_rng([seed, repeat])
        places = rng.uniform(size=(rng.integers(20, 101) + 3, 2))
        truths = families.surface(rng, places, rng.choice(_COLUMNS))
        x, by = _sample(rng, truths[:-3], rng.integers(1, 21, len(places) - 3))
        pooled = bk.pooled_posterior(x, by, inputs=places[by])
        scorer, scored = _Scorer(pooled.kernel, x), range(_SCORED)
        risks.append(_risks(pooled, scorer, scored, [by == g for g in scored], truths))
        seen += [scorer.coverage(rng, pooled[g], truths[g]) for g in range(3)]
        unseen += [scorer.coverage(rng, pooled.predict(places[g]), truths[g]) for g in (-1, -2, -3)]
    row("Risk / plain", "Risk / shrink", _RATES, "New places")
    row(*_ratios(risks), _rates(seen), _rates(unseen))


def drift(repeats=20, seed=0):
    """100 times of 10 rows, against the moving window that is best in hindsight."""
    row("Columns", "Risk / best window", _RATES, "Forecasts of 1 to 20 steps")
    reaches, scored = np.arange(1, 25), np.arange(2, 100, 5)
    for d in _COLUMNS:
        ratios, seen, ahead = [], [], []
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, d, repeat])
            truths = families.drift(rng, 120, d)
            x, by = _sample(rng, truths[:100], np.full(100, 10))
            pooled = bk.pooled_posterior(x, by, inputs=by)
            scorer, posts = _Scorer(pooled.kernel, x), [pooled[t] for t in scored]
            windows = [abs(by - t) <= reach for reach in reaches for t in scored]
            weights = [p.embedding.weights for p in posts] + [w / w.sum() for w in windows]
            risks = scorer.risks(weights, [truths[t] for t in scored]).mean(axis=1)
            ratios.append(risks[0] / risks[1:].min())
            seen += [scorer.coverage(rng, posts[i], truths[scored[i]]) for i in (0, 7, 13)]
            ahead += [scorer.coverage(rng, pooled.predict(t), truths[t]) for t in (100, 105, 119)]
        row(d, np.mean(ratios), _rates(seen), _rates(ahead))


def _cost(count, d, timed, seed):
    """CPU seconds for a fit to groups of 100 rows and one band, after a small warm-up."""
    rng = np.random.default_rng(seed)
    for groups in (20, count):
        by = np.repeat(np.arange(groups), 100)
        shifts = rng.normal(0, 0.3, groups) + timed * np.sin(12 * np.arange(groups) / groups)
        x, start = rng.normal(size=(len(by), d)) + shifts[by, None] / d**0.5, time.process_time()
        bk.pooled_posterior(x, by, inputs=by if timed else None)[0].band(x[:100])
    return time.process_time() - start


def scale(seed=0):
    """10,000 groups and 1,000,000 rows against a tenth of that, with one group's band."""
    row("Columns", "Inputs", "CPU seconds, a tenth", "All", "Ratio", "Peak GB")
    for d, timed in ((1, False), (3, False), (10, False), (3, True)):
        tenth, _ = in_fresh_process(_cost, 1000, d, timed, seed)
        whole, peak = in_fresh_process(_cost, 10_000, d, timed, seed)
        row(d, "time" if timed else "none", tenth, whole, whole / tenth, peak)


if __name__ == "__main__":
    main(groups, nested, surface, drift, scale)
