"""A calibration in ArviZ, and through a netCDF file."""

import datetime

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import bayeskme as bk

NORMAL = {"a": dist.Normal(0, 1)}
DAYS = pd.date_range("2024-03-29", periods=4)
Y, Z = np.array([0.1, np.nan, 0.3, 0.2]), np.array([0.5, 0.1, -0.3, 0.0])


def exported(observed, simulator, tmp_path, prior=NORMAL, **options):
    fit = bk.calibrate(
        prior, simulator, observed, method="kernel_abc", num_simulations=40, **options
    )
    fit.to_arviz(30).to_netcdf(str(tmp_path / "fit.nc"))
    return az.from_netcdf(str(tmp_path / "fit.nc"))


def columns(rng, _):
    return {"y": rng.normal(size=4), "z": rng.normal(size=4)}


@pytest.mark.parametrize(
    "observed",
    [
        pd.DataFrame({"day": DAYS, "y": Y, "z": Z}),
        pd.DataFrame({"day": DAYS.tz_localize("Europe/Berlin"), "y": Y, "z": Z}),
        pd.DataFrame({"day": DAYS.to_period("D"), "y": Y, "z": Z}),
        pd.DataFrame({"day": DAYS.strftime("%Y-%m-%d"), "y": Y, "z": Z}),
        pd.DataFrame({"y": Y, "z": Z}, DAYS.rename("day")),
        pl.DataFrame({"day": [datetime.date(*d.timetuple()[:3]) for d in DAYS], "y": Y, "z": Z}),
        {"day": DAYS.to_numpy(), "y": Y, "z": Z},
        {"y": pd.Series(Y, DAYS.rename("day")), "z": pd.Series(Z, DAYS.rename("day"))},
        xr.Dataset({"y": ("day", Y), "z": ("day", Z)}, {"day": DAYS}),
    ],
)
def test_columns_share_their_dates(observed, tmp_path):
    data = exported(observed, columns, tmp_path)
    for name in "yz":
        assert data.observed_data[name].dims == ("day",)
        assert data.posterior_predictive[name].dims == ("chain", "draw", "day")
    np.testing.assert_array_equal(data.posterior_predictive["day"], DAYS)
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    assert np.isfinite(data.posterior_predictive["y"]).all()


def test_other_labels_are_coordinates(tmp_path):
    index = pd.MultiIndex.from_product([["u", "v"], [2020, 2021]], names=["ward", "year"])
    seen = exported(pd.DataFrame({"y": Y, "z": Z}, index), columns, tmp_path).observed_data
    assert seen["z"].dims == ("row",) and seen["year"].values.tolist() == [2020, 2021] * 2
    assert seen["ward"].values.tolist() == list("uuvv")


def test_series_with_other_dates_do_not_share_them(tmp_path):
    later = DAYS + pd.Timedelta(days=9)
    seen = exported({"y": pd.Series(Y, DAYS), "z": pd.Series(Z, later)}, columns, tmp_path)
    for name, days in (("y", DAYS), ("z", later)):
        np.testing.assert_array_equal(seen.observed_data[seen.observed_data[name].dims[0]], days)


def test_awkward_names_are_kept_apart(tmp_path):
    def simulator(rng, _):
        return {"mg/L": rng.normal(size=4), "chain": rng.random(4) < 0.5, "row": rng.normal()}

    prior = {"draw": dist.Normal(0, 1), "row": dist.Normal(np.zeros(2), 1)}
    observed = {"mg/L": Z, "chain": Z > 0, "row": 0.3}
    data = exported(observed, simulator, tmp_path, prior)
    assert data.posterior["draw_"].shape == (1, 30) and data.posterior["row"].shape == (1, 30, 2)
    assert data.observed_data["mg_L"].attrs["long_name"] == "mg/L"
    assert data.observed_data["mg_L"].dims == data.observed_data["chain_"].dims == ("row_",)
    assert len(az.summary(data, kind="stats")) == 3


def test_a_clash_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="'a/b' and 'a_b' would both"):
        exported(
            0.1, lambda rng, _: rng.normal(), tmp_path, dict.fromkeys(["a/b", "a_b"], NORMAL["a"])
        )


def test_arviz_plots_a_scalar_observation(tmp_path):
    data = exported(0.3, lambda rng, params: rng.normal(params["a"]), tmp_path)
    assert data.observed_data["output"].item() == 0.3
    if az.__version__.startswith("0."):
        az.plot_ppc(data, num_pp_samples=3)
    else:
        az.plot_ppc_dist(data, num_samples=3)
    plt.close("all")


def test_named_summaries_of_ragged_runs_keep_their_names(tmp_path):
    def summary(times):
        return {"count": len(times), "total": times.sum()}

    data = exported(
        np.ones(5), lambda rng, _: 2 * rng.random(rng.poisson(5)), tmp_path, summary=summary
    )
    assert list(data.posterior_predictive.data_vars) == ["count", "total"]


def test_given_has_its_own_dates_and_a_forecast_is_refused():
    observed = pd.DataFrame({"day": DAYS, "y": Z, "z": Z})
    fit = bk.calibrate(NORMAL, columns, observed, method="kernel_abc", num_simulations=40)
    later = observed.assign(day=DAYS + pd.Timedelta(days=7))
    np.testing.assert_array_equal(fit.given(later).to_arviz(9).observed_data["day"], later.day)
    with pytest.raises(ValueError, match="`predictive` must be shaped like"):
        fit.to_arviz(predictive={"y": np.zeros((9, 6)), "z": np.zeros((9, 6))})
