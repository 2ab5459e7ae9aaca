"""The version of the stored format, and the upgrades of what earlier releases stored.

Format 2 added optional cleaning steps to models, so a model of format 1 needs no migration.
"""

from pathlib import Path
from typing import Any

from dacli.errors import InputError

FORMAT_VERSION = 2
"""Of run directories and model files."""


def check_format_version(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by dacli: it has no format version.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, from a newer dacli; this one reads up to version "
            f"{FORMAT_VERSION}. Upgrade dacli to open it."
        )


def migrate_journal_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Add the `engine` that dacli 0.2 lacked: it tracked every line with Xsuite."""
    if spec.get("task") != "track":
        return spec
    return {"engine": "xsuite" if spec.get("emittance") else "auto"} | spec


def migrate_journal_entry(entry: Any) -> Any:
    """Replace the `dimensions` that dacli 0.2 stored for a tracked batch by its `setup`, marked as legacy."""
    if isinstance(entry, dict) and (dimensions := entry.pop("dimensions", None)):
        entry["setup"] = {"dimensions": dimensions, "engine": "xsuite"}
    if isinstance(entry, dict) and entry.get("setup"):
        entry["setup"].setdefault("is_legacy", True)
    return entry
