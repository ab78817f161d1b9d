"""A small seeded slice of the audit, and checks of the audit itself."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.audit.case import CASES, Case, covered
from benchmarks.audit.report import TARGETS, errors, report
from benchmarks.audit.run import audit
from benchmarks.audit.world import CHOICES, Conditions, World

SETS = 16


@pytest.mark.simulation
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].share * SETS >= 4])
def test_a_slice_raises_nothing_and_errs_no_more_than_chance_allows(name):
    found = pd.DataFrame(audit(name, seed=0, sets=SETS, fixed={"rows": 50}))
    assert not found["error"].any(), set(found["error"])
    judged = found[found["reliable"] & found["kind"].isin(TARGETS)]
    assert len(judged) > len(found[found["kind"] != "power"]) / 2
    for (call, kind), own in judged.groupby(["call", "kind"]):
        assert errors(own).sum() <= stats.binom.isf(1e-3, len(own), TARGETS[kind][0]), call


@pytest.mark.parametrize("values", CHOICES["values"])
def test_the_stated_mean_is_that_of_the_outcomes(rng, values):
    flaws = dict.fromkeys(["unequal_noise", "rounding", "rare_category", "clusters"], True)
    world = World(Conditions(20_000, 3, "stepped", values, **flaws), rng)
    x = world.inputs(rng, 1)
    y = world.outcome(rng, x.iloc[np.zeros(20_000, int)], np.arange(20_000) // 2)
    assert abs(y.mean() - world.mean(x)[0]) < 4 * y.std() / 10_000**0.5


def test_the_report_finds_the_condition_that_breaks_an_interval(monkeypatch, capsys):
    def students(world, rng):
        """Student's interval, which takes clustered rows for independent ones."""
        x = world.normals(rng, world.rows, 1, world.units(rng))[:, 0]
        yield covered("t", stats.t.interval(0.95, len(x) - 1, x.mean(), stats.sem(x)), 0.0, None)

    monkeypatch.setitem(CASES, "students", Case(students, 1.0))
    report(list(audit("students", seed=0, sets=600)), worst=1)
    worst = capsys.readouterr().out.splitlines()[2].split("|")[5].strip()
    assert worst.startswith("clusters")
    assert worst.endswith("!")
