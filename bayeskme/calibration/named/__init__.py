"""Published calibration methods, by name."""

from collections.abc import Callable

from bayeskme.calibration.study import Solution, Study

NAMED: dict[str, Callable[[Study], Solution]] = {}
