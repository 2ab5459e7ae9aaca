"""Stored runs side by side: their scores, and the settings that differ."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dacli.config.fields import flatten_values
from dacli.config.yaml_io import read_spec
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.runs.directory import BEST_SPEC_FILE, CONFIG_FILE, RUNS_DIRECTORY, SUMMARY_FILE
from dacli.runs.summary import RECORD_KEYS, read_summary

_REDUNDANT_APERTURE_KEYS = ("band", "step", "until", "final_da_mean", "final_da_minimum", "diverged")
"""Keys in the summary of a DA study that another column, or the table of settings, already shows."""


def compare_runs(directories: Sequence[Path]) -> dict[str, pd.DataFrame]:
    """Return a table of scores and one of differing settings for each task, by title."""
    directories = list(dict.fromkeys(directories))
    directories = directories or sorted(file.parent for file in RUNS_DIRECTORY.glob(f"*/{SUMMARY_FILE}"))
    if not directories:
        raise InputError(f"There is no run under {RUNS_DIRECTORY}/. Name the run directories.")
    has_unique_names = len({directory.name for directory in directories}) == len(directories)
    runs_by_task: dict[str | None, list[Path]] = {}
    summaries = {directory: read_summary(directory) for directory in directories}
    for directory, summary in summaries.items():
        runs_by_task.setdefault(summary.get("task"), []).append(directory)
    tables = {}
    for task, runs in runs_by_task.items():
        tables[f"Scores of {task} runs"] = pd.DataFrame(
            {"#": number, "run": run.name if has_unique_names else str(run)} | _extract_scores(summaries[run])
            for number, run in enumerate(runs, 1)
        )
        if len(differences := _compare_settings(list(map(_read_settings, runs)))):
            tables[f"Settings that differ between {task} runs"] = differences
    return tables


def _read_settings(directory: Path) -> dict[str, Any]:
    """Return the values of a run's spec by dotted key; for a search, those of the best trial."""
    specs = [directory / name for name in (BEST_SPEC_FILE, CONFIG_FILE) if (directory / name).is_file()]
    return flatten_values(read_spec(specs[0])[0]) if specs else {}


def _extract_scores(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the status and the scalar metrics, with the DA of each interval and the backtest's error."""
    metrics = {key: value for key, value in summary.items() if key not in RECORD_KEYS}
    scores = {key: value.get("da") if isinstance(value, dict) else value for key, value in metrics.items()}
    if backtest := metrics.get("backtest"):
        model_names = [name for name in backtest if name.startswith(metrics["model"])]
        scores["backtest_mae"] = backtest[max(model_names, key=len)]["mae"]
    if "probability_above" in (lowest_ray := metrics.get("minimum_over_angles", {})):
        scores["probability_above"] = lowest_ray["probability_above"]
    if best_points := metrics.get("best_points"):
        name = ", ".join(f"{key} = {best_points[0][key]}" for key in metrics["scan_keys"])
        scores |= {"best_point": name, "best_minimum": best_points[0]["minimum"]}
    omitted_keys = _REDUNDANT_APERTURE_KEYS if "unit" in metrics else ()
    scalars = {key: value for key, value in scores.items() if isinstance(value, str | int | float)}
    scalars = {key: value for key, value in scalars.items() if key not in omitted_keys}
    return {"status": summary.get("status"), **scalars}


def _compare_settings(settings: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Compare each key only among the runs that have it, or a change of kind would list all of its keys."""
    keys = dict.fromkeys(key for values in settings for key in values if not key.startswith("search"))
    return pd.DataFrame(
        {"key": key} | {f"#{n}": _format_value(values.get(key, "")) for n, values in enumerate(settings, 1)}
        for key in keys
        if len({repr(values[key]) for values in settings if key in values}) > 1
    )


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return format_list(value, max_count=3)
    return value if isinstance(value, str) else json.dumps(value, default=str)
