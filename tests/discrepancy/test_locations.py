import numpy as np
import pandas as pd
import pytest

import bayeskme as bk
from bayeskme.discrepancy import locations
from tests.oracles import assert_level, close, gaussian

K = bk.kernels.Gaussian()


def test_a_bump_in_each_sample_is_found(rng):
    x, y = rng.normal(size=(2, 300, 2))
    x[:60], y[:60] = [1, 1] + x[:60] / 9, [-1, 0] + y[:60] / 9
    result = bk.witness_locations(x, y)
    order = np.argsort(result.differences[:2])
    close(result.points[order], [[-1, 0], [1, 1]], 0.2)
    assert (result.p_values[:2] < 0.01).all() and (result.kernel.lengthscale < 0.6).all()
    assert len(result.plot().lines) == 3


def test_frames_keep_their_names_units_and_categories(rng):
    x, y = (
        pd.DataFrame({"g": rng.normal(4000, 300, 150), "$site": rng.choice(["a", "b"], 150)})
        for _ in range(2)
    )
    y.loc[:49, "g"], y.loc[:49, "$site"] = rng.normal(5000, 50, 50), "b"
    grams = bk.witness_locations(x, y[["$site", "g"]])
    assert grams.locations["$site"][0] == "b" and abs(grams.locations["g"][0] - 5000) < 300
    assert grams.differences[0] < 0 and "$site = b" in repr(grams)
    assert r"\$site = b" in grams.plot().get_yticklabels()[0].get_text()
    kilos = bk.witness_locations(*(s.assign(g=s.g / 1000 - 7, one=1) for s in (x, y)))
    close(kilos.locations["g"], grams.locations["g"] / 1000 - 7, 1e-6)
    close(kilos.p_values, grams.p_values)


def test_sizes_and_p_values_come_from_the_held_out_half(rng, monkeypatch):
    x, y = rng.normal(size=(2, 6))
    halves = np.array([0, 1, 2, 6, 7, 8]), np.array([3, 4, 5, 9, 10, 11])
    monkeypatch.setattr(locations, "_halves", lambda *_: halves)
    result = bk.witness_locations(x, y, kernel=K, num_locations=2)
    values = gaussian(result.points, np.r_[x[3:], y[3:]])
    close(result.differences, values @ np.repeat([1, -1], 3) / 3)
    signs = np.array([s for s in np.ndindex((2,) * 6) if sum(s) == 3]) * 2 - 1
    scores = np.abs(signs @ values.T) / values.std(axis=1)
    close(result.p_values, (scores.max(axis=1) >= scores[-1, :, None] - 1e-9).mean(axis=1))


@pytest.mark.parametrize("grouped", [False, True])
def test_level(rng, grouped):
    unit = np.arange(32) // (2 if grouped else 1)
    pairs = rng.normal(rng.normal(size=(60, 2, 32))[..., unit], 0.1)
    options = {"kernel": K, "num_permutations": 99, "groups": 2 if grouped else None}
    assert_level([bk.witness_locations(x, y, **options).p_value for x, y in pairs])


def test_matching_reveals_a_small_shift(rng):
    x, pair = rng.normal(size=60), np.arange(60)
    assert bk.witness_locations(x, x + 0.05, groups=(pair, pair)).p_value < 0.01


def test_data_with_few_places():
    constant = bk.witness_locations(np.ones(9), np.ones(12))
    assert constant.p_values.tolist() == [1] and len(constant.plot().lines) == 1
    assert sorted(bk.witness_locations(["a"] * 9, ["b"] * 9).locations[0]) == ["a", "b"]
    with pytest.raises(ValueError, match="`y` has 3"):
        bk.witness_locations(np.ones(9), np.ones(3))
