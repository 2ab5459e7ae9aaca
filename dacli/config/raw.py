"""A config before validation: the values of a spec, with the overrides of flags, arguments or a search."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic import ValidationError

from dacli.config.base import InMemory, PathContext, PathLike, Source, TaskConfig
from dacli.config.errors import format_validation_errors
from dacli.config.fields import TAG_KEYS, KeyPath, Section, find_inapplicable_keys, find_leaf_types, split_key
from dacli.config.yaml_io import parse_yaml, read_spec
from dacli.errors import InputError
from dacli.formatting import format_suggestion
from dacli.registry import DEFAULT_TASK, TASKS, get_config_class, select_task

type Overrides = Mapping[str, Any] | Iterable[str]
"""Values by dotted key, or the `KEY=VALUE` strings of --set."""

_MAX_ERRORS = 10
_SOURCE_KEYS = ("path", "example", "system")
"""An override of one of these keys removes the others from its section."""


@dataclass(frozen=True)
class RawConfig:
    values: dict[str, Any]
    file: Path | None = None
    line_numbers: Mapping[KeyPath, int] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Values by dotted key, which take precedence over `values`."""
    in_memory: InMemory = field(default_factory=dict)

    @classmethod
    def from_spec(cls, spec: PathLike | Mapping[str, Any]) -> RawConfig:
        """Load a YAML file, or a mapping with the same keys in which data may replace a path."""
        if isinstance(spec, str | os.PathLike):
            values, line_numbers = read_spec(Path(spec))
            return cls(values, Path(spec), line_numbers)
        if not isinstance(spec, Mapping):
            raise InputError(f"`spec` must be a YAML file or a mapping; got a {type(spec).__name__}.")
        values, in_memory = _extract_data(cls(dict(spec)).config_class, spec)
        return cls(values, in_memory=in_memory)

    @property
    def task(self) -> str:
        task = self.overrides.get("task", self.values.get("task", DEFAULT_TASK))
        if not isinstance(task, str) or task not in TASKS:
            location = self._format_location(("task",))
            raise InputError(f"{location}there is no task {task!r}. {format_suggestion(str(task), TASKS)}")
        return select_task(task, {*self.values, *self.overrides})

    @property
    def config_class(self) -> type[TaskConfig]:
        return get_config_class(self.task)

    def apply_overrides(self, overrides: Overrides) -> RawConfig:
        """Return a copy with `overrides` added. In a mapping, data may replace a path."""
        entries = dict(overrides) if isinstance(overrides, Mapping) else _split_assignments(overrides)
        root = replace(self, overrides={**self.overrides, **entries}).config_class
        if isinstance(overrides, Mapping):
            entries, in_memory = _extract_data(root, entries)
        else:
            entries, in_memory = {key: _parse_value(root, key, text) for key, text in entries.items()}, {}
        replaced_keys = {f"{key.rpartition('.')[0]}.path" for key in entries if key.endswith(_SOURCE_KEYS)}
        replaced_keys.update(entries)
        kept_data = {key: data for key, data in self.in_memory.items() if key not in replaced_keys}
        return replace(self, overrides={**self.overrides, **entries}, in_memory=kept_data | in_memory)

    def validate(self) -> TaskConfig:
        """Return the frozen config, or raise an `InputError` with the file and line of each invalid key."""
        root = self.config_class
        values = self._merge_overrides(root) | {"task": self.task}
        directory = self.file.absolute().parent if self.file else Path.cwd()
        context = PathContext(directory, set(_iter_paths(self.overrides)))
        try:
            config = root.model_validate(values, context=context)
        except ValidationError as error:
            errors = format_validation_errors(error, root, values)
            lines = [self._format_location(path) + text for path, text in errors.items()]
            raise InputError("\n".join(lines[:_MAX_ERRORS])) from error
        for name, section in config:
            if isinstance(section, Source):
                self._check_source(name, section)
        return config

    def _check_source(self, name: str, source: Source) -> None:
        count = sum(bool(getattr(source, key)) for key in source.source_keys)
        if count + (f"{name}.path" in self.in_memory) != 1:
            keys = ", ".join(f"`{key}`" for key in source.source_keys)
            location = self._format_location((name,))
            raise InputError(f"{location}{name}: give exactly one of {keys}; got {count}.")

    def _merge_overrides(self, root: Section) -> dict[str, Any]:
        values = deepcopy(self.values)
        # A section precedes its keys. A tag precedes its siblings, as it removes those of other kinds.
        paths = {key: split_key(key) for key in self.overrides}
        for key in sorted(paths, key=lambda key: (len(paths[key]), paths[key][-1] not in TAG_KEYS)):
            *parents, name = paths[key]
            section = values
            for parent in parents:
                if not isinstance(section.get(parent), dict):
                    section[parent] = {}
                section = section[parent]
            if name in _SOURCE_KEYS and (self.overrides[key] is not None or key in self.in_memory):
                for source_key in _SOURCE_KEYS:
                    section.pop(source_key, None)
            section[name] = deepcopy(self.overrides[key])
            if name in TAG_KEYS:
                for inapplicable_key in find_inapplicable_keys(root, tuple(parents), str(section[name])):
                    section.pop(inapplicable_key, None)
        return values

    def _format_location(self, path: KeyPath) -> str:
        """Return the file and line of the key at `path`, or nothing if its value is not from the file."""
        override_paths = map(split_key, self.overrides)
        if self.file is None or any(path and key[: len(path)] == path[: len(key)] for key in override_paths):
            return ""
        lines = (self.line_numbers.get(path[:length]) for length in range(len(path), 0, -1))
        line = next(filter(None, lines), None)
        return f"{self.file}, line {line}: " if line else f"{self.file}: "


def _extract_data(
    root: Section, values: Mapping[str, Any], prefix: str = ""
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `values` with None for each object that replaces a path, and those objects by dotted key."""
    plain_values, in_memory = dict(values), {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if value is None or isinstance(value, str | os.PathLike | Real):
            continue
        types = find_leaf_types(root, key)
        accepts_list = ... in types  # From `tuple[SpecPath, ...]`.
        if Path in types and not (accepts_list and _is_path_list(value)):
            plain_values[name], in_memory[key] = None, value
        elif isinstance(value, Mapping):
            plain_values[name], nested_data = _extract_data(root, value, f"{key}.")
            in_memory |= nested_data
        elif not isinstance(value, Source) and Path in find_leaf_types(root, f"{key}.path"):
            raise InputError(f"'{key}' is a section, so give the {type(value).__name__} as {key}.path.")
        else:
            plain_values[name] = _convert_arrays(value)
    return plain_values, in_memory


def _convert_arrays(value: Any) -> Any:
    """Replace numpy arrays and scalars in `value` by lists and Python numbers."""
    if isinstance(value, list):
        return list(map(_convert_arrays, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _is_path_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike) for item in value)


def _split_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    texts = {}
    for assignment in [assignments] if isinstance(assignments, str) else assignments:
        key, separator, text = assignment.partition("=")
        if not (separator and key.strip()):
            raise InputError(f"--set takes KEY=VALUE, such as --set split.train=5; got '{assignment}'.")
        texts[key.strip()] = text.strip()
    return texts


def _parse_value(root: Section, key: str, text: str) -> Any:
    """Parse `text` as YAML, unless `key` takes a path or a name, which stays verbatim."""
    types = find_leaf_types(root, key)
    if not types or not types <= {Path, str, NoneType, ...}:
        return parse_yaml(text, f"--set {key}")[0]
    if not os.path.lexists(text) and (text in ("", "null") or text[0] + text[-1] in ("[]", "{}", "''", '""')):
        with suppress(InputError):
            return parse_yaml(text, f"--set {key}")[0]
    return text


def _iter_paths(value: Any) -> Iterator[Path]:
    if isinstance(value, str | Path):
        yield Path(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_paths(item)
