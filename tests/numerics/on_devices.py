"""Run as a program, since JAX fixes its devices at start-up: `on_devices.py [ADDRESS RANK]`.

Each check compares a sharded result with the single-device one, and fails if they differ.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import bayeskme as bk
from bayeskme.numerics import tiles

rng = np.random.default_rng(0)
x, y = rng.normal(size=(3100, 3)), rng.normal(0.05, 1, size=(1300, 3))
kernel = bk.kernels.Gaussian(1.3)


def answers(x, y):
    return [
        bk.mmd_squared(x, y),
        kernel.gram(x, y),
        *bk.posterior(x).interval(y[:400]),
        bk.two_sample_test(x, y, kernel=kernel, num_permutations=19).null,
    ]


def with_devices(call):
    """The call's result, and how many devices held the results of its tiles."""
    seen, original = set(), tiles._call

    def recording(*args):
        result = original(*args)
        seen.update(jax.tree.leaves(result)[0].sharding.device_set)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_call", recording)
        return call(), len(seen)


def by_rows(array, mesh):
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def check_equal(found, expected, rtol=1e-10):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * np.abs(b).max())


def loss(shift, lengthscale, rows):
    return bk.mmd_squared(rows + shift, y, kernel=bk.kernels.Gaussian(lengthscale))


def check_mesh(mesh, expected):
    with jax.set_mesh(mesh):
        found, count = with_devices(lambda: answers(x, y))
        with jax.enable_x64():
            rows = by_rows(x, mesh)
        check_equal([bk.mmd_squared(rows, y)], expected[:1])
    assert count == mesh.size
    check_equal(found, expected)


def check_traced(mesh):
    slopes = jax.jit(jax.value_and_grad(loss, (0, 1)))
    with jax.enable_x64():
        expected = jax.tree.leaves(slopes(0.3, 1.3, x))
        with jax.set_mesh(mesh):
            compiled = slopes.lower(0.3, 1.3, by_rows(x, mesh))
            assert "manual_computation" in compiled.as_text()
            check_equal(jax.tree.leaves(slopes(0.3, 1.3, by_rows(x, mesh))), expected)


def main(address=None, rank=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if address else 4)
    if address:
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    with jax.default_device(jax.local_devices()[0]):
        expected, count = with_devices(lambda: answers(x, y))
    assert count == 1
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    check_mesh(mesh, expected)
    check_traced(mesh)
    if address:
        with jax.set_mesh(mesh), pytest.raises(ValueError, match="different data"):
            bk.mmd_squared(x + 1e-3 * int(rank), y, kernel=kernel)
        return
    found, count = with_devices(lambda: answers(x, y))
    assert count == 4
    check_equal(found, expected)
    check_traced(jax.make_mesh((4,), ("a",), (AxisType.Auto,)))
    # Concrete data inside a caller's own parallel program, as in NumPyro's parallel chains.
    scaled = jax.pmap(lambda a: a * bk.mmd_squared(x, y))(jnp.ones(4))
    check_equal(scaled, expected[:1] * 4, 1e-6)
    with jax.set_mesh(mesh):
        check_equal([jax.jit(lambda a: a * bk.mmd_squared(x, y))(1.0)], expected[:1], 1e-6)


if __name__ == "__main__":
    main(*sys.argv[1:])
