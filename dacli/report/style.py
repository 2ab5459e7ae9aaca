"""The palette and figure constructors of all plots. matplotlib is imported only when a plot is drawn."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with any colour vision can tell apart.
BLUE, RED, GREEN, ORANGE, PURPLE, SKY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"
INK, GREY = "#222222", "#9a9a9a"
PALETTE = (BLUE, RED, GREEN, ORANGE, PURPLE, SKY, INK, GREY)


def create_figure(width: float, height: float, layout: Literal["tight"] | None = None) -> Figure:
    """Return a figure with no axes, sized in inches."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height))
    if layout:
        figure.set_layout_engine(layout, rect=None)  # With the default `rect`, it measures everything twice.
    return figure


def create_axes(width: float = 9, height: float = 4.5) -> tuple[Figure, Axes]:
    """Return a figure and its only axes, sized in inches."""
    figure = create_figure(width, height, "tight")
    return figure, figure.subplots()


def create_panels(
    rows: int, columns: int, width: float = 9, height: float = 4.5, **sharing: Any
) -> tuple[Figure, NDArray[np.object_]]:
    """Return a figure and its grid of axes, flattened in row-major order."""
    figure = create_figure(width, height, "tight")
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing).ravel()
