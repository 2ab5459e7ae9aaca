"""The commands that start a run. Their flags derive from config fields, and each calls its API function."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dacli
from dacli.config.fields import Section, dump_values, find_leaf_types
from dacli.config.options import CLUSTER_OPTIONS, format_help, get_option_root
from dacli.config.yaml_io import format_spec
from dacli.examples import get_spec_path
from dacli.registry import COMMANDS, Command, get_config_class

if TYPE_CHECKING:
    from dacli.runs.result import RunResult

_FLAG_ALIASES = {"saved_model": "model"}
_OUT_HELP = "The run directory, new or empty. Default: under runs/."
_SET_HELP = "Set a spec key, such as random_state=1. Repeatable."


@dataclass(frozen=True)
class _TerminalFlags:
    """The flags that have no counterpart in Python, or another default there."""

    out: Annotated[Path | None, typer.Option(metavar="DIR", help=_OUT_HELP)] = None
    set: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help=_SET_HELP)] = None
    no_plots: Annotated[bool, typer.Option("--no-plots", help="Make no plots and no HTML report.")] = False
    quiet: Annotated[bool, typer.Option("--quiet", help="Print nothing but errors.")] = False
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON, and nothing else.")] = False


def build_callback(name: str) -> Callable[..., None]:
    """Return the Typer callback of the command `name`."""
    command = COMMANDS[name]
    keys, parameters = {}, [_build_argument(command)] if command.argument else []
    for root, key in _iter_option_keys(command):
        keyword = key.rpartition(".")[2]
        keys[keyword] = key
        parameters.append(_build_flag(root, key))
    parameters += signature(_TerminalFlags).parameters.values()

    def run_callback(argument: Path | list[Path] | None = None, **values: Any) -> None:
        options = {key: value for keyword, key in keys.items() if (value := values.pop(keyword)) is not None}
        _run_command(name, argument, options, _TerminalFlags(**values))

    vars(run_callback)["__signature__"] = Signature(parameters)
    run_callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_callback


def _iter_option_keys(command: Command) -> Iterator[tuple[Section, str]]:
    for config_class in map(get_config_class, command.tasks):
        yield from ((config_class, key) for key in config_class.flags)
    for key in (*(CLUSTER_OPTIONS if command.is_distributed else ()), "jobs", "plot_format", "dry_run"):
        if key != "cluster":  # A section, whose keys go through --set.
            yield get_option_root(key), key


def _build_argument(command: Command) -> Parameter:
    assert command.argument
    metavar, text = command.argument
    value_type = list[Path] if command.tasks else Path
    annotation = Annotated[value_type, typer.Argument(metavar=metavar, help=text, show_default=False)]  # type: ignore[valid-type]
    return _build_parameter("argument", annotation, None if command.example else Parameter.empty)


def _build_flag(root: Section, key: str) -> Parameter:
    """Return the parameter for the dotted `key`. Its value stays text unless the key takes only numbers."""
    types, flag = find_leaf_types(root, key) - {NoneType}, key.rpartition(".")[2]
    spellings = [f"--{name.replace('_', '-')}" for name in (_FLAG_ALIASES.get(key), flag) if name]
    if types == {bool}:
        switch = typer.Option(*spellings, help=format_help(root, key))
        return _build_parameter(flag, Annotated[bool | None, switch], None)
    metavar = "PATH" if types == {Path} else flag.rpartition("_")[2].upper()
    parser = _parse_number if types <= {int, float} else str
    option = typer.Option(*spellings, metavar=metavar, help=format_help(root, key), parser=parser)
    return _build_parameter(flag, Annotated[Any, option], None)


def _build_parameter(name: str, annotation: Any, default: Any) -> Parameter:
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation, default=default)


def _parse_number(text: str) -> int | float | str:
    """Parse `text` so that 1e6 is a valid integer. Other text is left to the validation of its key."""
    for number_type in int, float:
        with suppress(ValueError):
            return number_type(text)
    return text


def _run_command(
    name: str, argument: Path | list[Path] | None, options: dict[str, Any], flags: _TerminalFlags
) -> None:
    from dacli.report.terminal import print_line

    command = COMMANDS[name]
    if isinstance(argument, list) and len(argument) <= 1:
        argument = argument[0] if argument else None
    if isinstance(jobs := options.get("jobs"), int) and jobs > 0:
        os.environ["OMP_NUM_THREADS"] = str(jobs)  # Read when a task imports scikit-learn.
    function = getattr(dacli, name.replace(" ", "_"))
    if command.example and not (argument or options.keys() & {"resume", *command.input_keys}):
        if not (flags.quiet or any(text.startswith("data.path") for text in flags.set or ())):
            advice = f"`dacli init {command.example}` writes its spec for you to edit."
            print_line(f"No input given, so this runs a shipped, simulated example. {advice}", stderr=True)
        function, argument = dacli.train if command.tasks else function, get_spec_path(command.example)
    options |= {"overrides": flags.set, "out": flags.out or True, "quiet": flags.quiet}
    if flags.no_plots:
        options["plot_format"] = None
    _print_result(function(argument, **options) if command.argument else function(**options), flags)


def _print_result(result: RunResult[Any], flags: _TerminalFlags) -> None:
    from dacli.report.terminal import print_line, print_report
    from dacli.runs.directory import REPORT_FILE
    from dacli.runs.summary import format_json

    if flags.json:
        spec = {} if result.directory else {"spec": dump_values(result.spec)}
        print(format_json(result.summary | spec))
    elif flags.quiet:
        return
    elif result.directory is None:
        trials = f" It has {result.metrics['trials']} trials." if result.metrics else ""
        print(f"{format_spec(result.spec)}# {result.verdict}{trials}")
        if script := result.summary.get("job_script"):
            print("# Each batch job has this script:", *script.splitlines(), sep="\n#   ")
    else:
        print_report(result.report)
        page = result.directory / REPORT_FILE
        print_line(f"\nRun directory: {result.directory}" if flags.no_plots else f"\nReport: {page}")
