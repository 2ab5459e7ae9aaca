"""Every spec in configs/ runs through the real command."""

import json
from pathlib import Path

import pandas as pd
import pytest

from dacli.config.raw import RawConfig
from dacli.examples import data_path
from dacli.parallel.pool import open_workers
from dacli.report.builder import MAX_VERDICT_LINES, MAX_VERDICT_WIDTH
from dacli.search.grid import expand_axis

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.mark.usefixtures("skip_references")
@pytest.mark.parametrize("file", sorted(CONFIGS.rglob("*.yaml")), ids=lambda file: file.stem)
def test_config_runs(cli, recwarn, monkeypatch, file):
    # Tracking runs in this process, since a new worker spends seconds on importing Xsuite.
    monkeypatch.setattr("dacli.tasks.tracking.track.open_workers", lambda *_, **__: open_workers(1))
    config = RawConfig.from_spec(file).validate()
    command = ["train", file]
    if file.stem.startswith("network-") and file.stem != "network-mlp":  # That one draws all their plots.
        command.append("--no-plots")
    if file.stem == "plan-replay":
        cli(*command, "--dry-run")
        study = pd.read_parquet(data_path("ring-100k"))
        study[study["seed"] <= 8].to_parquet("eight-seeds.parquet")
        command += ["--set", "data.path=eight-seeds.parquet"]
    if config.search and config.search.space:
        command = ["optimize", file, "--set", "search.trials=1", "--no-plots"]
        if file.stem == "series-narma":
            sizes = ("data.points=80", "split.train=60", "search.holdout=10", "model.units=10")
            command += [f"--set={size}" for size in sizes]
    elif config.search:
        # The whole grid is checked, and then a single value of each key is run.
        cli("gridsearch", file, "--dry-run")
        grid = {key: expand_axis(config, key)[:1] for key in config.search.grid}
        command = ["gridsearch", file, "--set", f"search.grid={json.dumps(grid)}", "--no-plots"]
    summary = json.loads(cli(*command, "--jobs", 1, "--json").stdout)
    assert summary["status"] == "finished"
    verdict_lines = summary["verdict"].splitlines()
    assert len(verdict_lines) <= MAX_VERDICT_LINES, summary["verdict"]
    assert max(map(len, verdict_lines)) <= MAX_VERDICT_WIDTH, summary["verdict"]
    ignored_categories = (DeprecationWarning, PendingDeprecationWarning, ResourceWarning)
    assert [
        str(warning.message) for warning in recwarn if not issubclass(warning.category, ignored_categories)
    ] == []
