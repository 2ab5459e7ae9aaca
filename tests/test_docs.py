"""The commands, specs and Python that the README and the manual show must work. `make docs` checks links."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dacli
from dacli.config.raw import RawConfig
from dacli.examples import data_path
from docs.tools.examples import iter_code_blocks, parse_commands, write_spec

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# The specs in configs/ run at full size and draw every plot, so these commands are scaled down.
EXTRA_ARGUMENTS = {
    "gridsearch": ["--set=search.holdout=5", "--set=search.grid={model.kernels: [1, 32]}"],
    "optimize": ["--dry-run"],
    "track": ["--dry-run"],
}


@pytest.fixture(scope="module")
def user_directory(tmp_path_factory):
    """Create the files that the pages refer to as the user's data."""
    directory = tmp_path_factory.mktemp("user")
    seeds = dacli.read_study(data_path("ring-100k")).select(seed=list(range(1, 16)))
    curves = dacli.read_curves(seeds, step=1000)
    good, today = np.random.default_rng(0).normal(size=(2, 200, 2))
    time = np.arange(200)
    tables = {
        "my_study/da.csv": curves,
        "half_done/da.csv": curves[(curves["turn"] <= 10_000) | (curves["seed"].astype(int) <= 5)],
        "monitor.csv": pd.DataFrame({"time": time, "x": np.sin(0.3 * time)}),
        "good.csv": pd.DataFrame(good, columns=["flow", "pressure"]),
        "today.csv": pd.DataFrame(today, columns=["flow", "pressure"]),
        "profiles.csv": pd.read_csv(data_path("profiles")),
    }
    for name, table in tables.items():
        (directory / name).parent.mkdir(exist_ok=True)
        table.to_csv(directory / name, index=False)
    (directory / "kick.sdds").symlink_to(data_path("kick"))
    (directory / "ring.json.gz").symlink_to(data_path("lattice") / "seed_1.json.gz")
    return directory


@pytest.mark.usefixtures("skip_references")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, cli, user_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)  # Each worker process would repeat all imports.
    for path in user_directory.iterdir():
        (tmp_path / path.name).symlink_to(path)
    namespace = {}
    for language, block in iter_code_blocks(page):
        if language == "python":
            exec(block, namespace)
        elif language == "yaml" and "\ndata:" in f"\n{block}":
            RawConfig.from_spec(write_spec(block)).validate()
        elif language == "sh":
            for command, *arguments in parse_commands(block):
                if command not in ("init", "compare"):
                    arguments += ["--no-plots", *EXTRA_ARGUMENTS.get(command, ())]
                cli(command, *arguments)
