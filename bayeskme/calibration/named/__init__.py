"""Published calibration methods, by name."""

from collections.abc import Callable

from bayeskme.calibration.named.conditioning import KernelABC, KernelBayes
from bayeskme.calibration.named.k2_abc import K2ABC
from bayeskme.calibration.named.kelfi import KELFI
from bayeskme.calibration.named.recursive import RecursiveABC
from bayeskme.calibration.study import Solution, Study

NAMED: dict[str, Callable[[Study], Solution]] = {
    "kernel_abc": KernelABC(),
    "kernel_bayes": KernelBayes(),
    "k2_abc": K2ABC(),
    "kelfi": KELFI(),
    "recursive_abc": RecursiveABC(),
}
