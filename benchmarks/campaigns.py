"""Expensive runs: faults at random moments, the cost of saving, and asking and telling."""

import multiprocessing
import os
import resource
import signal
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import bayeskme as bk
from bayeskme.calibration.storage.checkpoint import Checkpoint
from benchmarks.common import main, row, timed
from benchmarks.field import nats_lost, verdict
from models.cheap import nearest_runs
from models.faulty import PRIOR, slow
from models.field import PROBLEMS

_RUNS, _WORKERS = 150, 2  # of each campaign that suffers faults
_GAP = 0.25  # mean seconds of work between faults
_STUCK = 120  # seconds of silence after which a campaign counts as never finishing
_KINDS = "kill", "worker crash", "failed write"


@contextmanager
def _watching_saves(report):
    """Call `report(runs, seconds)` after each batch that a checkpoint says it has stored."""
    add = Checkpoint.add_runs

    def watched(self, runs):
        report(runs, timed(lambda: add(self, runs))[0])

    with mock.patch.object(Checkpoint, "add_runs", watched):
        yield


def _draws(simulator, key, method, **options):
    chosen = nearest_runs if method == "cheap" else method
    fit = bk.calibrate(
        PRIOR, simulator, 0.3, num_simulations=_RUNS, method=chosen, key=key, **options
    )
    return fit.sample(50, key=0)["a"], fit.num_failed


def _drive(pipe, path, key, method, scheduler):
    """A user's script. After a failed write, it frees the disk and makes the same call again."""
    os.setsid()
    warnings.simplefilter("ignore")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with ExitStack() as stack:
        if scheduler:
            from distributed import Client

            executor = stack.enter_context(Client(scheduler)).get_executor()
        else:  # these workers never use JAX, so they may be forked
            executor = ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("fork"))
            stack.enter_context(executor)
        stack.enter_context(_watching_saves(lambda runs, _: pipe.send(("stored", runs))))
        while True:
            try:
                options = {"executor": executor, "checkpoint": path, "progress": False}
                return pipe.send(("finished", _draws(slow, key, method, **options)))
            except OSError as error:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                pipe.send(("failed write", str(error)))


class _Trial:
    """One campaign, in a process that is started again whenever it has been killed."""

    def __init__(self, context, path, key, method, cluster):
        self.context, self.path, self.cluster = context, path, cluster
        self.arguments = path, key, method, cluster and cluster.scheduler_address
        self.stored, self.lost, self.answer, self.faults = {}, set(), None, Counter()
        self.start()

    def start(self):
        self.pipe, theirs = self.context.Pipe(duplex=False)
        self.driver = self.context.Process(target=_drive, args=(theirs, *self.arguments))
        self.driver.start()
        theirs.close()
        self.listen(until="stored")  # a fault during start-up would test nothing

    def listen(self, seconds=_STUCK, until=None):
        end = time.monotonic() + seconds
        while self.answer is None and self.pipe.poll(max(end - time.monotonic(), 0)):
            kind, content = self.pipe.recv()
            if kind == "stored":
                self.stored |= {i: run.output for i, run in content.items() if not run.failed}
            self.faults[kind] += kind == "failed write"
            self.answer = content if kind == "finished" else None
            if kind == until:
                return
        if until and self.answer is None:
            raise TimeoutError(f"Nothing was heard from {self.path} for {seconds} s.")

    def suffer(self, kind, rng):
        if kind == "kill":
            self.end()
            self.faults[kind] += 1
            if self.answer is None:
                self.start()
        elif kind == "failed write":
            limit = self.path.stat().st_size + int(rng.integers(300))  # within the next entry
            resource.prlimit(self.driver.pid, resource.RLIMIT_FSIZE, (limit, -1))
            self.listen(until=kind)
            self.audit()
        else:
            pids = [child.pid for child in psutil.Process(self.driver.pid).children()]
            pids = [nanny.pid for nanny in self.cluster.workers.values()] if self.cluster else pids
            if pids := [*filter(None, pids)]:
                with suppress(ProcessLookupError):
                    os.kill(int(rng.choice(pids)), signal.SIGKILL)
                    self.faults[kind] += 1

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self.driver.pid, signal.SIGKILL)
        self.driver.join()
        with suppress(EOFError, OSError):
            self.listen(0)
        self.audit()

    def audit(self):
        found = Checkpoint(self.path)
        found.refresh()
        runs = found.runs
        self.lost |= {i for i, y in self.stored.items() if i not in runs or runs[i].output != y}


@contextmanager
def _dask():
    import dask
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        LocalCluster(n_workers=_WORKERS, threads_per_worker=1, **options) as cluster,
    ):
        yield cluster


def faults(count=100, executors="pool,dask", method="cheap", **_):
    """`count` faults for each executor. Every fourth campaign suffers kills alone."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.field", "models.field", "distributed", "tqdm"])
    row("Executor", *_KINDS, "Campaigns", "Runs lost", "Runs failed", "Same answer, kills alone",
        "Same answer, all")  # fmt: skip
    for name in executors.split(","):
        rng, total, results = np.random.default_rng(0), Counter(), []
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cluster = stack.enter_context(_dask()) if name == "dask" else None
            while total.total() < count:
                key = len(results)
                kinds = _KINDS[:1] if key % 4 == 0 else _KINDS
                trial = _Trial(context, folder / f"{key}.runs", key, method, cluster)
                try:
                    while trial.answer is None and total.total() + trial.faults.total() < count:
                        trial.listen(rng.exponential(_GAP))
                        if trial.answer is None:
                            trial.suffer(rng.choice(kinds), rng)
                    trial.listen(until="finished")
                finally:
                    trial.end()
                total += trial.faults
                draws, failed = trial.answer
                calm = _draws(lambda rng, params: slow(rng, params, 0), key, method)[0]
                results.append((len(trial.lost), failed, np.array_equal(draws, calm)))
        lost, failed, same = np.transpose(results)
        shares = (f"{part.sum()} of {len(part)}" for part in (same[::4], same))
        row(
            name, *(total[kind] for kind in _KINDS), len(results), lost.sum(), failed.sum(), *shares
        )


def saving(runs=1000, **_):
    """Runs of 0.4 MB, saved one by one."""
    size, times = 50_000, []

    def by_calibrate(path):
        def simulator(rng, params):
            return rng.normal(params["a"], 1, size)

        options = {"num_simulations": runs, "method": nearest_runs, "progress": False}
        with _watching_saves(lambda _, seconds: times.append(seconds)):
            bk.calibrate(
                PRIOR,
                simulator,
                np.ones(3),
                summary=np.mean,
                checkpoint=path,
                batch_size=1,
                **options,
            )

    def by_tell(path):
        campaign = bk.Campaign(PRIOR, np.ones(3), summary=np.mean, checkpoint=path)
        for request in campaign.ask(runs):
            output = np.random.default_rng(request.seed).normal(request.params["a"], 1, size)
            times.append(timed(lambda: campaign.tell(request.id, output))[0])  # noqa: B023

    row("Saved by", "Saves", "Written / data", "First, ms", "Last", "Median of first 50", "Last 50")
    for name, save in {"calibrate": by_calibrate, "tell": by_tell}.items():
        with tempfile.TemporaryDirectory() as folder:
            before = psutil.Process().io_counters().write_chars
            save(Path(folder) / "runs")
            written = psutil.Process().io_counters().write_chars - before
        ms = 1000 * np.array(times)
        ratio = f"{written / (8 * size * runs):.3f}"
        row(name, len(ms), ratio, ms[0], ms[-1], np.median(ms[:50]), np.median(ms[-50:]))
        times.clear()


def _by_campaign(problem, runs, key):
    campaign, rng = (
        bk.Campaign(problem.prior, problem.observed, key=key),
        np.random.default_rng(key),
    )
    for _ in range(runs // 16):
        requests = campaign.ask(20)
        for request in (requests[at] for at in rng.permutation(20)[:16]):
            noise = np.random.default_rng(request.seed)
            campaign.tell(request.id, problem.simulator(noise, request.params))
    return campaign.result()


def _by_calibrate(problem, runs, key):
    options = {"num_simulations": runs // 16 * 16, "key": key, "progress": False}
    return bk.calibrate(problem.prior, problem.simulator, problem.observed, **options)


def asking(runs=480, keys=3, names="trials,final_sizes,fermenter,extinction", **_):
    """Batches of 20 with a fifth never answered, against `calibrate` on as many finished runs."""
    row("Problem", "Nats lost: campaign", "calibrate", "Accurate, honest, wrong", "calibrate")
    for name in names.split(","):
        problem, losses, verdicts = PROBLEMS[name](), [], []
        reference = problem.reference()
        for solve in (_by_campaign, _by_calibrate):
            fits = (solve(problem, runs, key) for key in range(keys))
            draws = [problem.flatten(fit.sample(2000, key=0)) for fit in fits]
            losses.append(", ".join(f"{nats_lost(reference, d):.2f}" for d in draws))
            found = Counter(verdict(reference, d) for d in draws)
            verdicts.append(", ".join(str(found[v]) for v in ("accurate", "honest", "wrong")))
        row(name, *losses, *verdicts)


if __name__ == "__main__":
    main(faults, saving, asking)
