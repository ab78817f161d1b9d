"""Answers across groups against exact embeddings: python -m benchmarks.pooled_questions <study>."""

import numpy as np
import scipy

import bayeskme as bk
from benchmarks.common import main, row
from models import groups as families

_FAMILIES = (families.identical, *families.RELATED, families.unrelated, families.one_outlying)
_PAIRS = 4  # of each kind, in each data set


def inner_products(truths, lengthscale):
    """The exact inner products of the groups' embeddings, under a Gaussian kernel."""
    shares, means, scales = (np.concatenate(part) for part in zip(*truths, strict=True))
    owners = np.repeat(np.arange(len(truths)), [len(truth.shares) for truth in truths])
    values = [truth.embedding_at(means, lengthscale, scales) for truth in truths]
    return np.array([np.bincount(owners, shares * value) for value in values])


def exact_distance(inner, a, b):
    return max(inner[a, a] + inner[b, b] - 2 * inner[a, b], 0)


def exact_between(inner, sizes):
    """With each group weighted as the pooled posterior documents."""
    weights = sizes / (sizes + np.median(sizes))
    weights /= weights.sum()
    overall = weights @ inner @ weights
    return (weights @ inner.diagonal() - overall) / (1 - overall)


def exact_scores(modes, truths, sizes):
    weights, lengthscale = sizes / (sizes + np.median(sizes)), modes.functions[0].kernel.lengthscale
    first = modes.functions[0]
    scores = np.array([truth.at(first.points, lengthscale) @ first.weights for truth in truths])
    return scores - np.average(scores, weights=weights)


def sample(rng, truths, sizes):
    rows = [truth.sample(rng, size) for truth, size in zip(truths, sizes, strict=True)]
    return np.concatenate(rows), np.repeat(np.arange(len(sizes)), sizes)


def _holds(estimate, truth):
    lower, upper = estimate.interval()
    return (lower - 1e-12 <= truth) & (truth <= upper + 1e-12)


def _tables(pooled, truths):
    """The coverage of all groups' means and medians of the first column."""
    means = np.array([truth.shares @ truth.means[:, 0] for truth in truths])
    below = [
        scipy.special.ndtr((ends[:, None] - truth.means[:, 0]) / truth.scales[:, 0]) @ truth.shares
        for ends, truth in zip(
            np.transpose(pooled.quantile(0.5, 0).interval()), truths, strict=True
        )
    ]
    medians = [low <= 0.5 <= high for low, high in below]
    return _holds(pooled.expect(lambda x: x[:, 0]), means).mean(), np.mean(medians)


def _plain_error(x, by, kernel, a, b, truth):
    """Of the unbiased MMD² of the two groups' own rows, or 0 where that is negative."""
    return max(bk.mmd_squared(x[by == a], x[by == b], kernel=kernel), 0) - truth


def groups(repeats=40, seed=0):
    """10 to 200 groups of 1 to 50 rows in 1 to 10 columns: the coverage of 95% intervals."""
    row(
        *("Groups", "Distance", "of twins", "to unseen", "Squared error / plain", "Share between"),
        *("Its width", "Score", "Mean", "Median", "Flagged: first", "others", "any other"),
    )
    for index, family in enumerate(_FAMILIES):
        found, errors = [], []
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, index, repeat])
            count, typical = (int(np.exp(rng.uniform(*np.log(r)))) for r in ((10, 200), (2, 25)))
            truths = family(rng, count + 1, rng.choice([1, 2, 5, 10]))
            truths[9], sizes = truths[8], rng.integers(1, 2 * typical + 1, count)
            x, by = sample(rng, truths[:-1], sizes)
            pooled = bk.pooled_posterior(x, by)
            inner = inner_products(truths, pooled.kernel.lengthscale)
            pairs = np.arange(2 * _PAIRS).reshape(-1, 2).tolist()
            gaps = [(pooled.distance(*pair), exact_distance(inner, *pair)) for pair in pairs]
            errors += [
                (gap.estimate - truth, _plain_error(x, by, pooled.kernel, *pair, truth))
                for pair, (gap, truth) in zip(pairs, gaps, strict=True)
                if sizes[pair].min() > 1
            ]
            modes, flagged = pooled.modes(), pooled.unusual().flagged
            scores = exact_scores(modes, truths[:-1], sizes)[:, None]
            others = len(set(flagged) - {0})
            found.append(
                [
                    np.mean([_holds(*gap) for gap in gaps]),
                    _holds(pooled.distance(8, 9), 0),
                    _holds(pooled.distance(1, pooled.predict()), exact_distance(inner, 1, -1)),
                    _holds(pooled.between, exact_between(inner[:-1, :-1], sizes)),
                    np.ptp(pooled.between.interval()),
                    _holds(modes, scores)[:, 0].mean(),
                    *_tables(pooled, truths[:-1]),
                    *(0 in flagged, others / (count - 1), others > 0),
                ]
            )
        means, squares = np.mean(found, axis=0), np.square(errors).sum(axis=0)
        row(family.__name__, *means[:3], squares[0] / squares[1], *means[3:])


def drift(repeats=40, seed=0):
    """100 times with a smooth drift: the coverage of 95% intervals."""
    row(
        *(
            "Rows at each time",
            "Distance: neighbours",
            "20 apart",
            "to a forecast",
            "Share between",
        ),
        *("Score", "Mean", "Median", "Flagged"),
    )
    for size in (1, 10):
        found, sizes = [], np.full(100, size)
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, size, repeat])
            truths = families.drift(rng, 110, rng.choice([1, 2, 5, 10]))
            x, by = sample(rng, truths[:100], sizes)
            pooled = bk.pooled_posterior(x, by, inputs=by)
            inner, modes = inner_products(truths, pooled.kernel.lengthscale), pooled.modes()
            starts, ahead = rng.integers(80, size=_PAIRS).tolist(), rng.integers(100, 110)
            gaps = [
                np.mean(
                    [
                        _holds(pooled.distance(t, t + k), exact_distance(inner, t, t + k))
                        for t in starts
                    ]
                )
                for k in (1, 20)
            ]
            forecast = pooled.distance(99, pooled.predict(ahead))
            found.append(
                [
                    *gaps,
                    _holds(forecast, exact_distance(inner, 99, ahead)),
                    _holds(pooled.between, exact_between(inner[:100, :100], sizes)),
                    _holds(modes, exact_scores(modes, truths[:100], sizes)[:, None])[:, 0].mean(),
                    *_tables(pooled, truths[:100]),
                    len(pooled.unusual().flagged) / 100,
                ]
            )
        row(size, *np.mean(found, axis=0))


def nested(repeats=40, seed=0):
    """12 sites of 5 donors of 8 rows: coverage, and the mean shares beside the exact ones."""
    row(
        "Deviation of sites, donors",
        "Distance: donors",
        "sites",
        "Share between",
        "Sites",
        "Donors",
    )
    for index, (wide, narrow) in enumerate([(0.6, 0.0), (0.0, 0.6), (0.6, 0.4)]):
        found, sizes = [], np.full(60, 8)
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, index, repeat])
            centres = rng.normal(0, wide, (12, 2))
            donors = [*map(families.Mixture.normal, rng.normal(centres.repeat(5, 0), narrow))]
            sites = [families.Mixture.normal(centre, np.hypot(1, narrow)) for centre in centres]
            x, by = sample(rng, donors, sizes)
            pooled = bk.pooled_posterior(x, np.column_stack(np.divmod(by, 5)))
            inner, outer = (inner_products(t, pooled.kernel.lengthscale) for t in (donors, sites))
            whole = exact_between(inner, sizes)
            of_sites = (outer.diagonal().mean() - outer.mean()) / (1 - inner.mean())
            found.append(
                [
                    _holds(pooled.distance((0, 0), (0, 1)), exact_distance(inner, 0, 1)),
                    _holds(pooled.distance(1, 2), exact_distance(outer, 1, 2)),
                    _holds(pooled.between, whole),
                    *[*pooled.variation().shares.values()][:2],
                    *(of_sites, whole - of_sites),
                ]
            )
        means = np.mean(found, axis=0)
        shares = (f"{means[at]:.3f} for {abs(means[at + 2]):.3f}" for at in (3, 4))
        row(f"{wide}, {narrow}", *means[:3], *shares)


if __name__ == "__main__":
    main(groups, drift, nested)
