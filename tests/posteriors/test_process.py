import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayeskme as bk
from bayeskme.posteriors.coefficients import Coefficients, noise_whitener
from bayeskme.posteriors.estimate import Estimate
from bayeskme.posteriors.functionals import Functionals
from bayeskme.posteriors.priors import RemainderProcess, SumProcess, gaussian_process
from bayeskme.regression.features import Nystrom

RNG = np.random.default_rng(0)
X, Z, W, Y = RNG.normal(size=9), np.linspace(-2, 2, 5), RNG.normal(size=(4, 9)), RNG.normal(size=9)
KERNEL, VARIANCES = bk.kernels.Gaussian(0.7), np.array([3.0, 0.5, 0.2])


def powers(x):
    return x.reshape(-1, 1) ** np.arange(3)


def slow(mean, covariance, weights, values, noise):
    """Condition a Gaussian over the values at X, then Z."""
    design = np.hstack([weights, np.zeros((len(weights), len(Z)))])
    marginal = design @ covariance @ design.T + noise
    gain = covariance @ design.T @ np.linalg.inv(marginal)
    return (
        (mean + gain @ (values - design @ mean))[9:],
        (covariance - gain @ design @ covariance)[9:, 9:],
        stats.multivariate_normal(design @ mean, marginal).logpdf(values),
    )


def prior_and_moments(kind):
    both = np.append(X, Z)
    if kind == "dirichlet":
        post = bk.posterior(X)
        return post, post.mean(both), post.covariance(both)
    settings, covariance = {}, 0
    if kind != "features":
        settings["kernel"] = KERNEL
        covariance += np.exp(-((both[:, None] - both) ** 2) / (2 * 0.7**2))
    if kind != "kernel":
        settings |= {"features": powers, "variances": VARIANCES}
        covariance += powers(both) * VARIANCES @ powers(both).T
    return gaussian_process(X, **settings), 0 * both, covariance


def assert_matches(post, expected):
    found = post.mean(Z), post.covariance(Z), post.log_evidence, post.variance(Z)
    for a, b in zip(found, (*expected, expected[1].diagonal()), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("kind", ["kernel", "features", "sum", "dirichlet"])
def test_conditioning_matches_the_textbook_formula(kind):
    prior, *moments = prior_and_moments(kind)
    full, diagonal = W @ W.T / 9, np.linspace(0.1, 0.5, 9)
    assert_matches(prior.condition(X, Y, noise=0.3), slow(*moments, np.eye(9), Y, 0.3 * np.eye(9)))
    sums = slow(*moments, W, Y[:4], full)
    assert_matches(prior.condition(X, Y[:4], noise=full, weights=W), sums)
    assert_matches(prior.condition(bk.embed(X, weights=W), Y[:4], noise=full), sums)
    twice = prior.condition(X, Y, noise=diagonal).condition(X, Y[:4], noise=0.2, weights=W)
    noise = np.diag(np.append(diagonal, [0.2] * 4))
    assert_matches(twice, slow(*moments, np.vstack([np.eye(9), W]), np.append(Y, Y[:4]), noise))
    exact = prior.condition([0.5], [0.25], noise=0)
    np.testing.assert_allclose([exact.mean([0.5]), exact.variance([0.5])], [[0.25], [0]], atol=1e-9)


FITS = {
    "rubenstein": lambda: bk.posterior(X, model="rubenstein_scalar"),
    "witness": lambda: bk.compare(X, Y, num_permutations=9).witness,
    "curve": lambda: bk.conditional_posterior(bk.conditional(X, Y)),
    "bayes_imp": lambda: bk.bayes_imp(bk.conditional(X, Y), Y, X),
}


@pytest.mark.filterwarnings("ignore::bayeskme.ExtrapolationWarning")
@pytest.mark.parametrize("name", FITS)
def test_any_function_posterior_can_be_conditioned(name):
    post, both = FITS[name](), np.append(X, Z)
    mean, covariance, _ = slow(post.mean(both), post.covariance(both), W, Y[:4], 0.1 * np.eye(4))
    found = post.condition(X, Y[:4], noise=0.1, weights=W)
    np.testing.assert_allclose(found.mean(Z), mean, atol=1e-5)
    np.testing.assert_allclose(found.covariance(Z), covariance, atol=1e-5)


def test_exact_values_of_a_known_function_are_refused():
    known = gaussian_process(X, kernel=KERNEL).condition(X, Y, noise=0)
    narrow = SumProcess(known.domain, (known,))
    with pytest.raises(ValueError, match="larger `noise`"):
        narrow.condition(np.linspace(-0.5, 0.5, 200), np.zeros(200), noise=0)


def test_many_data_sets_share_one_covariance():
    prior = gaussian_process(X, kernel=KERNEL)
    many, one = (
        prior.condition_on(Functionals(X[:, None]), W, 0.3),
        prior.condition(X, W[2], noise=0.3),
    )
    np.testing.assert_allclose(many.mean(Z)[2], one.mean(Z))
    np.testing.assert_allclose(many.log_evidence[2], one.log_evidence)
    assert many.sample(Z, 3, key=0).shape == (3, 4, 5)


def test_a_flat_prior_gives_least_squares_and_its_sandwich():
    design, noise = powers(X), np.diag(np.linspace(0.1, 0.5, 9)) + 0.05
    whitener = noise_whitener(noise, 9)
    flat = Coefficients(np.zeros(3), np.full(3, 1e9)).condition(design, Y, whitener)
    np.testing.assert_allclose(flat.gain, np.linalg.pinv(whitener @ design) @ whitener, atol=1e-12)
    update = Coefficients(np.zeros(3), VARIANCES**0.5).condition(design, Y, whitener)
    bias, gain, root = update.bias_root, update.gain, update.posterior.root
    np.testing.assert_allclose(bias @ bias.T + gain @ noise @ gain.T, root @ root.T)
    np.testing.assert_allclose(
        update.solve(design * VARIANCES @ design.T + noise), np.eye(9), atol=1e-10
    )


def test_a_basis_and_its_remainder_make_up_the_kernel():
    basis, z = Nystrom.among(KERNEL, X[:, None], 3), Z[:, None]
    rest = RemainderProcess(gaussian_process(X).domain, KERNEL, basis, 2.0)
    np.testing.assert_allclose(rest.covariance(Z) / 2 + basis(z) @ basis(z).T, KERNEL.gram(Z))
    np.testing.assert_allclose(rest.variance(Z), rest.covariance(Z).diagonal(), atol=1e-12)


@pytest.mark.parametrize("with_kernel", [True, False])
def test_conditioning_traces(with_kernel):
    def total(x, y, noise, scale):
        kernel = bk.kernels.Gaussian(scale) if with_kernel else None
        prior = gaussian_process(X, kernel=kernel, features=powers, variances=scale)
        post = prior.condition(x, y, noise=noise).condition([0.0], [1.0], noise=0.1)
        return post.log_evidence + post.interval(Z)[1].sum()

    arguments = X, Y, 0.3, 0.7
    with jax.enable_x64():
        for j, at in enumerate(arguments):

            def alone(value, j=j):
                return total(*arguments[:j], value, *arguments[j + 1 :])

            value, slope = jax.jit(jax.value_and_grad(alone))(jnp.array(at))
            assert value == pytest.approx(alone(at), rel=1e-9)
            step = (alone(at + 1e-6) - alone(at - 1e-6)) / 2e-6
            assert slope.sum() == pytest.approx(step, rel=1e-5)


def test_categories_first_seen_in_conditioning_stay_apart():
    prior = gaussian_process(pd.DataFrame({"site": ["a", "b"]}), kernel=bk.kernels.Categorical())
    post = prior.condition(pd.DataFrame({"site": ["d"]}), [2.0], noise=1)
    np.testing.assert_allclose(post.mean(pd.DataFrame({"site": ["c", "d"]})), [0, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": Y[:3]}, "`values` has 3 rows"),
        ({"noise": -1.0}, "`noise` must be a non-negative"),
        ({"noise": np.ones(3)}, "`noise` has shape"),
        ({"noise": -np.eye(9)}, "positive semi-definite"),
        ({"weights": W.T}, "`weights` has shape"),
        ({"x": bk.embed(X), "weights": W}, "leave `weights` out"),
    ],
)
def test_bad_observations_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        gaussian_process(X).condition(**{"x": X, "values": Y, "noise": 0.1} | change)


@pytest.mark.parametrize("degrees", [5, np.inf])
def test_an_estimate_has_students_interval(degrees):
    estimate = Estimate("slope", 2.0, 0.5, degrees)
    np.testing.assert_allclose(estimate.interval(0.9), stats.t.interval(0.9, degrees, 2, 0.5), 0.01)
    assert repr(estimate).startswith("slope: 2 ± 0.5, 95% interval [")
    both = bk.posterior(X).expect(powers)
    assert isinstance(both, Estimate) and repr(both).count("[") == 3
