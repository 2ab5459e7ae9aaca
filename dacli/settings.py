"""The base of every settings class."""

from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Settings(BaseModel):
    """Frozen, validated settings. A docstring under a field is its description in the schema and docs."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


def set_default_tag(key: str, tag: str) -> BeforeValidator:
    """Return a validator that defaults the discriminator `key` to `tag`. Put it last in `Annotated`."""

    def add_tag(section: Any) -> Any:
        return {key: tag} | section if isinstance(section, dict) else section

    return BeforeValidator(add_tag)
