"""Pydantic's validation errors as messages that name the spec key, its value and the rule."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dacli.config.fields import KeyPath, Section, find_sections, get_fields, get_tags, iter_dotted_fields
from dacli.formatting import format_suggestion


def format_validation_errors(
    error: ValidationError, root: Section, values: Mapping[str, Any]
) -> dict[KeyPath, str]:
    """Return one message for each invalid key of `values`."""
    by_path: dict[KeyPath, ErrorDetails] = {}
    # Every variant of a union reports an error. That of the variant whose type matched is the useful one.
    for details in sorted(error.errors(), key=lambda details: details["type"].endswith("_type")):
        by_path.setdefault(_get_spec_path(details, values), details)
    parents = {path[:length] for path in by_path for length in range(len(path))}
    misspelt_sections = {path[:-1] for path in by_path if by_path[path]["type"] == "extra_forbidden"}
    return {
        path: _format_error(details, path, root)
        for path, details in by_path.items()
        if path not in parents and not (details["type"] == "missing" and path[:-1] in misspelt_sections)
    }


def _get_spec_path(details: ErrorDetails, values: Any) -> KeyPath:
    """Return the error's location, without the names of union variants that pydantic inserts."""
    path: list[str | int] = []
    for part in details["loc"]:
        is_list_index = isinstance(values, list | tuple) and isinstance(part, int) and part < len(values)
        if is_list_index or (isinstance(values, dict) and part in values):
            path.append(part)
            values = values[part]
    if details["type"] == "missing":
        path.append(details["loc"][-1])
    if details["type"] == "union_tag_invalid":
        path.append(details["ctx"]["discriminator"].strip("'"))
    return tuple(path)


def _format_error(details: ErrorDetails, path: KeyPath, root: Section) -> str:
    key = ".".join(part for part in path if isinstance(part, str))
    value, context = details["input"], details.get("ctx", {})
    match details["type"]:
        case "extra_forbidden":
            return _format_unknown_key(details, key, root)
        case "missing":
            return f"the key '{key}' is missing. Give it in the spec, by its flag, or with --set {key}=VALUE."
        case "union_tag_invalid":
            return _format_unknown_choice(key, context["tag"], context["expected_tags"])
        case "literal_error" | "enum":
            return _format_unknown_choice(key, value, context["expected"])
        case "value_error":
            return f"{key or 'the spec'}: {str(context['error']).rstrip('.')}.".replace("?.", "?")
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{key} should be a section of indented keys, not {value!r:.60}."
        case "less_than_equal":
            return f"{key} is {value}, past the limit of {context['le']:,.10g}."
    return f"{key} is {value!r:.60}, but {details['msg'].replace('Input', 'it', 1)}."


def _format_unknown_choice(key: str, value: object, expected: str) -> str:
    choices = [choice.strip("'") for choice in expected.replace(" or ", ", ").split(", ")]
    return f"{key} cannot be {value!r:.60}. {format_suggestion(str(value), choices)}"


def _format_unknown_key(details: ErrorDetails, key: str, root: Section) -> str:
    name = str(details["loc"][-1])
    known_keys = [(known_key, section) for known_key, _, section in iter_dotted_fields(root)]
    if tags := [tag for known_key, section in known_keys if known_key == key for tag in get_tags(section)]:
        return f"'{key}' applies only to: {', '.join(dict.fromkeys(tags))}. Choose one of them, or drop it."
    if any(known_key == key for known_key, _ in known_keys):
        return f"write '{name}' as indented keys, one level for each dot."
    if matches := [known_key for known_key, _ in known_keys if known_key.rpartition(".")[2] == name]:
        return f"unknown key '{key}'. Did you mean '{matches[0]}'?"
    sections = find_sections(root, details["loc"][:-1])
    siblings = dict.fromkeys(sibling for section in sections for sibling in get_fields(section))
    return f"unknown key '{key}'. {format_suggestion(name, siblings)}"
