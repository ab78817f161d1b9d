"""Sharded results equal the single-device ones. The checks are in `on_devices.py`."""

import socket
import subprocess
import sys
from pathlib import Path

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
