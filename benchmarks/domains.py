"""Domain generalisation and causal direction: python -m benchmarks.domains STUDY [data=DIR]"""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline

from bayeskme.learning import (
    DICA,
    CauseEffectClassifier,
    DomainRegressor,
    distributional_variance,
    generate_causal_pairs,
)
from benchmarks.common import main, row
from models.domains import MECHANISMS, batch_effects, cause_effect_pairs, shifted_sites


def _rmse(predicted, y):
    return float(np.sqrt(np.mean((predicted - y) ** 2)))


def _read(data, name):
    if data is None:
        raise SystemExit(f"Pass data=DIR, a folder that holds {name}.csv.gz.")
    return pd.read_csv(Path(data) / f"{name}.csv.gz")


def sites(repeats=5):
    """RMSE at 20 new sites, each with its own offset; the noise alone gives 0.2"""
    errors = []
    for seed in range(repeats):
        rng = np.random.default_rng(100 + seed)
        train, (x, y) = shifted_sites(rng), shifted_sites(rng)
        models = DomainRegressor(-1), DomainRegressor(-1, domain_width=np.inf)
        errors.append([_rmse(model.fit(*train).predict(x), y) for model in models])
    row("product kernel", "pooled")
    row(*np.mean(errors, axis=0))


def components(repeats=5):
    """Two components on new batches: their distributional variance, and a linear fit's RMSE"""
    row("supervised", "invariance", "distributional variance", "RMSE")
    for supervised in (False, True):
        for invariance in (0, 1, None):
            results = []
            for seed in range(repeats):
                rng = np.random.default_rng(100 + seed)
                train, (x, y) = batch_effects(rng), batch_effects(rng)
                dica = DICA(-1, supervised=supervised, invariance=invariance, num_components=2)
                model = make_pipeline(dica, RidgeCV()).fit(*train)
                spread = distributional_variance(dica.transform(x), x[:, -1])
                results.append([spread, _rmse(model.predict(x), y)])
            row(supervised, invariance, *np.mean(results, axis=0))


def parkinsons(data=None, folds=6):
    """RMSE on held-out subjects from the 16 voice measures, tuned inside the training folds"""
    table = _read(data, "parkinsons_telemonitoring")
    x = table.drop(columns=["age", "sex", "test_time", "motor_updrs", "total_updrs"])
    subject = np.unique(table["subject"], return_inverse=True)[1]
    fold = np.random.default_rng(0).permutation(subject.max() + 1)[subject] % folds
    row("score", "product", "pooled, same kernel", "pooled, tuned", "mean", "MSE gain ± se")
    for name in ("motor_updrs", "total_updrs"):
        y, predicted = table[name].to_numpy(), np.empty((4, len(table)))
        for test in fold == np.arange(folds)[:, None]:
            train = x[~test], y[~test]
            product = DomainRegressor("subject").fit(*train)
            pooled = [
                DomainRegressor("subject", kernel=kernel, domain_width=np.inf).fit(*train)
                for kernel in (product.kernel_, None)
            ]
            predicted[:3, test] = [model.predict(x[test]) for model in (product, *pooled)]
            predicted[3, test] = y[~test].mean()
        squared = (predicted - y) ** 2
        gain = np.bincount(subject, squared[1] - squared[0]) / np.bincount(subject)
        spread = f"{gain.mean():.1f} ± {gain.std(ddof=1) / len(gain) ** 0.5:.1f}"
        row(name, *(f"{_rmse(p, y):.2f}" for p in predicted), spread)


def directions(num_pairs=200):
    """Accuracy on generated pairs, and CPU seconds to train"""
    start = time.process_time()
    model = CauseEffectClassifier().fit()
    row("CPU seconds", time.process_time() - start)
    row("its own generator", np.mean(model.predict(generate_causal_pairs(1000, key=1234)) == 1))
    rng = np.random.default_rng(100)
    for name in MECHANISMS:
        row(name, model.score(*cause_effect_pairs(rng, name, num_pairs)))
    normal = rng.normal(size=(2, num_pairs, 500)).cumsum(axis=0).transpose(1, 2, 0)
    sizes = np.abs(model.decision_function(normal))
    row("no direction: median and 95th percentile of the size", *np.quantile(sizes, [0.5, 0.95]))


def tuebingen(data=None):
    """The default classifier on the randomly flipped Tübingen pairs"""
    points, meta = _read(data, "tuebingen_pairs"), _read(data, "tuebingen_meta")
    rng, weight = np.random.default_rng(0), meta["weight"].to_numpy()
    flips = rng.choice([-1, 1], len(meta))
    pairs = [
        points.loc[points["pair"] == number, ["x", "y"]].to_numpy()[:, ::flip]
        for number, flip in zip(meta["pair"], flips, strict=True)
    ]
    truth = np.where(meta["direction"] == "x->y", 1, -1) * flips
    scores = CauseEffectClassifier().fit().decision_function(pairs)
    right, sure = np.sign(scores) == truth, np.abs(scores) >= np.median(np.abs(scores))
    accuracy = np.average(right, weights=weight)
    error = np.linalg.norm(weight * (right - accuracy)) / weight.sum()
    row("pairs", "weighted accuracy", "standard error", "unweighted", "weighted, surer half")
    row(len(pairs), accuracy, error, right.mean(), np.average(right[sure], weights=weight[sure]))


if __name__ == "__main__":
    main(sites, components, parkinsons, directions, tuebingen)
