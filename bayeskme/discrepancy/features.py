"""Tests of association between two sets of kernel features, each at a few scales."""

from typing import NamedTuple

import numpy as np

from bayeskme.discrepancy.design import MAX_PIECES
from bayeskme.discrepancy.hsic import Variable
from bayeskme.kernels.default import choose_kernel
from bayeskme.numerics.lowrank import principal_features
from bayeskme.numerics.partition import cell_members, ranks_within
from bayeskme.numerics.precision import Array, is_traced, matmul, namespace
from bayeskme.numerics.randomness import Key, generator
from bayeskme.numerics.resampling import Resamples, relabellings, sign_flips

SCALES = {1.0: 24, 0.35: 40, 0.12: 48}  # multiples of the default lengthscale, and features at each
_GIVEN_RANK = 128
_LANDMARKS = 256
_BATCHES = 24
_DIRECT_ROWS = 600  # beyond this, rows are permuted in batches


class Features(NamedTuple):
    """Centred features of several kernels side by side. `members[k]` marks kernel k's columns."""

    values: Array
    members: np.ndarray
    names: list[str]

    @staticmethod
    def of(variable: Variable, scales: dict[float, int] = SCALES) -> "Features":
        """The leading principal features of the user's kernel, or of the default at each scale."""
        rows, schema, given = variable
        if given is not None or schema.categorical.all():
            scales = {1.0: _GIVEN_RANK if given is not None else max(scales.values())}
        kernels = [choose_kernel(given, [rows], schema, scale=scale) for scale in scales]
        parts = []
        for kernel, rank in zip(kernels, scales.values(), strict=True):
            part = principal_features(kernel, rows, rank, _LANDMARKS)
            part = part - part.mean(axis=0)
            if not is_traced(part):  # drop what cannot matter to a squared norm
                variances = np.einsum("ij,ij->j", part, part)
                part = part[:, variances >= 1e-7 * variances.max()]
            parts.append(part.astype(np.float32) if len(rows) > 64 else part)
        members = np.repeat(np.eye(len(parts)), [part.shape[1] for part in parts], axis=1)
        return Features(
            namespace(parts).concatenate(parts, axis=1), members, list(map(repr, kernels))
        )


def pair_names(first: Features, second: Features) -> list[str]:
    return [f"{a} with {b}" for a in first.names for b in second.names]


def squared_norms(covariances: Array, first: Features, second: Features) -> Array:
    """From `(resamples, i, j)` cross-covariances, each pair of kernels' squared norm."""
    squares = covariances * covariances
    norms = first.members @ matmul(squares, second.members.T.astype(squares.dtype))
    return norms.reshape(len(norms), -1).T


def rounding_error(statistics: Array, features: Features) -> Array:
    """How far apart two squared norms can be when they are in truth equal."""
    return 30 * namespace(statistics).finfo(features.values.dtype).eps * statistics.max(axis=1)


def flipped_norms(
    first: Features, second: Features, units: np.ndarray, count: int, key: Key
) -> tuple[Array, Resamples]:
    """The wild bootstrap: squared norms of the cross-covariance with each unit's sign flipped.

    Many units are flipped in random batches.
    """
    xp, size = namespace(first.values, second.values), int(units.max()) + 1
    slots = generator(0).permutation(size)[units] % (
        size if size <= MAX_PIECES else MAX_PIECES // 2
    )
    products = [matmul(first.values[rows].T, second.values[rows]) for rows in cell_members(slots)]
    terms = xp.stack(products) / len(units)
    signs = sign_flips(len(terms), count, key)
    flips = signs.columns.astype(terms.dtype)
    statistics = []
    for a in first.members > 0:
        for b in second.members > 0:
            block = terms[:, a][:, :, b].reshape(len(terms), -1)
            statistics.append((matmul(matmul(block, block.T), flips) * flips).sum(axis=0))
    return xp.stack(statistics).astype(float), signs


def permuted_norms(
    first: Features, second: Features, layout: np.ndarray, strata: np.ndarray, count: int, key: Key
) -> tuple[Array, Resamples, bool]:
    """HSIC with y's units, the rows of `layout`, permuted within their strata."""
    xp, n = namespace(first.values, second.values), layout.size
    a, b = first.values / n, xp.asarray(second.values)
    batches = _deal(strata) if n > _DIRECT_ROWS else None
    if batches is None:
        resamples = relabellings(np.arange(len(layout)), strata, count, key)
        a, b = a[layout.ravel()].T, b[layout]
        xp = namespace(a, b, resamples.columns)

        def covariances(orders: Array) -> Array:
            return matmul(a, xp.asarray(b)[orders].reshape(len(orders), n, -1))

        step = max(1, 2**21 // b.size)
    else:
        size = len(batches)
        resamples = relabellings(np.arange(size), np.zeros(size, dtype=int), count, key)
        rows, fixed = (
            layout[batches].reshape(size, -1),
            np.delete(layout, batches.ravel(), axis=0).ravel(),
        )
        left, right = (side[rows.T].reshape(rows.shape[1], -1) for side in (a, b))
        # Every batch of x against every batch of y; a permutation then only sums some of these.
        table = matmul(left.T, right).reshape(size, a.shape[1], size, -1).swapaxes(1, 2)
        table = (table + matmul(a[fixed].T, b[fixed]) / size).reshape(size**2, -1)

        def covariances(orders: Array) -> Array:
            chosen = (orders[:, :, None] == np.arange(size)).reshape(len(orders), -1)
            return matmul(chosen.astype(table.dtype), table).reshape(len(orders), a.shape[1], -1)

        step = 250
    orders = resamples.columns.T.astype(int)
    norms = [
        squared_norms(covariances(orders[at : at + step]), first, second)
        for at in range(0, len(orders), step)
    ]
    return namespace(norms).concatenate(norms, axis=1), resamples, batches is not None


def _deal(strata: np.ndarray) -> np.ndarray | None:
    """Units as `(batches, size)`, each column in one stratum; None if many are left over."""
    order, counts = generator(0).permutation(len(strata)), np.bincount(strata)
    dealt = order[ranks_within(strata[order]) < (counts - counts % _BATCHES)[strata[order]]]
    if len(dealt) < 0.9 * len(strata):
        return None
    return dealt[np.argsort(strata[dealt], kind="stable")].reshape(-1, _BATCHES).T
