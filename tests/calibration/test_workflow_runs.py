"""No run is lost or changed by executors, interrupts, kills or checkpoints."""

import errno
import multiprocessing
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray

import bayeskme as bk
from bayeskme.calibration import work
from bayeskme.calibration.storage import journal
from bayeskme.calibration.storage.checkpoint import Checkpoint
from models.benchmark_tasks import two_moons
from models.cheap import nearest_runs

PRIOR, SIMULATOR = two_moons()
NORMAL = {"a": dist.Normal(0, 1)}
OBSERVED = [0.1, 0.2]
VERSION_1 = Path(__file__).parent / "data" / "checkpoint_v1.nc"


def fit(simulator=SIMULATOR, **options):
    return bk.calibrate(PRIOR, simulator, OBSERVED, **{"num_simulations": 150, **options})


def draws(result):
    return result.sample(20, key=0)["theta"]


class Counting:
    def __init__(self, interrupt_at=None):
        self.calls, self.interrupt_at = 0, interrupt_at

    def __call__(self, rng, params):
        if self.calls == self.interrupt_at:
            raise KeyboardInterrupt
        self.calls += 1
        return SIMULATOR(rng, params)


@pytest.fixture(scope="module")
def uninterrupted():
    return fit()


@pytest.fixture(scope="module")
def expected(uninterrupted):
    return draws(uninterrupted)


def test_threads_and_processes_give_the_same_draws(expected):
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(draws(fit(executor=pool, batch_size=7)), expected)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(draws(fit(executor=pool)), expected)
    assert not np.array_equal(draws(fit(key=1)), expected)


def test_dask_gives_the_same_draws(expected):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, processes=False, **options) as cluster,
        Client(cluster) as client,
    ):
        result = fit(executor=client.get_executor(), batch_size=10)
    np.testing.assert_array_equal(draws(result), expected)


def test_a_jax_simulator_compiles_once_and_ignores_batching():
    traces = []

    def simulate(key, params):
        traces.append(params["theta"].dtype)
        return params["theta"] + 0.1 * jax.random.normal(key, (2,))

    here = fit(bk.JaxSimulator(simulate), method=nearest_runs)
    assert traces == [np.float32]
    with ThreadPoolExecutor(2) as pool:
        there = fit(bk.JaxSimulator(simulate), method=nearest_runs, executor=pool, batch_size=11)
    np.testing.assert_array_equal(draws(here), draws(there))


def test_an_interrupt_hands_back_the_finished_runs():
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(Counting(interrupt_at=90))
    assert len(caught.value.runs) == 90
    more = fit(runs=caught.value.runs, num_simulations=60)
    assert len(np.unique(more.runs.parameters["theta"], axis=0)) == 150


def test_an_error_in_the_method_hands_back_the_finished_runs():
    def method(study):
        study.run(study.prior.sample(40, study.rng()))
        raise MemoryError

    with pytest.raises(MemoryError) as caught:
        fit(method=method)
    assert caught.value.runs.outputs.shape == (40, 2)


KILLED = """
import itertools, os, signal, sys
import bayeskme as bk
from models.benchmark_tasks import two_moons

(prior, moon), calls = two_moons(), itertools.count()
def simulator(rng, params):
    if next(calls) == 95:
        os.kill(os.getpid(), signal.SIGKILL)
    return moon(rng, params)
path = sys.argv[1]
bk.calibrate(prior, simulator, [0.1, 0.2], num_simulations=150, checkpoint=path, batch_size=10)
"""


def test_a_killed_run_resumes_to_the_same_answer(tmp_path, expected):
    path, root = tmp_path / "runs.nc", Path(__file__).parents[2]
    child = subprocess.run([sys.executable, "-c", KILLED, path], cwd=root)
    assert child.returncode == -signal.SIGKILL
    stored, simulator = len(bk.load_runs(path)), Counting()
    assert 85 < stored <= 95
    for checks in (1, 2):  # each resumption makes one stored run again
        np.testing.assert_array_equal(draws(fit(simulator, checkpoint=path)), expected)
        assert simulator.calls == 150 - stored + checks
    assert len(fit(simulator, checkpoint=path, num_simulations=200).runs) == 200
    assert simulator.calls == 200 - stored + 3 and len(bk.load_runs(path)) == 200


def test_gaps_cost_only_the_missing_runs(tmp_path, expected):
    path, simulator = tmp_path / "runs.nc", Counting()
    fit(checkpoint=path)
    store = Checkpoint(path)
    with store.writing(0):
        store.add({"withdrawn": [3, 50, 51]})
    np.testing.assert_array_equal(draws(fit(simulator, checkpoint=path)), expected)
    assert simulator.calls == 3 + 1


def test_a_mended_simulator_is_not_stuck_with_its_failures(tmp_path, expected):
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        fit(lambda rng, params: 1 / 0, checkpoint=tmp_path / "runs.nc")
    np.testing.assert_array_equal(draws(fit(checkpoint=tmp_path / "runs.nc")), expected)


def test_version_1_opens_and_refuses_other_problems(tmp_path):
    path, prior = Path(shutil.copy(VERSION_1, tmp_path)), NORMAL
    runs = bk.load_runs(path)
    a = runs.parameters["a"]
    np.testing.assert_array_equal(runs.failed, a < -1)
    np.testing.assert_allclose(runs.outputs["y"][a >= -1], np.outer(a[a >= -1], [1, 2]))
    assert len(runs) == 40 and "too small" in runs.first_traceback
    resumed = bk.calibrate(prior, None, {"y": [0.5, 1]}, checkpoint=path, observation_noise=0.2)
    assert resumed.sample(500, key=0)["a"].mean() == pytest.approx(0.5, abs=0.15)
    for other, y, word in [({"a": dist.Normal(0, 2)}, 1, "prior"), (prior, 2, "observation")]:
        with pytest.raises(ValueError, match=f"another {word}"):
            bk.calibrate(other, SIMULATOR, {"y": [0.5, y]}, checkpoint=path)
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_version_1_with_frames_and_failures_opens_whole_and_carries_on(tmp_path):
    path = shutil.copy(VERSION_1.with_stem("checkpoint_v1_frames"), tmp_path)
    prior, calls = {"level": dist.Uniform(0.0, 2.0), "open": dist.Bernoulli(0.5)}, []
    labels = {"day": pd.date_range("2024-03-01", periods=3), "ward": ["north", "süd", "east"]}

    def visits(level):
        return pd.DataFrame(labels | {"visits": level * np.arange(1.0, 4)})

    def simulator(rng, params):
        calls.append(params["level"])
        return visits(params["level"] if 0.2 < params["level"] <= 1.7 else np.nan)

    stored = bk.load_runs(path)  # 40 of 60 runs, which raised above 1.7 and gave NaN below 0.2
    level, good = stored.parameters["level"], ~stored.failed
    assert len(stored) == 40 and "RuntimeError: the ward is full" in stored.first_traceback
    assert set(stored.parameters["open"]) == {0, 1}
    np.testing.assert_array_equal(good, (level > 0.2) & (level <= 1.7))
    np.testing.assert_array_equal([run.output is None for run in stored.rows], level > 1.7)
    np.testing.assert_allclose(stored.outputs["visits"][good], np.outer(level[good], [1, 2, 3]))
    assert (stored.outputs["day"][good] == ["2024-03-01", "2024-03-02", "2024-03-03"]).all()
    assert (stored.outputs["ward"][good] == labels["ward"]).all()

    options = {"num_simulations": 60, "observation_noise": 0.3, "checkpoint": path}
    resumed = bk.calibrate(prior, simulator, visits(1.0), **options)
    new = [*dict.fromkeys(calls)]  # a failure is made again, to see whether it is the machine's
    assert len(new) == 20 and not np.isin(new, level).any()
    for runs in (resumed.runs, bk.load_runs(path)):
        np.testing.assert_array_equal(runs.parameters["level"], [*level, *new])
        np.testing.assert_array_equal(runs.outputs["visits"][:40], stored.outputs["visits"])
    assert resumed.sample(500, key=0)["level"].mean() == pytest.approx(1, abs=0.1)


def test_version_1_takes_more_runs(tmp_path):
    path, stored = shutil.copy(VERSION_1, tmp_path), bk.load_runs(VERSION_1)
    options = {"num_simulations": 55, "observation_noise": 0.2, "checkpoint": path}
    simulator = lambda rng, params: {"y": params["a"] * np.array([1, 2])}  # noqa: E731
    bk.calibrate(NORMAL, simulator, {"y": [0.5, 1]}, **options)
    runs = bk.load_runs(path)
    assert len(runs) == 55
    np.testing.assert_array_equal(runs.parameters["a"][:40], stored.parameters["a"])
    np.testing.assert_array_equal(runs.outputs["y"][:40], stored.outputs["y"])
    np.testing.assert_array_equal(runs.failed[:40], stored.failed)
    assert Path(f"{path}.v1").read_bytes() == VERSION_1.read_bytes()


def test_a_failed_migration_leaves_the_original(tmp_path, monkeypatch):
    path = Path(shutil.copy(VERSION_1, tmp_path))

    def full(entry):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(journal, "encode", full)
    with pytest.raises(OSError, match="could not be written"):
        bk.calibrate(NORMAL, Counting(0), {"y": [0.5, 1]}, checkpoint=path)
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_version_1_with_vague_and_mixture_sites_carries_on(tmp_path):
    path = shutil.copy(VERSION_1.with_stem("checkpoint_v1_vague"), tmp_path)

    def resume(high):
        parts = [dist.Uniform(0.0, 1.0), dist.Uniform(0.0, high)]
        prior = {
            "a": dist.MixtureGeneral(
                dist.Categorical(np.full(2, 0.5)), parts, support=dist.constraints.interval(0, high)
            ),
            "b": dist.Gamma(0.001, 0.001),
        }
        simulator = lambda rng, params: rng.normal(params["a"], 0.3)  # noqa: E731
        return bk.calibrate(
            prior, simulator, 0.5, num_simulations=40, checkpoint=path, method=nearest_runs
        )

    with pytest.raises(ValueError, match="another prior"):
        resume(30.0)
    stored = bk.load_runs(path).parameters["a"]
    for _ in range(2):
        np.testing.assert_array_equal((result := resume(10.0)).runs.parameters["a"][:20], stored)
    assert len(result.study.theta) == 40  # even those whose b was rounded to 0
    assert len(bk.load_runs(path)) == 40


def test_other_files_are_refused_and_left_alone(tmp_path):
    text, newer = tmp_path / "notes.txt", tmp_path / "newer.nc"
    text.write_text("notes")
    xarray.load_dataset(VERSION_1).assign_attrs(version=2).to_netcdf(newer, engine="h5netcdf")
    for path, message in [(text, "cannot be read"), (newer, "version 2")]:
        with pytest.raises(ValueError, match=message):
            fit(checkpoint=path)
    assert text.read_text() == "notes"


def test_the_bar_says_what_the_method_is_doing(monkeypatch, capsys):
    monkeypatch.setattr(work, "_QUIET_SECONDS", 0)
    fit(num_simulations=50)
    assert "fitting" in capsys.readouterr().err


def test_an_extension_is_stored_and_its_script_can_be_run_again(tmp_path, uninterrupted, expected):
    path, simulator = tmp_path / "runs.nc", Counting(interrupt_at=180)
    first = fit(simulator, checkpoint=path)
    with pytest.raises(KeyboardInterrupt):
        first.extend(60)
    assert len(bk.load_runs(path)) == 180
    simulator = Counting()
    again = fit(simulator, checkpoint=path)
    more = again.extend(60)
    assert simulator.calls == 1 + 30 and len(more.runs) == len(bk.load_runs(path)) == 210
    np.testing.assert_array_equal(draws(again), expected)
    np.testing.assert_array_equal(draws(more), draws(uninterrupted.extend(60)))
    # The prior is uniform on a square of side 2, and the posterior lies on two thin arcs.
    gaps = np.linalg.norm(more.runs.outputs - OBSERVED, axis=1)
    assert np.median(gaps[150:]) < np.median(gaps[:30]) / 2
