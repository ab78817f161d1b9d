"""A finished study, restated for another observation."""

from contextlib import suppress

import numpy as np

from bayeskme.calibration.data.observation import Observation
from bayeskme.calibration.running.ledger import Ledger
from bayeskme.calibration.study import Study


def restated(study: Study, ledger: Ledger, observation: Observation) -> Study:
    """The same runs and no budget. They are read again if other values are now unseen."""
    other = study.replace(observation.flat)
    other.layout = observation.layout
    if observation.has_gaps_of(ledger.observation):
        return other
    numbers = ledger.numbers(len(study.theta))
    other.outputs = np.full((len(numbers), len(observation.flat)), np.nan)
    for row in np.flatnonzero(~study.failed):
        with suppress(Exception):  # the user's summary may raise anything; that run then fails
            other.outputs[row] = observation.vector(ledger.measured(numbers[row]))
    if other.failed.all():
        raise ValueError(
            "`observed` has values where every run has NaN, or `summary` fails on the runs with "
            "its gaps. Write NaN for values that `simulator` does not make."
        )
    return other
