"""A whole NumPyro model, split into a prior and a simulator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bayeskme.numerics.precision import Array


def output_sites(model: Callable[[], Any], names: str | Sequence[str] | None) -> dict[str, Any]:
    """The shape and type of each named site; by default of those observed, or else the last."""
    from numpyro import distributions, handlers

    order: list[str] = []
    observed: list[str] = []

    def inspect(key: Array) -> dict[str, Array]:
        trace = handlers.trace(handlers.seed(model, key)).get_trace()
        sites = {n: m for n, m in trace.items() if m["type"] in ("sample", "deterministic")}
        for name, message in sites.items():
            if isinstance(message.get("fn"), distributions.Unit):
                raise ValueError(
                    f"`simulator` has a factor, {name!r}, which running it forwards would ignore. "
                    "Write the data as a `numpyro.sample` site."
                )
        order.extend(sites)
        observed.extend(name for name, message in sites.items() if message.get("is_observed"))
        return {name: message["value"] for name, message in sites.items()}

    shapes = jax.eval_shape(inspect, jax.random.key(0))
    if not order:
        raise TypeError(
            "`simulator` takes no arguments and has no NumPyro sites. A plain simulator is a "
            "function `simulator(rng, params)`."
        )
    chosen = [names] if isinstance(names, str) else names or observed or order[-1:]
    if missing := [name for name in chosen if name not in shapes]:
        raise ValueError(f"`simulator` has no sites {missing}; name its outputs among {order}.")
    return {name: shapes[name] for name in chosen}


def forward(model: Callable[[], Any], outputs: Sequence[str], key: Array, params: dict) -> dict:
    """Draw the outputs, and any other site that `params` does not fix."""
    from numpyro import handlers

    fixed = handlers.substitute(handlers.seed(_unobserved(model, outputs), key), params)
    trace = handlers.trace(fixed).get_trace()
    if unused := [name for name in params if name not in trace]:
        raise ValueError(f"`prior` has sites {unused} that the model lacks; use the same names.")
    return {name: trace[name]["value"] for name in outputs}


def _unobserved(model: Callable[[], Any], outputs: Sequence[str]) -> Callable[[], Any]:
    """The model with its outputs drawn afresh, in the shape of any data that `obs=` gave."""
    from numpyro.primitives import Messenger

    class Forget(Messenger):
        def process_message(self, message: dict) -> None:
            if message.get("is_observed") and message["name"] in outputs:
                fn, shape = message["fn"], jnp.shape(message["value"])
                batch = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
                message.update(fn=fn.expand(batch), value=None, is_observed=False)

    return Forget(model)


def without(model: Callable[[], Any], outputs: Mapping[str, Any]) -> Callable[[], Any]:
    """The model with its outputs hidden, which leaves the prior. Compiling drops their cost."""
    from numpyro import handlers

    def placeholder(message: dict) -> Array:
        like = outputs.get(message.get("name", "")) if message["type"] == "sample" else None
        return None if like is None else jnp.ones(like.shape, like.dtype)

    return handlers.block(handlers.substitute(model, substitute_fn=placeholder), hide=list(outputs))
