"""The pooled posterior as a NumPyro model, and its draws for ArviZ."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from bayeskme.interop.arviz import to_arviz
from bayeskme.interop.distributions import is_distribution
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import Schema, read
from bayeskme.numerics.precision import Array, as_float
from bayeskme.numerics.randomness import Key, generator
from bayeskme.posteriors.pooled.grouping import Grouping
from bayeskme.posteriors.pooled.hyperparameters import LENGTHSCALE, Hyperparameters, Values
from bayeskme.posteriors.pooled.joint import Joint
from bayeskme.posteriors.pooled.rows import Rows

_MOST_POINTS = 2_000  # rows of z; their correlations cost the cube of that
_MOST_VALUES = 200_000_000  # in one export


def model(rows: Rows, priors: Any, z: Any, groups: Any) -> Callable[[], Any]:
    """See `PooledPosterior.model`."""
    import numpyro
    import numpyro.distributions as dist

    sites = Hyperparameters(rows.fit)
    chosen = sites.read_priors(priors)
    if z is None and groups is not None:
        raise ValueError("`groups` chooses whose embeddings are drawn at `z`, so give `z` too.")
    joint = None
    if z is not None:
        joint = Joint.at(rows, _read_points(rows, z)[0], _numbers(rows, groups))
        shape = joint.noise_shape(sites.blocks(sites.fitted))

    # NumPyro first runs a model step by step, which would compile each operation by itself.
    @jax.jit
    def evaluate(values: Values, normals: Array) -> tuple[Array, Array]:
        with jax.default_matmul_precision("highest"):
            drawn = joint and joint.draw(sites.blocks(values), normals)
            return sites.log_likelihood(values), drawn

    def pooled_model() -> Any:
        values = {name: _site(name, prior) for name, prior in chosen.items()}
        noise = joint and numpyro.sample("embedding_noise", dist.Normal().expand(shape).to_event())
        log_likelihood, embedding = evaluate(values, noise)
        numpyro.factor("pooled_rows", log_likelihood)
        if joint:
            values["embedding"] = numpyro.deterministic("embedding", embedding)
        return values

    return pooled_model


def export(rows: Rows, z: Any, num_draws: int | None, mcmc: Any, groups: Any, key: Key) -> Any:
    """See `PooledPosterior.to_arviz`."""
    (points, schema), numbers = _read_points(rows, z), _numbers(rows, groups)
    sites, rng = Hyperparameters(rows.fit), generator(key)
    if mcmc is not None and num_draws is not None:
        raise ValueError("There is one draw for each of those in `mcmc`, so leave `num_draws` out.")
    drawn, chains = ({}, 1) if mcmc is None else _read_draws(mcmc, sites)
    count = len(drawn["sd_between"]) if drawn else 1000 if num_draws is None else num_draws
    if checks.count(count, "num_draws") * len(numbers) * len(points) > _MOST_VALUES:
        raise ValueError(
            f"Draws times groups times rows of `z` is limited to {_MOST_VALUES:,}. Take fewer of "
            "one of them; `groups` chooses some groups."
        )
    joint = Joint.at(rows, points, numbers)
    if drawn:
        shape = joint.noise_shape(sites.blocks(sites.fitted))
        each = (sites.blocks({name: own[i] for name, own in drawn.items()}) for i in range(count))
        draws = np.stack([joint.draw(blocks, rng.standard_normal(shape)) for blocks in each])
    else:
        draws = joint.fitted_draws(count, rng)

    variables = {"posterior": {"embedding": draws, **drawn}, "constant_data": {"z": points}}
    if hasattr(mcmc, "get_extra_fields") and "diverging" in (extra := mcmc.get_extra_fields()):
        variables["sample_stats"] = {"diverging": extra["diverging"]}
    grouping = rows.fit.structure.grouping
    dims = {"embedding": ["group", "point"], "z": ["point", "column"]}
    dims |= {name: ["input" if name == LENGTHSCALE else "block"] for name in drawn}
    coords = {
        "group": _group_labels(grouping, numbers),
        "point": np.arange(len(points)),
        "column": schema.labels,
        "block": _block_labels(rows.fit.widths),
        "input": [] if grouping.inputs is None else grouping.inputs.schema.labels,
    }
    return to_arviz(variables, dims, coords, chains=chains)


def _site(name: str, prior: Any) -> Array:
    """A fixed value is recorded too, so that the samples hold every hyperparameter."""
    import numpyro

    if not is_distribution(prior):
        return numpyro.deterministic(name, prior)
    if prior.event_shape:
        return numpyro.sample(name, prior)
    with numpyro.plate("pooled_inputs" if name == LENGTHSCALE else "pooled_blocks", *prior.shape()):
        return numpyro.sample(name, prior)


def _read_points(rows: Rows, z: Any) -> tuple[np.ndarray, Schema]:
    points, schema = read(z, "z", rows.mixture.schema)
    checks.require_concrete(points, what="Drawing all groups", remedy="Make `z` outside `jit`.")
    advice = "Each group's own `interval` and `band` have no limit."
    checks.dense_size(len(points), "The joint distribution at `z`", advice, _MOST_POINTS)
    return points, schema


def _numbers(rows: Rows, groups: Any) -> np.ndarray:
    """The positions of the named groups, or of all."""
    places = {name: number for number, name in enumerate(rows.fit.structure.grouping.names)}
    if groups is None:
        return np.arange(len(places))
    if isinstance(groups, str) or not np.iterable(groups) or not (names := list(groups)):
        raise TypeError(f"`groups` must be a list of groups' names, such as {list(places)[:2]}.")
    if unknown := [n for n in names if not isinstance(n, Hashable) or n not in places]:
        raise ValueError(f"`groups` names {unknown[:3]}, but the first are {list(places)[:3]}.")
    return np.array([places[name] for name in names])


def _read_draws(mcmc: Any, sites: Hyperparameters) -> tuple[dict[str, np.ndarray], int]:
    """Each site's draws, chain after chain, and the number of chains."""
    samples = mcmc.get_samples(group_by_chain=True) if hasattr(mcmc, "get_samples") else mcmc
    if not isinstance(samples, Mapping):
        raise TypeError("`mcmc` must be a NumPyro `MCMC` that has run, or its `get_samples()`.")
    drawn = {}
    for name, fitted in sites.fitted.items():
        # `numpyro.handlers.scope` puts a prefix and a slash before each name.
        found = [name] if name in samples else [s for s in samples if s.endswith(f"/{name}")]
        if len(found) != 1 or np.shape(samples[found[0]])[1:][-1:] != fitted.shape:
            raise ValueError(
                f"`mcmc` must have one site {name!r}, with draws of shape {fitted.shape}. Run "
                "this result's own `model`, and pass a dict of its sites if there are several."
            )
        drawn[name] = as_float(samples[found[0]])
    shapes = {values.shape[:-1] for values in drawn.values()}
    if len(shapes) > 1 or len(shape := shapes.pop()) > 2:
        raise ValueError("The sites of `mcmc` must have the same chains and number of draws.")
    flat = {name: values.reshape(-1, values.shape[-1]) for name, values in drawn.items()}
    return flat, shape[0] if len(shape) == 2 else 1


def _group_labels(grouping: Grouping, numbers: np.ndarray) -> dict[str, list]:
    """The groups' names and, if they are nested, their label at each level."""
    names: list[Any] = [grouping.names[number] for number in numbers]
    labels = {"group": names}
    for depth, level in enumerate(grouping.levels if len(grouping.levels) > 1 else []):
        labels[level.title + "_" * (level.title in labels)] = [name[depth] for name in names]
    return labels


def _block_labels(widths: np.ndarray) -> list[str]:
    runs = zip(np.cumsum(widths) - widths + 1, np.cumsum(widths), strict=True)
    return [*(f"axis {a}" if a == b else f"axes {a}-{b}" for a, b in runs), "rest"]
