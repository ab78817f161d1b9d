"""A calibrated simulator with inputs, which can predict at new ones."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from bayeskme.calibration.data.records import as_frame, numeric
from bayeskme.calibration.inputs.discrepancy import Discrepancy
from bayeskme.calibration.inputs.emulation import emulate
from bayeskme.calibration.inputs.measurements import Measurements
from bayeskme.calibration.inputs.prediction import Prediction
from bayeskme.calibration.inputs.shift import Shift
from bayeskme.calibration.result import Calibration
from bayeskme.calibration.running.execution import Runner
from bayeskme.calibration.running.ledger import POSTERIOR, predictive_runs
from bayeskme.calibration.running.simulators import JaxSimulator
from bayeskme.calibration.runs import Runs
from bayeskme.calibration.study import Solution, Study
from bayeskme.numerics import checks
from bayeskme.numerics.inputs import read, read_vector
from bayeskme.numerics.randomness import Key, generator

_DRAWS = 4000
_MAX_QUERIES = 5000


def _call_at(simulator: Callable, x: Any, rng: Any, params: dict) -> Any:
    return simulator(rng, params, x)


def at_inputs(simulator: Any, x: Any) -> Any:
    """The simulator as `calibrate` takes it. Unlike a closure, it can be pickled."""
    x = np.asarray(x) if isinstance(x, list | tuple | range | int | float) else x
    if isinstance(simulator, JaxSimulator):
        return JaxSimulator(partial(_call_at, simulator.fn, x), batch_size=simulator.batch_size)
    if not callable(simulator):
        raise TypeError(
            f"`simulator` must be a function `simulator(rng, params, x)`, not {simulator!r:.80}."
        )
    return partial(_call_at, simulator, x)


@dataclass(frozen=True)
class InputMethod:
    """A simulator with inputs, and an account of how the data departs from it."""

    simulator: Any
    data: Measurements
    errors: Discrepancy | Shift
    problems: Sequence[str] = ()  # why the data cannot support an answer

    def __call__(self, study: Study) -> Solution:
        return emulate(study, self.errors.scoring)


class InputCalibration(Calibration):
    """A `Calibration` with `predict`. It expects a wrong simulator, so `fit_p_value` is 1."""

    method: InputMethod

    def __init__(self, fit: Calibration, name: str) -> None:
        vars(self).update(vars(fit), method_name=name, fits=True, fit_p_value=1.0)

    def given(self, observed: Any) -> Calibration:
        """The posterior for other measurements at the same inputs. None may be missing."""
        data = self.method.data
        return super().given(data.observed(read_vector(observed, "observed", len(data.kept))))

    def extend(self, num_simulations: int, **options: Any) -> "InputCalibration":
        """See `Calibration.extend`."""
        return InputCalibration(super().extend(num_simulations, **options), self.method_name)

    def predict(
        self,
        x_new: Any,
        *,
        noise: bool = False,
        num_simulations: int = 200,
        executor: Executor | None = None,
        key: Key = 0,
    ) -> Prediction:
        """Predict from `num_simulations` NEW runs at `x_new`, plus the discrepancy if there is one.

        With `noise`, the prediction is of a new measurement, and not of its mean.
        """
        checks.require_concrete(x_new, what="`predict`")
        z, schema = read(x_new, "x_new", self.method.data.schema)
        checks.dense_size(len(z), "Prediction at `x_new`", "Predict in parts.", _MAX_QUERIES)
        if (frame := as_frame(x_new)) is not None and self.method.data.schema.named:
            x_new = frame[:, [frame.columns.index(name) for name in schema.names]].to_native()
        rng, prior = generator(key, POSTERIOR), self.study.prior
        theta = self._draw(checks.count(num_simulations, "num_simulations", 2), rng)
        runner = Runner(at_inputs(self.method.simulator, x_new), executor, None)
        outputs = _outputs(predictive_runs(runner, prior.values(theta), key), len(z))
        kept = np.isfinite(outputs).all(axis=1)
        emulator = cast(Any, self.solution.draw).source.likelihood.emulator
        values = emulator(prior.rounded(theta[kept]))
        shape = len(values), -(-_DRAWS // len(values)), len(z)
        delta, errors = self.method.errors.departures(emulator, values, z, shape, rng)
        draws = outputs[kept, None] + delta + noise * errors
        return Prediction(z, schema, draws.reshape(-1, len(z)), int(kept.sum()), self._problems())

    def _problems(self) -> list[str]:
        return [*self.method.data.problems, *self.method.problems]

    @property
    def _verdict(self) -> str:
        return "Fit is not tested: this method allows for a simulator that is wrong."


def _outputs(runs: Runs, size: int) -> np.ndarray:
    """One row of `size` outputs for each run; NaN if it failed."""
    if runs.failed.mean() > 0.5:
        reason = runs.first_traceback or "The output has NaN."
        raise ValueError(f"Most runs at `x_new` failed:\n\n{reason}")
    outputs = np.full((len(runs), size), np.nan)
    for i in np.flatnonzero(~runs.failed):
        flat = np.concatenate([*numeric(runs.rows[i].output or {}).values()], axis=None)
        if len(flat) != size:
            raise ValueError(
                f"`simulator` gave {len(flat)} value(s) for the {size} row(s) of `x_new`. It "
                "must give one for each row of its argument `x`."
            )
        outputs[i] = flat
    return outputs
