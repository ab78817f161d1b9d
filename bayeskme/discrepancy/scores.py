"""Draws and a target, as points in unconstrained space and the log density's gradient there."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from bayeskme.interop.arviz import is_mcmc_output, stacked_draws
from bayeskme.interop.distributions import is_distribution
from bayeskme.numerics.inputs import Schema, read, same_length
from bayeskme.numerics.precision import (
    Array,
    as_float,
    float64_scope,
    in_float64,
    inside_trace,
    is_traced,
)

_BATCH = 256  # draws whose gradients are in memory at once
_EAGER_DRAWS = 4096  # up to here, compiling a log density takes longer than running it
_MAX_CHAINS = 16  # without known shapes, a first axis this short is taken for chains


class Scored(NamedTuple):
    """One row per draw, chain after chain."""

    points: Array
    scores: Array
    schema: Schema


def read_scored(
    draws: Any, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> Scored:
    """Evaluate a log density, a NumPyro distribution or a NumPyro model at the draws.

    Inside a caller's `jit`, `grad` or `vmap` that happens in the caller's trace, since the target
    may close over traced values. Nothing can be checked there: a draw outside the support gets NaN.
    """
    if not isinstance(args, tuple | list):
        raise TypeError("`model_args` must be a tuple of the model's arguments, like (x, y).")
    schema, unconstrain = None, lambda draw: draw
    if (model := _as_model(target, args, kwargs)) is None:
        values, schema = _read_free(draws)
        if schema is not None and _takes_names(target, schema):
            values = dict(zip(schema.names, values.T, strict=True))
            schema = schema.select(
                np.argsort(list(map(str, schema.names)))
            )  # as JAX flattens a dict
        log_density = partial(_scalar, target)
    else:
        from numpyro.handlers import block
        from numpyro.infer.util import potential_energy, unconstrain_fn

        # `block` hides the target's sites from any model that this call is a part of.
        values = _read_sites(draws, block(_latent_shapes)(model), is_distribution(target))
        unconstrain = block(partial(unconstrain_fn, model, (), {}))

        def log_density(draw: Any) -> Array:  # type: ignore[misc]
            return -block(potential_energy)(model, (), {}, draw)

    def evaluate(draw: Any) -> tuple[Array, Array]:
        point = unconstrain(draw)
        density, score = jax.value_and_grad(log_density)(point)
        score = jnp.where(jnp.isfinite(density), ravel_pytree(score)[0], jnp.nan)
        return ravel_pytree(point)[0], score

    points, scores = _map(evaluate, values, model is None)
    if not is_traced(points, scores) and (bad := (~np.isfinite(points + scores).all(axis=1)).sum()):
        raise ValueError(
            f"`target` has no finite log density and gradient at {bad} of the `draws`. They lie "
            "outside its support or on the edge, so check that they are in the target's own units."
        )
    return Scored(points, scores, schema or Schema.numeric(points.shape[1]))


def _map(function: Callable, values: Any, few_steps: bool) -> tuple[Array, ...]:
    """The function's results for every draw, a batch at a time."""
    if inside_trace():
        return tuple(map(as_float, jax.lax.map(function, values, batch_size=_BATCH)))
    # Nothing is compiled for later calls, by when the target may close over other values.
    size, mapped = len(jax.tree.leaves(values)[0]), jax.vmap(function)
    mapped = mapped if few_steps and size <= _EAGER_DRAWS else jax.jit(mapped)
    batches = np.minimum(np.arange(-(-size // _BATCH) * _BATCH), size - 1).reshape(-1, _BATCH)
    parts = [in_float64(mapped, jax.tree.map(lambda a, at=at: a[at], values)) for at in batches]
    return tuple(np.concatenate(pieces)[:size] for pieces in zip(*parts, strict=True))


def _scalar(log_density: Callable, draw: Any) -> Array:
    remedy = (
        "`target` must map one draw to one log density, in `jax.numpy`. If it is a NumPyro "
        "model, pass its arguments as `model_args` or `model_kwargs`."
    )
    try:
        value = log_density(draw)
    except (TypeError, ValueError, AssertionError, KeyError, IndexError) as error:
        raise TypeError(f"{remedy} It raised {error!r}.") from error
    if value is None or jnp.size(value) != 1:
        raise TypeError(f"{remedy} It returned {value!r}.")
    return jnp.sum(value)


def _takes_names(log_density: Callable, schema: Schema) -> bool:
    """Whether the function works on a dict of the columns, and so can match them by name."""
    if not schema.named:
        return False
    try:
        jax.eval_shape(partial(_scalar, log_density), dict.fromkeys(schema.names, 0.0))
    except (TypeError, AttributeError):
        return False
    return True


def _in_index_order(names: list[Any]) -> list[Any]:
    """Columns like "w[1, 0]" in the order of their indices. Other labels keep their own order."""
    found = [re.fullmatch(r"[^\[]*((?:\[[\d, ]+\])+)", str(name)) for name in names]
    indices = [tuple(map(int, re.findall(r"\d+", match[1]))) for match in found if match]
    if len(indices) < len(names):
        return names
    return [name for _, name in sorted(zip(indices, names, strict=True))]


def _as_model(target: Any, args: Sequence[Any], kwargs: Mapping | None) -> Callable | None:
    """The target as a model of no arguments; None for a log density."""
    if is_distribution(target):
        import numpyro

        return partial(numpyro.sample, "draws", target)
    if not callable(target):
        raise TypeError(
            f"`target` must be a log density, a NumPyro distribution or a model, not {target!r}."
        )
    if args or kwargs:
        return partial(target, *args, **(kwargs or {}))
    try:
        inspect.signature(target).bind()
    except TypeError:
        return None
    return target


def _latent_shapes(model: Callable) -> dict[str, tuple[int, ...]]:
    from numpyro import handlers
    from numpyro.distributions import biject_to

    shapes = {}

    def fill(site: dict) -> Array:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if site["fn"].support.is_discrete:
            raise ValueError(
                f"`target` is discrete in {site['name']!r}, so it has no gradient. Sum that site "
                "out, pass it as observed data, or compare samples with `two_sample_test`."
            )
        shape = shapes[site["name"]] = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
        transform = biject_to(site["fn"].support)
        return transform(jnp.zeros(transform.inverse_shape(shape)))

    with nullcontext() if inside_trace() else float64_scope():
        jax.eval_shape(lambda: handlers.substitute(model, substitute_fn=fill)() is None)
    if not shapes:
        raise ValueError("`target` has no unobserved `numpyro.sample` sites to test.")
    return shapes


def _numbers(data: Any, name: str) -> tuple[np.ndarray, Schema]:
    matrix, schema = read(data, name)
    if schema.categorical.any():
        raise TypeError(f"`{name}` holds categories, but a Stein discrepancy needs numbers.")
    return matrix, schema


def _array(data: Any, name: str) -> np.ndarray:
    """Checked numbers in their own shape."""
    shape = np.shape(data)
    flat = np.reshape(data, (-1, shape[-1])) if len(shape) > 2 else data
    return _numbers(flat, name)[0].reshape(shape or (1,))


def _read_sites(draws: Any, shapes: Mapping[str, tuple], single: bool) -> dict[str, np.ndarray]:
    """Each latent site as `(draws, *shape)`. Other entries, such as deterministic ones, go."""
    if is_mcmc_output(draws):
        draws = stacked_draws(draws, "draws")
    if not isinstance(draws, Mapping):
        names = list(getattr(draws, "columns", ()))
        columns = {site: [c for c in names if str(c).partition("[")[0] == site] for site in shapes}
        if len(shapes) == 1 and not any(columns.values()):
            draws = dict.fromkeys(shapes, draws)
        else:
            draws = {
                site: draws[_in_index_order(found)] for site, found in columns.items() if found
            }
    elif single:
        draws = {
            "draws": next(iter(draws.values())) if len(draws) == 1 else read(draws, "draws")[0]
        }
    if missing := [site for site in shapes if site not in draws]:
        raise ValueError(
            f"`draws` lacks the model's sites {missing}. Give their draws by name, or, if they "
            "are observed, pass the data in `model_args` or `model_kwargs`."
        )
    values: dict[str, np.ndarray] = {}
    for site, shape in shapes.items():
        name = "draws" if single else f"draws[{site!r}]"
        array, size = _array(draws[site], name), math.prod(shape)
        # A tall table of several columns is rows of vectors, not many short chains.
        leading = (1,) if array.ndim == 2 and len(array) > _MAX_CHAINS >= array.shape[1] else (1, 2)
        if not any(array.shape[axes:] in (shape, (size,)) for axes in leading):
            raise ValueError(
                f"`{name}` has shape {array.shape}, but one draw of `target` has shape {shape}. "
                "Put the draws, or chains and then draws, on the leading axes."
            )
        values[site] = array.reshape(-1, *shape)
        same_length(name, len(values[site]), len(next(iter(values.values()))))
    return values


def _read_free(draws: Any) -> tuple[Any, Schema | None]:
    """Draws for a log density, which gets one in the form given: a number, a row or a dict."""
    if is_mcmc_output(draws):
        posterior = getattr(draws, "posterior", draws)
        return {
            name: _array(rows, f"draws[{name!r}]").reshape(
                -1, *posterior[name].transpose("chain", "draw", ...).shape[2:]
            )
            for name, rows in stacked_draws(draws, "draws").items()
        }, None
    if isinstance(draws, Mapping) and draws:
        values = {name: _unchained(_array(v, f"draws[{name!r}]")) for name, v in draws.items()}
        for name, array in values.items():
            same_length(f"draws[{name!r}]", len(array), len(next(iter(values.values()))))
        return values, None
    if hasattr(draws, "columns"):
        return _numbers(draws, "draws")
    array = _array(draws, "draws")
    return (array.reshape(-1, *array.shape[2:]) if array.ndim > 2 else _unchained(array)), None


def _unchained(array: np.ndarray) -> np.ndarray:
    chained = array.ndim > 1 and len(array) <= _MAX_CHAINS < array.shape[1]
    return array.reshape(-1, *array.shape[2:]) if chained else array
