"""Calibration methods with options, for `calibrate(..., method=...)`."""

from bayeskme.calibration.named.conditioning import KernelABC, KernelBayes
from bayeskme.calibration.named.k2_abc import K2ABC
from bayeskme.calibration.named.kelfi import KELFI
from bayeskme.calibration.named.recursive import RecursiveABC
from bayeskme.calibration.study import Method

__all__ = ["K2ABC", "KELFI", "KernelABC", "KernelBayes", "RecursiveABC"]

NAMED: dict[str, Method] = {
    "kernel_abc": KernelABC(),
    "kernel_bayes": KernelBayes(),
    "k2_abc": K2ABC(),
    "kelfi": KELFI(),
    "recursive_abc": RecursiveABC(),
}
