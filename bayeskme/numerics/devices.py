"""Spreading rows over devices and hosts, with JAX's own sharding.

Every device sees all of the points and computes some rows of the kernel matrix, so the n² work is
divided and nothing but results is exchanged.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bayeskme.numerics.precision import Array, inside_trace, to_host

ROWS, WHOLE = PartitionSpec("rows"), PartitionSpec()


def row_mesh() -> Mesh | None:
    """The devices for concrete rows: those of `jax.set_mesh`, the default one, or all local ones.

    None stands for a single CPU, which reads NumPy arrays where they are.
    """
    if not inside_trace() and not (mesh := jax.sharding.get_mesh()).empty:
        return _in_a_row(tuple(mesh.devices.flat))
    default = jax.default_device.value
    devices = [default] if isinstance(default, jax.Device) else jax.local_devices(backend=default)
    return None if len(devices) == 1 and devices[0].platform == "cpu" else _in_a_row(tuple(devices))


@cache
def _in_a_row(devices: tuple) -> Mesh:
    return Mesh(np.array(devices), ("rows",))


def place(tree: Any, mesh: Mesh | None, spec: PartitionSpec) -> Any:
    """Put NumPy arrays on the devices, whole or by rows. Each host reads only its own part."""
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda a: jax.make_array_from_callback(a.shape, sharding, np.asarray(a).__getitem__), tree
    )


def require_same_on_all_hosts(arrays: list[np.ndarray], mesh: Mesh) -> None:
    """Refuse hosts that hold different rows, which would silently mix two problems."""
    if not mesh.is_multi_process:
        return
    ramps = [np.linspace(1, 2, a.size) for a in arrays]
    sums = [np.arctan(a.ravel()) @ ramp for a, ramp in zip(arrays, ramps, strict=True)]
    mine = np.array([sum(a.size for a in arrays), sum(sums)])
    every = to_host(place(np.tile(mine, (mesh.size, 1)), mesh, ROWS))
    if np.ptp(every, axis=0).max() > 1e-12 * every[:, 0].max():
        raise ValueError(
            "The processes of the mesh hold different data or kernels. Give each the same, or one "
            "global JAX array. To combine data that each holds apart, merge `bk.sketch` results."
        )


def traced_map(function: Callable[[Any, Array], Any], operands: Any, count: int) -> Any:
    """Stack `function(operands, i)` for each i below `count`, dealt to the caller's mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes or count == 1:
        return jax.lax.map(partial(function, operands), jnp.arange(count))
    arrays, static = eqx.partition(operands, eqx.is_array)
    each = -(-count // mesh.size)

    def share(arrays: Any) -> Any:
        first = jax.lax.axis_index(mesh.axis_names) * each
        indices = jnp.minimum(first + jnp.arange(each), count - 1)
        part = jax.lax.map(partial(function, eqx.combine(arrays, static)), indices)
        return jax.lax.all_gather(part, mesh.axis_names, tiled=True)

    stacked = jax.shard_map(share, in_specs=WHOLE, out_specs=WHOLE, check_vma=False)(arrays)
    return jax.tree.map(lambda a: a[:count], stacked)
