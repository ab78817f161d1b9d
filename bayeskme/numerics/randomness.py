"""Random numbers from a key: the same draws whether or not the key is traced, in any precision."""

import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from bayeskme.numerics.precision import Array, in_float64, is_traced

Key: TypeAlias = Any  # an int or a JAX key


def _words(key: Key) -> Array:
    """The key as unsigned words; the int k and `jax.random.key(k)` give the same ones."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return np.array(divmod(int(key) % 2**64, 2**32), dtype=np.uint32)
    if hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = in_float64(jax.random.key_data, key)
    if hasattr(key, "dtype") and key.dtype.kind in "iu" and key.shape in ((), (2,), (4,)):
        return key if key.shape else key * np.arange(2, dtype=key.dtype)
    raise TypeError(f"`key` must be an int or one JAX key, not {key!r}.")


def generator(key: Key, *stream: int) -> np.random.Generator:
    """A NumPy generator for a concrete key; each `stream` is independent of the others."""
    words = _words(key)
    if is_traced(words):
        raise TypeError("`key` cannot be traced here: pass an int, outside `jit`.")
    seeds = np.random.SeedSequence(np.asarray(words).tolist(), spawn_key=stream)
    return np.random.default_rng(seeds)


def draw(
    key: Key, shape: tuple[int, ...], sampler: Callable[[np.random.Generator], np.ndarray]
) -> Array:
    """Run a NumPy sampler that returns `shape`. The key may be traced."""
    words = _words(key)
    if not is_traced(words):
        return sampler(generator(words))
    result = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(float))
    return jax.pure_callback(
        lambda words: sampler(generator(np.asarray(words))).astype(result.dtype),
        result,
        words,
        vmap_method="sequential",
    )


def normal(key: Key, shape: tuple[int, ...]) -> Array:
    """Standard normal draws."""
    return draw(key, shape, lambda rng: rng.standard_normal(shape))


def subset(rows: int, size: int) -> np.ndarray:
    """A fixed random choice of at most `size` of the rows, in order."""
    if rows <= size:
        return np.arange(rows)
    return np.sort(generator(0).choice(rows, size, replace=False, shuffle=False))


def quasi_uniform(size: int, width: int, key: Key = 0) -> np.ndarray:
    """Evenly spread points in the open unit cube. More columns leave the first ones unchanged."""
    from scipy.stats import qmc

    grid = qmc.Sobol(width, scramble=False, bits=30).random_base2((size - 1).bit_length())[:size]
    shift = (generator(key).random(width) * 2**30).astype(np.int64)
    return (((grid * 2**30).astype(np.int64) ^ shift) + 0.5) / 2**30
