"""Sharded results equal the single-device ones. The checks are in `on_devices.py`."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import bayeskme as bk
from bayeskme.numerics.gram import Gram

PROGRAM = [sys.executable, str(Path(__file__).with_name("on_devices.py"))]


def run_all(*argument_lists):
    processes = [
        subprocess.Popen([*PROGRAM, *arguments], stderr=subprocess.PIPE, text=True)
        for arguments in argument_lists
    ]
    try:
        for process in processes:
            errors = process.communicate(timeout=300)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


def test_four_devices_on_one_host():
    run_all([])


def test_two_hosts_over_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_all([address, "0"], [address, "1"])


def test_an_accelerator_gets_larger_tiles_and_the_same_numbers(rng, monkeypatch):
    x, weights = rng.normal(size=(1500, 2)), rng.normal(size=1500)
    gram = Gram(bk.kernels.Gaussian(1.0), x)
    expected = gram @ weights, gram.quadratic(weights)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert len(gram._tiling((x,), (x,)).left) == 1
    np.testing.assert_allclose(gram @ weights, expected[0], atol=1e-10)
    np.testing.assert_allclose(gram.quadratic(weights), expected[1])


def test_tiles_ask_for_full_precision_products(rng):
    x = rng.normal(size=(20, 3))
    dot = bk.kernels.Custom(lambda a, b: a @ b)
    program = jax.jit((dot + bk.kernels.Gaussian(1.0)).gram).lower(x).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
