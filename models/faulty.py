"""Simulators that crash or hang for some parameters. Workers can import them."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist

import bayeskme as bk

PRIOR = {"a": dist.Uniform(0, 1)}


@dataclass(frozen=True)
class Faulty:
    """Gives `a` plus noise. Above `limit`, it does what `fault` names instead."""

    fault: str
    limit: float = 0.9

    def __call__(self, rng: np.random.Generator, params: dict) -> float:
        if params["a"] > self.limit:
            {
                "raise": lambda: 1 / 0,
                "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "exit": lambda: sys.exit(3),
                "sleep": lambda: time.sleep(60),
                "hold the GIL": lambda: ctypes.PyDLL(None).sleep(60),
            }[self.fault]()
        return rng.normal(params["a"], 0.1)


def tell_share(path: os.PathLike, ids: Iterable[int]) -> None:
    """What one job of an array does for a campaign that observed 0.3."""
    campaign = bk.Campaign(PRIOR, 0.3, checkpoint=path)
    for request in map(campaign.request, ids):
        rng = np.random.default_rng(request.seed)
        campaign.tell(request.id, rng.normal(request.params["a"], 0.1))


def slow(rng: np.random.Generator, params: dict, seconds: float = 0.03) -> float:
    """A sound simulator that takes long enough to be interrupted."""
    time.sleep(seconds)
    return rng.normal(params["a"], 0.1)
