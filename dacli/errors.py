"""The exception for invalid input, and the conversion of other exceptions into it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class InputError(ValueError):
    """Invalid input. The message names the cause and the fix; the command line exits with status 2."""


@contextmanager
def wrap_errors(
    problem: str, fix: str, types: type[Exception] | tuple[type[Exception], ...] = Exception
) -> Iterator[None]:
    """Re-raise a library's exceptions of `types` as the `InputError` "`problem` (cause). `fix`"."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except types as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{problem} ({type(error).__name__}: {cause:.200}). {fix}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an `InputError` that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        problem = f"This needs {module.partition('.')[0]}, from dacli's '{extra}' extra."
        sources = f"'.[{extra}]' in a clone, 'FILE.whl[{extra}]' or 'dacli[{extra}] @ git+URL'"
        raise InputError(f"{problem} Repeat the install command with {sources}.") from error
