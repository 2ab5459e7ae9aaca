"""Units in column labels, such as `x [mm]`, `x_mm` or `DA in sigma`, and in rows of units."""

import re
from math import tau

SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}
METRES_PER_UNIT = {"km": 1e3, "m": 1, "cm": 1e-2, "mm": 1e-3}
TURNS_PER_UNIT = {
    **dict.fromkeys(("2pi", "2π", "rad/2pi", "rad/2π", "2pirad", "2πrad", "turn", "turns", "tune"), 1),
    **dict.fromkeys(("rad", "radian", "radians"), 1 / tau),
    **dict.fromkeys(("deg", "degree", "degrees", "°"), 1 / 360),
}

# Canonical spellings. Positions use the micro sign and apertures the Greek mu, and both reach the outputs.
_POSITION_UNITS = {
    **{unit: unit for unit in ("m", "cm", "mm", "nm")},
    **dict.fromkeys(("um", "µm", "μm", "micron"), "µm"),
}
_APERTURE_UNITS = {
    **dict.fromkeys(("σ", "sigma", "sigmas", "sig"), "σ"),
    **dict.fromkeys(("deg", "degree", "degrees", "°"), "deg"),
    **dict.fromkeys(("rad", "radian", "radians"), "rad"),
    **dict.fromkeys(("um", "μm"), "μm"),
    **{unit: unit for unit in ("mrad", "mm", "cm", "m")},
}
_BRACKETED_UNIT = re.compile(r"(.+?)\s*[\[(]\s*([^\[\]()]*?)\s*[\])]\s*")
_LENGTH_OR_TIME_SUFFIX = re.compile(r"(.+)[_ /]([mcunµμ]?m|[munµμ]?s|min)")
_APERTURE_SUFFIX = re.compile(
    rf"\s*[\[(]([^\[(]*)[\])]$|(?:[ _]in)?[ _/]+({'|'.join(_APERTURE_UNITS)})$", re.IGNORECASE
)
_UNIT_CELL = re.compile(r"(?i)[\[(].*[\])]|[-σ°%]?|units?|turns|sigmas?|deg(rees?)?|2(pi|π)|[muµ]?(m|rad|s)")


def split_unit(label: object) -> tuple[str, str]:
    """Split `label` into a name and a unit, or "": any unit in brackets, or a length or time suffix."""
    text = str(label)
    match = _BRACKETED_UNIT.fullmatch(text) or _LENGTH_OR_TIME_SUFFIX.fullmatch(text)
    return (match[1], match[2]) if match else (text, "")


def parse_position_unit(label: object) -> str:
    """Return the canonical unit of length in a BPM column's `label`, or "" if there is none."""
    return _POSITION_UNITS.get(split_unit(label)[1], "")


def split_aperture_unit(label: object, default_unit: str = "") -> tuple[str, str | None]:
    """Split `label` into a name and a canonical unit of amplitude or angle, or None if it is neither."""
    match = _APERTURE_SUFFIX.search(text := str(label))
    name, unit = (text[: match.start()], match[1] or match[2] or "") if match else (text, default_unit)
    return name, _APERTURE_UNITS.get(unit.strip(" []()").casefold())


def is_unit(cell: str) -> bool:
    """Return whether `cell` could be part of a row of units. An empty cell or a dash could."""
    return bool(_UNIT_CELL.fullmatch(cell.strip()))
