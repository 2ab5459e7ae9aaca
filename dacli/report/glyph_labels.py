"""Many short labels drawn as one collection of glyph outlines.

One matplotlib `Text` per label makes a whole run on an LHC kick about 40% slower.
"""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dacli.report.style import INK

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.path import Path

_POINTS_PER_INCH = 72


class Label(NamedTuple):
    """A text with its first baseline at (`x`, `y`), in inches from the figure's lower left corner."""

    x: float
    y: float
    text: str
    align: float = 0
    """The fraction of the text's width to the left of `x`."""
    size: float = 7
    """In points."""


def measure_text_width(text: str, size: float) -> float:
    """Return the width of `text` in inches, at a font `size` in points."""
    return sum(_load_glyph(character, size)[1] for character in text)


def add_labels(figure: Figure, labels: Iterable[Label]) -> None:
    from matplotlib.collections import PathCollection

    outlines, origins = [], []
    for label in labels:
        for line_index, line in enumerate(label.text.split("\n")):
            x = label.x - label.align * measure_text_width(line, label.size)
            for character in line:
                outline, advance = _load_glyph(character, label.size)
                outlines.append(outline)
                origins.append((x, label.y - line_index * label.size / _POINTS_PER_INCH))
                x += advance
    inches, offsets = figure.dpi_scale_trans, np.reshape(origins, (-1, 2))
    glyphs = PathCollection(outlines, offsets=offsets, offset_transform=inches, facecolors=INK)
    glyphs.set(transform=inches, linewidth=0, snap=False)
    figure.add_artist(glyphs)


@cache
def _load_glyph(character: str, size: float) -> tuple[Path, float]:
    """Return the outline and the horizontal advance of `character`, in inches."""
    from matplotlib.font_manager import findfont, get_font
    from matplotlib.ft2font import LoadFlags
    from matplotlib.path import Path

    font = get_font(findfont("DejaVu Sans"))
    font.set_size(_POINTS_PER_INCH, _POINTS_PER_INCH)
    advance = font.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance / 2**16
    vertices, codes = font.get_path()
    scale = size / _POINTS_PER_INCH**2
    return Path(vertices * scale, codes) if len(codes) else Path(np.zeros((1, 2))), advance * scale
