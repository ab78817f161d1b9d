"""Each call's rate, and its worst conditions, beside the targets."""

import numpy as np
import pandas as pd

from benchmarks.common import row

# The most misses or false alarms allowed, overall and under a single condition.
TARGETS = {"coverage": (0.07, 0.10), "level": (0.06, 0.08)}
_LEAST_SETS = 10  # under a condition, for its rate to be shown


def errors(findings: pd.DataFrame) -> pd.Series:
    """Each finding's share of misses, or whether it was a false alarm or a lost detection."""
    return findings["value"].where(findings["kind"] == "level", 1 - findings["value"])


def report(records: list[dict], worst: int = 3) -> None:
    """Print a Markdown table. A rate past its target has "?", or "!" if by two standard errors."""
    table = pd.DataFrame(records)
    row("Call", "Kind", "Sets", "Rate", "Worst conditions", "Unreliable", "On easy data", "Width")
    row(*["---"] * 8)
    for (call, kind), found in table[table["kind"] != "error"].groupby(["call", "kind"]):
        kept, (overall, single) = found[found["reliable"]], TARGETS.get(kind, (1, 1))
        groups = [g for g in kept.explode("labels").groupby("labels") if len(g[1]) >= _LEAST_SETS]
        groups.sort(key=lambda group: -errors(group[1]).mean())
        conditions = "; ".join(f"{label} {_rate(part, single)}" for label, part in groups[:worst])
        flagged = [f"{1 - part['reliable'].mean():.3f}" for part in (found, found[found["easy"]])]
        width = kept["width"].median() if kind == "coverage" else ""
        row(call, kind, len(found), _rate(kept, overall), conditions, *flagged, width)
    for (name, error), found in table[table["kind"] == "error"].groupby(["case", "error"]):
        print(f"{name} raised on sets {found['set'].tolist()}: {error[:200]}")
    print(f"CPU seconds: {table.groupby('case')['seconds'].sum().round().to_dict()}")


def _rate(findings: pd.DataFrame, target: float) -> str:
    wrong = errors(findings)
    error = wrong.std() / np.sqrt(max(len(wrong), 1))
    mark = "!" if wrong.mean() - 2 * error > target else "?" if wrong.mean() > target else ""
    return f"{findings['value'].mean():.3f}±{error:.3f}{mark}"
