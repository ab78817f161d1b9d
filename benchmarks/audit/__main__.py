"""python -m benchmarks.audit [--calls NAME ...] [--sets N] [--seed S] [--only wild=True rows=20]"""

import argparse
import ast
import contextlib
import json
from pathlib import Path

from benchmarks.audit.report import report
from benchmarks.audit.run import CASES, audit


def _condition(word: str) -> tuple[str, object]:
    name, value = word.split("=")
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value)
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", nargs="*", choices=list(CASES), default=list(CASES))
    parser.add_argument("--sets", type=int, default=400, help="data sets for each call")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", type=_condition, default=[], help="fix conditions")
    parser.add_argument("--worst", type=int, default=3, help="conditions shown for each call")
    parser.add_argument("--save", type=Path, help="write every finding to this JSON file")
    given = parser.parse_args()
    records = [r for n in given.calls for r in audit(n, given.seed, given.sets, dict(given.only))]
    if given.save:
        given.save.write_text(json.dumps(records))
    report(records, given.worst)


if __name__ == "__main__":
    main()
