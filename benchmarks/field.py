"""The default calibration on simulators of the kinds that scientists bring.

`problems=MODULE` names a module whose `PROBLEMS` maps names to functions that make a `Problem`.
`names=a,b` picks some of them. `references=DIR` reads exact draws from `DIR/<name>.npy`.
"""

import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import numpy as np

import bayeskme as bk
from benchmarks.common import in_fresh_process, main, row

_DRAWS = 4000


def _errors(reference, draws):
    """Each mean's error in the reference's sds, and each sd over the reference's."""
    sd = reference.std(0)
    return abs(draws.mean(0) - reference.mean(0)) / sd, draws.std(0) / sd


def verdict(reference, draws):
    """Whether the draws are accurate, honest or wrong.

    Accurate: every mean is within 0.5 reference sds, and every sd is 0.75 to 1.5 times the
    reference's. Honest: each 99% interval still holds 85% of the reference.
    """
    shifts, ratios = _errors(reference, draws)
    if shifts.max() <= 0.5 and ratios.min() >= 0.75 and ratios.max() <= 1.5:
        return "accurate"
    low, high = np.quantile(draws, [0.005, 0.995], axis=0)
    held = ((low <= reference) & (reference <= high)).mean(0)
    return "honest" if held.min() >= 0.85 else "wrong"


def nats_lost(reference, draws):
    """KL(reference, draws) between normal fits."""
    exact, ours = (np.atleast_2d(np.cov(sample.T)) for sample in (reference, draws))
    shift, ratio = draws.mean(0) - reference.mean(0), np.linalg.solve(ours, exact)
    distance = shift @ np.linalg.solve(ours, shift)
    return (np.trace(ratio) - len(shift) + distance - np.linalg.slogdet(ratio)[1]) / 2


def _chosen(problems, names):
    return names.split(",") if names else list(import_module(problems).PROBLEMS)


def _load(problems, name):
    return import_module(problems).PROBLEMS[name]()


def _clocks():
    return np.array([time.process_time(), time.perf_counter()])


class _Stopwatch:
    """CPU and wall seconds since it was made, less those spent in its `simulator`."""

    def __init__(self, simulator):
        self._simulator, self._start = simulator, _clocks()

    def simulator(self, rng, params):
        before = _clocks()
        output = self._simulator(rng, params)
        self._start += _clocks() - before
        return output

    def read(self):
        return _clocks() - self._start


def _calibrate(problem, runs, key):
    watch = _Stopwatch(problem.simulator)
    fit = bk.calibrate(
        problem.prior,
        watch.simulator,
        problem.observed,
        num_simulations=runs,
        key=key,
        progress=False,
    )
    return fit, problem.flatten(fit.sample(_DRAWS, key=0)), watch.read()


def accuracy(runs=2000, keys=1, names=None, problems="models.field", references=None):
    """The posterior beside the exact one; CPU seconds leave out the simulator"""
    row("problem", "key", "verdict", "nats", "worst mean, sds", "sd ratios", "reliable", "CPU s")
    verdicts, losses, flagged = Counter(), [], Counter()
    for name in _chosen(problems, names):
        problem = _load(problems, name)
        reference = np.load(Path(references, f"{name}.npy")) if references else problem.reference()
        for key in range(keys):
            fit, draws, (seconds, _) = _calibrate(problem, runs, key)
            result, (shifts, ratios) = verdict(reference, draws), _errors(reference, draws)
            losses.append(nats_lost(reference, draws))
            verdicts[result] += 1
            flagged[result] += not fit.reliable
            widths = f"{ratios.min():.2f} to {ratios.max():.2f}"
            row(name, key, result, losses[-1], shifts.max(), widths, fit.reliable, seconds)
    print(f"\nMedian loss: {np.median(losses):.2f} nats")
    for result, count in verdicts.items():
        print(f"{result}: {count}, of which {flagged[result]} not `reliable`")


def _ours(problems, name, runs):
    return _calibrate(_load(problems, name), runs, 0)[2]


class _Silent:
    """A tracker for sbi that writes no logs."""

    log_dir = None

    def __getattr__(self, name):
        return lambda *args, **options: None


def _neural(problems, name, runs, rounds):
    """Sequential NPE in the prior's normal scores, so that no time goes on rejected draws."""
    import torch
    from sbi.inference import NPE

    def flat(output):
        return np.hstack([*output.values()] if isinstance(output, dict) else [np.ravel(output)])

    problem, rng = _load(problems, name), np.random.default_rng(0)
    seen = ~np.isnan(flat(problem.observed))
    observed = torch.tensor(flat(problem.observed)[seen], dtype=torch.float32)
    watch = _Stopwatch(problem.simulator)

    def run(z):
        params = problem.from_normal(z[None]).items()
        shaped = {site: value.reshape(np.shape(problem.truth[site]))[()] for site, value in params}
        return flat(watch.simulator(rng, shaped))[seen]

    torch.manual_seed(0)
    size = problem.dimension
    prior = torch.distributions.MultivariateNormal(torch.zeros(size), torch.eye(size))
    inference = NPE(prior, density_estimator="nsf", show_progress_bars=False, tracker=_Silent())
    proposal, z = prior, prior.sample((runs // rounds,))
    for remaining in reversed(range(rounds)):
        x = torch.tensor(np.array([run(each) for each in z.double().numpy()]), dtype=torch.float32)
        with redirect_stdout(sys.stderr):  # keeps sbi's reports out of the table
            inference.append_simulations(z, x, proposal=proposal).train()
        proposal = inference.build_posterior().set_default_x(observed)
        z = proposal.sample((runs // rounds if remaining else _DRAWS,), show_progress_bars=False)
    return watch.read()


def speed(runs=2000, names=None, problems="models.field", rounds=4):
    """A first call beside sbi's sequential NPE with a spline flow, less the simulator's time"""
    row("problem", "CPU s", "wall s", "GB", "NPE CPU s", "NPE wall s", "NPE GB", "speed-up, wall")
    for name in _chosen(problems, names):
        ours, memory = in_fresh_process(_ours, problems, name, runs)
        neural, neural_memory = in_fresh_process(_neural, problems, name, runs, rounds)
        row(name, *ours, memory, *neural, neural_memory, neural[1] / ours[1])


if __name__ == "__main__":
    main(accuracy, speed)
