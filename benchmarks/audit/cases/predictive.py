"""Intervals for a new value, from the quantiles of `conditional`, `bayes_rule` and the filter."""

import numpy as np
from scipy import signal, special

import bayeskme as bk
from benchmarks.audit.case import case, covered

ENDS = [0.025, 0.975]
_LEVELS = (np.arange(200) + 0.5) / 200


@case()
def conditional_quantile(world, rng):
    units = world.units(rng)
    x = world.inputs(rng, units=units)
    x, y, groups = world.as_held(rng, x, world.outcome(rng, x, units), units=units)
    fit, new = bk.conditional(x, y, groups=groups), world.inputs(rng, 40)
    law = world.quantiles(new, _LEVELS)
    bounds = fit.quantile(new, ENDS)[..., None]
    yield covered("conditional.quantile", bounds, law, fit, scale=law.std() or 1.0)


@case(share=0.4)
def bayes_rule_quantile(world, rng):
    """Up to two inputs are hidden, and the outcome is seen. The prior favours one side."""
    width = min(world.conditions.columns, 2)

    def from_prior(rows):
        x = world.inputs(rng, rows)
        return x[rng.random(rows) < special.expit(2 * world.standard(x)[:, 0])]

    units = world.units(rng)
    x = world.inputs(rng, units=units)
    hidden, seen, _ = world.as_held(rng, x.iloc[:, :width], world.outcome(rng, x, units))
    rule = bk.bayes_rule(bk.embed(from_prior(600).iloc[:, :width]), hidden, seen)
    new = from_prior(300)
    truth, bounds = new.iloc[:, :width].to_numpy(), rule.quantile(world.outcome(rng, new), ENDS)
    yield covered("bayes_rule.quantile", bounds / truth.std(0), truth / truth.std(0), rule)


@case(share=0.3)
def bayes_filter_quantile(world, rng):
    """The first input follows an autoregression, and the outcome is its reading."""
    rows, steps, memory = max(world.rows, 30), 100, rng.uniform(0.5, 0.95)
    shocks = rng.normal(size=rows + steps)
    shocks[1:] *= (1 - memory**2) ** 0.5
    ranks = special.ndtr(signal.lfilter([1], [1, -memory], shocks))
    x = world.inputs(rng, 4000).sort_values("x0").iloc[(4000 * ranks).astype(int)]
    states, readings = x["x0"].to_numpy(), world.outcome(rng, x)
    recorded = states[:rows], readings[:rows]
    if not world.conditions.repeats:  # a sequence has no copies to undo
        recorded = world.as_held(rng, *recorded)[:2]
    filtered = bk.bayes_filter(*recorded)(readings[rows:])
    bounds, truth = filtered.quantile(ENDS), states[rows:]
    yield covered("bayes_filter.quantile", bounds, truth, filtered, scale=states.std())
