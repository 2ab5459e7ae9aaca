"""What a converter knows of an Xsuite element, and the changes of frame that displace one."""

import cmath
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from dacli.arrays import Floats
from dacli.tracking.native.program import Opcode
from dacli.tracking.native.steps import ROUNDING_TOLERANCE, Operation, PlanarTransform, ReferenceShift, Steps

type Converter = Callable[[Element], Steps]

CONVERTERS: dict[str, tuple[frozenset[str], Converter]] = {}
"""For each of Xsuite's types: the fields that the converter accounts for, and the converter."""
_SHIFT_FIELDS = "shift_x", "shift_y", "shift_s"
MISALIGNMENT_FIELDS = *_SHIFT_FIELDS, "rot_y_rad", "rot_x_rad", "rot_s_rad_no_frame", "rot_s_rad"
_DISPLACEMENT_FIELDS = "dx", "dy", "ds", "theta", "phi", "psi", "tilt"
"""The same as `MISALIGNMENT_FIELDS`, in the element `Misalignment`."""


class UnsupportedLineError(Exception):
    """The native engine cannot track a line as Xsuite does. The message is a clause that gives the cause."""


class LineProperties(NamedTuple):
    length: float
    limit: float
    """The global limit of |x| and |y|, in metres."""
    has_exact_drifts: bool
    """Whether the line's configuration makes every drift exact."""
    is_4d: bool
    """Whether RF elements leave the energy unchanged."""
    charge: float
    """That of the reference particle, in elementary charges."""
    p0c: float
    """In eV."""
    beta0: float


@dataclass(frozen=True)
class Element:
    """Its other attributes are the fields of `struct`."""

    type_name: str
    struct: Any
    """The struct that Xsuite's kernel reads. For a slice, that of its parent."""
    weight: float
    """A slice's fraction of its parent, or 1."""
    line: LineProperties

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.struct, name)
        return np.array(value.to_nplike(), float) if hasattr(value, "to_nplike") else value


def register_converter(fields: Iterable[str], *type_names: str) -> Callable[[Converter], Converter]:
    """Convert `type_names` by the decorated function. It accounts for `fields`, and others must be 0."""

    def add_converter(convert: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(type_names, (frozenset(fields), convert)))
        return convert

    return add_converter


def translate_frame(x: float, y: float = 0.0, s: float = 0.0) -> Steps:
    yield PlanarTransform(offset=-complex(x, y))
    if s:  # An exact drift that the reference particle does not take, and that the global limit ignores.
        yield ReferenceShift(s, -s)
        yield Operation(Opcode.EXACT_DRIFT, (s, math.inf))


def roll_frame(angle: float) -> Steps:
    yield PlanarTransform(cmath.rect(1, -angle))


def rotate_about_y(angle: float) -> Steps:
    if angle:
        yield Operation(Opcode.Y_ROTATION, (math.cos(angle), math.sin(angle)))


def rotate_about_x(angle: float) -> Steps:
    return [PlanarTransform(-1j), *rotate_about_y(-angle), PlanarTransform(1j)] if angle else []


@register_converter({"dx", "dy"}, "Translation", "XYShift")
def convert_translation(element: Element) -> Steps:
    names = _SHIFT_FIELDS if element.type_name == "Translation" else ("dx", "dy")
    return translate_frame(*(getattr(element, name) for name in names))


@register_converter({"shift_zeta", "dzeta"}, "TimeDelay", "ZetaShift")
def convert_time_delay(element: Element) -> Steps:
    yield ReferenceShift(zeta=-(element.shift_zeta if element.type_name == "TimeDelay" else element.dzeta))


@register_converter({"_first_rot", "_second_rot", "_third_rot"}, "Rotation")
def convert_rotation(element: Element) -> Steps:
    rotations = rotate_about_x, rotate_about_y, roll_frame
    for axis in element._first_rot, element._second_rot, element._third_rot:
        yield from rotations[axis](getattr(element, f"rot_{'xys'[axis]}_rad"))


@register_converter({"sin_z", "cos_z"}, "SRotation")
def convert_roll(element: Element) -> Steps:
    return roll_frame(math.atan2(element.sin_z, element.cos_z))


@register_converter({"sin_angle", "cos_angle", "tan_angle"}, "XRotation", "YRotation")
def convert_transverse_rotation(element: Element) -> Steps:
    rotate = rotate_about_x if element.type_name == "XRotation" else rotate_about_y
    return rotate(math.atan2(element.sin_angle, element.cos_angle))


@register_converter({*_DISPLACEMENT_FIELDS, "anchor", "length", "angle", "h", "is_exit"}, "Misalignment")
def convert_misalignment(element: Element) -> Steps:
    displacement = [getattr(element, name) for name in _DISPLACEMENT_FIELDS]
    curvature = element.h if element.angle else 0.0
    on_entry, on_exit = misalign_frame(displacement, element.anchor, element.length, element.angle, curvature)
    return on_exit if element.is_exit else on_entry


def misalign_frame(
    displacement: Sequence[float], anchor: float, length: float, angle: float, curvature: float
) -> tuple[Steps, Steps]:
    """Return the steps into and out of an element that is displaced about `anchor`, as in MAD-X's survey.

    `displacement` has the values of `MISALIGNMENT_FIELDS`. The last is the tilt, which also turns the plane
    of a bend. `anchor` is the distance from the entry. A thin bend's `length` is 0.
    """
    *shift, yaw, pitch, roll, tilt = displacement
    tilted = _make_pose((0, 0, 0), roll=tilt)
    displaced = tilted.T @ _make_pose(shift, yaw, pitch, roll) @ tilted
    if length:
        curvature = angle / length
    elif curvature:
        length = angle / curvature

    def compute_pose(distance: float) -> Floats:
        """Return the element's frame in the aligned one, `distance` before the anchor."""
        turn = curvature * distance
        chord = distance * np.sinc(turn / (2 * np.pi))
        arc = _make_pose((-chord * math.sin(turn / 2), 0, chord * math.cos(turn / 2)), yaw=-turn)
        return np.asarray(tilted @ arc @ displaced @ np.linalg.inv(arc))

    return _move_frame(compute_pose(anchor)), _move_frame(np.linalg.inv(compute_pose(anchor - length)))


def _make_pose(shift: Sequence[float], yaw: float = 0.0, pitch: float = 0.0, roll: float = 0.0) -> Floats:
    """Return a frame as a 4 × 4 matrix."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("YXZ", [yaw, -pitch, roll]).as_matrix(), shift
    return pose


def _move_frame(pose: Floats) -> Steps:
    pose = np.where(abs(pose) < ROUNDING_TOLERANCE, 0.0, pose)
    yield from translate_frame(*pose[:3, 3])
    yield from rotate_about_y(math.atan2(pose[0, 2], pose[2, 2]))
    yield from rotate_about_x(-math.atan2(pose[1, 2], math.hypot(pose[1, 0], pose[1, 1])))
    yield from roll_frame(math.atan2(pose[1, 0], pose[1, 1]))
