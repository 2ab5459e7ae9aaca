"""The `dacli` program: its commands, and the exit status of each kind of failure."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import dacli
from dacli.cli.supervisor import INTERRUPTED_STATUS
from dacli.errors import InputError
from dacli.processes import reduce_gc_frequency
from dacli.registry import COMMANDS

_INIT_HELP = "Writes NAME.yaml. The name of a task, `gridsearch` or `optimize` gives a spec for that."
_COMPARE_HELP = "Run directories. Default: all under runs/."


def main(arguments: Sequence[str] | None = None) -> None:
    # The matrices are small: BLAS threads gain little, and on a busy machine they stall each other tenfold.
    for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(variable, "1")
    reduce_gc_frequency()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Windows pipes cannot encode σ.
    arguments = sys.argv[1:] if arguments is None else arguments
    build_app(arguments)(arguments, prog_name="dacli")


def build_app(arguments: Sequence[str]) -> typer.Typer:
    """Return the app. Only the command that `arguments` name gets its flags, which imports its config."""
    app = typer.Typer(
        callback=_parse_global_flags,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    simulate = typer.Typer(no_args_is_help=True, help="Make data whose truth is known.")
    positionals = [argument for argument in arguments if not argument.startswith("-")]
    for name, command in COMMANDS.items():
        *groups, subcommand = name.split()
        register = (simulate if groups else app).command(subcommand, help=command.summary)
        if positionals[: len(groups) + 1] == name.split():
            from dacli.cli.commands import build_callback

            register(_report_errors()(build_callback(name)))
        else:
            register(lambda: None)
    app.command("compare")(_report_errors()(_print_comparison))
    app.command("init")(_report_errors()(_write_starter_spec))
    app.add_typer(simulate, name="simulate")
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dacli {dacli.__version__}")
        raise typer.Exit


def _parse_global_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Forecast and plan dynamic aperture studies, find faulty beam position monitors, compress beam data.

    Try `dacli train`, which runs a shipped example.
    """


def _write_starter_spec(
    name: Annotated[str, typer.Argument(metavar="NAME", help=_INIT_HELP)] = "config",
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of specs instead.")] = False,
) -> None:
    """Write a commented spec to start from."""
    from dacli.config.raw import RawConfig
    from dacli.config.starter import format_json_schema

    if schema:
        print(format_json_schema())
        return
    file = dacli.init(name)
    config = RawConfig.from_spec(file).validate()
    command = config.search.command if config.search else "train"
    print(f"Wrote {file} for the task {config.task}. It runs as it is: dacli {command} {file}")


def _print_comparison(
    runs: Annotated[list[Path] | None, typer.Argument(metavar="RUN", help=_COMPARE_HELP)] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Show runs' scores, and the settings that differ."""
    from dacli.report.builder import Table
    from dacli.report.terminal import print_table
    from dacli.runs.summary import format_json

    tables = dacli.compare(*runs or ())
    if json:
        print(format_json({title: rows.to_dict("records") for title, rows in tables.items()}))
        return
    for title, rows in tables.items():
        print_table(Table(title, rows), max_rows=len(rows))


@contextmanager
def _report_errors() -> Iterator[None]:
    """Turn errors of the input or the system into a message. A bug keeps its traceback."""
    try:
        yield
    except InputError as error:
        _exit_with_error(f"Error: {error}", error, status=2)
    except KeyboardInterrupt as error:
        _exit_with_error("Interrupted.", error, status=INTERRUPTED_STATUS)
    except BrokenPipeError:
        raise  # Typer exits quietly when a reader such as `head` closes the pipe.
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error
        _exit_with_error(f"Error: {cause}", error, status=2 if isinstance(error, PermissionError) else 1)
    except MemoryError as error:
        _exit_with_error(f"Error: out of memory. {error}", error, status=1)


def _exit_with_error(message: str, error: BaseException, status: int) -> NoReturn:
    from dacli.report.terminal import print_line

    print_line(message, "red", stderr=True)
    for note in getattr(error, "__notes__", ()):
        print_line(note, stderr=True)
    raise typer.Exit(status)
