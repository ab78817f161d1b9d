"""A calibration as ArviZ's groups."""

from typing import Any

from bayeskme.calibration.ledger import POSTERIOR, PREDICTIVE
from bayeskme.calibration.predictive import nearest_runs
from bayeskme.calibration.runs import read_outputs
from bayeskme.interop.arviz import to_arviz
from bayeskme.numerics import checks
from bayeskme.numerics.randomness import Key, generator


def export(fit: Any, num_draws: int, key: Key, predictive: Any) -> Any:
    """Groups `posterior`, `prior`, `observed_data` and `posterior_predictive`, in one chain."""
    prior = fit.study.prior
    theta = fit._draw(checks.count(num_draws, "num_draws"), generator(key, POSTERIOR))
    if predictive is None:
        records = nearest_runs(fit, theta)
    else:
        records = [record or {} for record in read_outputs(predictive, "predictive")]
    observed, outputs = fit._observation.tabulate(records)
    groups = {
        "posterior": prior.values(theta),
        "prior": prior.values(prior.sample(num_draws, generator(key, PREDICTIVE))),
        "observed_data": observed,
        "posterior_predictive": outputs,
    }
    data = to_arviz(groups)
    source = "the finished run nearest to each draw" if predictive is None else "given"
    data.posterior_predictive.attrs["source"] = source
    return data
