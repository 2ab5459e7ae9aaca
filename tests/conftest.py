import json
import os
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path

import pytest
from hypothesis import settings

from dacli.examples import data_path
from dacli.processes import reduce_gc_frequency

reduce_gc_frequency()
settings.register_profile("dacli", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("dacli")


@pytest.fixture(scope="session", autouse=True)
def cache_example_studies():
    """Parse a shipped study once for each set of options, and give every task its own copy."""
    from dacli.readers.aperture import study

    read_study, studies = study.read_study, {}
    example_paths = {data_path(name) for name in ("ring-10k", "ring-100k", "ring-partial")}

    @wraps(read_study)
    def read_cached_study(source, **options):
        paths = source if isinstance(source, tuple) else [source]
        if not all(isinstance(path, Path) and path in example_paths for path in paths):
            return read_study(source, **options)
        if (key := (source, repr(options))) not in studies:
            studies[key] = read_study(source, **options)
        return deepcopy(studies[key])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(study, "read_study", read_cached_study)
        yield


@pytest.fixture(scope="session")
def reference_data():
    if "DACLI_REFERENCE_DATA" not in os.environ:
        pytest.skip("DACLI_REFERENCE_DATA does not name the directory of reference data")
    return Path(os.environ["DACLI_REFERENCE_DATA"]).resolve()


@pytest.fixture(scope="session")
def read_reference_curves(reference_data):
    from dacli.readers.aperture.study import read_study

    return cache(lambda name: read_study(reference_data / "da" / name).curves)


@pytest.fixture
def skip_references(monkeypatch):
    """Do not score the default model in a search, which costs more than a test's small trials."""
    monkeypatch.setattr("dacli.search.run.evaluate_references", lambda *_: ({}, []))


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    directory: Path

    @property
    def summary(self):
        return json.loads((self.directory / "summary.json").read_text(encoding="utf-8"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Call the command line in this process, from `tmp_path`, and assert an exit status.

    `cli("train", spec, out="first")` adds `--out first`, which becomes the outcome's directory.
    """
    from dacli.cli.app import main

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, out=None, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), *(["--out", str(out)] if out else [])])
        outcome = Outcome(exit_info.value.code or 0, *capsys.readouterr(), tmp_path / (out or ""))
        assert status in (None, outcome.status), outcome.stderr
        return outcome

    return run_command
