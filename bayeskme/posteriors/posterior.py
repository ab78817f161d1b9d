"""The front door to posteriors over an embedding."""

from typing import Any

import numpy as np

from bayeskme.embeddings.distributions import embed_like
from bayeskme.embeddings.embedding import Embedding, embed
from bayeskme.embeddings.shrinkage import SPECTRAL_LIMIT
from bayeskme.kernels.base import Kernel
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import read_groups
from bayeskme.numerics.precision import broadcasting, is_traced
from bayeskme.numerics.row_labels import same_rows
from bayeskme.posteriors.dirichlet import DEFAULT_STRENGTH, DirichletPosterior
from bayeskme.posteriors.flaxman import flaxman, read_number
from bayeskme.posteriors.process import GaussianProcess
from bayeskme.posteriors.published import rubenstein_scalar, rubenstein_spectral
from bayeskme.posteriors.units import Units

_MODELS = ("dirichlet", "rubenstein_scalar", "rubenstein_spectral", "flaxman")
_PRIOR_POINTS = 1024  # for each Gaussian in a given centre


@broadcasting()
def posterior(
    x: Any,
    *,
    kernel: Kernel | None = None,
    model: str = "dirichlet",
    groups: Any = None,
    prior: Any = None,
    strength: float | None = None,
    regularization: Any = None,
) -> GaussianProcess:
    """How sure is the embedding of this sample? Returns a function posterior.

    Args:
        x: The sample.
        kernel: None chooses one that is free of units; "flaxman" then learns its lengthscale.
        model: "dirichlet" gives calibrated error bars at O(n) a point. "rubenstein_scalar",
            "rubenstein_spectral" and "flaxman" are published Gaussian-process models, whose
            intervals are no error bars: their `.reliable` is false.
        groups: A label per row for the independent units. Each unit gets the same weight.
        prior: The Dirichlet process's centre, as an embedding or a NumPyro distribution.
        strength: The prior's weight, in units. By default ½, or 0 if the kernel is unbounded
            and there is no `prior`.
        regularization: The published models' λ; None selects it from the data.
    """
    checks.one_of(model, "model", _MODELS)
    unused = {"groups": groups, "prior": prior, "strength": strength}
    for name, value in (
        {"regularization": regularization} if model == "dirichlet" else unused
    ).items():
        if value is not None:
            raise ValueError(f"`{name}` does not apply to the {model!r} model; leave it out.")
    same_rows(x=x, groups=groups)
    plain = embed(x, kernel=kernel)
    checks.enough_rows(len(plain.points), "x", 2, "an error bar")
    if model == "dirichlet":
        return _dirichlet(plain, groups, prior, strength)
    advice = "The default model has no limit."
    checks.dense_size(len(plain.points), f"The {model!r} model", advice, SPECTRAL_LIMIT)
    regularization = read_number(regularization, "regularization")
    if model == "flaxman":
        return flaxman(plain, regularization, learn=kernel is None)
    fit = rubenstein_scalar if model == "rubenstein_scalar" else rubenstein_spectral
    return fit(plain, regularization)


def _dirichlet(
    plain: Embedding, groups: Any, prior: Any, strength: float | None
) -> GaussianProcess:
    labels = None if groups is None else read_groups({"groups": (groups, len(plain.points))})[0]
    data = Units.of(plain, labels)
    if len(data) < 2:
        raise ValueError("`groups` names a single unit, but an error bar needs at least 2.")
    centre = None
    if prior is not None:
        centre = embed_like(plain, prior, "prior").discretized(_PRIOR_POINTS)
        w = centre.weights
        if w.ndim > 1 or not is_traced(w) and (w.min() < 0 or not np.isclose(w.sum(), 1)):
            raise ValueError(
                "`prior` must be one distribution: weights of at least 0 that sum to 1."
            )
    chosen = prior is not None or strength is not None
    if strength is None:
        # Heavy tails have no finite moments for an unbounded kernel to pick up.
        strength = 0.0 if centre is None and plain.kernel.bounds is None else DEFAULT_STRENGTH
    weight = read_number(strength, "strength", or_zero=True)
    return DirichletPosterior.fit(data, weight, centre, chosen_prior=chosen)
