import numpy as np
import numpyro.distributions as dist
import pytest

import bayeskme as bk
from bayeskme.embeddings.shrinkage import spectral_loss
from bayeskme.kernels import Gaussian
from bayeskme.numerics.inverse import Inverse
from tests.oracles import close, gaussian, normal_embedding

K = Gaussian()


def test_known_values():
    x = [0, 1, 3]
    close(bk.shrink(x, kernel=K, method="b-kmse").weights, [(1 - 0.3327459) / 3] * 3, 1e-7)
    close(bk.shrink(x, kernel=K, method="r-kmse").amount, 0.5987317, 1e-7)
    spectral = bk.shrink(x, kernel=K, method="s-kmse", regularization=0.1)
    close(spectral.weights, [0.2772013, 0.2900887, 0.2613919], 1e-7)
    close(spectral_loss(Inverse.spectral(gaussian(x), 1.0), np.array([0.1])), [1.0410861], 1e-7)


@pytest.mark.parametrize(
    ("method", "target"), [("r-kmse", None), ("s-kmse", None), ("r-kmse", dist.Normal(1.0, 1.0))]
)
def test_the_choice_minimises_brute_force_leave_one_out(rng, method, target):
    x = rng.normal(size=10)
    options = {"kernel": K, "method": method, "target": target}

    def score(regularization):
        fits = [
            bk.shrink(np.delete(x, i), regularization=regularization, **options) for i in range(10)
        ]
        return sum(
            (f - bk.embed([v], kernel=K)).squared_norm() for f, v in zip(fits, x, strict=True)
        )

    best = bk.shrink(x, **options).regularization
    assert score(best) < min(score(best * factor) for factor in (0.1, 0.95, 1.05, 10))


def test_shrinking_to_a_target(rng):
    x, z = rng.normal(size=(2, 10))
    risk = (1 - gaussian(x).mean()) / 9
    amount = risk / (risk + gaussian(x).mean() - 2 * normal_embedding(x).mean() + 3**-0.5)
    shrunk = bk.shrink(x, kernel=K, method="b-kmse", target=dist.Normal())
    close(shrunk(z), (1 - amount) * gaussian(z, x).mean(axis=1) + amount * normal_embedding(z))


def test_the_default_lowers_the_risk(rng):
    truth = bk.embed_distribution(dist.Normal(np.zeros(5)), kernel=K)
    samples = rng.normal(size=(4, 30, 5))
    shrunk, plain = (
        sum((estimate(x, kernel=K) - truth).squared_norm() for x in samples)
        for estimate in (bk.shrink, bk.embed)
    )
    assert shrunk < plain / 2


def test_the_default_beats_the_spectral_estimator_on_skewed_columns(rng):
    truth, kernel = rng.exponential(size=(1500, 5)), Gaussian(0.6)
    reference, samples = bk.embed(truth, kernel=kernel), rng.exponential(size=(3, 40, 5))
    default, spectral = (
        sum((bk.shrink(x, kernel=kernel, method=m) - reference).squared_norm() for x in samples)
        for m in ("auto", "s-kmse")
    )
    assert default < 0.7 * spectral


def test_on_many_rows_the_default_only_scales_the_mean(rng):
    x = rng.normal(size=(1100, 20))
    default, scalar = (bk.shrink(x, kernel=K, method=m) for m in ("auto", "r-kmse"))
    assert len(default.points) == 1100
    close(default.amount, scalar.amount, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "`method` must be one of"),
        ({"regularization": 0.1}, "regularization"),
        ({"target": [0, 1]}, "`target` must be"),
        ({"method": "s-kmse", "target": dist.Normal()}, "`target` does not apply"),
        ({"kernel": "rbf"}, "`kernel` must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bk.shrink([0, 1, 3], **options)


def test_the_default_does_not_shrink_expectations():
    years = 2020 + np.random.default_rng(0).poisson(2, (20, 10))
    shrunk = bk.shrink(years, kernel=bk.kernels.default_kernel(years, scale=0.5))
    assert shrunk.weights.sum() < 0.99
    close(shrunk.expect(lambda rows: rows), years.mean(axis=0))
    close(shrunk.expect(lambda rows: rows[:, 0] == 2020), np.mean(years[:, 0] == 2020))
