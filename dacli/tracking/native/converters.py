"""The converters of Xsuite's drifts, magnets, apertures, RF structures and frozen beam-beam elements."""

import cmath
import math
from collections.abc import Iterator
from dataclasses import replace
from enum import IntFlag
from itertools import chain

import numpy as np
from numpy.polynomial import polynomial
from scipy.constants import speed_of_light
from scipy.special import factorial

from dacli.arrays import Complexes, Floats
from dacli.tracking.native.elements import (
    Element,
    UnsupportedLineError,
    register_converter,
    roll_frame,
    rotate_about_y,
    translate_frame,
)
from dacli.tracking.native.program import COORDINATES, Opcode
from dacli.tracking.native.steps import Drift, Kick, Operation, ReferenceShift, Steps, encode_polynomials

_STRAIGHT_TYPES = ("Multipole", "Quadrupole", "Sextupole", "Octupole")
MAGNET_TYPES = (*_STRAIGHT_TYPES, "Bend", "RBend")
_FACED_TYPES = (*MAGNET_TYPES, "UniformSolenoid")
_DRIFT_FIELDS = {"length", "model", "_dummy"}
_FACE_FIELDS = ("angle", "angle_fdown", "fint", "hgap", "qint1", "qint2")
_MAGNET_FIELDS = (
    {"k0", "k1", "k2", "k3", "k1s", "k2s", "k3s", "ks", "x0", "y0", "k0_from_h"}
    | {"knl", "ksl", "knl_rel", "ksl_rel", "order", "inv_factorial_order", "main_order", "main_is_skew"}
    | {"length", "h", "hxl", "angle", "isthick", "model", "integrator", "num_multipole_kicks"}
    | {"length_straight", "rbend_model", "rbend_compensate_sagitta", "rbend_shift", "rbend_angle_diff"}
    | {f"edge_{side}_{name}" for side in ("entry", "exit") for name in _FACE_FIELDS}
    | {"_edge_entry_flags", "_edge_exit_flags", "_internal_record_id"}
)
_EXACT_DRIFT, _STRAIGHT_BODY, _LINEAR_EDGE, _FULL_EDGE = 2, 2, 0, 1
"""Xsuite's codes for a drift's `model`, for `rbend_model`, and for the `model` of a `DipoleEdge`."""
_MIN_ANGLE, _MIN_STRENGTH, _MIN_GAP = 1e-10, 1e-9, 1e-9
"""Xsuite takes smaller values as zero."""
_INVERSE_FACTORIALS = 1 / factorial(np.arange(171))

_APERTURE_FIELDS = {"min_x", "max_x", "min_y", "max_y", "a", "b", "a_squ", "b_squ", "a_b_squ"}
_RF_FIELDS = (
    *("length", "voltage", "crab_voltage", "frequency", "harmonic", "lag", "phase", "model", "integrator"),
    *("num_kicks", "order", "inv_factorial_order", "knl", "ksl", "pn", "ps", "phase_n", "phase_s"),
)
_IS_EXACT_BY_MODEL = {0: False, 5: True, 6: False}
"""Xsuite's codes for the default, exact and expanded drift-kick-drift."""
_DEFAULT_INTEGRATOR, _TEAPOT_INTEGRATOR, _UNIFORM_INTEGRATOR = 0, 1, 3

_MOMENTS = (11, 12, 13, 14, 22, 23, 24, 33, 34, 44)
_SIZES = ("zeta_bin_width", "zeta_bin_width_star", "sqrtSigma_11", "sqrtSigma_33", "sqrtSigma_55")
_SHIFTS = ("ref_shift", "other_beam_shift", "post_subtract")
_BEAM_BEAM_FIELDS = (
    {"scale_strength", "min_sigma_diff", "threshold_singular", "num_slices_other_beam"}
    | {"_sin_phi", "_cos_phi", "_tan_phi", "_sin_alpha", "_cos_alpha", "slices_other_beam_num_particles"}
    | {f"other_beam_{name}" for name in ("q0", "beta0", "num_particles", "Sigma_11", "Sigma_13", "Sigma_33")}
    | {f"{shift}_{name}" for shift in _SHIFTS for name in COORDINATES}
    | {f"slices_other_beam_{name}_center_star" for name in COORDINATES}
    | {f"slices_other_beam_Sigma_{moment}_star" for moment in _MOMENTS}
    # These act only with `flag_beamstrahlung` or `flag_bhabha`, or not on the particles.
    | {f"slices_other_beam_{name}_beamstrahlung" for name in _SIZES}
    | {"compt_x_min", "compt_scale", "flag_beamsize_effect", "flag_luminosity", "_internal_record_id"}
)
_CHARGE_OVER_2PI_EPSILON0 = 1.60217662e-19 / (2 * math.pi * 8.854187817620e-12)
"""In V·m, from Xsuite's constants, which differ from today's CODATA values in the ninth digit."""
_MIN_COUPLING = 1e-13
"""Xsuite takes a smaller Σ13, in m², as zero."""


class _FaceFlag(IntFlag):
    """The bits of Xsuite's `_edge_entry_flags` and `_edge_exit_flags`."""

    ACTIVE = 1
    LINEAR = 2
    DIPOLE_FRINGE = 4
    MULTIPOLE_FRINGE = 8
    QUADRUPOLE_FRINGE = 16


@register_converter(_DRIFT_FIELDS, "Marker")
def convert_marker(element: Element) -> Steps:
    return []


@register_converter(_DRIFT_FIELDS, "Drift", "DriftSlice", "DriftExact", "DriftExactSlice")
@register_converter(_DRIFT_FIELDS, "Device", "ThickSliceDevice")
def convert_drift(element: Element) -> Steps:
    is_exact = "Exact" in element.type_name or element.line.has_exact_drifts or element.model == _EXACT_DRIFT
    yield Drift(element.length * element.weight, is_exact)


@register_converter(_MAGNET_FIELDS, *(f"DriftSlice{name}" for name in MAGNET_TYPES))
@register_converter(_RF_FIELDS, "DriftSliceCavity", "DriftSliceCrabCavity")
def convert_drift_slice(element: Element) -> Steps:
    """The drift between two thin slices of a magnet or cavity."""
    if _has_straight_body(element):
        yield Drift(element.length_straight * element.weight, is_exact=True)
        yield ReferenceShift(zeta=(element.length - element.length_straight) * element.weight)
    else:
        yield Drift(element.length * element.weight, element.line.has_exact_drifts)


@register_converter(_MAGNET_FIELDS, "UniformSolenoid", "ThickSliceUniformSolenoid")
def convert_solenoid(element: Element) -> Steps:
    if element.knl.any() or element.ksl.any():
        raise UnsupportedLineError("is a solenoid with multipoles")
    length = element.length * element.weight
    if not element.ks:
        return [Drift(length, is_exact=True)]
    body = ReferenceShift(length), Operation(Opcode.SOLENOID, (length, element.ks / 2, element.line.limit))
    return chain(translate_frame(element.x0, element.y0), body, translate_frame(-element.x0, -element.y0))


@register_converter(_MAGNET_FIELDS, *_STRAIGHT_TYPES, *(f"ThinSlice{name}" for name in MAGNET_TYPES))
def convert_thin_magnet(element: Element) -> Steps:
    """A thin slice, a thin multipole, or a thick magnet of length 0, which slicing leaves as it is."""
    length = _get_field_length(element)
    if element.type_name in _STRAIGHT_TYPES and getattr(element, "isthick", True) and length:
        raise UnsupportedLineError("is a thick magnet")
    curvature = 0.0 if _has_straight_body(element) else getattr(element, "h", 0.0)
    angle = getattr(element, "hxl", curvature * length)
    if length and hasattr(element, "hxl"):
        curvature = angle / length
    coefficients = element.weight * _compute_integrated_field(element)
    k0, k1 = coefficients[0].real, coefficients[1].real if len(coefficients) > 1 else 0.0
    yield Kick(coefficients, element.weight * angle, curvature * k0, curvature * k1)


@register_converter(_MAGNET_FIELDS, "SimpleThinBend")
def convert_simple_bend(element: Element) -> Steps:
    k0h = element.knl[0] * element.hxl / element.length if element.length else 0.0
    yield Kick(element.knl[:1] + 0j, element.hxl, k0h)


@register_converter(_MAGNET_FIELDS, "SimpleThinQuadrupole")
def convert_simple_quadrupole(element: Element) -> Steps:
    yield Kick(np.array([0, element.knl[1]], complex))


@register_converter({"r21", "r43", "k", "e1", "e1_fd", "fint", "hgap", "model", "side"}, "DipoleEdge")
def convert_dipole_edge(element: Element) -> Steps:
    if element.model == _LINEAR_EDGE:
        yield _make_linear_edge(element.r21, element.r43)
    elif element.model == _FULL_EDGE:
        direction = -1 if element.side else 1
        fringe = _make_dipole_fringe(direction * element.k, element.fint * element.hgap)
        maps = rotate_about_y(-element.e1), fringe, _make_wedge(-element.e1, element.k)
        yield from chain(*maps[::direction])


@register_converter({"kn", "ks", "is_exit", "order"}, "MultipoleEdge")
def convert_multipole_edge(element: Element) -> Steps:
    field = _divide_by_factorials(element.kn + 1j * element.ks)
    return _make_multipole_fringe(-field if element.is_exit else field)


@register_converter(_MAGNET_FIELDS, *(f"ThinSlice{name}Entry" for name in _FACED_TYPES))
@register_converter(_MAGNET_FIELDS, *(f"ThinSlice{name}Exit" for name in _FACED_TYPES))
def convert_face(element: Element) -> Steps:
    """The entry or exit slice of a magnet. A particle meets the maps of the exit in reverse order."""
    side, direction = ("entry", 1) if element.type_name.endswith("Entry") else ("exit", -1)
    flags = int(getattr(element, f"_edge_{side}_flags"))
    if not flags & _FaceFlag.ACTIVE or not getattr(element, "isthick", True):
        return []
    if flags >= 2 * max(_FaceFlag):
        raise UnsupportedLineError(f"has unknown {side} edge flags {flags}")
    return chain(*list(_generate_face_maps(element, side, direction, _FaceFlag(flags)))[::direction])


def _generate_face_maps(element: Element, side: str, direction: int, flags: _FaceFlag) -> Iterator[Steps]:
    """Yield the steps of each map, from the outside of the magnet to its body."""
    values = (getattr(element, f"edge_{side}_{name}", 0.0) for name in _FACE_FIELDS)
    angle, feed_down_angle, fint, hgap, first_integral, second_integral = values
    gradients, length = _read_gradients(element), _get_field_length(element)
    field = _compute_integrated_field(element) / length if length else _divide_by_factorials(gradients)
    k0, k1, *_ = field = np.append(field, 0)
    if hasattr(element, "rbend_model"):
        orbit_angle = (element.h * element.length - direction * element.rbend_angle_diff) / 2
        if _has_straight_body(element):
            feed_down_angle += orbit_angle
            yield rotate_about_y(-orbit_angle)
            yield translate_frame(-direction * _compute_orbit_offset(element, orbit_angle))
        else:
            angle += orbit_angle

    soft_edge: Steps = []
    if _FaceFlag.QUADRUPOLE_FRINGE in flags and (first_integral or second_integral) and k1:
        if getattr(element, "ks", 0):
            raise UnsupportedLineError("has a soft quadrupole fringe inside a solenoid")
        integrals = -direction * abs(first_integral) * first_integral / 24, second_integral
        fringe = Operation(Opcode.QUADRUPOLE_FRINGE, [abs(k1) * integral for integral in integrals])
        soft_edge = [*roll_frame(-cmath.phase(k1) / 2), fringe, *roll_frame(cmath.phase(k1) / 2)]
    if _FaceFlag.LINEAR in flags:
        vertical = angle + feed_down_angle
        vertical -= 2 * k0.real * hgap * fint * (1 + math.sin(vertical) ** 2) / math.cos(vertical)
        yield [_make_linear_edge(k0.real * math.tan(angle), -k0.real * math.tan(vertical))]
        yield soft_edge
    elif flags != _FaceFlag.ACTIVE:
        yield rotate_about_y(-angle)
        if _FaceFlag.DIPOLE_FRINGE in flags:
            yield _make_dipole_fringe(direction * k0.real, fint * hgap)
        if _FaceFlag.MULTIPOLE_FRINGE in flags:
            yield _make_multipole_fringe(direction * field)
        yield soft_edge
        if _FaceFlag.MULTIPOLE_FRINGE in flags:
            yield [Kick(np.zeros(1, complex), k1h=-angle * gradients[1].real)]
        yield _make_wedge(-angle, gradients[0].real)


def _compute_orbit_offset(element: Element, orbit_angle: float) -> float:
    """Return the x of the reference orbit in a straight body, at the face where it has `orbit_angle`."""
    offset, angle = -float(element.rbend_shift), element.h * element.length
    if abs(angle) <= _MIN_ANGLE:
        return offset
    if element.rbend_compensate_sagitta:
        offset += math.sin(angle / 4) ** 2 / element.h
    # The orbit is a circle: sin(angle) changes by h per metre, and x by the change of cos(angle) over h.
    face_sine, half_length = math.sin(orbit_angle), element.length_straight / 2
    middle_sine = face_sine - element.h * half_length
    cosine_sum = math.sqrt(1 - middle_sine**2) + math.cos(orbit_angle)
    return float(offset - half_length * (face_sine + middle_sine) / cosine_sum)


def _make_linear_edge(r21: float, r43: float) -> Kick:
    return Kick(np.array([0, r43], complex), k0h=-(r21 + r43))


def _make_wedge(angle: float, k0: float) -> Steps:
    if abs(k0) < _MIN_STRENGTH**2:
        yield from rotate_about_y(-angle)
    elif abs(angle) > _MIN_ANGLE:
        yield Operation(Opcode.WEDGE, (math.cos(angle), math.sin(angle), k0))


def _make_dipole_fringe(k0: float, gap: float) -> Steps:
    """`gap` is fint·hgap."""
    if abs(k0) >= _MIN_STRENGTH:
        yield Operation(Opcode.DIPOLE_FRINGE, (k0, 2 * k0 * gap, k0**2 / (72 * gap) if gap > _MIN_GAP else 0))


def _make_multipole_fringe(field: Complexes) -> Steps:
    """`field` is the polynomial per metre, negated at an exit. Its normal dipole has a separate map."""
    powers = np.arange(1, len(field) + 1)
    terms = -np.array([1j * field[0].imag, *field[1:]]) / (4 * (powers + 1))
    if terms.any():
        g, h = polynomial.polymulx(terms), polynomial.polymulx(terms * (powers + 2) / powers)
        polynomials = encode_polynomials(g, h, terms * powers, terms * (powers + 2))
        yield Operation(Opcode.MULTIPOLE_FRINGE, polynomials)


def _has_straight_body(element: Element) -> bool:
    """Return whether the element is a rectangular bend whose frame follows its chord."""
    return bool(getattr(element, "rbend_model", 0) == _STRAIGHT_BODY)


def _get_field_length(element: Element) -> float:
    return float(element.length_straight if _has_straight_body(element) else element.length)


def _compute_integrated_field(element: Element) -> Complexes:
    """Return the field polynomial of the whole magnet, with its absolute and relative errors."""
    strengths = element.knl + 1j * element.ksl
    if hasattr(element.struct, "knl_rel") and (relative := element.knl_rel + 1j * element.ksl_rel).any():
        strengths = polynomial.polyadd(strengths, _get_main_strength(element) * relative)
    if (gradients := _read_gradients(element)).any():
        strengths = polynomial.polyadd(strengths, _get_field_length(element) * gradients)
    return _divide_by_factorials(strengths)


def _read_gradients(element: Element) -> Complexes:
    """Return k0 to k3, with the skew strengths as imaginary parts."""
    struct = element.struct
    return np.array([complex(getattr(struct, f"k{n}", 0), getattr(struct, f"k{n}s", 0)) for n in range(4)])


def _get_main_strength(element: Element) -> float:
    is_skew = getattr(element, "main_is_skew", False)
    if hasattr(element, "main_order"):
        return float((element.ksl if is_skew else element.knl)[element.main_order])
    name = next(name for name in ("k0", "k1", "k2", "k3") if hasattr(element, name))
    return float(element.length * getattr(element, f"{name}s" if is_skew else name))


@register_converter(_APERTURE_FIELDS, "LimitRect", "LimitRacetrack")
def convert_rectangle(element: Element) -> Steps:
    yield Operation(Opcode.RECTANGLE, (element.min_x, element.max_x, element.min_y, element.max_y))
    if element.type_name == "LimitRacetrack":
        a, b = element.a, element.b
        centres = element.min_x + a, element.max_x - a, element.min_y + b, element.max_y - b
        yield Operation(Opcode.ROUNDED_CORNERS, (a * a, b * b, a * a * b * b, *centres))


@register_converter(_APERTURE_FIELDS, "LimitEllipse", "LimitRectEllipse")
def convert_ellipse(element: Element) -> Steps:
    if element.type_name == "LimitRectEllipse":
        yield Operation(Opcode.RECTANGLE, (-element.max_x, element.max_x, -element.max_y, element.max_y))
    yield Operation(Opcode.ELLIPSE, (element.a_squ, element.b_squ, element.a_b_squ))


@register_converter({"x_vertices", "y_vertices", "x_normal", "y_normal", "resc_fac"}, "LimitPolygon")
def convert_polygon(element: Element) -> Steps:
    x, y = element.x_vertices, element.y_vertices
    edges = zip(x, y, np.roll(x, 1), np.roll(y, 1), strict=True)
    rows = [(x0, y0, y1, (x1 - x0) / (y1 - y0)) for x0, y0, x1, y1 in edges if y0 != y1]
    yield Operation(Opcode.POLYGON, np.ravel(rows).tolist())


@register_converter({"min_zeta", "max_zeta", "min_pzeta", "max_pzeta"}, "LongitudinalLimitRect")
def convert_longitudinal_limit(element: Element) -> Steps:
    bounds = element.min_zeta, element.max_zeta, element.min_pzeta, element.max_pzeta
    yield Operation(Opcode.LONGITUDINAL_LIMIT, bounds)


@register_converter(_RF_FIELDS, "Cavity", "CrabCavity", "ThickSliceCavity", "ThickSliceCrabCavity")
def convert_cavity(element: Element) -> Steps:
    """A cavity or crab cavity of any length, as evenly spaced kicks."""
    kick_count = max(math.ceil(element.num_kicks * element.weight), 1)
    is_uniform = element.integrator in (_DEFAULT_INTEGRATOR, _UNIFORM_INTEGRATOR) or (
        element.integrator == _TEAPOT_INTEGRATOR and kick_count == 1
    )
    if not is_uniform or element.model not in _IS_EXACT_BY_MODEL:
        raise UnsupportedLineError("is a cavity that is not evenly split into drifts and kicks")
    part = replace(element, weight=element.weight / kick_count)
    drift = Drift(element.length * part.weight / 2, _IS_EXACT_BY_MODEL[element.model])
    return [drift, *convert_rf_kick(part), drift] * kick_count


@register_converter(_RF_FIELDS, "RFMultipole", "ThinSliceCavity", "ThinSliceCrabCavity")
def convert_rf_kick(element: Element) -> Steps:
    line = element.line
    wavenumber = 2 * math.pi * element.frequency / (line.beta0 * speed_of_light)
    if harmonic := getattr(element, "harmonic", 0.0):
        wavenumber += 2 * math.pi * harmonic / line.length
    phase, per_volt = math.radians(element.lag) + element.phase, element.weight * abs(line.charge) / line.p0c
    # Row 0 goes with cos kζ, and row 1 with sin kζ.
    if hasattr(element, "knl"):
        normal = _divide_by_factorials(element.knl) * np.exp(1j * (np.radians(element.pn) + element.phase_n))
        skew = _divide_by_factorials(element.ksl) * np.exp(1j * (np.radians(element.ps) + element.phase_s))
        field = np.array([normal.real + 1j * skew.real, normal.imag + 1j * skew.imag])
    else:
        crab_kick = per_volt * getattr(element, "crab_voltage", 0.0)
        field = crab_kick * np.array([[-math.sin(phase)], [math.cos(phase)]], complex)
    energy_kick = per_volt * getattr(element, "voltage", 0.0) / line.beta0
    if energy_kick or field.any():
        potential = wavenumber * polynomial.polyint(field, axis=1)
        potential[:, 0] = -energy_kick * math.cos(phase), -energy_kick * math.sin(phase)
        if line.is_4d:
            potential[:] = 0
        yield Operation(Opcode.RF_KICK, (line.beta0, wavenumber, *encode_polynomials(*potential, *field)))


@register_converter(_BEAM_BEAM_FIELDS, "BeamBeamBiGaussian2D")
def convert_beam_beam_2d(element: Element) -> Steps:
    if not element.scale_strength:
        return
    if abs(element.other_beam_Sigma_13) > _MIN_COUPLING:
        raise UnsupportedLineError("sets `other_beam_Sigma_13`")
    beta0, other_beta0 = element.line.beta0, element.other_beam_beta0
    velocity_factor = (1 + other_beta0 * beta0) / (other_beta0 + beta0)
    strength = _compute_strength(element) * element.other_beam_num_particles * velocity_factor
    sizes = np.sqrt([element.other_beam_Sigma_11, element.other_beam_Sigma_33])
    centre, subtracted = _read_shift(element, "x", "y"), _read_subtracted(element, "px", "py")
    yield Operation(Opcode.BEAM_BEAM_2D, (strength, *centre, *sizes, element.min_sigma_diff, *subtracted))


@register_converter(_BEAM_BEAM_FIELDS, "BeamBeamBiGaussian3D")
def convert_beam_beam_3d(element: Element) -> Steps:
    if not element.scale_strength:
        return

    def read_slices(name: str) -> Floats:
        return np.asarray(getattr(element, f"slices_other_beam_{name}")[: element.num_slices_other_beam])

    sigma = {moment: read_slices(f"Sigma_{moment}_star") for moment in _MOMENTS}
    horizontal = np.array([sigma[11], 2 * sigma[12], sigma[22]])
    vertical = np.array([sigma[33], 2 * sigma[34], sigma[44]])
    coupling = 2 * np.array([sigma[13], sigma[14] + sigma[23], sigma[24]])
    strengths = _compute_strength(element) * read_slices("num_particles")
    centres = [read_slices(f"{name}_center_star") for name in COORDINATES[:5]]
    slices = np.vstack([strengths, centres, horizontal + vertical, horizontal - vertical, coupling]).T
    constants = element.line.beta0, element.min_sigma_diff, element.threshold_singular
    angles = element._cos_phi, element._sin_phi, element._cos_alpha, element._sin_alpha
    before = _read_shift(element, *COORDINATES)
    after = before - _read_subtracted(element, *COORDINATES)
    yield Operation(Opcode.BEAM_BEAM_3D, (*constants, *angles, *before, *after, *slices[strengths != 0].flat))


def _compute_strength(element: Element) -> float:
    """Return the kick from one particle of the other beam, per unit of its field."""
    charges = element.scale_strength * element.other_beam_q0 * element.line.charge
    return float(charges * _CHARGE_OVER_2PI_EPSILON0 / element.line.p0c)


def _read_shift(element: Element, *names: str) -> Floats:
    reference = [getattr(element, f"ref_shift_{name}") for name in names]
    return np.add(reference, [getattr(element, f"other_beam_shift_{name}") for name in names])


def _read_subtracted(element: Element, *names: str) -> Floats:
    return np.array([element.scale_strength * getattr(element, f"post_subtract_{name}") for name in names])


def _divide_by_factorials(strengths: Complexes) -> Complexes:
    """Convert multipole strengths to the coefficients of the field polynomial."""
    return np.asarray(strengths * _INVERSE_FACTORIALS[: len(strengths)])
