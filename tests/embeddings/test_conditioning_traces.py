"""Conditioning, Bayes' rule and the filter give a trace the eager answer, or refuse by name."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import bayeskme as bk
from bayeskme.kernels import Custom, Gaussian
from bayeskme.numerics.gram import Gram
from bayeskme.regression.landmarks import traceable_nystrom
from tests.oracles import close

pytestmark = pytest.mark.usefixtures("quick_compile")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2))
Y = np.sin(2 * X) + 0.3 * RNG.normal(size=(40, 2))
Z, PRIOR = X[:3] / 2, RNG.normal(0.3, 0.6, (30, 2))
VALUES = {"x": X, "y": Y, "z": Z, "prior": PRIOR, "scales": np.array([0.8, 1.3, 0.01, 0.02])}


def conditional(x, y, z, prior, scales):
    first, second = Gaussian(scales[0]), Gaussian(scales[1])
    c = bk.conditional(x, y, kernel_x=first, kernel_y=second, regularization=scales[2])
    inputs = bk.embed(prior, kernel=first)
    return c.mean(z), c(z).weights, c.marginalize(inputs)(z), c.joint(inputs).weights


def rule(x, y, z, prior, scales, method="importance"):
    return bk.bayes_rule(
        bk.embed(prior, kernel=Gaussian(1.0)),
        x,
        y,
        method=method,
        kernel_hidden=Gaussian(scales[0]),
        kernel_seen=Gaussian(scales[1]),
        prior_regularization=scales[2],
        regularization=scales[3],
    )


def filtered(x, y, z, prior, scales):
    return bk.bayes_filter(
        x,
        y,
        kernel_state=Gaussian(scales[0]),
        kernel_observation=Gaussian(scales[1]),
        transition_regularization=scales[2],
        regularization=scales[3],
    )(z, initial=bk.embed(prior, kernel=Gaussian(1.0))).mean


CALLS = {
    "conditional": conditional,
    "importance": lambda **values: rule(**values).mean(values["z"]),
    "original": lambda **values: rule(**values, method="original").mean(values["z"]),
    "filter": filtered,
}


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("call", CALLS)
def test_each_argument_gives_the_eager_value_and_slope(call, name):
    at = VALUES[name]
    step = at * np.random.default_rng(1).normal(size=at.shape) * 1e-6

    def total(value):
        return sum(
            (part**2).sum() for part in jax.tree.leaves(CALLS[call](**VALUES | {name: value}))
        )

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        value, gradient = map(np.asarray, jax.jit(jax.value_and_grad(total))(at))
    close(value, total(at), 1e-8)
    close(np.vdot(gradient, step), (total(at + step) - total(at - step)) / 2, 1e-10)


def test_a_function_for_numpy_takes_traced_queries():
    c, step = bk.conditional(X, {"a": Y[:, 0]}), np.full(Z.shape, 1e-6)

    def total(z):
        return c.expect(lambda rows: np.exp(rows["a"]), z).sum()

    with jax.enable_x64():
        gradient = np.asarray(jax.jit(jax.grad(total))(Z))
    close(np.vdot(gradient, step), (total(Z + step) - total(Z - step)) / 2, 1e-10)


def test_the_coverage_checks_trace_too():
    def checks(x):
        fit = rule(**VALUES | {"x": x})
        return fit.effective_sample_size, fit.reliable, fit(np.r_[Z, 9 + Z[:1]]).extrapolated

    with jax.enable_x64():
        size, reliable, far = map(np.asarray, jax.jit(checks)(X))
    close(size, rule(**VALUES).effective_sample_size, 1e-8)
    assert reliable and far.tolist() == [False, False, False, True]


def test_the_filter_runs_in_float32():
    close(jax.jit(lambda y: filtered(**VALUES | {"y": y}))(Y), filtered(**VALUES), 0.02)


def test_traceable_landmarks_reproduce_the_kernel():
    basis = traceable_nystrom(Gaussian(2.0), X, 40, 1e-5)
    left_out = Gram(Gaussian(2.0), X).dense() - basis(X) @ basis(X).T
    assert len(basis.points) < 30 and 0 <= left_out.trace() <= 40 * 1e-5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bk.conditional(x, Y, kernel_x=Gaussian(1.0)), "pass `regularization`,"),
        (lambda x: bk.density_ratio(x, bk.embed(PRIOR)), "`kernel` and `regularization`"),
        (lambda x: bk.bayes_rule(bk.embed(PRIOR), X, x), "`kernel_seen` and `regularization`"),
        (lambda x: bk.bayes_rule(dist.Normal(x[0]), X, Y), "`kernel_hidden` and `prior_reg"),
        (lambda x: bk.bayes_filter(x, Y, regularization=0.1), "`transition_regularization`,"),
        (lambda x: bk.conditional(X, Y).quantile(x, 0.5), "`quantile` needs concrete"),
        (lambda x: bk.conditional(X, Y).sample(x, 2, key=0), "`sample` needs concrete"),
    ],
)
def test_what_cannot_trace_says_what_to_do(call, message):
    with pytest.raises(TypeError, match=message):
        jax.jit(call)(X)


def test_a_tuned_fit_keeps_its_estimator_inside_a_trace():
    def squares(c, z):
        return c.expect(np.square, z)

    fresh, expected = bk.conditional(X, Y), squares(bk.conditional(X, Y), Z)
    with jax.enable_x64():
        close(jax.jit(lambda z: squares(fresh, z))(Z), expected, 1e-8)
    close(squares(fresh, Z), expected)
    with pytest.raises(TypeError, match="`kernel_x` and `regularization`"):
        jax.jit(lambda c: c(Z).weights)(fresh)


def test_no_tracer_is_cached():
    kernel = Custom(lambda a, b: (1 + a @ b) ** 2)
    c, other = (bk.conditional(X, Y, kernel_x=kernel, regularization=0.1) for _ in range(2))
    close(jax.jit(c.mean)(Z), other.mean(Z), 1e-3)
    close(c.mean(Z), other.mean(Z))
