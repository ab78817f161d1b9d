"""Calibration methods with options, for `calibrate(..., method=...)`."""

from bayeskme.calibration.named.conditioning import KernelABC, KernelBayes
from bayeskme.calibration.named.k2_abc import K2ABC
from bayeskme.calibration.named.kelfi import KELFI
from bayeskme.calibration.named.recursive import RecursiveABC

__all__ = ["K2ABC", "KELFI", "KernelABC", "KernelBayes", "RecursiveABC"]
