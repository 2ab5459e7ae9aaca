"""The reference pages of the manual, generated from the code: spec keys, commands and Python functions."""

import html
import inspect
import json
import re
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator
from pkgutil import resolve_name
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.main import get_command

import dacli
from dacli import limits
from dacli.cli.app import build_app
from dacli.config.base import TaskConfig
from dacli.config.fields import AXIS_PREFIXES, TAG_KEYS, Section, get_tags, iter_dotted_fields
from dacli.config.options import format_description
from dacli.registry import COMMANDS, TASKS, get_config_class

type _Declarations = list[tuple[FieldInfo, Section]]
"""One key's field in each kind that has it."""

RANGE_KEYS = {"from", "to", "log", "points"}
"""The keys of a range, which the description of its parent key explains."""

NUMERICS = (
    "dacli.esn.ESNRegressor",
    "dacli.esn.network.fit_network",
    "dacli.series.tuning.tune",
    "dacli.series.model.fit_series",
    "dacli.readers.bpm.kicks.read_kicks",
    "dacli.readers.bpm.kicks.read_archives",
    "dacli.readers.bpm.twiss.read_optics",
    "dacli.bpm.kick.Kick",
    "dacli.bpm.diagnosis.diagnose",
    "dacli.bpm.diagnosis.diagnose_planes",
    "dacli.bpm.orbit.diagnosis.diagnose_archive",
    "dacli.unsupervised.outliers.find_outliers",
    "dacli.unsupervised.reduction.fit_reducer",
    "dacli.unsupervised.clustering.fit_clusters",
    "dacli.unsupervised.surrogate.fit_surrogate",
    "dacli.tracking.trackers.UntrackableError",
    "dacli.simulate.chaos.lorenz",
    "dacli.simulate.chaos.mackey_glass",
    "dacli.simulate.chaos.narma10",
    "dacli.simulate.images.quadrupole_scan",
    "dacli.simulate.profiles.bunch_profiles",
    "dacli.examples.data_path",
)
"""The names outside the top-level package that the guides show."""


def format_key_reference() -> str:
    """Return the page of spec keys and size limits."""
    common_rows = dict(_iter_key_rows(TaskConfig))
    header = ("Key", "Default", "Meaning")
    blocks = ["# Spec keys", "[Specs](../runs.md#specs) explains the syntax."]
    blocks += ["## Every task", _format_table(header, common_rows.values())]
    for task in TASKS:
        rows = [row for key, row in _iter_key_rows(get_config_class(task)) if key not in common_rows]
        blocks += [f"## `task: {task}`", _format_table(header, rows)]
    blocks += ["## Limits", "Larger input is refused before it fills the memory."]
    return "\n\n".join([*blocks, _format_table(("What", "At most"), _iter_limit_rows())])


def format_command_reference() -> str:
    """Return the page of commands, with the arguments and flags that `--help` lists."""
    blocks = ["# Commands"]
    for name in ("init", *COMMANDS, "compare"):
        command: Any = get_command(build_app(name.split()))
        for word in name.split():
            command = command.commands[word]
        rows = [(_format_flag(parameter), _escape_html(parameter.help)) for parameter in command.params]
        blocks += [f"## `dacli {name}`", command.help, _format_table(("Argument", "Meaning"), rows)]
    return "\n\n".join(blocks)


def format_python_reference() -> str:
    """Return the page of Python functions and classes."""
    public_names = sorted((name for name in dir(dacli) if not name.startswith("_")), key=str.swapcase)
    top_level_names = [f"dacli.{name}" for name in public_names]  # Functions first, then classes.
    blocks = ["# Python functions", "[Python](../runs.md#python) explains what all of them share."]
    for title, names in (("Commands and results", top_level_names), ("Numerics", NUMERICS)):
        blocks.append(f"## {title}")
        for name in names:
            blocks += [f"### `{name.rpartition('.')[2]}`", *_iter_definition_blocks(name)]
    return "\n\n".join(blocks)


def _format_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    all_rows = [header, ("---",) * len(header), *rows]
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in all_rows)
    return "\n".join(f"| {line} |" for line in lines)


def _escape_html(text: str) -> str:
    """Return `text` on one line, with HTML characters escaped outside its code spans."""
    parts = re.split("(`.*?`)", " ".join(text.split()))
    return "".join(part if part.startswith("`") else html.escape(part, quote=False) for part in parts)


def _iter_key_rows(root: Section) -> Iterator[tuple[str, tuple[str, ...]]]:
    declarations: dict[str, _Declarations] = {}
    for key, field, section in iter_dotted_fields(root):
        declarations.setdefault(key, []).append((field, section))
    for key, fields in declarations.items():
        parent, _, name = key.rpartition(".")
        is_listed_by_section = name in TAG_KEYS and len(fields) > 1
        is_range_key = name in RANGE_KEYS and f"{parent}.from" in declarations
        if is_listed_by_section or is_range_key or key == "task" or key.startswith(AXIS_PREFIXES):
            continue
        meaning = _format_by_kind(fields, lambda field: _escape_html(format_description([field])))
        tags = _get_all_tags(fields)
        if tags and any(tags < _get_all_tags(declarations.get(f"{parent}.{tag}", [])) for tag in TAG_KEYS):
            meaning += f"<br>*Only for {', '.join(sorted(tags))}.*"
        yield key, (f"`{key}`", _format_by_kind(fields, _format_default), meaning)


def _get_all_tags(fields: _Declarations) -> set[str]:
    return {tag for _, section in fields for tag in get_tags(section)}


def _format_by_kind(fields: _Declarations, format_field: Callable[[FieldInfo], str]) -> str:
    """Return the text of a key's fields, labelled with their kinds if the texts differ."""
    tags_by_text: dict[str, list[str]] = {}
    for field, section in fields:
        tags_by_text.setdefault(format_field(field), []).extend(get_tags(section))
    if len(tags_by_text) == 1:
        return next(iter(tags_by_text))
    return "<br>".join(f"{', '.join(tags)}: {text or 'none'}" for text, tags in tags_by_text.items())


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        return "".join(f"`{key}: {getattr(value, key)}`" for key in TAG_KEYS if hasattr(value, key))
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _iter_limit_rows() -> Iterator[tuple[str, ...]]:
    for name, description in re.findall(r'\n(MAX_\w+) = .*\n"""(.*?)\.?"""', inspect.getsource(limits)):
        yield description, f"{getattr(limits, name):,}"


def _format_flag(parameter: Any) -> str:
    flags = ", ".join(flag for flag in parameter.opts if flag.startswith("-"))
    usage = f"{flags} {parameter.metavar or ''}".strip()
    return f"`{usage}`"


def _iter_definition_blocks(name: str) -> Iterator[str]:
    """Yield the signature and docstring of a function, or the docstring and public members of a class."""
    definition = resolve_name(name)
    if not inspect.isclass(definition):
        yield f"```python\n{_format_call(name, definition)}\n```"
        yield from _iter_docstring_blocks(definition)
        return
    module, _, class_name = name.rpartition(".")
    yield f"```python\nfrom {module} import {class_name}\n```"
    yield from _iter_docstring_blocks(definition)
    rows = [
        (f"`{_format_call(member_name, member)}`", _escape_html(_split_docstring(member)[0]))
        for member_name, member in vars(definition).items()
        if not member_name.startswith("_") and hasattr(member, "__get__") and member.__doc__
    ]
    if rows:
        yield _format_table(("Member", "Meaning"), rows)


def _format_call(name: str, function: Any) -> str:
    """Return `name` with the parameters of `function` and their defaults, or alone for a property."""
    if not inspect.isfunction(function):
        return name
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return name + inspect.Signature(parameters).format(max_width=80)


def _split_docstring(definition: object) -> list[str]:
    """Return a docstring's text, and then the body of each underlined section."""
    return re.split(r"\n[\w ]+\n-{3,}\n", inspect.getdoc(definition) or "")


def _iter_docstring_blocks(definition: object) -> Iterator[str]:
    """Yield a docstring's text, and a table of its `name : meaning` entries."""
    text, *sections = _split_docstring(definition)
    yield from map(_escape_html, text.split("\n\n"))
    entries = re.findall(r"(?m)^(\S.*?) : (.*(?:\n +.*)*)", "\n".join(sections))
    if entries:
        rows = [(f"`{name}`", _escape_html(meaning)) for name, meaning in entries]
        yield _format_table(("Parameter", "Meaning"), rows)
