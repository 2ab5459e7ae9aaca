"""Each kind of failure gives a message and an exit status, and leaves earlier results intact."""

import errno
import json
import os
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dacli.registry import COMMANDS
from dacli.tasks.aperture import forecast

QUICK_RUN = ("train", "--set=data.example=ring-10k", "--set=split.observe=1000", "--set=model.kind=mean-drop")


def run_with_limit(limit, size, directory, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "dacli", *arguments],
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=lambda: resource.setrlimit(limit, (size, size)),
    )


def test_an_out_directory_in_use_is_not_modified(cli, tmp_path):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").write_text("keep")
    assert "not empty" in cli(*QUICK_RUN, out="used", status=2).stderr
    assert "is a file" in cli(*QUICK_RUN, out="used/notes.txt", status=2).stderr
    assert "Cannot create" in cli(*QUICK_RUN, out="used/notes.txt/below", status=2).stderr
    assert [file.read_text() for file in (tmp_path / "used").iterdir()] == ["keep"]


def test_a_read_only_out_directory_is_named(cli, monkeypatch):
    def raise_read_only(*_, **__):  # Root ignores permission bits, so the refusal is staged.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "mkdir", raise_read_only)
    assert "Read-only file system" in cli(*QUICK_RUN, out="run", status=2).stderr


def test_a_full_disk_is_reported_and_leaves_no_partial_file(tmp_path):
    process = run_with_limit(resource.RLIMIT_FSIZE, 200_000, tmp_path, *QUICK_RUN, "--out", "run")
    assert process.returncode == 1
    assert "File too large" in process.stderr
    assert "Traceback" not in process.stderr
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"
    assert all(file.stat().st_size < 200_000 and file.name[0] != "." for file in (tmp_path / "run").iterdir())


@pytest.mark.parametrize(
    ("error", "status", "run_status"), [(KeyboardInterrupt, 130, "interrupted"), (MemoryError, 1, "failed")]
)
def test_an_unfinished_run_says_so(cli, monkeypatch, error, status, run_status):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(forecast, "TASK", replace(forecast.TASK, run=raise_error))
    assert cli(*QUICK_RUN, out="run", status=status).summary["status"] == run_status
    assert run_status in cli("predict", "x.csv", "--model", "run", status=2).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "--set", "model={kind: modular, units: 130000}"),
        ("train", "--set", "data.step=1", "--set", "data.until=1e9"),
        (
            "gridsearch",
            *("--set", "search.grid.model.leak={from: 0.1, to: 1, points: 30000}"),
            *("--set", "search.grid.model.ridge={from: 0.1, to: 1, points: 30000}"),
        ),
    ],
)
def test_sizes_past_a_limit_are_refused_under_a_memory_cap(tmp_path, arguments):
    process = run_with_limit(resource.RLIMIT_DATA, 1_500_000_000, tmp_path, *arguments)
    assert process.returncode == 2
    assert "limit" in process.stderr
    assert not list(tmp_path.iterdir())


def test_json_and_quiet_print_nothing_else(cli):
    outcome = cli(*QUICK_RUN, "--json", "--no-plots", out="run")
    assert json.loads(outcome.stdout) == outcome.summary
    outcome = cli(*QUICK_RUN, "--quiet", "--no-plots", out="other")
    assert outcome.stdout + outcome.stderr == ""


@pytest.mark.parametrize(
    ("commands", "heavy_packages"), [([""], {"numpy", "pydantic"}), (list(COMMANDS), {"numpy", "pandas"})]
)
def test_help_imports_nothing_heavy(commands, heavy_packages):
    script = f"import sys, dacli.cli.app as app\nfor name in {commands}: app.build_app(name.split())\n"
    script += "print(*sys.modules)"
    assert heavy_packages.isdisjoint(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
