"""Lists, counts, durations and suggestions as text, for error messages and reports."""

import difflib
from collections.abc import Iterable, Sequence

_SECONDS_BY_UNIT = {"years": 365.25 * 86_400, "days": 86_400, "h": 3600, "min": 60, "s": 1}


def format_list(items: Sequence[object], max_count: int = 8) -> str:
    """Join the first `max_count` items with commas, and count the rest."""
    text = ", ".join(str(item) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count} more"


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence with the choice closest to `value`, or with all choices if none is close."""
    names = list(choices)
    matches = difflib.get_close_matches(value.lower(), names, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {format_list(names, max_count=30)}."


def format_duration(seconds: float) -> str:
    """Return `seconds` to three digits, in the largest unit that it holds three times."""
    unit = next((unit for unit, length in _SECONDS_BY_UNIT.items() if seconds >= 3 * length), "s")
    return f"{seconds / _SECONDS_BY_UNIT[unit]:.3g} {unit}"
