"""What `dacli init` writes: a commented starter spec, or the JSON Schema of all specs."""

import json
from pathlib import Path

from pydantic.json_schema import models_json_schema

from dacli.config.base import PathLike
from dacli.config.raw import RawConfig
from dacli.config.yaml_io import format_commented_yaml
from dacli.errors import InputError
from dacli.examples import get_spec_path, list_spec_names
from dacli.registry import DEFAULT_TASK, TASKS, get_config_class


def init(name: PathLike = "config") -> Path:
    """Write a commented starter spec to the new file `name`.yaml, as `dacli init` does, and return its path.

    The spec is for the task or the search command of that name. Any other name gives a forecast spec.
    """
    file = Path(name if str(name).endswith((".yaml", ".yml")) else f"{name}.yaml")
    starter = get_spec_path(file.stem if file.stem in list_spec_names() else DEFAULT_TASK)
    text = format_commented_yaml(RawConfig.from_spec(starter).validate())
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Give another NAME.") from error
    return file


def format_json_schema() -> str:
    """Return one schema that accepts a spec of any task."""
    choices, definitions = models_json_schema([(get_config_class(task), "validation") for task in TASKS])
    schema = {"title": "dacli spec", "anyOf": list(choices.values())} | definitions
    # A spec may omit `kind`, and then fits several kinds, which `oneOf` would refuse.
    return json.dumps(schema, indent=2).replace('"oneOf"', '"anyOf"')
