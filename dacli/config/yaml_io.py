"""Reading and writing YAML, in which `1e5` is a number, `10:50` is text, and a repeated key is an error."""

import re
import textwrap
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from dacli.config.fields import KeyPath, dump_values
from dacli.errors import InputError
from dacli.files import read_text
from dacli.limits import MAX_SPEC_BYTES, MAX_SPEC_VALUES

# PyYAML follows YAML 1.1, where 1e5 is text, 010 is eight, 10:50 is 650 and `no` is false.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]{3})*",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (drops the inherited resolvers)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    is_short = all(not isinstance(item, dict) and len(str(item)) < 40 for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


for _name, _pattern in _SCALAR_PATTERNS.items():
    for _yaml_class in (_Loader, _Dumper):
        _yaml_class.add_implicit_resolver(f"tag:yaml.org,2002:{_name}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))
_Dumper.add_representer(list, _represent_list)


def read_spec(file: Path) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """Return the values of a spec file, and the line number of each key."""
    if not file.exists() or file.is_dir():
        raise InputError(f"There is no spec file {file}. `dacli init` writes one to start from.")
    if file.stat().st_size > MAX_SPEC_BYTES:
        raise InputError(f"{file} is larger than the limit of {MAX_SPEC_BYTES:,} bytes for a spec.")
    text = read_text(file).replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
    values, lines = parse_yaml(text, str(file))
    if not isinstance(values, dict):
        raise InputError(
            f"{file} is not a spec: it holds no `key: value` lines. `dacli init` writes one to start "
            "from, and names a data file under data.path."
        )
    return values, lines


def parse_yaml(text: str, origin: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return the value of `text`, and the line number of each key. `origin` names the text in errors."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        lines = list(islice(_iter_key_lines(root, (), origin), MAX_SPEC_VALUES + 1))
        if len(lines) > MAX_SPEC_VALUES:
            raise InputError(f"{origin} expands to more than the limit of {MAX_SPEC_VALUES:,} values.")
        return loader.construct_document(root), dict(lines)
    except yaml.MarkedYAMLError as error:
        raise InputError(_format_syntax_error(error, text, origin)) from error
    except RecursionError as error:
        raise InputError(f"{origin} is nested too deeply, or has an alias that contains itself.") from error
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, TypeError) as error:
        # An explicit tag on the wrong text, such as `!!bool maybe`, raises whatever Python does.
        raise InputError(f"{origin} is not valid YAML: {error}") from error


def format_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def format_spec(config: BaseModel) -> str:
    """Return every key of `config` as YAML."""
    return format_yaml(dump_values(config))


def format_commented_yaml(config: BaseModel) -> str:
    """Return each key under its description. Defaults are commented out, so they follow a change of kind."""
    return "\n".join(_iter_commented_lines(config, "")).lstrip() + "\n"


def _iter_commented_lines(section: BaseModel, indent: str) -> Iterator[str]:
    fields = type(section).model_fields
    names = {field.alias or name: name for name, field in fields.items()}
    prefix = f"{indent}## "
    for key, plain_value in dump_values(section).items():
        name = names[key]
        if not indent:
            yield ""
        description = " ".join((fields[name].description or "").split())
        yield from textwrap.wrap(description, 100, initial_indent=prefix, subsequent_indent=prefix)
        if isinstance(value := getattr(section, name), BaseModel):
            yield f"{indent}{key}:"
            yield from _iter_commented_lines(value, indent + "  ")
        else:
            line_start = indent if name in section.model_fields_set else f"{indent}# "
            yield from (line_start + line for line in format_yaml({key: plain_value}).splitlines())


def _iter_key_lines(node: yaml.Node, path: KeyPath, origin: str) -> Iterator[tuple[KeyPath, int]]:
    """Yield each key and item with its line number, through aliases. Remove blank keys, so defaults apply."""
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*path, index), item.start_mark.line + 1
            yield from _iter_key_lines(item, (*path, index), origin)
    elif isinstance(node, yaml.MappingNode):
        line_by_key: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{origin}, line {line}: a key must be a plain name.")
            if key.value in line_by_key:
                raise InputError(
                    f"{origin}, line {line}: the key '{key.value}' is repeated; "
                    f"it is also on line {line_by_key[key.value]}. Keep one."
                )
            line_by_key[key.value] = line
            yield (*path, key.value), line
            yield from _iter_key_lines(value, (*path, key.value), origin)
        node.value = [(key, value) for key, value in node.value if value.value != "" or value.style]


def _format_syntax_error(error: yaml.MarkedYAMLError, text: str, origin: str) -> str:
    mark = error.problem_mark or error.context_mark
    if mark is None:
        return f"{origin} is not valid YAML: {error.problem}."
    location = f"{origin}, line {mark.line + 1}"
    if text[mark.index : mark.index + 1] == "\t":
        return f"{location}: YAML does not allow a tab here. Use spaces."
    if "escape" in str(error.problem):
        fix = "Put a Windows path in single quotes."
        return f"{location}: a backslash in double quotes starts an escape. {fix}"
    fix = "Check the indentation and the space after each colon."
    return f"{location}: not valid YAML ({error.problem}). {fix}"
