"""Flattening an Xsuite line to a program, or naming what prevents that."""

import math
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from dacli.tracking.native import elements
from dacli.tracking.native.converters import MAGNET_TYPES
from dacli.tracking.native.elements import CONVERTERS, Element, LineProperties, UnsupportedLineError
from dacli.tracking.native.program import Program
from dacli.tracking.native.steps import ProgramBuilder, Step

type StepCache = dict[Hashable, list[Step]]
"""The steps of a line's elements, by their content. Reading an element's fields is slower than comparing."""

_COMMON_FIELDS = frozenset({*elements.MISALIGNMENT_FIELDS, "rot_shift_anchor"})
_SLICE_FIELDS = frozenset({"_parent", "weight", "slice_offset", "radiation_flag", "_internal_record_id"})
_RADIATION_FROM_PARENT = 10
_POINTER_SIZE = 8
_KNOWN_OPTIONS = {
    *("XTRACK_GLOBAL_XY_LIMIT", "XTRACK_USE_EXACT_DRIFTS", "XTRACK_MULTIPOLE_NO_SYNRAD"),
    *("XFIELDS_BB3D_NO_BEAMSTR", "XFIELDS_BB3D_NO_BHABHA"),
}


def flatten_line(line: Any, element_count: int | None = None, step_cache: StepCache | None = None) -> Program:
    """Return the program of an `xtrack.Line`, or of its first `element_count` elements.

    Only the elements that `step_cache` lacks are converted, and it is left with those of this call.
    Raises `UnsupportedLineError` for anything that the program would not account for.
    """
    properties, step_cache = _read_properties(line), {} if step_cache is None else step_cache
    builder, keys = ProgramBuilder(properties.limit, properties.beta0), set[Hashable]()
    for name in line.element_names[:element_count]:
        element = line.get(name)
        if type(element).__name__ == "Replica":
            element = element.resolve(line)
        try:
            keys.add(key := (properties, *_read_content(element)))
            if key not in step_cache:
                step_cache[key] = _convert_element(element, properties)
        except UnsupportedLineError as error:
            raise UnsupportedLineError(f"element '{name}' ({type(element).__name__}) {error}") from None
        for step in step_cache[key]:
            builder.add_step(step)
    for stale_key in step_cache.keys() - keys:
        del step_cache[stale_key]
    return builder.build_program()


def _read_properties(line: Any) -> LineProperties:
    config, reference, tracker = line.config, line.particle_ref, line.tracker
    if line.enable_time_dependent_vars:
        raise UnsupportedLineError("the line has time-dependent knobs")
    if options := [option for option, value in config.items() if value and option not in _KNOWN_OPTIONS]:
        raise UnsupportedLineError(f"the line's config sets {options[0]}")
    if line.skip_end_turn_actions:
        raise UnsupportedLineError("the line sets skip_end_turn_actions")
    if reference.chi[0] != 1 or reference.charge_ratio[0] != 1:
        raise UnsupportedLineError("the reference particle has a chi or charge_ratio other than 1")
    flags = tracker.track_flags.flags if tracker else {}
    limit = None if flags.get("XS_FLAG_IGNORE_GLOBAL_APERTURE") else config.get("XTRACK_GLOBAL_XY_LIMIT")
    length = tracker._tracker_data_base.line_length if tracker else line.get_length()
    is_exact, is_4d = bool(config.get("XTRACK_USE_EXACT_DRIFTS")), bool(flags.get("XS_FLAG_KILL_CAVITY_KICK"))
    beam = reference.q0, reference.p0c[0], reference.beta0[0]
    return LineProperties(length, limit or math.inf, is_exact, is_4d, *beam)


def _read_content(element: Any) -> tuple[Hashable, ...]:
    """Return the element's type and memory. That of a slice's parent replaces its leading pointer."""
    if (type_name := type(element).__name__) not in CONVERTERS:
        is_magnet = type_name.removeprefix("ThickSlice") in (*MAGNET_TYPES, "Magnet")
        raise UnsupportedLineError("is a thick magnet" if is_magnet else "is of an unsupported type")
    if hasattr(type(element._xobject), "_parent"):
        return type_name, _read_memory(element)[_POINTER_SIZE:], _read_memory(element._parent)
    return type_name, _read_memory(element)


def _read_memory(element: Any) -> bytes:
    struct = element._xobject
    return bytes(struct._buffer.buffer[struct._offset : struct._offset + struct._size])


def _convert_element(source: Any, line: LineProperties) -> list[Step]:
    type_name, struct, weight, slice_offset = type(source).__name__, source._xobject, 1.0, 0.0
    known_fields, convert = CONVERTERS[type_name]
    if hasattr(type(struct), "_parent"):
        if struct.radiation_flag not in (0, _RADIATION_FROM_PARENT):
            raise UnsupportedLineError("has radiation")
        _check_fields(Element(type_name, struct, weight, line), _SLICE_FIELDS)
        struct, weight, slice_offset = struct._parent, struct.weight, struct.slice_offset
    element = Element(type_name, struct, weight, line)
    _check_fields(element, known_fields)

    can_be_misaligned = source.allow_rot_and_shift or getattr(source, "rot_and_shift_from_parent", False)
    displacement = [getattr(struct, name) for name in elements.MISALIGNMENT_FIELDS if can_be_misaligned]
    if not any(displacement):
        return list(convert(element))
    length = struct.length * weight if source.isthick else 0.0
    arc = length, getattr(struct, "angle", 0.0) * weight, getattr(struct, "h", 0.0)
    on_entry, on_exit = elements.misalign_frame(displacement, struct.rot_shift_anchor - slice_offset, *arc)
    return [*on_entry, *convert(element), *on_exit]


def _check_fields(element: Element, known_fields: frozenset[str]) -> None:
    for name in _list_unknown_fields(element.struct.__class__, known_fields):
        if np.count_nonzero(getattr(element, name)):
            raise UnsupportedLineError("has radiation" if name == "radiation_flag" else f"sets `{name}`")


@cache
def _list_unknown_fields(struct_type: Any, known_fields: frozenset[str]) -> list[str]:
    return [field.name for field in struct_type._fields if field.name not in known_fields | _COMMON_FIELDS]
