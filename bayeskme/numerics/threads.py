"""Keeping NumPy's and SciPy's thread pools out of each other's way."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

_THREADED_FLOPS = 1e10


@cache
def _pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)

    return ThreadpoolController().select(user_api="blas")


def blas_threads(flops: float = 0) -> AbstractContextManager:
    """Run a SciPy call of this cost on one thread unless it is large.

    NumPy and SciPy each bring a BLAS whose idle threads spin. Alternating between them makes a
    threaded 400 by 400 Cholesky factorisation ten times slower than a serial one.
    """
    return _pools().limit(limits=1) if 1e5 < flops < _THREADED_FLOPS or not flops else nullcontext()
