import numpy as np
import pytest
from scipy import stats

import bayeskme as bk
from bayeskme.kernels import Gaussian, Linear
from bayeskme.posteriors.bayesimp import convolved
from tests.oracles import close, gaussian

X, Y = np.linspace(-2, 2, 6), np.array([0.0, 1.5, 4.5, 3.0, 7.5, 6.0])
GIVEN = {"kernel_x": Gaussian(1.0), "kernel_y": Gaussian(1.0), "regularization": 0.05}


def conditioned(prior, x_new, y_new):
    """Dense conditioning of μ on the grid x_new by y_new, given all n² values l(y_i, y_j)."""
    seen = np.kron(gaussian(X) + 0.3 * np.eye(6), prior.gram(Y))
    cross = np.kron(gaussian(x_new, X), prior.gram(y_new, Y))
    gain = np.linalg.solve(seen, cross.T).T
    return gain @ gaussian(Y).ravel(), np.kron(gaussian(x_new), prior.gram(y_new)) - gain @ cross.T


def test_embedding_posterior_is_gaussian_conditioning():
    post = bk.conditional_embedding_posterior(bk.conditional(X, Y, **GIVEN), 0.3, model="bayesimp")
    z = np.linspace(-1, 9, 7)
    mean, covariance = conditioned(convolved(Gaussian(1.0), Y[:, None]), [0.3], z)
    close(post.mean(z), mean, 1e-7)
    close(post.covariance(z), covariance, 1e-7)
    close(post.variance(z), covariance.diagonal(), 1e-7)


def test_two_stage_posterior_has_the_three_terms():
    y, outcome, z = np.array([0.7, 2.2, 3.8, 5.3, 6.8]), np.array([1, 3, 3.5, 2, 0]), [-1.0, 0.4]
    post = bk.bayes_imp(bk.conditional(X, Y, **GIVEN), y, outcome).published
    pooled, centred = np.concatenate([Y, y]), outcome - outcome.mean()
    prior = convolved(Gaussian(1.0), pooled[:, None])
    amplitude, ratio = post.amplitude, post.noise / post.amplitude
    gain = prior.gram(pooled, y) @ np.linalg.inv(prior.gram(y) + ratio * np.eye(5))
    inverse = np.linalg.inv(gaussian(pooled))
    f = inverse @ gain @ centred
    s_f = amplitude * inverse @ (prior.gram(pooled) - gain @ prior.gram(y, pooled)) @ inverse
    mu, s_mu = conditioned(prior, z, pooled)
    mu, s_mu = mu.reshape(2, 11), s_mu.reshape(2, 11, 2, 11)
    covariance = mu @ s_f @ mu.T + np.einsum("aibj,ij->ab", s_mu, np.outer(f, f) + s_f)
    close(post.mean(z), outcome.mean() + mu @ f, 1e-6)
    close(post.covariance(z), covariance, 1e-6)
    close(post.variance(z), covariance.diagonal(), 1e-6)


def test_tuned_model_finds_the_curve_in_any_units(rng):
    x, y, z = rng.uniform(-2, 2, 150), rng.uniform(-3, 3, 100), np.linspace(-1.5, 1.5, 9)
    first, outcome = x + 0.4 * rng.normal(size=150), np.sin(y) + 0.1 * rng.normal(size=100)
    post = bk.bayes_imp(bk.conditional(x, first), y, outcome)
    close(post.mean(z), np.sin(z) * np.exp(-0.08), 0.15)
    assert post.variance([6.0]) > 5 * post.variance([0.0])
    other = bk.bayes_imp(bk.conditional(100 * x, first / 50 + 3), y / 50 + 3, 10 * outcome + 7)
    close(other.mean(100 * z), 10 * post.mean(z) + 7, 0.02)


def test_two_huge_values_do_not_swamp_the_rest(rng):
    x, other = rng.uniform(0, 10, (2, 60))
    y = np.append(rng.normal(x[:-2]), [1e9, 1e9 + 1])
    post = bk.bayes_imp(bk.conditional(x, y), other, rng.normal(other / 10, 0.1))
    close(np.array(post.interval([3, 7])), np.array([[0.3, 0.7]] * 2), 0.25)


def test_refusals():
    with pytest.raises(ValueError, match="limited to 5,000 rows"):
        bk.bayes_imp(bk.conditional(X, Y), np.arange(5001), np.arange(5001))
    with pytest.raises(TypeError, match="Gaussian `kernel_y`"):
        bk.bayes_imp(bk.conditional(X, Y, kernel_y=Linear()), Y, X)
    with pytest.raises(ValueError, match="`outcome` has 2 rows"):
        bk.bayes_imp(bk.conditional(X, Y), Y, X[:2])


def test_chosen_settings_maximise_the_evidence_and_can_be_given_back(rng):
    x, y, z = rng.uniform(-2, 2, 60), rng.uniform(-3, 3, 40), np.linspace(-1.5, 1.5, 4)
    first, outcome = x + 0.4 * rng.normal(size=60), np.sin(y) + 0.1 * rng.normal(size=40)
    post = bk.bayes_imp(bk.conditional(x, first), y, outcome)
    gram = convolved(post.kernel_y, np.append(first, y)[:, None]).gram(y)

    def evidence(a, b):
        covariance = a * post.amplitude * gram + b * post.noise * np.eye(40)
        return stats.multivariate_normal(cov=covariance).logpdf(outcome - outcome.mean())

    assert all(evidence(1, 1) > evidence(*f) for f in [(1.1, 1), (0.9, 1), (1, 1.1), (1, 0.9)])
    names = "kernel_x", "kernel_y", "regularization"
    c = bk.conditional(x, first, **{name: getattr(post, name) for name in names})
    both = {"amplitude": post.amplitude, "noise": post.noise}
    close(bk.bayes_imp(c, y, outcome, **both).interval(z), post.published.interval(z))
    for name, value in both.items():
        found = bk.bayes_imp(c, y, outcome, **{name: value}).published
        close(found.interval(z), post.published.interval(z), 1e-2)
    with pytest.raises(ValueError, match="`noise` must be one number"):
        bk.bayes_imp(c, y, outcome, noise=[1, 2])


def test_the_second_stage_counts_its_groups(rng):
    x, y, groups = rng.uniform(-2, 2, 60), rng.uniform(-3, 3, 200), np.arange(200) // 20
    effects = rng.normal(size=10)
    c, outcome = bk.conditional(x, rng.normal(x, 0.4)), rng.normal(effects[groups], 0.2)
    variance = bk.bayes_imp(c, y, outcome, groups=groups).variance([0.0])
    assert 0.8 < variance / (effects.var(ddof=1) / 10) < 3
    with pytest.raises(ValueError, match="has no `groups`"):
        bk.bayes_imp(c, y, outcome, amplitude=1.0, noise=1.0, groups=groups)


def test_one_value_of_y_cannot_show_f(rng):
    c = bk.conditional(rng.normal(size=30), 1.0 * (np.arange(30) < 5))
    post = bk.bayes_imp(c, np.zeros(30), rng.normal(size=30))
    assert not post.reliable and "`y` has a single value" in repr(post)
