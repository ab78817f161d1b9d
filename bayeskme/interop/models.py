"""A whole NumPyro model, split into a prior and a simulator."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bayeskme.numerics.precision import Array

_RECORD = " (record)"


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
    import numpyro

    # Only `substitute` and `condition` reach the sites inside a `scan`.
    def forget(message: dict) -> None:
        if message.get("is_observed") and message["name"] in outputs:
            fn, shape = message["fn"], jnp.shape(message["value"])
            batch = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
            message.update(fn=fn.expand(batch), value=None, is_observed=False)
            if message["kwargs"]["rng_key"] is None:
                message["kwargs"]["rng_key"] = numpyro.prng_key()

    return numpyro.handlers.substitute(model, substitute_fn=forget)


def without(model: Callable[[], Any], outputs: Collection[str]) -> Callable[[], Any]:
    """The model with its outputs hidden, which leaves the prior. Compiling drops their cost.

    Real outputs are NaN, so that a parameter which depends on one cannot pass unnoticed.
    """
    from numpyro import handlers

    def placeholder(message: dict) -> Array:
        if message["type"] != "sample" or message["name"] not in outputs:
            return None
        shape = message["fn"].shape(message["kwargs"]["sample_shape"])
        if message["value"] is not None:
            shape = jnp.broadcast_shapes(shape, jnp.shape(message["value"]))
        return jnp.full(shape, 1 if message["fn"].support.is_discrete else jnp.nan)

    return handlers.block(handlers.substitute(model, substitute_fn=placeholder), hide=list(outputs))


def visit_sites(
    model: Callable[[], Any], names: Collection[str], visit: Callable[[dict], tuple[Array, Any]]
) -> dict[str, Any]:
    """Run the model, where `visit(message)` gives each named site's value and a record to keep.

    A site in a `scan` is visited for one step, and its records come back stacked.
    """
    import numpyro

    def fill(message: dict) -> Array:
        if message["type"] != "sample" or message["name"] not in names:
            return None
        value, record = visit(message)
        numpyro.deterministic(message["name"] + _RECORD, record)
        return value

    handlers = numpyro.handlers
    trace = handlers.trace(handlers.substitute(model, substitute_fn=fill)).get_trace()
    # A `scope` prefixes a record's name again.
    kept = [name for name in trace if name.endswith(_RECORD)]
    return {
        name: trace[name + _RECORD if name + _RECORD in trace else _scoped(name, kept)]["value"]
        for name in names
    }


def _scoped(name: str, kept: Sequence[str]) -> str:
    return min((other for other in kept if other.endswith(name + _RECORD)), key=len)


def this_step(message: dict, series: Array) -> Array:
    """The part of a site's whole array that a message is about: one step, within a `scan`."""
    step = message["infer"].get("_scan_current_index")
    return series if step is None else series[step]


def forwards_only(model: Callable[[], Any]) -> Callable[[], Any]:
    """The model, refusing a reversed `scan`, in which NumPyro substitutes in the wrong order."""
    from numpyro.primitives import Messenger

    class Forwards(Messenger):
        def postprocess_message(self, message: dict) -> None:
            is_scan = message["type"] == "control_flow" and message["fn"].__name__ == "scan_wrapper"
            if is_scan and message["args"][-1]:
                sites = message["value"][1][0].trace.values()
                if any(site["type"] == "sample" for site in sites):
                    raise ValueError(
                        "`prior` draws inside `scan(..., reverse=True)`, whose values NumPyro "
                        "cannot set. Scan forwards over reversed inputs."
                    )

    return Forwards(model)
