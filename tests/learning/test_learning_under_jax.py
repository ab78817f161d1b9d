import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import bayeskme as bk
from bayeskme import learning

X = np.random.default_rng(0).normal(size=(24, 2))
SITE, Y = np.arange(24) % 4, np.arange(8) % 2
TABLE, KERNEL = np.column_stack([X, SITE]), bk.kernels.Gaussian(1.5)
DIAGRAMS = np.sort(X, axis=1).reshape(8, 3, 2)


def ragged(x):
    return [x[:1], x[1:8], x[8:12], x[12:]]


def gram(x=X, lengthscale=1.5, **options):
    return learning.bag_gram(ragged(x), kernel=bk.kernels.Gaussian(lengthscale), **options)


def weighted(weights):
    bags = [bk.embed(X[:5], kernel=KERNEL, weights=weights), X[5:]]
    return learning.bag_gram(bags, kernel=KERNEL)


def variance(x, **options):
    return learning.distributional_variance(x, SITE, kernel=KERNEL, **options)


TRACING = {
    "points": (gram, X),
    "points, cosine": (lambda x: gram(x, outer="cosine"), X),
    "new points": (lambda x: gram(x, others=ragged(X + 1), outer="gaussian"), X),
    "others": (lambda x: gram(others=x.reshape(4, 6, 2) + 1, outer="polynomial"), X),
    "lengthscale": (lambda s: gram(lengthscale=s, outer="gaussian"), np.array(1.5)),
    "width": (lambda w: gram(outer="gaussian", width=w), np.array(0.7)),
    "weights": (weighted, np.linspace(0.1, 1, 5)),
    "variance": (variance, X),
    "biased variance": (lambda x: variance(x, unbiased=False), X),
}


@pytest.mark.parametrize(("call", "value"), TRACING.values(), ids=TRACING)
def test_closed_forms_trace(call, value):
    direction = np.random.default_rng(1).normal(size=value.shape)
    slope = np.sum(call(value + 1e-6 * direction) - call(value - 1e-6 * direction)) / 2e-6

    def summed(value):
        return (result := call(value)).sum(), result

    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        gradients, results = jax.jit(jax.vmap(jax.grad(summed, has_aux=True)))(value[None])
    np.testing.assert_allclose(results[0], call(value), atol=1e-10)
    assert (np.asarray(gradients) * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-8)


BAG_MODELS = [
    learning.SupportMeasureClassifier,
    learning.DistributionRegressor,
    learning.BayesianDistributionRegressor,
    learning.OneClassSupportMeasure,
    learning.BagFeatures,
]
DOMAIN_MODELS = [learning.DomainRegressor, learning.DomainClassifier, learning.DICA]
REFUSING = [
    lambda s: learning.bag_gram(ragged(s * X)),
    lambda s: gram(s * X, num_features=4),
    lambda s: learning.bag_gram([dist.Normal(s, 1.0), X[:, 0]], kernel=KERNEL),
    lambda s: learning.bag_gram([dist.Normal(0.0, 1.0), s * X[:, 0]], kernel=KERNEL),
    lambda s: learning.quantum_embed(s * X),
    lambda s: learning.quantum_embed(X)[0].features(s * X),
    lambda s: learning.PersistenceKernel().fit(s * DIAGRAMS),
    lambda s: learning.PersistenceKernel(lengthscale=s).fit(DIAGRAMS),
    lambda s: learning.PersistenceClassifier().fit(DIAGRAMS, s * Y),
    lambda s: learning.CauseEffectClassifier().fit([s * X], [1]),
    lambda s: learning.BagFeatures().fit(DIAGRAMS).transform(s * DIAGRAMS),
    *(lambda s, m=m: m().fit(s * DIAGRAMS, Y) for m in BAG_MODELS),
    *(lambda s, m=m: m(bk.kernels.Gaussian(s)).fit(DIAGRAMS, Y) for m in BAG_MODELS),
    *(lambda s, m=m: m().fit(DIAGRAMS, s * Y) for m in BAG_MODELS[:3]),
    *(lambda s, m=m: m(-1).fit(s * TABLE, SITE) for m in DOMAIN_MODELS),
    *(lambda s, m=m: m(-1).fit(TABLE, s * SITE) for m in DOMAIN_MODELS),
]


@pytest.mark.parametrize("call", REFUSING)
def test_other_calls_refuse_traced_values(call):
    with pytest.raises(TypeError, match="needs concrete data"):
        jax.eval_shape(call, 1.0)
