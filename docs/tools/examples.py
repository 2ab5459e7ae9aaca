"""The runnable examples of a Markdown page, for the tests and for the figures."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path


def iter_code_blocks(page: Path) -> Iterator[tuple[str, str]]:
    """Yield the language and the text of each fenced block."""
    yield from re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"))


def parse_commands(block: str) -> list[list[str]]:
    """Return the arguments of each `dacli` command in a shell block."""
    return [shlex.split(command, comments=True) for command in re.findall(r"(?m)^dacli (.*)", block)]


def write_spec(block: str) -> Path:
    """Write a YAML block to the working directory, under the name in its first comment if it has one."""
    name = re.match(r"# (\S+\.yaml)\n", block)
    file = Path(name[1] if name else "unnamed.yaml")
    file.write_text(block, encoding="utf-8")
    return file
