"""Several unlike likelihoods, fitted to the same runs and weighed on runs that none has seen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from bayeskme.calibration.data.summaries import learn_summaries
from bayeskme.calibration.study import Study
from bayeskme.calibration.surrogate import steps
from bayeskme.calibration.surrogate.exponential import ExponentialLikelihood
from bayeskme.calibration.surrogate.location import LocationScaleLikelihood
from bayeskme.calibration.surrogate.matching import MatchLikelihood
from bayeskme.calibration.surrogate.outputs import distinct_columns, informative_columns
from bayeskme.calibration.surrogate.training import Likelihood, Training
from bayeskme.calibration.surrogate.weighing import (
    Contrasts,
    Trial,
    best_weights,
    emphasizing_the_observed,
    weigh,
)
from bayeskme.numerics.folds import deal_folds

_NAMES = "outputs", "summaries", "steps", "scores", "exponential", "matches"
TURNS = 6  # at being held out, each for an equal share of the runs
_HELD_OUT = {False: 64, True: 192}  # runs, by whether the fit is final; as many decoys each
_SHORT = 16  # values; a shorter output has too few steps to learn a rule for them
_MAX_RAW = 128  # outputs in a location-scale model, whose time grows with their square
_BLUR = 3.0  # nats that inexact matching must gain: held-out runs hardly test its tails
_REACH = 0.25  # of the runs' range: how far outwards one round can follow a rising likelihood
_PATIENCE = 2  # rounds of being no rival, after which a likelihood waits for the final fit
_REFITTED = 200  # runs; with more, a round can spare the held-out ones


@dataclass(frozen=True)
class Ensemble:
    """A log likelihood for the observation: Σ weights · the likelihoods' own."""

    likelihoods: dict[str, Likelihood]
    weights: np.ndarray
    own_weights: np.ndarray  # each likelihood's best weight when it stands alone
    gains: np.ndarray  # and the nats for each held-out run that it then gains over chance
    trials: Sequence[Trial]
    contrasts: Sequence[Contrasts]  # each trial's, with the hardest decoys that it needed
    box: tuple[np.ndarray, np.ndarray]  # beyond it the likelihood may fall, but not rise

    @property
    def rivals(self) -> np.ndarray:
        """Which likelihoods know at least half as much as the best."""
        return self.gains >= min(self.gains.max() / 2, self.gains.max())

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        logs, inside = self._extrapolated(theta), theta.clip(*self.box)
        if (beyond := (inside != theta).any(axis=1)).any():
            logs[beyond] = np.minimum(logs[beyond], self._extrapolated(inside[beyond]))
        return logs

    def of_turn(self, trial: Trial) -> "Ensemble":
        """The same weights, on the likelihoods that were fitted without that trial's runs."""
        return replace(
            self, likelihoods=dict(zip(self.likelihoods, trial.likelihoods, strict=True))
        )

    def _extrapolated(self, theta: np.ndarray) -> np.ndarray:
        total = np.zeros(len(theta))
        for weight, likelihood in zip(self.weights, self.likelihoods.values(), strict=True):
            if weight:
                total += weight * likelihood(theta[None])[0]
        return np.nan_to_num(total, nan=-np.inf, neginf=-np.inf)


def _averaged(fits: Sequence[Likelihood], theta: np.ndarray, *queries: np.ndarray) -> np.ndarray:
    return np.mean([fit(theta, *queries) for fit in fits], axis=0)


class _Turn(NamedTuple):
    """Likelihoods that were fitted without one fold, and that fold's runs in parts."""

    fold: int
    fits: dict[str, Likelihood]
    parts: list[tuple[np.ndarray, np.ndarray]]  # the decoys' parameters, and the queries


class Learner:
    """Fits ensembles to a study's runs, and keeps the step model from one fit to the next."""

    def __init__(self, study: Study, rng: np.random.Generator) -> None:
        self.study, self.rng = study, rng
        values = study.layout.largest.positions.size
        # With two outputs for each parameter, or fewer, there is nothing to compress.
        self.compress = len(study.observed) > 2 * study.prior.width
        self.stepwise = self.compress and _SHORT < values <= steps.MAX_VALUES
        self.stepwise &= len(study.layout.largest.positions) > 1
        self._steps: dict[int, steps.StepModel] = {}  # by the fold that it never sees
        self._idle = dict.fromkeys(_NAMES, 0)

    def fit(self, rows: np.ndarray, *, final: bool) -> Ensemble:
        """From these successful runs: try the likelihoods, weigh them, and refit those in use."""
        columns = self._useful_columns(rows)
        turns = list(self._turns(rows, columns, final))
        names = [name for name in turns[0].fits if all(name in turn.fits for turn in turns)]
        trials = [
            Trial.among_runs([turn.fits[name] for name in names], *part)
            for turn in turns
            for part in turn.parts
        ]
        ensemble = self._weighed(names, trials, self._theta(rows))
        for name, rival in zip(names, ensemble.rivals, strict=True):
            self._idle[name] = 0 if rival else self._idle[name] + 1
        if not final and len(rows) > _REFITTED:
            return ensemble
        used = [name for name, weight in zip(names, ensemble.weights, strict=True) if weight]
        refitted = self._refitted(self._training(rows, rows[:0], rows, final), columns, turns, used)
        return replace(ensemble, likelihoods=ensemble.likelihoods | refitted)

    def _turns(self, rows: np.ndarray, columns: np.ndarray, final: bool) -> Iterator[_Turn]:
        """Hold out one fold of the runs after another, until enough of them have been."""
        # A run's fold never changes, since the step model remembers what it was trained on.
        good = np.flatnonzero(~self.study.failed)
        folds, most = deal_folds(len(good), TURNS)[good.searchsorted(rows)], _HELD_OUT[final]
        # Few runs take turns at being held out. Of many, a tenth is worth the time.
        total = max(most, len(rows) // 10) if final else most
        least = _HELD_OUT[False] if self.stepwise else total  # each turn trains another network
        count = -(-least * TURNS // len(rows)) if final else 1
        awake = [name for name in _NAMES if final or self._idle[name] < _PATIENCE]
        for fold in np.unique(folds)[:count]:
            held = self.rng.permutation(rows[folds == fold])[:total]
            kept = rows[folds != fold] if self.stepwise else np.setdiff1d(rows, held)
            runs = self._training(kept, held, rows, final)
            step = self._step_likelihood(runs, held, fold) if self.stepwise else None
            turn = _Turn(fold, self._likelihoods(runs, columns, step, awake), [])
            for part in np.array_split(np.arange(len(held)), -(-len(held) // most)):
                decoys = np.r_[held[part], self.rng.permutation(kept)][:most]
                turn.parts.append((self._theta(decoys), 1 + part))
            yield turn

    def _refitted(
        self, runs: Training, columns: np.ndarray, turns: list[_Turn], used: list[str]
    ) -> dict[str, Likelihood]:
        """The likelihoods in use, learned from all of the runs."""
        step = cast("steps.StepLikelihood | None", turns[0].fits.get("steps"))
        # The learning error compares each turn's fit with this one, so they must not be the same.
        if step is not None and len(turns) == 1 and runs.final and {"steps", "scores"} & {*used}:
            step = self._steps[turns[0].fold].refitted(step, runs)
        fits = self._likelihoods(runs, columns, step, used)
        if step is not None and len(turns) > 1:  # the turns' networks err in different ways
            fits["steps"] = partial(_averaged, [turn.fits["steps"] for turn in turns])
        return fits

    def _weighed(self, names: list[str], trials: list[Trial], theta: np.ndarray) -> Ensemble:
        def alone(sets: list[Contrasts], shares: np.ndarray | None = None) -> np.ndarray:
            fits = (best_weights([s.only([k]) for s in sets], shares) for k in range(len(names)))
            return np.array([(weights[0], loss) for weights, loss in fits]).T

        own, losses = alone([trial.contrasts for trial in trials])
        first = own * (np.arange(len(own)) == losses.argmin())
        chance = sum(t.contrasts.loss(0 * own)[0] for t in trials)
        gains = (chance - losses) / sum(len(t.contrasts.truth) for t in trials)
        trials = emphasizing_the_observed(trials, first)
        sets = [trial.contrasts for trial in trials]
        near = [t.nearer(first, ~self.study.prior.discrete, self.rng) for t in trials]
        hardest = [nearer or far for nearer, far in zip(near, sets, strict=True)]
        sets += filter(None, near)
        own, losses = alone(sets, np.ones(1))
        likelihoods = dict(zip(names, trials[0].likelihoods, strict=True))
        reach = _REACH * np.ptp(theta, axis=0)
        box = theta.min(axis=0) - reach, theta.max(axis=0) + reach
        ensemble = Ensemble(likelihoods, first, own, gains, trials, hardest, box)
        losses += [
            _BLUR * (isinstance(f, MatchLikelihood) and not f.exact) for f in trials[0].likelihoods
        ]
        weights = weigh(sets, np.where(ensemble.rivals, losses, np.inf), gains)
        return replace(ensemble, weights=weights)

    def _likelihoods(
        self,
        runs: Training,
        columns: np.ndarray,
        step: steps.StepLikelihood | None,
        only: Sequence[str],
    ) -> dict[str, Likelihood]:
        """Those of the likelihoods named that the runs allow."""
        fits: dict[str, Likelihood] = {} if step is None else {"steps": step}
        tables = {"outputs": runs.rows[:, columns]}
        matched = tables["outputs"]
        if self.compress and {"summaries", "exponential", "matches"} & {*only}:
            tables["summaries"], fitted, _ = learn_summaries(
                runs.theta, runs.rows, runs.layout, runs.distant
            )
            matched = fitted if fitted.size else matched
        if step is not None and runs.final and "scores" in only:
            best = runs.theta[step(runs.theta[None])[0].argmax()]
            tables["scores"] = step.scores(runs.rows, best)
        for name, table in tables.items():
            if name in only and len(varied := distinct_columns(table[: len(runs.theta)])):
                fits[name] = LocationScaleLikelihood.fit(runs.with_outputs(table[:, varied]))
        compact = tables.get("summaries", tables["outputs"])
        if "exponential" in only and runs.final and compact.size:
            fits["exponential"] = ExponentialLikelihood.fit(runs.with_outputs(compact))
        if "matches" in only:
            fits["matches"] = MatchLikelihood.fit(
                runs.with_outputs(matched if matched.size else runs.rows)
            )
        return fits

    def _step_likelihood(self, runs: Training, held: np.ndarray, fold: int) -> steps.StepLikelihood:
        if fold not in self._steps:
            self._steps[fold] = steps.StepModel(runs)
        return self._steps[fold].train(runs, self._theta(held))

    def _training(
        self, rows: np.ndarray, held: np.ndarray, near: np.ndarray, final: bool
    ) -> Training:
        """From these `rows`. The runs that are not `near` the posterior only suggest features."""
        study = self.study
        distant = np.setdiff1d(np.flatnonzero(~study.failed), near)
        queries = np.vstack([study.observed, study.outputs[held]])
        return Training(
            self._theta(rows),
            study.outputs[rows],
            queries,
            (self._theta(distant), study.outputs[distant]),
            study.layout,
            final,
            self.rng,
        )

    def _theta(self, rows: np.ndarray) -> np.ndarray:
        return self.study.prior.rounded(self.study.theta[rows])

    def _useful_columns(self, rows: np.ndarray) -> np.ndarray:
        """The raw outputs worth a joint model; none if they are too many."""
        outputs, good = self.study.outputs, np.flatnonzero(~self.study.failed)
        if outputs.shape[1] > _MAX_RAW:
            return np.empty(0, int)
        columns = distinct_columns(outputs[rows])
        if self.compress:  # all the runs tell best which outputs ignore the parameters
            columns = columns[informative_columns(self._theta(good), outputs[good][:, columns])]
        return (
            columns
            if len(columns) <= max(len(rows) // 2, 2 * self.study.prior.width)
            else columns[:0]
        )
