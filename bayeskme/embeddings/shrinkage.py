"""Shrinkage estimators: a little bias for less risk than the plain mean."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import numpy as np

from bayeskme.embeddings.distributions import embed_like
from bayeskme.embeddings.embedding import Embedding, embed
from bayeskme.embeddings.fitted_shrinkage import FIT_LIMIT, shrink_to_fit, stein_factor
from bayeskme.interop.summary import Summary
from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.gram import Gram
from bayeskme.numerics.inverse import Inverse, SpectralInverse
from bayeskme.numerics.precision import Array, broadcasting, namespace, safe_divide
from bayeskme.regression.select import Range, select

SPECTRAL_LIMIT = 5_000  # rows; the eigendecomposition takes half a minute there


class Shrunk(Embedding):
    """An `Embedding` that records how it was shrunk.

    `amount` is the weight taken from the data's plain mean. `regularization` is the λ that
    gives it, amount / (1 - amount), or the spectral estimator's own λ.
    """

    method: str = eqx.field(static=True)
    amount: Array
    regularization: Array
    data_rows: int = eqx.field(static=True, default=0, kw_only=True)  # the default's first points

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """The estimate of E f(X): by the weights, or under the default method the data's mean.

        The default's amounts are chosen for the kernel's own functions. For any other `f`, the
        weight that it moves to 0 and to fitted distributions would be plain bias.
        """
        if not (n := self.data_rows):
            return super().expect(f)
        return Embedding(self.kernel, self.points[:n], np.full(n, 1 / n), self.schema).expect(f)

    def _summary(self) -> Summary:
        plain = super()._summary()
        return replace(plain, notes=[f"shrunk by {np.round(self.amount, 4)} ({self.method})"])


@broadcasting()
def shrink(
    x: Any,
    *,
    kernel: Kernel | None = None,
    method: str = "auto",
    target: Any = None,
    regularization: Any = None,
) -> Shrunk:
    """Estimate an embedding with less risk than `embed(x)`.

    Args:
        x: The sample.
        kernel: None chooses one that is free of units.
        method: "auto" mixes in distributions fitted to `x`, by cross-validation. "b-kmse" (from
            a risk bound) and "r-kmse" (by leave-one-out) scale the mean towards 0. "s-kmse"
            damps each eigendirection of the Gram matrix, by leave-one-out.
        target: An embedding or NumPyro distribution to shrink towards instead.
        regularization: A fixed λ, for "r-kmse" and "s-kmse".

    Returns:
        An `Embedding` that also has `.amount`, the weight taken from the plain mean.
    """
    checks.one_of(method, "method", ("auto", "b-kmse", "r-kmse", "s-kmse"))
    plain = embed(x, kernel=kernel)
    checks.enough_rows(len(plain.points), "x", 2, "shrinkage")
    if regularization is not None:
        checks.one_of(method, "method (when `regularization` is given)", ("r-kmse", "s-kmse"))
        regularization = checks.positive(regularization, "regularization")
    fitted = method == "auto" and target is None
    if method == "s-kmse":
        if target is not None:
            raise ValueError("`target` does not apply to 's-kmse'. Use another `method`.")
        ridge, weights = spectral_shrinkage(plain, regularization)
        result, amount = plain.with_weights(weights), 1 - weights.sum()
        regularization = ridge.penalty / len(weights)
    else:
        if fitted and len(plain.points) <= FIT_LIMIT:
            result, amount = shrink_to_fit(plain)
        else:
            goal = None if target is None else embed_like(plain, target, "target")
            leave_one_out = fitted or method == "r-kmse"
            amount = scalar_amount(plain, goal, regularization, leave_one_out=leave_one_out)
            amount = amount * stein_factor(plain.kernel, plain.points) if fitted else amount
            result = (1 - amount) * plain if goal is None else (1 - amount) * plain + amount * goal
        xp = namespace(amount)
        regularization = xp.where(amount < 1, safe_divide(amount, 1 - amount), xp.inf)[()]
    fields = result.kernel, result.points, result.weights, result.schema
    rows = len(plain.points) if fitted else 0
    return Shrunk(
        *fields, method, amount, regularization, covariances=result.covariances, data_rows=rows
    )


def scalar_amount(
    plain: Embedding, target: Embedding | None, regularization: Array | None, *, leave_one_out: bool
) -> Array:
    """The α in (1 - α) plain + α target: R-KMSE's if `leave_one_out`, else B-KMSE's."""
    if regularization is not None:
        return regularization / (1 + regularization)
    n, norm = len(plain.points), plain.squared_norm()
    spread = Gram(plain.kernel, plain.points).diagonal().mean() - norm
    distance = norm if target is None else norm - 2 * plain.inner(target) + target.squared_norm()
    if leave_one_out:
        amount = safe_divide(n * spread, (n - 1) ** 2 * distance + spread)
    else:
        amount = safe_divide(spread, (n - 1) * distance + spread)
    return namespace(amount).clip(amount, 0, 1)


@broadcasting()
def spectral_shrinkage(plain: Embedding, regularization: Array | None) -> tuple[Inverse, Array]:
    """S-KMSE: the factor of K + nλI, and the weights (K + nλI)⁻¹ K 1/n."""
    n = len(plain.points)
    checks.dense_size(n, "Spectral shrinkage", "The default method has no limit.", SPECTRAL_LIMIT)
    matrix = Gram(plain.kernel, plain.points).dense()
    ridge: Inverse
    if regularization is None:
        spectrum = Inverse.spectral(matrix, 1.0)
        scale = spectrum.values.mean() + 1e-30
        best = select(partial(spectral_loss, spectrum), Range(1e-6 * scale, 1e3 * scale))
        ridge = spectrum.with_penalty(n * best)
    else:
        ridge = Inverse.cholesky(matrix, n * regularization)
    return ridge, ridge.solve(matrix @ plain.weights)


def spectral_loss(spectrum: SpectralInverse, regularizations: Array) -> Array:
    """S-KMSE's leave-one-out score at each λ, in O(n²) apiece."""
    values, vectors = spectrum.values[:, None], spectrum.vectors
    n, squares, ones = len(vectors), vectors**2, vectors.sum(axis=0)[:, None]
    penalty = (n - 1) * regularizations
    inverse = 1 / (values + penalty)
    # Without row i the weights are (p - e_i + t_i A e_i) / (n - 1), where A = (K + penalty I)⁻¹
    # and p = K A 1. The score expands ‖weights - e_i‖² under K.
    p = values * inverse * ones
    t = penalty * (vectors @ (inverse * ones)) / (squares @ inverse)
    terms = (
        (values * p**2).sum(axis=0)
        + n**2 * (squares @ values)
        + t**2 * (squares @ (values * inverse**2))
        - 2 * n * (vectors @ (values * p))
        + 2 * t * (vectors @ (values * inverse * p))
        - 2 * n * t * (squares @ (values * inverse))
    )
    return terms.mean(axis=0) / (n - 1) ** 2
