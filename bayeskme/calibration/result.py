"""A calibrated simulator: its posterior, its runs and its checks."""

import copy
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import numpy as np

from bayeskme.calibration.checks import is_out_of_range, misspecification_p_value
from bayeskme.calibration.data.observation import Observation
from bayeskme.calibration.data.records import from_record
from bayeskme.calibration.display.export import export
from bayeskme.calibration.display.plots import plot_marginals, plot_pairs
from bayeskme.calibration.display.predictive_plots import plot_predictive
from bayeskme.calibration.display.tables import ParameterTable
from bayeskme.calibration.failures import known_to_run
from bayeskme.calibration.predictive import nearby_outputs, new_outputs
from bayeskme.calibration.questions.density import PosteriorDensity
from bayeskme.calibration.questions.learned import Learned
from bayeskme.calibration.restating import restated
from bayeskme.calibration.running.ledger import POSTERIOR, Ledger
from bayeskme.calibration.runs import Runs
from bayeskme.calibration.study import Method, SelfCheck, Study
from bayeskme.embeddings.embedding import Embedding, embed
from bayeskme.interop.summary import Checked, Summary
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator

_LEVEL = 0.01  # of the test of fit
_SUSPECT = 0.1  # a p-value at which a conflict among the likelihoods is put down to misfit
_DRAWS = 2000  # behind the embedding and the printed summary
_MAX_OVERDRAW = 50  # draws made for each one kept, before the posterior counts as failing
_SHOWN_ROUNDS = 3  # of movement; enough to see whether it is dying down


class MisfitWarning(UserWarning):
    """No parameter value makes the simulator's output look like the observation."""


class Calibration(Checked):
    """What `calibrate` returns. Only `posterior_predictive` ever runs the simulator again.

    `fits` is False if the observation is unlike the simulator's output: `fit_p_value` is at most
    0.01, or it alone lies far outside the range of the runs. `runs` holds every run. `reliable`
    says whether the posterior passed its checks; the printed summary gives the reasons if not.
    """

    def __init__(
        self,
        study: Study,
        method: Method,
        name: str,
        ledger: Ledger,
        observation: Observation,
        key: Key,
    ) -> None:
        self.method, self.method_name, self._ledger, self._key = method, name, ledger, key
        self._original = study
        self._solve(study, observation)
        self.runs: Runs = ledger.runs

    def _solve(self, study: Study, observation: Observation) -> None:
        self.study, self._observation = study, observation
        self.solution = self.method(study)
        p_value = self.solution.fit_p_value
        if p_value is None:
            p_value = misspecification_p_value(study)
        runs = study.outputs[~study.failed]
        # A p-value from under 100 runs cannot reach the level, however wild the observation.
        unreachable = is_out_of_range(runs, study.observed) and not self.solution.expects_misfit
        self.fit_p_value = float(min(p_value, 1 / (len(runs) + 1)) if unreachable else p_value)
        harmful = bool(self.check and self.check.conflicted and self.fit_p_value <= _SUSPECT)
        self.fits = self.fit_p_value > _LEVEL and not unreachable and not harmful
        self._harmless = bool(self.check) and not unreachable and not harmful
        if not self.fits:
            warnings.warn(self._verdict, MisfitWarning, stacklevel=checks.user_stacklevel())

    @property
    def check(self) -> SelfCheck | None:
        """How the default method fared on held-out runs. None for the other methods."""
        return self.solution.check

    @property
    def observed(self) -> Any:
        """The observation before any summary: an array, or a dict of arrays."""
        return from_record(self._observation.record)

    @property
    def num_failed(self) -> int:
        """How many runs raised, or gave NaN or a misshapen output."""
        return int(self.runs.failed.sum())

    @property
    def effective_sample_size(self) -> float:
        """How many runs the posterior rests on."""
        return self.solution.effective_sample_size

    @cached_property
    def embedding(self) -> Embedding:
        """The posterior's embedding. Its columns are the sites, with `a[0]`, ... for a vector."""
        return embed({name: v.reshape(_DRAWS, -1) for name, v in self._typical.items()})

    def sample(self, num_draws: int, *, key: Key) -> dict[str, np.ndarray]:
        """Equally weighted posterior draws, by site, with draws on the first axis."""
        size = checks.count(num_draws, "num_draws")
        return self.study.prior.values(self._draw(size, generator(key, POSTERIOR)))

    def log_prob(self, params: Any) -> np.ndarray:
        """The posterior's normalised log density, at a dict of values like those of `sample`.

        It is in the prior's own values, with a probability for each discrete site.
        """
        return self._density.log_prob(params)

    @property
    def mode(self) -> dict[str, np.ndarray]:
        """The value of each site at which `log_prob` is highest."""
        return copy.deepcopy(self._density.mode)

    def learned(self) -> Learned:
        """How far the data narrowed each parameter and combination, and through which outputs."""
        return Learned(self._density, self.reliable)

    def given(self, observed: Any) -> "Calibration":
        """The posterior for another observation, from the same runs and no new ones.

        It is less exact than a new calibration, the more so away from where the runs were steered.
        Other values may be unseen in it than in the first.
        """
        observation = self._ledger.observation.like(observed)
        other = copy.copy(self)
        for cached in ("embedding", "_typical", "_density"):
            vars(other).pop(cached, None)
        other._solve(restated(self._original, self._ledger, observation), observation)
        return other

    def extend(
        self,
        num_simulations: int,
        *,
        simulator: Any = None,
        executor: Executor | None = None,
        checkpoint: Any = None,
        progress: bool = True,
        batch_size: int | None = None,
        timeout: float | None = None,
    ) -> "Calibration":
        """A new fit from these runs and `num_simulations` more, placed where this posterior is.

        The arguments are as in `calibrate`. `simulator`, `checkpoint` and `timeout` are by default
        this fit's own.
        """
        from bayeskme.calibration.work import extend

        return extend(
            self, num_simulations, simulator, executor, checkpoint, progress, batch_size, timeout
        )

    def posterior_predictive(
        self,
        num_draws: int,
        *,
        key: Key,
        simulator: Any = None,
        executor: Executor | None = None,
        noise: bool = True,
    ) -> Any:
        """Outputs of `num_draws` NEW runs at posterior draws, with draws on a new first axis.

        They are shaped like the observation, and a run that fails is replaced. `nearby_outputs`
        costs no runs.

        Args:
            key: row i is run at row i of `sample(num_draws, key=key)`, with random numbers that
                depend on the key and i alone. So two simulators' rows differ by an effect.
            simulator: another one to run, such as an intervention or a longer horizon. Its outputs
                may have any names and shapes. A run of it that fails stays, as a row of NaN.
            executor: where to make the runs, as in `calibrate`.
            noise: whether to add any `observation_noise` to the outputs that were observed.
        """
        return new_outputs(self, num_draws, key, simulator, executor, noise)

    def nearby_outputs(self, num_draws: int, *, key: Key) -> Any:
        """Approximate predictive draws: the finished run nearest to each of `sample`'s draws."""
        return nearby_outputs(self, num_draws, key)

    def to_arviz(self, num_draws: int = 2000, *, key: Key = 0, predictive: Any = None) -> Any:
        """Groups `posterior`, `prior`, `observed_data` and `posterior_predictive`, in one chain.

        The last holds `nearby_outputs`, so exporting costs no runs. For exact draws, pass
        `predictive=fit.posterior_predictive(num_draws, key=0)`. Dates and other labels are the
        coordinates of the rows.
        """
        return export(self, num_draws, key, predictive)

    def to_frame(self) -> Any:
        """Every parameter's mean, sd and 90% interval, or its values' probabilities, in pandas."""
        return self._table.to_frame()

    def plot(self, ax: Any = None) -> Any:
        """Each parameter's prior against its posterior."""
        return plot_marginals(self, ax)

    def plot_pairs(self, ax: Any = None) -> Any:
        """The posterior of each pair of parameters."""
        return plot_pairs(self, ax)

    def plot_predictive(self, ax: Any = None, *, predictive: Any = None) -> Any:
        """The observation against the spread of `nearby_outputs`, or of the given `predictive`."""
        return plot_predictive(self, ax, predictive=predictive)

    def _summary(self) -> Summary:
        point, table = self.solution.point_estimate, self._table
        notes = [self._verdict] * (self.fits or self._harmless)
        if check := self.check:
            more = "would help" if check.more_runs_would_help else "would change little"
            notes.append(
                f"On {check.held_out} held-out runs, 90% intervals covered "
                f"{check.coverage[:-1].mean():.0%}."
            )
            notes.append(f"{_movement(check.movements)}More runs {more}.")
        if reason := next((run.reason for run in self.runs.rows if run.traceback), ""):
            notes.append(f"First failure: {reason:.200}")
        if point:
            notes.append("This is a point estimate: its draws' spread is not an uncertainty.")
        return Summary(
            f"{'Point estimate' if point else 'Posterior'} by {self.method_name!r} from "
            f"{len(self.runs):,} runs ({self.num_failed:,} failed); effective sample size "
            f"{self.effective_sample_size:,.0f}",
            table=table.columns,
            facts=table.facts,
            notes=notes,
        )

    @property
    def _table(self) -> ParameterTable:
        return ParameterTable(self.study.prior, self._typical, self.solution.point_estimate)

    def _problems(self) -> list[str]:
        """Methods other than the default are checked for misfit alone."""
        misfit = [] if self.fits or self._harmless else [self._verdict]
        if self.check and self.check.conflicted and not misfit:
            widening = self.check.misfit_widening
            misfit = [f"The learned likelihoods disagree, so it was widened {widening:.2g} times."]
        return misfit + (self.check.problems if self.check else [])

    @property
    def _verdict(self) -> str:
        if self.fits:
            return f"No sign of misfit (p = {self.fit_p_value:.2g})."
        faults = f" In it, {'; '.join(self.check.outputs_at_fault)}." if self.check else ""
        if self._harmless:
            return (
                f"The model does not fit `observed` exactly (p = {self.fit_p_value:.2g}).{faults} "
                "That hardly changes what the learned likelihoods say of the parameters."
            )
        widened = f" It was widened {self.check.misfit_widening:.2g} times." if self.check else ""
        return (
            f"The model does not fit (p = {self.fit_p_value:.2g}): no parameter value gives runs "
            f"like `observed`.{faults} Do not trust the posterior.{widened} Check the prior's "
            "range, the simulator and `observation_noise`."
        )

    @cached_property
    def _typical(self) -> dict[str, np.ndarray]:
        return self.sample(_DRAWS, key=self._key)

    @cached_property
    def _density(self) -> PosteriorDensity:
        rng = generator(self._key, POSTERIOR)
        return PosteriorDensity(self.study, self.solution, self._draw, self._known_to_run, rng)

    @cached_property
    def _known_to_run(self) -> Callable[[np.ndarray], np.ndarray]:
        return known_to_run(self.study.prior.rounded(self.study.theta), self.study.failed)

    def _draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """The method's draws, less those where runs always fail."""
        asked = size
        while True:
            theta = self.solution.draw(asked, rng)
            kept = theta[self._known_to_run(self.study.prior.rounded(theta))]
            if len(kept) >= size:
                return kept[:size]
            if asked > _MAX_OVERDRAW * size + 1000:
                break
            asked = int(1.2 * asked * size / max(len(kept), asked / _MAX_OVERDRAW)) + 20
        raise ValueError(
            "The posterior lies where `simulator` always fails. Narrow the prior to where it runs, "
            "or mend it; see `runs.first_traceback`."
        )


def _movement(movements: tuple[float, ...]) -> str:
    """The last rounds in words."""
    latest = [f"{nats:.2f}" for nats in movements[-_SHOWN_ROUNDS:]]
    if not latest:
        return ""
    rounds = f"{len(latest)} rounds" if len(latest) > 1 else "round"
    return (
        f"The last {rounds} moved the posterior by {', then '.join(latest)} nats (0.5 is a shift "
        "of one standard deviation). "
    )
