"""Learning on bags. `python -m benchmarks.bags musk data=DIR` needs DIR/musk1.csv.gz."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.svm import OneClassSVM

import bayeskme as bk
from benchmarks.common import main, row, timed
from models.bags import SIZES, gamma_bags, mixture_groups, shifted_bags


def musk(data=None, repeats=10):
    """MUSK1 accuracy by repeated 10-fold cross-validation, tuned inside each training fold."""
    if data is None:
        print("Skipped: give data=DIR.")
        return
    frame = pd.read_csv(Path(data) / "musk1.csv.gz").drop(columns="conformation")
    bags, y = bk.learning.split_bags(frame, "molecule", label="musk")
    folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=repeats, random_state=0)
    model = bk.learning.SupportMeasureClassifier()
    scores = cross_val_score(model, [bag.to_numpy() for bag in bags], y, cv=folds)
    by_repeat = scores.reshape(repeats, 10).mean(axis=1)
    row("accuracy", "worst repeat", "best repeat")
    row(f"{by_repeat.mean():.4f}", by_repeat.min(), by_repeat.max())


def anomalies(repeats=10):
    """AUC and false alarms on new groups, after training on 100 of which 5 are anomalous."""
    results = []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        train, _ = mixture_groups(rng, rng.integers(50, 150, 100), 5)
        test, odd = mixture_groups(rng, rng.integers(50, 150, 100), 20)
        model = bk.learning.OneClassSupportMeasure().fit(train)
        scores = model.decision_function(test)
        pointwise = OneClassSVM(nu=0.1).fit(rng.permutation(np.concatenate(train))[:2000])
        averaged = np.array([pointwise.score_samples(bag).mean() for bag in test])
        aucs = [roc_auc_score(odd, -s) for s in (scores, averaged)]
        results.append([*aucs, (scores[~odd] < 0).mean(), (scores[odd] < 0).mean()])
    row("", "AUC", "pointwise AUC", "false alarms", "anomalies flagged")
    row("mean", *np.mean(results, axis=0))
    row("least", *np.min(results, axis=0))


def coverage(repeats=4):
    """Coverage of 90% intervals, and mean log score, after training on 300 bags of mixed sizes."""
    _by_size(((gamma_bags, 1), (gamma_bags, 5), (shifted_bags, 2)), SIZES, 60, repeats)


def few(repeats=10):
    """The same after training on 60 small bags, which say little about how bags differ."""
    _by_size(((gamma_bags, 5), (shifted_bags, 10)), (2, 4, 8, 12, 20), 12, repeats)


def _by_size(designs, sizes, copies, repeats):
    row("bags", "model", *sizes, "RMSE", "log score")
    for make, width in designs:
        results = {True: [], False: []}
        for seed in range(repeats):
            rng = np.random.default_rng(seed)
            train = make(rng, np.tile(sizes, copies), width)
            test, y = make(rng, np.tile(sizes, 200), width)
            for uncertain, found in results.items():
                model = bk.learning.BayesianDistributionRegressor(uncertain_bags=uncertain)
                mean, std = model.fit(*train).predict(test, return_std=True)
                lower, upper = model.predict_interval(test, 0.9)
                hits = ((lower < y) & (y < upper)).reshape(-1, len(sizes)).mean(axis=0)
                error = np.mean((y - mean) ** 2) ** 0.5
                found.append([*hits, error, norm.logpdf(y, mean, std).mean()])
        for uncertain, found in results.items():
            model = "posterior" if uncertain else "plain means"
            row(f"{make.__name__}, d = {width}", model, *np.mean(found, axis=0))


def speed(count=1000, pairs=4000):
    """The Gram matrix of bags of 50 to 150 points in 10 columns, first calls included."""
    rng = np.random.default_rng(0)
    bags, _ = shifted_bags(rng, rng.integers(50, 151, count), 10)
    kernel, chosen = bk.kernels.Gaussian(6.0), rng.integers(count, size=(pairs, 2))
    chosen = chosen[chosen[:, 0] != chosen[:, 1]]
    seconds, values = timed(
        lambda: [rbf_kernel(bags[i], bags[j], gamma=1 / 72).mean() for i, j in chosen]
    )
    loop = seconds / len(chosen) * count * (count + 1) / 2
    row("method", "seconds", "speed-up", "largest relative error")
    row("rbf_kernel over the upper triangle, scaled up", loop, 1, 0)
    bag_gram = bk.learning.bag_gram
    seconds, exact = timed(lambda: bag_gram(bags, kernel=kernel))
    row("exact", seconds, loop / seconds, abs(exact[*chosen.T] / values - 1).max())
    for size in (256, 512):
        seconds, near = timed(lambda size=size: bag_gram(bags, kernel=kernel, num_features=size))
        error = np.linalg.norm(near - exact) / np.linalg.norm(exact)
        worst = f"{abs(near / exact - 1).max():.2g} (Frobenius {error:.2g})"
        row(f"{size} features", seconds, loop / seconds, worst)


if __name__ == "__main__":
    main(musk, anomalies, coverage, few, speed)
