"""Gaussian-process priors conditioned on the plain mean, as in Rubenstein's talk (2016)."""

import equinox as eqx

from bayeskme.embeddings.embedding import Embedding
from bayeskme.embeddings.shrinkage import SPECTRAL_LIMIT, scalar_amount, spectral_shrinkage
from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inputs import Schema
from bayeskme.numerics.inverse import Inverse
from bayeskme.numerics.precision import Array, namespace
from bayeskme.posteriors.process import GaussianProcess


class ConditionedProcess(GaussianProcess):
    """A zero-mean prior with covariance r = `fitted.kernel`, conditioned at `fitted.points`.

    The mean is `fitted`, and the covariance r(z, z') - explained * r_zᵀ ridge.solve(r_z').
    `kernel` is the kernel of the embedding that is being estimated.
    """

    model: str = eqx.field(static=True)
    kernel: Kernel
    fitted: Embedding
    ridge: Inverse
    explained: Array = 1.0

    @property
    def schema(self) -> Schema:
        return self.fitted.schema

    @property
    def sites(self) -> Array:
        return self.fitted.points

    def mean_at(self, z: Array) -> Array:
        return self.fitted.at(z)

    def variance_at(self, z: Array) -> Array:
        gram = Gram(self.fitted.kernel, z, self.sites)
        reduction = gram.map_row_blocks(lambda k: (k * self.ridge.solve(k.T).T).sum(axis=1))
        return namespace(reduction).maximum(gram.diagonal() - self.explained * reduction, 0)

    def covariance_at(self, z: Array) -> Array:
        cross = Gram(self.fitted.kernel, self.sites, z).dense()
        reduction = cross.T @ self.ridge.solve(cross)
        return Gram(self.fitted.kernel, z).dense() - self.explained * (reduction + reduction.T) / 2

    def __repr__(self) -> str:
        return (
            f"Posterior over an embedding under the {self.model!r} model, from "
            f"{len(self.sites):,} rows\n  kernel  {self.kernel}\n"
            "  Its intervals state the model's belief; they are not calibrated error bars."
        )


def check_rows(plain: Embedding, model: str) -> None:
    """Refuse a sample too large for a dense Gaussian process."""
    advice = "The default model has no limit."
    checks.dense_size(len(plain.points), f"The {model!r} model", advice, SPECTRAL_LIMIT)


def rubenstein_scalar(plain: Embedding, regularization: Array | None) -> ConditionedProcess:
    """μ ~ GP(0, k), seen through noise GP(0, γk). The mean is R-KMSE with λ = γ."""
    kept = 1 - scalar_amount(plain, None, regularization, leave_one_out=True)
    matrix = Gram(plain.kernel, plain.points).dense()
    ridge = Inverse.cholesky(matrix, 1e-11 * matrix.trace() + 1e-30)
    return ConditionedProcess("rubenstein_scalar", plain.kernel, kept * plain, ridge, kept)


def rubenstein_spectral(plain: Embedding, regularization: Array | None) -> ConditionedProcess:
    """μ ~ GP(0, k), seen through white noise of variance nλ. The mean is S-KMSE."""
    ridge, weights = spectral_shrinkage(plain, regularization)
    return ConditionedProcess(
        "rubenstein_spectral", plain.kernel, plain.with_weights(weights), ridge
    )
