"""Options: the fields of a config or of `RunOptions`, exposed as flags and as keyword arguments.

A field is the only declaration of its option. The type, default and help text of both derive from it.
"""

import inspect
import textwrap
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError
from pydantic.fields import FieldInfo

from dacli.config.base import TaskConfig
from dacli.config.errors import format_validation_errors
from dacli.config.fields import (
    AXIS_PREFIXES,
    Section,
    find_fields,
    get_subsections,
    get_tags,
    iter_dotted_fields,
    iter_leaf_types,
)
from dacli.errors import InputError
from dacli.formatting import format_suggestion
from dacli.settings import Settings

_UNLISTED_NAMES = ("data", "path", "example", "search", "scheduler", "cluster")
_COMMON_OPTIONS = ("out", "jobs", "plot_format", "dry_run")
CLUSTER_OPTIONS = ("resume", "scheduler", "cluster", "worker_timeout")
"""The options that only searches and tracking use."""


class RunOptions(Settings):
    """How a run executes, and where it writes. No option here changes a result."""

    out: Path | bool | None = None
    """The run directory to write, new or empty; True for a new one under runs/. Default: write nothing."""
    jobs: int | None = Field(None, ge=1)
    """The number of cores to use. Default: all."""
    plot_format: Literal["png", "pdf", "svg"] | None = "png"
    """The format of the files in plots/."""
    dry_run: bool = False
    """Check the spec and the data, fill in the defaults, and write nothing."""
    quiet: bool = True
    """Show no progress on standard error."""
    resume: Path | None = None
    """Continue this run in its own directory."""
    worker_timeout: float | None = Field(None, ge=0)
    """Stop this many seconds after the last worker has left. Default: 600, but no limit for batch jobs."""


def get_option_root(name: str) -> Section:
    """Return the class that declares `name`, an option that is not specific to a task."""
    return RunOptions if name in RunOptions.model_fields else TaskConfig


def validate_run_options(options: Mapping[str, Any]) -> RunOptions:
    """Return the run options among `options`, and ignore the rest."""
    values = {name: value for name, value in options.items() if name in RunOptions.model_fields}
    try:
        return RunOptions.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(format_validation_errors(error, RunOptions, values).values())) from error


def map_option_keys(config_class: type[TaskConfig]) -> dict[str, str]:
    """Return the dotted key for each keyword: a flag, or else the first of the least nested keys so named."""
    all_keys = [key for key, _, _ in iter_dotted_fields(config_class)]
    all_keys.sort(key=lambda key: (key.startswith("search."), key.count(".")))
    keys: dict[str, str] = {}
    for key in (*config_class.flags, *all_keys):
        if key != "task" and not key.startswith((*AXIS_PREFIXES, "cluster.")):
            keys.setdefault(key.rpartition(".")[2], key)
    return keys


def resolve_keywords(config_class: type[TaskConfig], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config options among `options` by dotted key. A value of None stands for the default."""
    keys, overrides = map_option_keys(config_class), {}
    for name, value in options.items():
        if name in RunOptions.model_fields or value is None:
            continue
        key = keys.get(name, name)
        if not find_fields(config_class, key):
            task = config_class.model_fields["task"].default
            suggestion = format_suggestion(name.rpartition(".")[2], [*keys, *RunOptions.model_fields])
            raise InputError(f"The option '{name}' does not apply to the task '{task}'. {suggestion}")
        if key in overrides:
            raise InputError(f"Two arguments set '{key}'. Omit one of them.")
        overrides[key] = value
    return overrides


def format_description(fields: Sequence[FieldInfo]) -> str:
    """Return the description of a key, with its choices if that omits any. `fields` has one per kind."""
    tags = [tag for field in fields for section in get_subsections(field) for tag in get_tags(section)]
    leaves = [leaf for field in fields for leaf in iter_leaf_types(field.annotation)]
    literals = [] if str in leaves else [leaf for leaf in leaves if isinstance(leaf, str)]
    choices = dict.fromkeys(tags or literals)
    descriptions = [" ".join((field.description or "").split()) for field in fields]
    is_tag = len(set(descriptions)) > 1 and len(choices) == len(fields)  # Each describes its own kind.
    text = "" if is_tag else descriptions[0]
    if all(choice in text for choice in choices):
        return text
    return f"{text} One of {', '.join(f'`{choice}`' for choice in choices)}.".strip()


def format_help(root: Section, key: str) -> str:
    """Return the help text of the option for the dotted `key`."""
    if issubclass(root, TaskConfig) and key in root.flag_help:
        return root.flag_help[key]
    text, default = format_description(find_fields(root, key)), _get_scalar_default(root, key)
    is_shown = default is not None and not isinstance(default, bool) and "efault" not in text
    return f"{text} Default: {default}." if is_shown else text


def _get_scalar_default(root: Section, key: str) -> str | int | float | None:
    default = find_fields(root, key)[0].default
    return default if isinstance(default, str | int | float) else None


def document_options[Function: Callable[..., Any]](
    config_class: type[TaskConfig] = TaskConfig, extra_run_options: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Return a decorator that lists the `**options` of a function in its signature and docstring.

    It lists the flags of `config_class`, its other top-level and `data` keys, and the run options.
    """
    options: dict[str, tuple[Section, str]] = {
        name: (config_class, key)
        for name, key in map_option_keys(config_class).items()
        if key in (*config_class.flags, name, f"data.{name}") and name not in _UNLISTED_NAMES
    }
    options |= {name: (get_option_root(name), name) for name in (*_COMMON_OPTIONS, *extra_run_options)}

    def add_options(function: Function) -> Function:
        signature = inspect.signature(function, annotation_format=Format.STRING)
        *parameters, var_keyword = signature.parameters.values()
        lines = [inspect.getdoc(function) or "", "", "Other Parameters", "----------------"]
        for name, (root, key) in options.items():
            if name not in signature.parameters:
                default = _get_scalar_default(root, key)
                parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
                lines += textwrap.wrap(f"{name} : {format_help(root, key)}", 100, subsequent_indent="    ")
        vars(function)["__signature__"] = signature.replace(parameters=[*parameters, var_keyword])
        function.__doc__ = "\n".join([*lines, "options : Any other spec key, by its last part or dotted."])
        return function

    return add_options
