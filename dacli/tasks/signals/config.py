"""The config of the task `signals`."""

from typing import Any, Literal

from pydantic import Field, field_validator

from dacli.config.base import Source, SpecPath, TaskConfig


class SignalsConfig(TaskConfig):
    """Learn any signals from a good period, and name the signal and the time of each departure."""

    flags = ("reference", "reference_rows", "false_alarm_rate", "signals", "exclude")

    task: Literal["signals"] = "signals"
    """The task to run."""
    data: Source
    """The signals to judge: a table or an archiver export."""
    reference: SpecPath | tuple[SpecPath, ...] | None = None
    """A good period of any signals, from which to learn their normal behaviour."""
    reference_rows: int | None = Field(None, ge=1)
    """Learn from only this many first rows of the reference, or without one, of the data itself."""
    saved_model: SpecPath | None = None
    """A run directory or model.npz whose detector is applied, in place of a reference."""
    false_alarm_rate: float = Field(0.001, ge=1e-9, le=0.1)
    """With a reference: the target fraction of normal rows that are flagged."""
    signals: tuple[str, ...] = ()
    """The signals to learn, as names or patterns such as `BPM*`, separated by commas. Default: all."""
    exclude: tuple[str, ...] = ()
    """The signals to ignore, in the same form."""

    @field_validator("signals", "exclude", mode="before")
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names
