import numpy as np
import pytest

from bayeskme.numerics.inputs import Schema
from bayeskme.regression.stepwise import path_of, select_terms
from bayeskme.regression.terms import Table

SIGNALS = {
    "curves": lambda z: np.sin(2 * z).sum(axis=1),
    "steps": lambda z: 2.0 * (z[:, 0] > 0.3) - 2.0 * (z[:, 3] > -1),
    "product": lambda z: 3 * np.sin(z[:, 1]) * np.sin(z[:, 4]),
    "index": lambda z: 2 * np.tanh(z.sum(axis=1)),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_structure_in_six_columns_is_learned(rng, name):
    z, noise = rng.normal(size=(200, 6)), 0.3 * rng.normal(size=(200, 1))
    signal = SIGNALS[name](z)[:, None]
    path = path_of(select_terms(Table(z, Schema.numeric(6)), signal + noise), 200)
    errors = path.held_out_residuals(signal + noise, 1.0) - noise
    assert errors.var() < 0.05 * signal.var()


def test_noise_is_left_alone(rng):
    table = Table(rng.normal(size=(200, 6)), Schema.numeric(6))
    path = path_of(select_terms(table, rng.normal(size=(200, 1))), 200)
    assert path.shrinkage(1.0).sum() < 20
