"""A NumPyro model run forwards at posterior draws, after any change to it."""

import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from bayeskme.interop.coordinates import core, family
from bayeskme.interop.models import forward
from bayeskme.numerics.precision import Array


def read_sites(model: Callable[[], Any]) -> dict[str, bool]:
    """Each site's name, and whether the model leaves its value open.

    A site that is deterministic, a `Delta`, conditioned or substituted is not open: to put a
    posterior draw there would undo an intervention.
    """
    from numpyro import handlers

    sites: dict[str, bool] = {}
    pinned: set[str] = set()

    def note(message: dict) -> None:
        if message["type"] == "sample" and message["value"] is not None:
            pinned.add(message["name"])

    def visit(key: Array) -> None:
        seeded = handlers.substitute(handlers.seed(model, key), substitute_fn=note)
        for name, message in handlers.trace(seeded).get_trace().items():
            if message["type"] == "sample":
                sites[name] = name not in pinned and family(core(message["fn"])) != "Delta"
            elif message["type"] == "deterministic":
                sites[name] = False

    jax.eval_shape(visit, jax.random.key(0))
    return sites


def forward_by_name(
    model: Callable[[], Any],
    outputs: Sequence[str],
    used: Collection[str],
    key: Array,
    params: dict,
) -> dict:
    """Draw the outputs with the `used` parameters fixed, and each site's key set by its name.

    NumPyro deals out keys in order, so a site that is added or removed would change the noise of
    all that follow it, and two variants of a model would not be paired.
    """
    from numpyro.primitives import Messenger

    named, others = jax.random.split(key)

    class ByName(Messenger):
        def process_message(self, message: dict) -> None:
            if message["type"] == "sample" and message["kwargs"]["rng_key"] is None:
                number = zlib.crc32(message["name"].encode()) >> 1
                message["kwargs"]["rng_key"] = jax.random.fold_in(named, number)

    return forward(ByName(model), outputs, others, {n: v for n, v in params.items() if n in used})
