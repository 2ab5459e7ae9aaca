"""The report section on scaling laws: parameters with standard errors, goodness of fit, and plots."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dacli.aperture.forecasters.scaling_law import PARAMETER_SYMBOLS, LawAnalysis, LawFit, extrapolate_fits
from dacli.aperture.forecasters.settings import LawForm
from dacli.aperture.study_da import StudyDA
from dacli.arrays import select_even_indices
from dacli.report.builder import Report
from dacli.report.style import GREY, PALETTE, create_panels
from dacli.tasks.aperture.plots import draw_band

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORM_LABELS: dict[LawForm, str] = {"turn-scale": "turn-scale (Model 2)", "lambert": "lambert (Model 4)"}
_COLUMNS = [
    *("seed", "form", "first_turn", "last_turn"),
    *(f"{name}{suffix}" for name in PARAMETER_SYMBOLS for suffix in ("", "_error")),
    *("on_bound", "r_squared", "rms_residual", "final_da", "lower", "upper"),
]
_MAX_PLOTTED_SEEDS = 6
_PLOT_POINT_COUNT = 120
_LINE_STYLES = "-", "--", "-.", ":"


def add_law_section(report: Report, analysis: LawAnalysis, da: StudyDA) -> None:
    table, form = pd.DataFrame(analysis.records, columns=_COLUMNS), analysis.seed_fits[0].form
    report.add_file("laws.csv", table)
    if (fits := analysis.mean_fits) and fits[0].form == form:
        report.add_metrics(laws={record["form"]: record for record in analysis.records[: len(fits)]})
        subject = f"the mean of {len(da.study):,} seeds" if da.study.has_seeds else "the lattice"
        labels = [_FORM_LABELS.get(fit.form, fit.form) for fit in fits]
        report.add_verdict(f"For {subject}, the {labels[0]} law has {_format_parameters(fits[0])}.")
        rows = pd.DataFrame({"law": labels, "parameters": map(_format_parameters, fits)})
        rows["R²"], rows["RMS residual"] = table["r_squared"].map("{:.5f}".format), table["rms_residual"]
        title = f"Scaling laws of {subject}, fitted from turn {fits[0].turns[0]:,} to {fits[0].turns[-1]:,}"
        caption = f"{da.quantity.format_title(da.final_turn)}. ± is one standard error."
        report.add_table(title, rows.assign(DA=table["final_da"]), caption)
        caption = "Each scaling law, with its residuals."
        report.add_plot("laws", caption, plot_laws, dict(zip(labels, fits, strict=True)), da, title)
    fits = sorted((fit for fit in analysis.seed_fits if fit.is_defined), key=lambda fit: -fit.rms_residual)
    if len(fits) > 1:
        indices = select_even_indices(0, len(fits) - 1, _MAX_PLOTTED_SEEDS).tolist()
        selected = {f"seed {fits[index].curve.seed[:20]}": fits[index] for index in indices}
        title = f"The {form} law of {len(selected)} of {len(fits):,} seeds"
        report.add_plot("law_of_each_seed", "From the worst fit to the best.", plot_laws, selected, da, title)


def _format_parameters(fit: LawFit) -> str:
    """Return text such as "ρ = 20.1 ± 0.4, κ = 0.31 ± 0.02". As in the literature, ρ replaces b."""
    values = fit.statistics
    names = [name for name in PARAMETER_SYMBOLS if name in values and not (name == "b" and "rho" in values)]
    errors = {name: f"± {values[f'{name}_error']:.2g}" for name in names}
    errors |= dict.fromkeys(fit.on_bound, "(on its bound)")
    return ", ".join(f"{PARAMETER_SYMBOLS[name]} = {values[name]:.4g} {errors[name]}" for name in names)


def plot_laws(fits: Mapping[str, LawFit], da: StudyDA, title: str) -> Figure:
    """Plot `fits`, by label, over their points and to the final turn, with the interval of the first."""
    figure, (axes, residual_axes) = create_panels(2, 1, height=6, sharex=True, height_ratios=[5, 2])
    for index, (label, fit) in enumerate(fits.items()):
        end = max(da.grid.until, fit.curve.max_turn)
        turns, colour = np.geomspace(fit.turns[0], end, _PLOT_POINT_COUNT).round().astype(int), PALETTE[index]
        axes.plot(fit.turns, fit.da, ".", color=colour, markersize=5)
        axes.plot(turns, fit.law.compute_da(turns), _LINE_STYLES[index % 4], color=colour, label=label)
        residual_axes.plot(fit.turns, fit.residuals, color=colour, linewidth=1.2)
        if index == 0:
            turns = np.unique(turns)
            [lower], [upper] = extrapolate_fits([fit], turns).compute_intervals(da.coverage)
            draw_band(axes, turns, lower, upper, da.coverage, colour)
    axes.set(xscale="log", ylabel=da.quantity.axis_label, title=title)
    axes.legend(ncols=2)
    residual_axes.axhline(0, color=GREY, linewidth=0.8)
    residual_axes.set(xlabel="turn", ylabel=f"data − law [{da.study.unit}]")
    return figure
