"""Drawing plots as figures, and encoding them as image files."""

import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogFormatter, LogFormatterMathtext, NullLocator
from matplotlib.transforms import Affine2D

from dacli.processes import start_worker
from dacli.report.builder import Plot
from dacli.report.style import PALETTE

_RC: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 13,
    "date.converter": "concise",
    "figure.dpi": 100,
    "figure.labelsize": 12,
    "figure.titlesize": 13,
    "font.size": 12,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 11,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "text.hinting": "no_hinting",  # It takes a tenth of the drawing.
    "text.parse_math": False,  # A name such as $x$ stays text.
}
_HEADING_POINTS, _HEADING_INCHES, _HEADING_CHARACTERS_PER_INCH = 14, 0.35, 7
_MAX_MINOR_TICK_RATIO = 100
"""A log axis with a wider range has no minor ticks: they have no labels, and take a third of the drawing."""
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_inherited_plots: list[Plot] = []
"""Filled only in a forked process, which thus gets the plots without pickling their data."""


class _PlainLogFormatter(LogFormatter):
    """Log ticks without mathtext, which is off so that users' names stay text."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        if x and not super().__call__(x, pos):
            return ""
        if x == 0 or 1e-3 <= abs(x) < 1e3:
            return f"{x:g}"
        digits, exponent = f"{x:.2e}".split("e")
        power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
        return power if float(digits) == 1 else f"{float(digits):g}×{power}"


def render_plots(plots: Sequence[Plot], plot_format: str, jobs: int) -> Iterator[dict[str, bytes]]:
    """Yield the images of each plot in order.

    Forked workers save a ninth of a short run on two cores. joblib's would first repeat all imports.
    """
    jobs = min(jobs, len(plots))
    if jobs < 2 or sys.platform != "linux" or threading.active_count() > 1:
        yield from (_render_plot(plot, plot_format) for plot in plots)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _start_render_worker, (plots,))
    try:
        with warnings.catch_warnings():
            # The only other threads are the idle pools of BLAS and Arrow, which handle a fork themselves.
            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
            images = pool.map(partial(_render_inherited, plot_format), range(len(plots)))
        yield from images
    finally:
        pool.shutdown(cancel_futures=True)


def _start_render_worker(plots: Sequence[Plot]) -> None:
    start_worker(os.getppid())
    _inherited_plots.extend(plots)


def _render_inherited(plot_format: str, index: int) -> dict[str, bytes]:
    return _render_plot(_inherited_plots[index], plot_format)


def _render_plot(plot: Plot, plot_format: str) -> dict[str, bytes]:
    """Return the image in `plot_format`, and as the PNG that the HTML page embeds."""
    figure = draw_plot(plot)
    return {name: _encode_figure(figure, name) for name in dict.fromkeys(("png", plot_format))}


def draw_plot(plot: Plot) -> Figure:
    with _use_style():
        figure = plot.draw()
        for axes in figure.axes:
            _simplify_log_ticks(axes.xaxis)
            _simplify_log_ticks(axes.yaxis)
        if engine := figure.get_layout_engine():
            engine.execute(figure)
            figure.set_layout_engine(None)  # Or each `savefig` would draw twice, and cover the heading.
        if plot.heading:
            _add_heading(figure, plot.heading)
    # Without pyplot, a notebook shows a figure only through this method.
    figure._repr_png_ = partial(_encode_figure, figure, "png")  # type: ignore[attr-defined]
    return figure


def _add_heading(figure: Figure, heading: str) -> None:
    """Extend `figure` upwards by a strip with `heading`. Its content keeps its size and position."""
    width, height = figure.get_size_inches()
    shrink = Affine2D().scale(1, height / (height + _HEADING_INCHES))
    positions = [axes.get_position(original=True).transformed(shrink) for axes in figure.axes]
    for axes, position in zip(figure.axes, positions, strict=True):
        axes.set_position(position)
    for legend in figure.legends:
        anchor = legend.get_bbox_to_anchor().transformed(figure.transFigure.inverted())
        legend.set_bbox_to_anchor(anchor, shrink + figure.transFigure)
    for text in figure.texts:
        if text.get_transform() is figure.transFigure:
            text.set_transform(shrink + figure.transFigure)
    figure.set_figheight(height + _HEADING_INCHES)
    max_length = int(width * _HEADING_CHARACTERS_PER_INCH)
    heading = heading if len(heading) <= max_length else f"{heading[: max_length - 1]}…"
    y = 1 - 0.6 * _HEADING_INCHES / figure.get_figheight()
    figure.text(0.5, y, heading, ha="center", va="center", size=_HEADING_POINTS, weight="bold")


def _encode_figure(figure: Figure, plot_format: str) -> bytes:
    options: dict[str, Any] = {"pil_kwargs": {"compress_level": 3}} if plot_format == "png" else {}
    with _use_style():
        figure.savefig(stream := BytesIO(), format=plot_format, **options)
    return stream.getvalue()


@contextmanager
def _use_style() -> Iterator[None]:
    with matplotlib.rc_context(_RC), warnings.catch_warnings():
        # A name in a script that the font lacks, or too long for the margin, affects only the appearance.
        warnings.filterwarnings("ignore", "Glyph|Tight layout")
        yield


def _simplify_log_ticks(axis: Axis) -> None:
    if not isinstance(axis.get_major_formatter(), LogFormatterMathtext):
        return
    axis.set_major_formatter(_PlainLogFormatter())
    low, high = sorted(axis.get_view_interval())
    if high > _MAX_MINOR_TICK_RATIO * low:
        axis.set_minor_locator(NullLocator())
    elif isinstance(axis.get_minor_formatter(), LogFormatterMathtext):
        axis.set_minor_formatter(_PlainLogFormatter())
