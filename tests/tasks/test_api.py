"""What all functions of the Python API share."""

import inspect
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import dacli
from dacli.examples import data_path

CURVES_SPEC = {"task": "curves", "data": {"example": "ring-partial"}}
SEARCH = {"grid": {"model.components": [1, 3]}, "folds": 2}


@pytest.fixture(scope="module")
def result():
    return dacli.run(CURVES_SPEC)


@pytest.fixture(scope="module")
def profiles():
    return pd.read_csv(data_path("profiles"))


def test_a_saved_result_is_the_directory_that_the_command_writes(result, cli, tmp_path):
    saved = result.save(tmp_path / "saved", plot_format="svg")
    run = cli("train", saved / "config.yaml", "--plot-format", "svg", out="run")
    names = [{file.relative_to(root) for file in root.rglob("*")} for root in (saved, run.directory)]
    assert names[0] == names[1]
    assert (saved / "curves.csv").read_bytes() == (run.directory / "curves.csv").read_bytes()
    assert json.loads((saved / "summary.json").read_text())["verdict"] == run.summary["verdict"]
    assert b"<svg" in (saved / "plots/curves.svg").read_bytes()
    assert "data:image/png" in (saved / "report.html").read_text(encoding="utf-8")


def test_a_result_has_tables_and_plots_by_name(result):
    assert {"seed", "turn", "da"} <= set(result.curves)
    assert result.plot("curves")._repr_png_().startswith(b"\x89PNG")
    assert result.verdict in repr(result)
    assert result.model is None
    with pytest.raises(dacli.InputError, match="curves"):
        result.plot("curve")
    with pytest.raises(AttributeError, match="curves"):
        _ = result.curve


def test_a_search_on_data_in_memory_writes_nothing(profiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = {"task": "reduce", "data": {"path": profiles}, "search": SEARCH}
    assert dacli.gridsearch(spec, jobs=1).trials["model.components"].tolist() == [3, 1]
    assert dacli.run(spec, jobs=1).metrics["best"] == {"model.components": 3}
    assert "trials" not in dacli.train(spec).frames
    assert not list(tmp_path.iterdir())


def test_a_search_resumes_from_python(tmp_path):
    spec = {"task": "reduce", "data": {"example": "profiles"}, "search": SEARCH}
    first = dacli.gridsearch(spec, jobs=1, out=tmp_path / "run", plot_format=None)
    resumed = dacli.gridsearch(resume=first.directory, plot_format=None)
    pd.testing.assert_frame_equal(resumed.trials, first.trials)
    with pytest.raises(dacli.InputError, match="resume"):
        dacli.gridsearch(resume=first.directory, components=2)


def test_a_result_as_saved_model_equals_its_run_directory(tmp_path):
    trained = dacli.train(overrides={"model.kind": "modular", "model.units": 20})
    directory = trained.save(tmp_path / "run", plot_format=None)
    from_result, from_directory = (
        dacli.predict(data_path("ring-partial"), saved_model=source) for source in (trained, directory)
    )
    pd.testing.assert_frame_equal(from_result.forecasts, from_directory.forecasts, check_exact=True)
    assert trained.model.settings == trained.spec.model
    assert dacli.predict(data_path("ring-partial"), model=trained).verdict == from_result.verdict


@pytest.mark.parametrize("source", [lambda result: result, lambda result: result.details])
def test_a_saved_model_must_be_a_result_with_a_model(result, source):
    with pytest.raises(dacli.InputError, match="saved_model"):
        dacli.predict(data_path("ring-partial"), saved_model=source(result))


def test_a_dry_run_completes_the_spec_and_writes_nothing(tmp_path):
    checked = dacli.curves(data_path("ring-10k"), out=tmp_path / "run", dry_run=True)
    assert (checked.spec.data.until, checked.directory, checked.frames) == (10_000, None, {})
    with pytest.raises(dacli.InputError, match="dry_run"):
        checked.save(tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_init_and_compare_are_functions(tmp_path):
    spec = dacli.init(tmp_path / "reduce")
    runs = [
        dacli.train(spec, components=count, out=tmp_path / str(count), plot_format=None) for count in (2, 3)
    ]
    scores, settings = dacli.compare(runs[0], runs[1].directory).values()
    assert scores["components"].tolist() == [2, 3]
    assert settings.to_dict("records") == [{"key": "model.components", "#1": "2", "#2": "3"}]


def test_every_export_resolves_and_has_a_docstring():
    assert all(inspect.getdoc(getattr(dacli, name)) for name in dacli.__all__)


def test_no_task_imports_matplotlib_before_it_draws():
    script = (
        "import sys, dacli.search.run; from dacli import *; from dacli.registry import TASKS, get_task;"
        "list(map(get_task, TASKS)); print('matplotlib' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_the_model_of_a_result_encodes_rows_as_the_run_did():
    rows = np.random.default_rng(0).normal(size=(30, 4))
    result = dacli.reduce(rows, components=2)
    np.testing.assert_allclose(result.model.reducer.encode(rows), result.latent.iloc[:, -2:])
