"""How do men's earnings change with age, if we may ask only eight men of each age?

Data: the US Current Population Survey, in the sample of LaLonde (1986) and Dehejia and Wahba
(1999), as packaged in causaldata by Huntington-Klein. Earnings are cut off at 25,565 dollars.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from causaldata import cps_mixtape

import bayeskme as bk

ASKED = 8
FIGURE = Path("figures/groups.png")


def embeddings(
    few: pd.DataFrame, rest: pd.DataFrame, pooled: bk.PooledPosterior, axes: list[plt.Axes]
) -> None:
    """Each age's embedding as one column of a map: alone, pooled, and from the men not asked."""
    ages, grid = sorted(pooled), np.linspace(0, rest.earnings.max(), 80)

    def plain(men: pd.DataFrame) -> list[bk.Embedding]:
        return [bk.embed(own[["earnings"]], kernel=pooled.kernel) for _, own in men.groupby("age")]

    checks = plain(rest)
    estimates = {
        "Each age alone": plain(few),
        "Pooled": [pooled[age].embedding for age in ages],
        f"The other {len(rest):,} men": checks,
    }
    print("How far is each age's embedding from that of the men who were not asked?")
    for ax, (title, found) in zip(axes, estimates.items(), strict=True):
        values = np.transpose([embedding(grid) for embedding in found])
        mesh = ax.pcolormesh(ages, grid, values, cmap="magma", vmin=0.2, vmax=1)
        if found is not checks:
            gaps = [ours - check for ours, check in zip(found, checks, strict=True)]
            error = np.mean([gap.inner(gap) for gap in gaps])
            print(f"  {title:15} mean squared distance {error:.3f}")
            title += f": error {error:.3f}"
        ax.set_title(title, loc="left")
        ax.set_xlabel("age")
    axes[0].set_ylabel("earnings in 1978, in thousands of dollars")
    plt.colorbar(mesh, ax=axes[-1], label="embedding: a smoothed share of men")


def medians(rest: pd.DataFrame, pooled: bk.PooledPosterior, ax: plt.Axes) -> None:
    found, check = pooled.quantile(0.5), rest.groupby("age").earnings.median()
    table = found.to_frame()
    held = (table.lower <= check) & (check <= table.upper)
    print(f"\nThe 95% intervals hold the other men's median at {held.sum()} of {len(held)} ages.")
    found.plot(ax)
    (line,) = ax.plot(check, "k--")
    legend = ax.get_legend()
    labels = [text.get_text() for text in legend.get_texts()]
    ax.legend([*legend.legend_handles, line], [*labels, "the other men"], loc="lower right")
    ax.set_ylabel("")
    ax.set_title("Median earnings", loc="left")


def main() -> None:
    survey = cps_mixtape.load_pandas().data
    men = pd.DataFrame({"age": survey.age, "earnings": survey.re78 / 1000})
    few = men.groupby("age").sample(ASKED, random_state=0)
    rest = men.drop(few.index)
    pooled = bk.pooled_posterior(few, "age", inputs="age")
    print(pooled, end="\n\n")
    figure, axes = plt.subplots(1, 4, figsize=(16, 4.4), sharey=True, layout="constrained")
    embeddings(few, rest, pooled, axes[:3])
    medians(rest, pooled, axes[3])
    figure.suptitle(f"Earnings by age, from {ASKED} men of each age", x=0.005, ha="left")
    credit = "Data: US Current Population Survey (LaLonde; Dehejia and Wahba), through causaldata"
    figure.supxlabel(credit, x=0.995, ha="right", fontsize="small", color="0.4")
    FIGURE.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE, dpi=120)
    print(f"\nFigure: {FIGURE}\n{credit}")


if __name__ == "__main__":
    main()
