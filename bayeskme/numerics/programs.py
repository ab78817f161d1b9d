"""Telling whether a user's function still computes what it did when it was compiled.

JAX finds compiled code by a function's identity, and so misses a global that has changed.
Tracing is cheap beside compiling, so we trace again and compare the programs.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from bayeskme.numerics.conversions import separate_conversions


class Program:
    """What `function` computes now, on arguments like `args`. Equal programs compute the same."""

    def __init__(self, function: Callable, *args: Any) -> None:
        # A new axis name keeps JAX from reusing its traces of inner functions, like a scan's body.
        trace = jax.make_jaxpr(lambda *a: function(*a), axis_env=[(object(), 1)], return_shape=True)
        with separate_conversions():
            self._jaxpr, shapes = trace(*args)
        self._outputs = jax.tree.structure(shapes)
        self._key = jax.tree.structure(args), self._outputs, _describe(self._jaxpr)
        self._hash = hash(self._key)

    def __call__(self, *args: Any) -> Any:
        values = jax.core.eval_jaxpr(self._jaxpr.jaxpr, self._jaxpr.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(self._outputs, values)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


def _describe(value: Any) -> Hashable:
    """A jaxpr, or a parameter of one of its operations, in a form that compares by content."""
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if not isinstance(value, ClosedJaxpr | Jaxpr):
        return value if isinstance(value, Hashable) else object()
    jaxpr = value.jaxpr if isinstance(value, ClosedJaxpr) else value
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return variable.aval, digest(variable.val)
        return variable.aval, numbers.setdefault(variable, len(numbers))

    parts: list[Hashable] = [*map(digest, getattr(value, "consts", ()))]
    parts += map(name, [*jaxpr.constvars, *jaxpr.invars])
    for step in jaxpr.eqns:
        # The rules of a custom derivative are new objects in every trace, and change no value.
        custom = step.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        params = [step.params["call_jaxpr"]] if custom else list(step.params.items())
        parts.append((step.primitive, _describe(params), *map(name, [*step.invars, *step.outvars])))
    return *parts, *map(name, jaxpr.outvars)


def digest(constant: Any) -> Hashable:
    """An array's contents, in brief. A traced one has none, and equals nothing."""
    if isinstance(constant, jax.core.Tracer):
        return object()
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(
        constant.dtype, jax.dtypes.prng_key
    ):
        with jax.core.eval_context():
            constant = jax.random.key_data(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).digest()
