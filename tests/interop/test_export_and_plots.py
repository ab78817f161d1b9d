import arviz as az
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bayeskme as bk
from tests.oracles import close


def test_arviz_export(rng):
    post, z = bk.posterior(rng.normal(size=30)), [0.0, 1.0]
    data = post.to_arviz(z, 200)
    assert data.posterior["embedding"].dims == ("chain", "draw", "point")
    close(data.posterior["embedding"].values[0], post.sample(z, 200, key=0))
    close(az.summary(data, kind="stats")["mean"].to_numpy(float), post.mean(z), 0.02)
    assert post.expect(np.ravel).to_arviz(50).posterior["expectation"].shape == (1, 50)


@pytest.mark.parametrize("columns", [["$a^$"], ["kind"], ["$a^$", "b"], ["$a^$", "b", "kind"]])
def test_results_plot_and_print(rng, columns):
    x, y = (
        pd.DataFrame({"$a^$": a, "b": b, "kind": np.where(b > 0, "$_$", "v")})[columns]
        for a, b in rng.normal(size=(2, 2, 20))
    )
    figure = Figure()
    for result in (bk.embed(x), bk.posterior(x), bk.compare(x, y, num_permutations=19)):
        ax = figure.clear() or figure.subplots()
        assert result.plot(ax) is ax and ax.has_data() and ax.get_xlabel()
        assert "20" in repr(result) and len(repr(result)) < 700
    figure.draw_without_rendering()  # raises if the labels are read as mathematics


def test_an_expectation_plots_and_prints():
    expectation = bk.posterior([1, 2, 6]).expect(np.ravel)
    assert expectation.plot(Figure().subplots()).has_data()
    assert "E f(X): 3 ±" in repr(expectation)
