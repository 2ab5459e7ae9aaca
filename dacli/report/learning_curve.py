"""The plot of a neural network's losses during training."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from dacli.arrays import Floats
from dacli.report.style import INK, create_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_learning_curves(curves: Mapping[str, Floats]) -> Figure:
    """Plot each named loss against the epoch, and mark the epoch with the lowest validation loss."""
    figure, axes = create_axes()
    for name, losses in curves.items():
        axes.plot(losses, label=name)
    if "validation" in curves:
        epoch = int(np.nanargmin(curves["validation"]))
        axes.plot(epoch, curves["validation"][epoch], "o", color=INK, label=f"weights kept (epoch {epoch})")
    all_losses = np.concatenate(list(curves.values()))
    if np.nanmax(all_losses) > 10 * np.nanmin(all_losses) > 0:
        axes.set_yscale("log")
    axes.set(title="Loss during training", xlabel="epoch", ylabel="loss")
    axes.legend()
    return figure
