"""Copies of rows, and clusters, count as units in the shared tuning."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import bayeskme as bk
from bayeskme.kernels import Gaussian
from bayeskme.numerics.inputs import Schema
from bayeskme.regression import tuning
from bayeskme.regression.smoother import LowRankSmoother, fit_smoother
from tests.oracles import close

pytestmark = pytest.mark.filterwarnings("ignore::bayeskme.ExtrapolationWarning")
GRID = np.linspace(-1.5, 1.5, 30)


@pytest.mark.parametrize(("n", "size"), [(60, 4), (900, 7), (900, 150)])
def test_leaving_a_unit_out_matches_refitting(rng, n, size):
    x, y = rng.normal(size=(2, n, 1))
    units, shares = rng.integers(n // size, size=n), rng.dirichlet(np.full(n, 3.0))
    smoother = fit_smoother(Gaussian(1.0), x, np.float64(0.01), shares, units=units)
    assert isinstance(smoother, LowRankSmoother) == (n > 700)
    residuals = smoother.residuals(y)
    for held in (units == 0, units == 1):
        total = shares[~held].sum()
        rest = fit_smoother(Gaussian(1.0), x[~held], 0.01 / total, shares[~held] / total)
        close(residuals[held], y[held] - rest.predict(y[~held], x[held]), 0.005)


def test_the_gradient_of_the_evidence_with_random_effects(rng):
    x, y = rng.normal(size=(2, 30, 2))
    problem = tuning.Problem.of(x, Schema.numeric(2), y, units=np.arange(30) % 7)
    evidence, at = tuning._Evidence(problem, Gaussian(), np.ones(2)), rng.normal(size=4) / 2
    close(evidence(at)[1], optimize.approx_fprime(at, lambda v: evidence(v)[0], 1e-6), 1e-4)


@pytest.mark.parametrize("settings", [{}, {"kernel_x": Gaussian(0.3)}])
def test_repeated_rows_give_the_fit_of_the_distinct_rows(rng, settings):
    x = rng.normal(size=120)
    y = np.sin(2 * x) + 0.5 * rng.normal(size=120)
    for rows in (rng.integers(120, size=120), np.repeat(np.arange(120), 3), np.r_[:120, :12]):
        c, plain = (bk.conditional(x[r], y[r], **settings) for r in (rows, np.unique(rows)))
        close(c.mean(GRID), plain.mean(GRID), 1e-4)
        assert plain.groups is None
        assert np.array_equal(c.groups[:, None] == c.groups, rows[:, None] == rows)


def test_groups_keep_a_fit_from_following_each_clusters_effect(rng):
    groups = np.repeat(np.arange(30), 8)
    x = rng.uniform(-2, 2, 30)[groups] + 0.01 * rng.normal(size=240)
    y = x + 0.7 * rng.normal(size=30)[groups] + 0.1 * rng.normal(size=240)
    grouped, plain = (bk.conditional(x, y, groups=g).mean(GRID) - GRID for g in (groups, None))
    assert grouped.std() < 0.25 < 0.5 < plain.std()


def test_bad_groups_are_refused():
    x = pd.Series(np.arange(6.0))
    for groups, message in [([1] * 6, "single unit"), ([1, 2], "2 rows"), (x[::-1], "`groups`")]:
        with pytest.raises(ValueError, match=message):
            bk.conditional(x, x, groups=groups)
