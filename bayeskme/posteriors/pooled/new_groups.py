"""The pooled model as a prior for new groups, in the coordinates of a given feature map."""

from dataclasses import dataclass

import numpy as np

from bayeskme.numerics.precision import safe_divide
from bayeskme.numerics.randomness import Key
from bayeskme.posteriors.pooled.axes import Axes, count_axes, mixture_shares
from bayeskme.posteriors.pooled.fit import Fit
from bayeskme.posteriors.pooled.grouping import Grouping
from bayeskme.regression.features import Nystrom

_ROUNDING = 1e-10  # of the features' squared size
_EXACT_SIZE = 1e6  # stands in for infinity, which would leave the fit no finite weights


@dataclass(frozen=True)
class GroupPrior:
    """A group's true features are `centre + s @ loadings`, for independent normal coordinates s.

    Attributes:
        centre: The features about which groups vary.
        projection: The inverse of `loadings`, which gives a group's coordinates.
        loadings: The features of a unit step along each axis, as rows.
        between: The variance of each coordinate across groups.
        within: That of one row about its group's coordinate.
    """

    centre: np.ndarray
    projection: np.ndarray
    loadings: np.ndarray
    between: np.ndarray
    within: np.ndarray

    @staticmethod
    def noiseless(centre: np.ndarray) -> "GroupPrior":
        """Rows do not vary within a group, so its mean is exact."""
        same, ones = np.eye(len(centre)), np.ones(len(centre))
        return GroupPrior(centre, same, same, ones, 0 * ones)

    @staticmethod
    def fit(
        features: Nystrom, means: np.ndarray, within: np.ndarray, sizes: np.ndarray, key: Key
    ) -> "GroupPrior":
        """From each group's mean of the features, and the covariance of a row's about that mean.

        It is the pooled posterior of an unseen group, so it includes the error of the fit itself.
        """
        sizes = np.minimum(sizes, _EXACT_SIZE)
        axes, (projection, loadings) = _principal_axes(features, means, within, sizes)
        # The fit reads no rows, so one stands for each group's.
        fit = Fit.of(axes, Grouping.flat(np.ones(len(sizes), int))._replace(sizes=sizes), key)
        unseen = fit.structure.unseen([], None)
        variances = fit.covariance([unseen])[:, 0, 0], [block.within for block in fit.blocks]
        return GroupPrior(
            axes.centre + fit.score(unseen) @ fit.axes.loadings,
            np.hstack([fit.axes.projection, projection]),
            np.vstack([fit.axes.loadings, loadings]),
            *np.repeat(variances, [*fit.widths, len(loadings)], axis=1),
        )

    def posterior(self, means: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's posterior mean features less the centre, and its coordinates' variances.

        A group of infinite size is known exactly.
        """
        noise = self.within[None] / sizes[:, None]
        gains = 1 - safe_divide(noise, self.between[None] + noise)
        coordinates = (means - self.centre[None]) @ self.projection
        return gains * coordinates @ self.loadings, gains * noise


def _principal_axes(
    features: Nystrom, means: np.ndarray, within: np.ndarray, sizes: np.ndarray
) -> tuple[Axes, tuple[np.ndarray, np.ndarray]]:
    """`Axes.principal` from moments, with the projection and loadings of what those axes leave."""
    shares = mixture_shares(sizes)
    centre = shares @ means
    centred = means - centre[None]
    covariance = centred.T * shares[None] @ centred + within * (shares @ (1 - 1 / sizes))
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(covariance))
    floor = _ROUNDING * (means**2).sum(axis=1).mean() + 1e-300
    roots = np.maximum(values, floor) ** 0.5
    projection, loadings = vectors / roots[None], vectors.T * roots[:, None]
    coordinates, resolved = centred @ projection, max((values > floor).sum(), 1)
    count = max(count_axes(values, floor, sizes), 1)
    # If the axes leave nothing, the last of them stands in.
    rest = coordinates[:, min(count, resolved - 1) : resolved]
    leading = projection[:, :count], loadings[:count], sizes, shares, coordinates[:, :count]
    return Axes(features, centre, *leading, rest), (projection[:, count:], loadings[count:])
