"""Small simulated data sets under data/, and a starter spec for each task under specs/."""

from pathlib import Path

from dacli.errors import InputError
from dacli.formatting import format_suggestion

_DIRECTORY = Path(__file__).parent


def data_path(name: str) -> Path:
    """Return the shipped file or directory that `example: NAME` refers to."""
    return _find_entry(name, _DIRECTORY / "data", "example")


def get_spec_path(name: str) -> Path:
    """Return the starter spec of the task `name`, which runs on shipped data."""
    return _find_entry(name, _DIRECTORY / "specs", "starter spec")


def list_spec_names() -> list[str]:
    return list(_list_entries(_DIRECTORY / "specs"))


def _list_entries(directory: Path) -> dict[str, Path]:
    return {path.name.partition(".")[0]: path for path in sorted(directory.iterdir())}


def _find_entry(name: str, directory: Path, noun: str) -> Path:
    entries = _list_entries(directory)
    if name not in entries:
        raise InputError(f"There is no {noun} '{name}'. {format_suggestion(name, entries)}")
    return entries[name]
