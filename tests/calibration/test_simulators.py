"""A `JaxSimulator` runs the code as it is now, whatever kind of callable holds it."""

import pickle
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayeskme as bk
from bayeskme.calibration.running.execution import Runner
from bayeskme.calibration.running.ledger import predictive_runs
from bayeskme.calibration.running.simulators import Vectorized
from tests.oracles import close

K = np.array([1.0, 2.0, 3.0])
SETTINGS = {}


def outputs(simulator):
    runs = predictive_runs(Runner(simulator, None, None), {"k": K}, 0)
    assert not runs.first_traceback
    return np.ravel(runs.outputs)


def step(total, _):
    return total * SETTINGS["dose"][0], None


READERS = {
    "number": lambda key, p: p["k"] * float(SETTINGS["dose"][0]),
    "array": lambda key, p: (p["k"] * SETTINGS["dose"])[0],
    "body of a scan": lambda key, p: jax.lax.scan(step, p["k"], length=1)[0],
    "jitted": jax.jit(lambda key, p: (p["k"] * SETTINGS["dose"])[0]),
}


@pytest.mark.parametrize("name", READERS)
def test_a_changed_global_is_seen(name):
    SETTINGS["dose"] = np.full(2000, 2.0)
    first = bk.JaxSimulator(READERS[name])
    close(outputs(first), 2 * K, 0)
    SETTINGS["dose"] = np.full(2000, 3.0)
    close(outputs(bk.JaxSimulator(READERS[name])), 3 * K, 0)
    SETTINGS["dose"][0] = 5.0
    close(outputs(first), 5 * K, 0)


class Module(eqx.Module):
    dose: jax.Array

    def __call__(self, key, params):
        return params["k"] * self.dose.sum()


@dataclass
class Plain:
    dose: np.ndarray

    def __call__(self, key, params):
        return (params["k"] * self.dose).sum()


@pytest.mark.parametrize("kind, array", [(Module, jnp.full), (Plain, np.full)])
def test_unhashable_callables_run(kind, array):
    for dose in (1.0, 2.0):
        close(outputs(bk.JaxSimulator(kind(array(2, dose)))), 2 * dose * K, 0)


def noisy(key, params):
    SETTINGS["traces"] += 1
    return jax.nn.softplus(params["k"]) + jax.random.normal(key)


def test_unchanged_code_compiles_once_and_a_worker_traces_once():
    def record(event, duration, **details):
        events.append(event)

    events, SETTINGS["traces"] = [], 0
    jobs = [({"k": np.array(1.0)}, np.random.SeedSequence(0))]
    first = Vectorized(bk.JaxSimulator(noisy))(jobs)
    sent = pickle.dumps(Vectorized(bk.JaxSimulator(noisy)))
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        assert [pickle.loads(sent)(jobs) for _ in range(3)] == [first] * 3
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert SETTINGS["traces"] == 2
    assert not any("backend_compile" in event for event in events)
