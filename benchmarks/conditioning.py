"""Speed and accuracy of `conditional`, beside scikit-learn."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV

import bayeskme as bk
from benchmarks.common import best_time, in_fresh_process, main, row, timed
from benchmarks.tables import TABLES, split

CURVES = {
    "smooth": lambda x: np.sin(x[:, 0]) + 0.5 * x[:, 1 % x.shape[1]] * x[:, -1],
    "wiggly": lambda x: np.sin(3 * x.sum(axis=1) / x.shape[1] ** 0.5),
    "kinked": lambda x: np.abs(x[:, 0]) + np.tanh(3 * x[:, -1]),
}


def _data(n, d, curve="smooth", seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.standard_normal((n, d)), rng.standard_normal((1000, d))
    return x, CURVES[curve](x) + 0.3 * rng.standard_normal(n), z


def _predict(x, y, z, lengthscale=None, regularization=None):
    kernel = lengthscale and bk.kernels.Gaussian(lengthscale)
    return bk.conditional(x, y, kernel_x=kernel, regularization=regularization).mean(z)


def _peer(x, y, z, lengthscale, regularization):
    model = KernelRidge(alpha=len(x) * regularization, kernel="rbf", gamma=0.5 / lengthscale**2)
    return model.fit(x, y - y.mean()).predict(z) + y.mean()


def fit_and_predict():
    """10,000 rows and 1,000 queries on one given model, in seconds"""
    row("d", "lengthscale", "λ", "first call", "warm", "KernelRidge", "speed-up", "largest gap")
    for d, *model in ((3, 2.2, 1e-4), (3, 1.0, 1e-3), (50, 10.0, 1e-4)):
        data = _data(10_000, d)
        first, ours = timed(partial(_predict, *data, *model))
        warm = best_time(partial(_predict, *data, *model), 2, warm_up=False)
        peer, theirs = timed(partial(_peer, *data, *model))
        row(d, *model, first, warm, peer, peer / warm, np.abs(ours - theirs).max())


def tuning():
    """2,000 rows against a 5 by 5 grid search: seconds, and squared error to the true curve"""
    row("curve", "d", "ours", "GridSearchCV", "speed-up", "our error", "its error")
    grid = {"alpha": np.logspace(-3, 1, 5), "gamma": np.logspace(-2, 0, 5)}
    for curve, d in (("smooth", 3), ("wiggly", 3), ("kinked", 10)):
        x, y, z = _data(2000, d, curve)
        ours = best_time(partial(_predict, x, y, z), 1)
        peer, search = timed(partial(GridSearchCV(KernelRidge(kernel="rbf"), grid).fit, x, y))
        errors = (
            np.mean((p - CURVES[curve](z)) ** 2) for p in (_predict(x, y, z), search.predict(z))
        )
        row(curve, d, ours, peer, peer / ours, *errors)


def _large(n, *model):
    x, y, z = _data(n, 3)
    _predict(x[:30_000], y[:30_000], z, 2.2, 1e-4)
    seconds, predictions = timed(partial(_predict, x, y, z, *model))
    return seconds, np.mean((predictions - CURVES["smooth"](z)) ** 2)


def scaling():
    """Fit and predict in three columns: seconds, squared error and peak GB"""
    for name, model in (("tuned", ()), ("given", (2.2, 1e-4))):
        (small, _), ((large, error), memory) = (
            in_fresh_process(_large, n, *model) for n in (10**5, 10**6)
        )
        row(name, "100,000", small[0], "1,000,000", large, "ratio", large / small[0], error, memory)


def _boosted_quantiles(x, y, z, levels):
    columns = pd.get_dummies(pd.concat([x, z])).to_numpy(float)
    model = partial(HistGradientBoostingRegressor, "quantile", early_stopping=True, random_state=0)
    fits = (model(quantile=level).fit(columns[: len(x)], y) for level in levels)
    return np.array([fit.predict(columns[len(x) :]) for fit in fits])


def quantiles(repeats=3, seed=0):
    """Held-out pinball loss at five levels, and coverage of 90% intervals, beside boosted trees"""
    warnings.simplefilter("ignore", bk.ExtrapolationWarning)
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    row("table", "rows", "our loss", "our coverage", "trees' loss", "trees' coverage")
    for name in TABLES:
        found = []
        for repeat in range(repeats):
            x, y, z, truth = split(name, [seed, repeat])
            for q in bk.conditional(x, y).quantile(z, levels), _boosted_quantiles(x, y, z, levels):
                loss = ((truth - q) * (levels[:, None] - (truth < q))).mean()
                found.append([loss, ((q[0] <= truth) & (truth <= q[-1])).mean()])
        row(name, len(x), *np.reshape(found, (repeats, 4)).mean(axis=0))


if __name__ == "__main__":
    main(fit_and_predict, tuning, scaling, quantiles)
