"""Published models that condition a Gaussian-process prior on the plain mean of a sample.

Rubenstein's two (2016) are here; Flaxman's and BayesIMP's first stage are built the same way.
"""

from collections.abc import Callable

import equinox as eqx

from bayeskme.embeddings.embedding import Embedding
from bayeskme.embeddings.shrinkage import scalar_amount, spectral_shrinkage
from bayeskme.interop.summary import Checked, Summary
from bayeskme.kernels.base import Kernel
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.precision import Array, namespace
from bayeskme.posteriors.conditioned import ConditionedProcess
from bayeskme.posteriors.functionals import Domain, Functionals
from bayeskme.posteriors.priors import KernelProcess

NOT_CALIBRATED = "Its intervals state the model's belief; they are not calibrated error bars."
# Relative to the trace. A smooth kernel's Gram matrix is singular, so interpolation needs some.
JITTER = 1e-11


class UncalibratedProcess(Checked, ConditionedProcess):
    """A process that rests on a published model, whose noise is not the sampling error."""

    def _problems(self) -> list[str]:
        return [f"{NOT_CALIBRATED} For those, use the default `model`."]


class PublishedPosterior(UncalibratedProcess):
    """The posterior over an embedding under `kernel`, which need not be the prior's covariance."""

    model: str = eqx.field(static=True)
    kernel: Kernel

    def condition_on(
        self, observed: Functionals, values: Array, noise: Array, schema: Schema | None = None
    ) -> ConditionedProcess:
        """Start a new chain, whose evidence leaves out the sample's own."""
        process = ConditionedProcess.of(self, observed, values, noise, schema=schema)
        return UncalibratedProcess(**vars(process))

    @property
    def label(self) -> str:
        return "embedding"

    def _summary(self) -> Summary:
        title = f"Posterior over an embedding under the {self.model!r} model"
        facts = {"kernel": self.kernel}
        return Summary(f"{title}, from {len(self.sites):,} rows", facts)


def observe(
    prior: Kernel, at: Domain, values: Array, noise: Array, inverse: Inverse | None = None
) -> ConditionedProcess:
    """GP(0, prior), given its noisy values at the domain's rows."""
    process = KernelProcess(at, prior)
    return ConditionedProcess.of(process, Functionals(at.rows), values, noise, inverse=inverse)


def observe_share(
    prior: Kernel, at: Domain, share: Array, means: Callable[[Array], Array]
) -> ConditionedProcess:
    """GP(0, prior) under noise GP(0, γ prior), which removes `share` = 1 / (1 + γ) of its variance.

    `means` gives the posterior means at the domain's rows, from the prior's Gram matrix.
    """
    matrix, xp = Gram(prior, at.rows).dense(), namespace(share)
    share = xp.maximum(share, xp.finfo(xp.result_type(float)).eps)
    inverse = Inverse.cholesky(matrix / share, JITTER * matrix.trace() / share + 1e-30)
    return observe(prior, at, means(matrix) / share, None, inverse)


def rubenstein_scalar(plain: Embedding, regularization: Array | None) -> PublishedPosterior:
    """μ ~ GP(0, k), seen through noise GP(0, γk). The mean is R-KMSE with λ = γ."""
    kept = 1 - scalar_amount(plain, None, regularization, leave_one_out=True)
    at, weights = Domain(plain.points, plain.schema), kept * plain.weights
    process = observe_share(plain.kernel, at, kept, lambda matrix: matrix @ weights)
    # The mean's weights are known exactly, where a solve would carry the jitter.
    fields = vars(process) | {"weights": weights}
    return PublishedPosterior(**fields, model="rubenstein_scalar", kernel=plain.kernel)


def rubenstein_spectral(plain: Embedding, regularization: Array | None) -> PublishedPosterior:
    """μ ~ GP(0, k), seen through white noise of variance nλ. The mean is S-KMSE."""
    inverse, at = spectral_shrinkage(plain, regularization)[0], Domain(plain.points, plain.schema)
    process = observe(plain.kernel, at, plain.at(plain.points), inverse.penalty, inverse)
    return PublishedPosterior(**vars(process), model="rubenstein_spectral", kernel=plain.kernel)
