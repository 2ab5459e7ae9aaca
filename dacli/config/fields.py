"""Introspection of the nested settings classes of a config."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Annotated, Any, TypeAliasType, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

TAG_KEYS = ("kind", "method")
"""The discriminators: keys whose value selects one settings class of a union."""
AXIS_PREFIXES = ("search.grid.", "search.space.")

type Section = type[BaseModel]
type KeyPath = tuple[str | int, ...]


def get_fields(section: Section) -> dict[str, FieldInfo]:
    """Return the fields of `section` by their names in a spec."""
    return {field.alias or name: field for name, field in section.model_fields.items()}


def iter_leaf_types(annotation: Any) -> Iterator[Any]:
    """Yield the innermost types and literal values of `annotation`, through unions and containers."""
    if isinstance(annotation, TypeAliasType):
        yield from iter_leaf_types(annotation.__value__)
    elif arguments := get_args(annotation):
        for argument in arguments[:1] if get_origin(annotation) is Annotated else arguments:
            yield from iter_leaf_types(argument)
    else:
        yield annotation


def get_subsections(field: FieldInfo) -> list[Section]:
    """Return the settings classes that `field` may hold."""
    leaves = iter_leaf_types(field.annotation)
    return [leaf for leaf in leaves if isinstance(leaf, type) and issubclass(leaf, BaseModel)]


def get_tags(section: Section) -> tuple[str, ...]:
    """Return the values of `kind` or `method` that select `section`."""
    fields = get_fields(section)
    return tuple(tag for key in TAG_KEYS if key in fields for tag in iter_leaf_types(fields[key].annotation))


def find_sections(root: Section, path: Sequence[str | int]) -> list[Section]:
    """Return the classes allowed at `path`. A tag in it narrows a union; unknown parts are skipped."""
    sections = [root]
    for part in path:
        fields = [get_fields(section)[str(part)] for section in sections if part in get_fields(section)]
        if fields:
            sections = [subsection for field in fields for subsection in get_subsections(field)]
        else:
            sections = [section for section in sections if part in get_tags(section)] or sections
    return sections


def find_fields(root: Section, key: str) -> list[FieldInfo]:
    """Return the field of the dotted `key` in each class that has it."""
    *parents, name = split_key(key)
    return [fields[name] for fields in map(get_fields, find_sections(root, parents)) if name in fields]


def find_leaf_types(root: Section, key: str) -> set[Any]:
    """Return the innermost types and literal values that the dotted `key` accepts."""
    return {leaf for field in find_fields(root, key) for leaf in iter_leaf_types(field.annotation)}


def iter_dotted_fields(section: Section, prefix: str = "") -> Iterator[tuple[str, FieldInfo, Section]]:
    """Yield each dotted key below `section`, with its field and the class that declares it."""
    for name, field in get_fields(section).items():
        yield prefix + name, field, section
        for subsection in get_subsections(field):
            yield from iter_dotted_fields(subsection, f"{prefix}{name}.")


@cache
def find_inapplicable_keys(root: Section, path: tuple[str, ...], tag: str) -> set[str]:
    """Return the keys of the section at `path` that belong only to kinds other than `tag`."""
    sections = find_sections(root, path)
    tag_keys = {key for section in sections if tag in get_tags(section) for key in get_fields(section)}
    return {key for section in sections for key in get_fields(section)} - tag_keys if tag_keys else set()


def split_key(key: str) -> tuple[str, ...]:
    """Split a dotted key into its levels. The name of a search axis or of a knob keeps its dots."""
    prefix = next(filter(key.startswith, (*AXIS_PREFIXES, "knobs.")), None)
    return tuple(key.split(".", prefix.count(".") if prefix else -1))


def dump_values(config: BaseModel, exclude_unset: bool = False) -> dict[str, Any]:
    """Return `config` as dicts, lists and scalars, with `search` last."""
    values = config.model_dump(mode="json", by_alias=True, exclude_unset=exclude_unset)
    return dict(sorted(values.items(), key=lambda item: item[0] == "search"))


def flatten_values(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested `values` by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict) and value
        flat |= flatten_values(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat
