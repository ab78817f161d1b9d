"""A calibration as ArviZ's groups."""

from typing import Any

from bayeskme.calibration.display.outputs import beside_given, beside_observed, read_predictive
from bayeskme.calibration.predictive import nearest_runs
from bayeskme.calibration.running.ledger import POSTERIOR, PREDICTIVE
from bayeskme.interop.arviz import to_arviz
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator


def export(fit: Any, num_draws: int, key: Key, predictive: Any) -> Any:
    """Groups `posterior`, `prior`, `observed_data` and `posterior_predictive`, in one chain."""
    prior = fit.study.prior
    theta = fit._draw(checks.count(num_draws, "num_draws"), generator(key, POSTERIOR))
    if predictive is None:
        outputs = beside_observed(fit._observation, nearest_runs(fit, theta))
    else:
        outputs = beside_given(fit._observation, read_predictive(predictive))
    groups = {
        "posterior": prior.values(theta),
        "prior": prior.values(prior.sample(num_draws, generator(key, PREDICTIVE))),
        "observed_data": {name: output.observed for name, output in outputs.items()},
        "posterior_predictive": {name: output.draws for name, output in outputs.items()},
    }
    data = to_arviz(groups, outputs={name: output.axes for name, output in outputs.items()})
    source = "the finished run nearest to each draw" if predictive is None else "given"
    data.posterior_predictive.attrs["source"] = source
    return data
