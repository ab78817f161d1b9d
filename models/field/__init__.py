"""Simulators of the kinds that scientists bring, each with an exact posterior."""

from models.field import populations, samples, series

PROBLEMS = {
    make.__name__: make
    for make in (
        series.arma,
        series.garch,
        series.hidden_markov,
        series.fermenter,
        series.gaps,
        samples.trials,
        samples.mixture,
        samples.hierarchy,
        samples.paired_columns,
        samples.unused_parameters,
        populations.extinction,
        populations.final_sizes,
        populations.presence,
    )
}
