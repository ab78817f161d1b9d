import numpy as np

import bayeskme as bk


def test_tuning_rarely_interpolates_pure_noise():
    rng, errors = np.random.default_rng(0), []
    for _ in range(30):
        x, y = rng.uniform(-2, 2, (30, 3)), rng.standard_t(3, 30)
        errors.append(np.mean((bk.conditional(x, y).mean(x) - y) ** 2) / y.var())
    assert np.mean(np.array(errors) < 0.1) <= 0.1
