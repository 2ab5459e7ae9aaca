"""Loading a line's text in a worker, making it ready for all of its seeds, and exporting it."""

import gzip
import io
import json
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dacli.arrays import Floats
from dacli.errors import InputError
from dacli.formatting import format_suggestion
from dacli.tracking.magnets import FieldErrors, Magnet, prepare_magnets
from dacli.tracking.settings import LineSettings, TrimFamily
from dacli.tracking.trackers import UntrackableError

type Knobs = Mapping[str, float]
"""A working point: values of the line's knobs, of the scanned `LineSource.targets`, and of `delta`."""

_PREBUILT_GLOBAL_LIMIT = 1.0
"""In metres. Xsuite compiles the global limit into its kernel, which takes minutes for another value."""
_LIMIT_APERTURE_NAME = "dacli_global_limit"
_SLICED_TYPES = ("Bend", "RBend", "Quadrupole", "Sextupole", "Octupole", "Multipole")


class UntrackableScanError(UntrackableError):
    """The cause applies to one value of `delta`, so the others at this working point continue."""


@dataclass(frozen=True, eq=False, repr=False)
class LineSource:
    """What a worker needs to prepare one seed at any working point. Workers open no file."""

    packed_text: bytes
    line_name: str | None
    settings: LineSettings
    angles: Floats
    amplitudes: Floats
    trims: Mapping[str, TrimFamily] = field(default_factory=dict)
    """The knobs to add to the line."""
    targets: Mapping[str, float | None] = field(default_factory=dict)
    """The tunes and chromaticities to match. The working point has the value of each that is None."""
    varied_knobs: Sequence[str] = ()
    errors: FieldErrors = field(default_factory=FieldErrors)
    needs_optics: bool = True
    """Whether to compute the row of machine.csv, whose chromaticities take most of a twiss."""
    key: uuid.UUID = field(default_factory=uuid.uuid4)
    """Identifies the loaded line in a worker's cache. The seeds of one line share it."""


def load_line(source: LineSource) -> tuple[Any, list[Magnet]]:
    """Return the line with a tracker, and the magnets that its errors and trims change."""
    import xtrack

    text, settings = gzip.decompress(source.packed_text).decode(), source.settings
    is_json = text.lstrip().startswith("{")
    with _wrap_xsuite_errors(f"Xsuite cannot load the file as {'a line' if is_json else 'MAD-X'}"):
        line = xtrack.load(string=text, format="json" if is_json else "madx")
    if isinstance(line, xtrack.Environment):
        line = _select_line(dict(line.lines), source.line_name)
    if not isinstance(line, xtrack.Line):
        raise UntrackableError(f"the file holds Xsuite's {type(line).__name__}, not a line.")
    if settings.species:
        line.particle_ref = _build_reference_particle(settings)
    elif line.particle_ref is None:
        if not (is_json and (particle := json.loads(text).get("particle"))):
            raise UntrackableError(
                "the line has no reference particle. Give one, as in --energy 2.7e9 --species electron."
            )
        with _wrap_xsuite_errors("Xsuite cannot load the file's `particle`"):
            line.particle_ref = xtrack.Particles.from_dict(particle)
    magnets = prepare_magnets(line, source.errors, source.trims)
    if settings.slices:
        scheme = xtrack.Teapot(settings.slices)
        strategies = [xtrack.Strategy(scheme, element_type=getattr(xtrack, name)) for name in _SLICED_TYPES]
        with _wrap_xsuite_errors("Xsuite cannot slice the line"):
            line.slice_thick_elements([xtrack.Strategy(None), *strategies])
    with _wrap_xsuite_errors("Xsuite cannot build the line's tracker"):
        _build_tracker(line)
    if line.iscollective:
        raise UntrackableError("the line has collective elements, so its particles cannot be tracked apart.")
    return line, magnets


def export_line(line: Any) -> bytes:
    """Return the gzipped JSON of a loaded line, with the global limit that it was saved with."""
    import xtrack

    content, stream = {"__class__": "Line", **line.to_dict()}, io.StringIO()
    content["config"]["XTRACK_GLOBAL_XY_LIMIT"] = get_global_limit(line)
    content["element_names"] = [name for name in line.element_names if name != _LIMIT_APERTURE_NAME]
    content["elements"].pop(_LIMIT_APERTURE_NAME, None)
    xtrack.json.dump(content, stream, indent=None)
    return gzip.compress(stream.getvalue().encode(), compresslevel=6, mtime=0)


def get_global_limit(line: Any) -> float | None:
    """Return the global limit, in metres, that a loaded line was saved with."""
    if not line.tracker.track_flags.XS_FLAG_IGNORE_GLOBAL_APERTURE:
        return _PREBUILT_GLOBAL_LIMIT
    bound = float(line.get(_LIMIT_APERTURE_NAME).max_x)
    return None if bound == sys.float_info.max else bound


def _build_reference_particle(settings: LineSettings) -> Any:
    import xtrack

    try:
        mass = xtrack.Particles(settings.species).mass0
    except (ValueError, KeyError, IndexError) as error:
        raise InputError(
            f"`species` must be a name such as proton, electron or Pb208; got '{settings.species}'."
        ) from error
    if settings.energy <= mass:
        raise InputError(
            f"`energy` is the total energy in eV, so it must exceed the mass of {mass:.4g} eV; "
            f"got {settings.energy:g}."
        )
    return xtrack.Particles(settings.species, energy0=settings.energy)


def _build_tracker(line: Any) -> None:
    """Build the tracker, with apertures in place of a global limit that the prebuilt kernel lacks."""
    import xtrack

    limit = line.config.get("XTRACK_GLOBAL_XY_LIMIT")
    if is_replaced := limit != _PREBUILT_GLOBAL_LIMIT:
        line.discard_tracker()
        line.config.XTRACK_GLOBAL_XY_LIMIT = _PREBUILT_GLOBAL_LIMIT
        bound = limit or sys.float_info.max
        aperture = xtrack.LimitRect(min_x=-bound, max_x=bound, min_y=-bound, max_y=bound)
        line.env.elements[_LIMIT_APERTURE_NAME] = aperture
        names = []
        for name in line.element_names:
            is_checked = limit and xtrack.line._is_thick(line.get(name), line)
            names += [name, _LIMIT_APERTURE_NAME] if is_checked else [name]
        # Without a limit, one aperture per turn loses the particles whose coordinates are not finite.
        line.element_names = names if limit else [*names, _LIMIT_APERTURE_NAME]
    line.build_tracker()
    line.tracker.track_flags.XS_FLAG_IGNORE_GLOBAL_APERTURE = is_replaced


def _select_line(lines: Mapping[str, Any], name: str | None) -> Any:
    if name is None and len(lines) == 1:
        return next(iter(lines.values()))
    if name is None or name not in lines:
        suggestion = format_suggestion(name or "", lines)
        raise UntrackableError(f"data.line must name one of the file's lines. {suggestion}")
    return lines[name]


@contextmanager
def _wrap_xsuite_errors(cause: str) -> Iterator[None]:
    from xsuite import PrebuiltKernelNotFoundError

    try:
        yield
    except PrebuiltKernelNotFoundError as error:
        raise UntrackableError(
            "Xsuite has no prebuilt kernel for the line's `config` or elements. Set the environment variable "
            "XSUITE_ALLOW_KERNEL_COMPILATION=1 to have it compile one, which takes minutes for each line."
        ) from error
    except Exception as error:
        raise UntrackableError(f"{cause} ({type(error).__name__}: {format_xsuite_error(error)}).") from error


def format_xsuite_error(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
