"""A checkpoint keeps each run once, survives damage, and never answers for another problem."""

import resource
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import bayeskme as bk
from bayeskme.calibration.storage import journal
from models.cheap import nearest_runs

PRIOR = {"a": dist.Uniform(-10, 10), "b": dist.Uniform(-10, 10)}


def both(rng, params):
    return rng.normal([params["a"], params["b"]], 0.05)


class Counted:
    def __init__(self, simulator=both):
        self.simulator, self.calls = simulator, 0

    def __call__(self, rng, params):
        self.calls += 1
        return self.simulator(rng, params)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.nc"


def fit(path, simulator=both, observed=(1.0, 2.0), **options):
    options = {"num_simulations": 60, "method": nearest_runs, "batch_size": 5} | options
    return bk.calibrate(PRIOR, simulator, observed, checkpoint=path, **options)


def assert_same(first, second):
    np.testing.assert_array_equal(first.runs.parameters["a"], second.runs.parameters["a"])
    np.testing.assert_array_equal(first.sample(9, key=0)["a"], second.sample(9, key=0)["a"])


def test_another_summary_gets_its_own_posterior(path):
    options, simulator = {"method": "auto", "num_simulations": 400, "batch_size": None}, Counted()
    fit(path, **options)
    resumed = fit(path, simulator, summary=np.sum, **options)
    # Only a + b = 3 is seen, so a is uniform from -7 to 10.
    assert resumed.sample(2000, key=0)["a"].std() == pytest.approx(17 / 12**0.5, rel=0.15)
    assert simulator.calls == 1 and len(resumed.runs) == 400


def test_a_call_that_diverged_can_itself_be_resumed(path):
    fit(path, num_simulations=30)
    first, simulator = fit(path, summary=np.sum), Counted()
    assert_same(fit(path, simulator, summary=np.sum), first)
    assert simulator.calls == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (both, lambda rng, p: both(rng, p) + 1e-4),
        (both, lambda rng, p: rng.normal([p["a"], p["b"]], 0.06)),
        (both, lambda rng, p: np.append(both(rng, p), 0)),
        (lambda rng, p: rng.random(2) < 0.5, lambda rng, p: rng.random(2) > 0.5),
    ],
)
def test_an_edited_simulator_is_refused(path, before, after):
    fit(path, before, (1, 0))
    stored = path.read_bytes()
    with pytest.raises(ValueError, match="made by another simulator"):
        fit(path, after, (1, 0))
    assert path.read_bytes() == stored


def test_a_simulator_that_now_fails_is_refused_or_doubted(path):
    first = fit(path)
    last = first.runs.parameters["a"][-1]
    with pytest.raises(ValueError, match="made by another simulator"):
        fit(path, lambda rng, p: np.nan if p["a"] == last else both(rng, p))
    with pytest.warns(UserWarning, match="now fails where it succeeded"):
        assert_same(fit(path, lambda rng, p: 1 / 0), first)


def test_a_jax_simulator_with_failures_resumes(path):
    def edged(key, p):
        return jnp.where(p["a"] > 5, jnp.nan, jnp.stack([p["a"], p["b"]]) + jax.random.normal(key))

    first = fit(path, bk.JaxSimulator(edged))
    assert first.num_failed == np.sum(first.runs.parameters["a"] > 5) > 0
    stored = path.read_bytes()
    assert_same(fit(path, bk.JaxSimulator(edged, batch_size=7), timeout=60), first)
    assert path.read_bytes() == stored


def test_rounding_and_parts_that_are_not_compared_are_no_edit(path, rng):
    def timed(_, params):
        return {"y": both(_, params) * (1 + 1e-14 * rng.normal()), "seconds": rng.random()}

    fit(path, timed, {"y": [1, 2]})
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit(path, timed, {"y": [1, 2]})


def test_a_simulator_with_its_own_noise_is_not_refused(path, rng):
    first = fit(path, lambda _, params: both(rng, params))
    with pytest.warns(UserWarning, match="other outputs for the same") as caught:
        assert_same(fit(path, lambda _, params: both(rng, params)), first)
    assert caught[0].filename == __file__


def test_a_mended_summary_uses_the_stored_outputs(path):
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        fit(path, summary=lambda y: 1 / int(y[0] == 1))
    assert len(stored := bk.load_runs(path)) == 20 and not stored.failed.any()
    assert_same(fit(path, simulator := Counted()), fit(None))
    assert simulator.calls == 40 + 1


def test_failures_of_a_mended_simulator_are_made_again(path):
    def broken(rng, params):
        return both(rng, params) if params["a"] < 1 else None

    assert fit(path, broken).num_failed == fit(path, broken).num_failed > 5
    mended = fit(path)
    assert len(mended.runs) == 60 and not mended.num_failed and not bk.load_runs(path).failed.any()


def test_stored_runs_that_are_also_given_count_once(path):
    first = fit(path)
    assert_same(fit(path, runs=bk.load_runs(path)), first)


def test_each_run_is_written_once_and_takes_its_own_size(path, monkeypatch):
    sizes, append = [], journal.append

    def watched(path, entry):
        before = path.read_bytes()
        sizes.append(append(path, entry))
        assert path.read_bytes().startswith(before)
        return sizes[-1]

    def ragged(rng, params):
        return np.full(100_000 if params["a"] > 9 else 500, params["a"])

    monkeypatch.setattr(journal, "append", watched)
    runs = fit(path, ragged, np.ones(3), summary=np.mean, batch_size=1).runs
    data = sum(output.nbytes for output in runs.outputs)
    assert data > 800_000 and len(sizes) > 60 and path.stat().st_size < 1.1 * data


@pytest.mark.parametrize("damage", ["cut", "zeroed tail", "zeroed middle", "flipped bit"])
def test_damage_loses_only_the_batches_that_it_touches(path, damage, rng):
    first, whole = fit(path), path.read_bytes()
    entries = list(journal.read(path, 0))
    starts = [0, *(end for _, end in entries)]
    for start in rng.integers(starts[2], len(whole) - 300, 4):
        end = {"zeroed middle": start + 300, "flipped bit": start + 1}.get(damage, len(whole))
        filler = {"cut": b"", "flipped bit": bytes([whole[start] ^ 1])}.get(damage)
        filler = bytes(end - start) if filler is None else filler
        path.write_bytes(damaged := whole[:start] + filler + whole[end:])
        intact = sum(
            len(entry.get("runs", ()))
            for (entry, last), at in zip(entries, starts, strict=False)
            if damaged[at:last] == whole[at:last]
        )
        assert len(bk.load_runs(path)) == intact < 60
        assert_same(fit(path, simulator := Counted()), first)
        assert simulator.calls == 60 - intact + bool(intact) and len(bk.load_runs(path)) == 60


def test_a_failed_write_says_so_and_carries_the_runs(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"runs.nc could not be written") as caught:
            fit(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caught.value.runs) == len(bk.load_runs(path)) + 5 > 5
    assert "5 finished run(s) are NOT in" in caught.value.__notes__[0]
    assert_same(fit(path), fit(None))


HOLDER = """
import runpy, sys, pathlib
with runpy.run_path(sys.argv[1])["lock"](pathlib.Path(sys.argv[2]), 0):
    print(flush=True)
    input()
"""


def test_a_second_writer_is_refused_until_the_first_is_gone(path):
    def meddling(study):
        with pytest.raises(ValueError, match=r"runs.nc is in use by another writer.*process"):
            fit(path)
        return nearest_runs(study)

    first = fit(path, method=meddling)
    command = [sys.executable, "-c", HOLDER, journal.__file__, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="another writer"):
            fit(path)
        assert len(bk.load_runs(path)) == 60
        holder.kill()
    np.testing.assert_array_equal(fit(path).runs.outputs, first.runs.outputs)


def test_arrays_of_every_kind_come_back(path):
    record = {
        "array": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "süd": np.array(["a", "ünï"]),
        "none": np.empty((0, 2), np.float32),
        "flag": np.array(True),
    }
    path.write_bytes(journal.encode({"record": record}))
    ((entry, _),) = journal.read(path, 0)
    assert entry["record"].keys() == record.keys()
    for name, array in record.items():
        np.testing.assert_array_equal(entry["record"][name], array, strict=True)


def test_version_2_opens():
    runs = bk.load_runs(Path(__file__).parent / "data" / "checkpoint_v2.runs")
    a = runs.parameters["a"]
    np.testing.assert_array_equal(runs.failed, a < -1)
    np.testing.assert_allclose(runs.outputs["y"][a >= -1], np.outer(a[a >= -1], [1, 2]))
    assert len(runs) == 40 and "too small" in runs.first_traceback


def test_a_later_version_and_a_folder_are_refused(path):
    path.write_bytes(b"bayeskme-checkpoint 3\n")
    for where, message in [(path, "version 3"), (path.parent, "is a folder")]:
        with pytest.raises(ValueError, match=message):
            fit(where)


def test_a_checkpoint_serves_an_observation_with_further_gaps(tmp_path):
    """As when a release leaves out copies of a row that an earlier one counted."""
    options = {"method": nearest_runs, "num_simulations": 20, "checkpoint": tmp_path / "runs"}
    first = bk.calibrate(PRIOR, both, [1.0, 2.0], **options)
    again = bk.calibrate(PRIOR, both, [1.0, np.nan], **options)
    np.testing.assert_array_equal(again.runs.outputs, first.runs.outputs)
    with pytest.raises(ValueError, match="another observation"):
        bk.calibrate(PRIOR, both, [1.5, np.nan], **options)
