"""Run the tutorial's commands, and store the plots that the manual shows.

A page's image `figures/RUN-PLOT.png` is the plot PLOT of the command with `--out RUN`.
"""

import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from dacli.examples import data_path
from docs.tools.examples import iter_code_blocks, parse_commands, write_spec

DOCS = Path(__file__).parents[1]
TUTORIAL = DOCS / "tutorial.md"
MAX_SIZE = (1000, 1000)
COLOUR_COUNT = 256


def run_tutorial() -> None:
    Path("ring.json.gz").symlink_to(data_path("lattice") / "seed_1.json.gz")
    for language, block in iter_code_blocks(TUTORIAL):
        if language == "yaml":
            write_spec(block)
        elif language == "sh":
            for arguments in parse_commands(block):
                subprocess.run([sys.executable, "-m", "dacli", *arguments], check=True)


def store_figures() -> None:
    for page in (DOCS.parent / "README.md", TUTORIAL):
        for run, plot in re.findall(r"figures/(\w+)-([\w.]+)\.png", page.read_text(encoding="utf-8")):
            image = Image.open(Path(run, "plots", f"{plot}.png")).convert("RGB")
            image.thumbnail(MAX_SIZE, Image.Resampling.LANCZOS)
            image = image.quantize(COLOUR_COUNT, Image.Quantize.MAXCOVERAGE)
            image.save(DOCS / "figures" / f"{run}-{plot}.png", optimize=True)


if __name__ == "__main__":
    with TemporaryDirectory() as directory, chdir(directory):
        run_tutorial()
        store_figures()
