"""The maps of a frozen Gaussian beam. Its field is in units of its line density over 2π·ε0."""

import math

import numpy as np

from dacli.arrays import Floats
from dacli.tracking.native.maps import reduce_polynomials, rotate_vector, set_momenta
from dacli.tracking.native.simd import Particle, Real, any_lane, fma, jit_inline, select

type Coordinates = tuple[Real, Real, Real, Real, Real, Real]
"""x, px, y, py, zeta, pzeta."""

_SLICE_SIZE = 15
_SQRT_PI = math.sqrt(math.pi)
_TERM_COUNT = 40
"""Enough terms of the Faddeeva series for a relative error of about 10⁻¹⁵."""
_SCALE = math.sqrt(_TERM_COUNT / math.sqrt(2))
_MIN_SQUARED_RADIUS = 1e-10
"""In σ². Inside it the field of a round beam is taken as linear."""


def _compute_series_coefficients() -> Floats:
    """Return the Fourier coefficients of (L² + t²)·exp(−t²), with t = L·tan(θ/2), highest first."""
    angles = np.linspace(-np.pi, np.pi, 8 * _TERM_COUNT, endpoint=False)
    squares = (_SCALE * np.tan(angles / 2)) ** 2
    samples = np.fft.ifftshift((_SCALE**2 + squares) * np.exp(-squares))
    return np.fft.rfft(samples, norm="forward").real[_TERM_COUNT:0:-1].copy()


_COEFFICIENTS = _compute_series_coefficients()
_EXP_RANGE, _SQUARING_COUNT = 40.0, 7
_EXP_COEFFICIENTS = tuple(1 / math.factorial(order) for order in range(11, 0, -1))
"""exp(−40) is below rounding, and so is the truncation error of this Taylor series where exp(x) is not."""


@jit_inline
def apply_beam_beam_2d(particle: Particle, parameters: Floats) -> None:
    """Parameters: the strength, the centre's x and y, σx, σy, min_sigma_diff, and px and py to subtract."""
    x, y = particle.x - parameters[1], particle.y - parameters[2]
    ex, ey, _, _ = _compute_field(x, y, parameters[3], parameters[4], parameters[5])
    particle.xp += particle.rpp * (parameters[0] * ex - parameters[6])
    particle.yp += particle.rpp * (parameters[0] * ey - parameters[7])


@jit_inline
def apply_beam_beam_3d(particle: Particle, parameters: Floats) -> None:
    """Hirata's synchro-beam map with a crossing angle (Phys. Rev. Lett. 74, 2228).

    Parameters: β0, min_sigma_diff and threshold_singular; cos φ, sin φ, cos α and sin α; the six coordinates
    to subtract before, and the six to add after; and then those of `_apply_slice` for each slice.
    """
    angles, before, after = parameters[3:7], parameters[7:13], parameters[13:19]
    x, y = particle.x - before[0], particle.y - before[2]
    px, py = particle.xp / particle.rpp - before[1], particle.yp / particle.rpp - before[3]
    boosted = _apply_boost((x, px, y, py, particle.zeta - before[4], particle.pzeta - before[5]), angles)
    for start in range(19, len(parameters), _SLICE_SIZE):
        boosted = _apply_slice(boosted, parameters[start:], parameters[1], parameters[2])
    x, px, y, py, zeta, pzeta = _invert_boost(boosted, angles)
    particle.x, particle.y, particle.zeta = x + after[0], y + after[2], zeta + after[4]
    set_momenta(particle, px + after[1], py + after[3], pzeta + after[5], parameters[0])


@jit_inline
def _compute_hamiltonian(px: Real, py: Real, pzeta: Real) -> tuple[Real, Real]:
    """Return 1 + pzeta − pz, without cancellation, and pz."""
    transverse = px * px + py * py
    pz = math.sqrt((1.0 + pzeta) * (1.0 + pzeta) - transverse)
    return transverse / (1.0 + pzeta + pz), pz


@jit_inline
def _apply_boost(coordinates: Coordinates, angles: Floats) -> Coordinates:
    x, px, y, py, zeta, pzeta = coordinates
    secant, sin, tan = 1.0 / angles[0], angles[1], angles[1] / angles[0]
    cos_alpha, sin_alpha = angles[2], angles[3]
    hamiltonian, _ = _compute_hamiltonian(px, py, pzeta)
    pzeta += tan * (hamiltonian * tan - px * cos_alpha - py * sin_alpha)
    px, py = (px - hamiltonian * (cos_alpha * tan)) * secant, (py - hamiltonian * (sin_alpha * tan)) * secant
    hamiltonian, pz = _compute_hamiltonian(px, py, pzeta)
    drift = sin * (x * cos_alpha + y * sin_alpha) / pz
    x, y = x + drift * px + cos_alpha * tan * zeta, y + drift * py + sin_alpha * tan * zeta
    return x, px, y, py, zeta * secant - drift * hamiltonian, pzeta


@jit_inline
def _invert_boost(coordinates: Coordinates, angles: Floats) -> Coordinates:
    x, px, y, py, zeta, pzeta = coordinates
    cos, sin, tan, cos_alpha, sin_alpha = angles[0], angles[1], angles[1] / angles[0], angles[2], angles[3]
    hamiltonian, pz = _compute_hamiltonian(px, py, pzeta)
    offset = x * cos_alpha + y * sin_alpha - sin * zeta
    drift = sin * offset / (pz + sin * (px * cos_alpha + py * sin_alpha + sin * hamiltonian))
    zeta = cos * (zeta + drift * hamiltonian)
    x, y = x - drift * px - cos_alpha * tan * zeta, y - drift * py - sin_alpha * tan * zeta
    px, py = cos * (px + hamiltonian * (cos_alpha * sin)), cos * (py + hamiltonian * (sin_alpha * sin))
    return x, px, y, py, zeta, pzeta + tan * (px * cos_alpha + py * sin_alpha) - hamiltonian * (sin * sin)


@jit_inline
def _apply_slice(
    coordinates: Coordinates, parameters: Floats, min_sigma_difference: float, singular_threshold: float
) -> Coordinates:
    """Parameters: the strength; x, px, y, py and zeta of the centre; and three quadratics in the distance S.

    These give Σ11 + Σ33, Σ11 − Σ33 and 2·Σ13 at the collision point, constant term first.
    """
    x, px, y, py, zeta, pzeta = coordinates
    strength, distance = parameters[0], 0.5 * (zeta - parameters[5])
    relative_px, relative_py = px - parameters[2], py - parameters[4]
    trace, trace_rate = _evaluate_quadratic(parameters[6:], distance)
    difference, difference_rate = _evaluate_quadratic(parameters[9:], distance)
    coupling, coupling_rate = _evaluate_quadratic(parameters[12:], distance)

    # Where the beam is round, its principal axes are those that it is about to have.
    squared_split = difference * difference + coupling * coupling
    is_singular = squared_split < singular_threshold
    axis_x = select(is_singular, difference_rate, difference)
    axis_y = select(is_singular, coupling_rate, coupling)
    norm = select(axis_x < 0.0, -1.0, 1.0) * math.sqrt(axis_x * axis_x + axis_y * axis_y)
    cos_double = select(abs(norm) > 0.0, axis_x / norm, 1.0)
    sin_double = select(abs(norm) > 0.0, axis_y / norm, 0.0)
    cos = math.sqrt(0.5 * (1.0 + cos_double))
    sin = 0.5 * sin_double / cos
    split = select(is_singular, 0.0, norm)
    split_rate = cos_double * difference_rate + sin_double * coupling_rate
    twist = cos_double * coupling_rate - sin_double * difference_rate
    angle_rate = select(is_singular, 0.0, 0.5 * twist / norm)

    offset_x = x - parameters[1] + relative_px * distance
    offset_y = y - parameters[3] + relative_py * distance
    u, v = rotate_vector(offset_x, offset_y, cos, -sin)
    sigma_u, sigma_v = math.sqrt(0.5 * (trace + split)), math.sqrt(0.5 * (trace - split))
    eu, ev, gu, gv = _compute_field(u, v, sigma_u, sigma_v, min_sigma_difference)
    kick_x, kick_y = rotate_vector(strength * eu, strength * ev, cos, sin)
    size_term = 0.5 * (gu * (trace_rate + split_rate) + gv * (trace_rate - split_rate))
    work = kick_x * (relative_px + 0.5 * kick_x) + kick_y * (relative_py + 0.5 * kick_y)
    pzeta += 0.5 * (strength * (angle_rate * (eu * v - ev * u) + size_term) + work)
    return x - distance * kick_x, px + kick_x, y - distance * kick_y, py + kick_y, zeta, pzeta


@jit_inline
def _evaluate_quadratic(coefficients: Floats, argument: Real) -> tuple[Real, Real]:
    """Return the value and the derivative."""
    slope = coefficients[1] + coefficients[2] * argument
    return coefficients[0] + slope * argument, slope + coefficients[2] * argument


@jit_inline
def compute_faddeeva(x: Real, y: Real) -> tuple[Real, Real]:
    """Return the real and imaginary part of w(x + i·y), for y ≥ 0.

    Weideman's series (SIAM J. Numer. Anal. 31, 1497) has no branch: w = q·(1/√π + 2q·p(Z)), where
    q = 1 / (L − i·z) and Z = 2L·q − 1.
    """
    inverse_norm = 1.0 / fma(x, x, (_SCALE + y) * (_SCALE + y))
    q_real, q_imaginary = (_SCALE + y) * inverse_norm, x * inverse_norm
    z_real, z_imaginary = fma(2.0 * _SCALE, q_real, -1.0), 2.0 * _SCALE * q_imaginary
    # The odd and the even terms are two independent polynomials in Z².
    square_real, square_imaginary = _multiply_add(z_real, z_imaginary, z_real, z_imaginary, 0.0, 0.0)
    odd0, odd1, even0, even1 = reduce_polynomials(_COEFFICIENTS, square_real, square_imaginary)
    odd_real, odd_imaginary = fma(odd1, square_real, odd0), odd1 * square_imaginary
    even_real, even_imaginary = fma(even1, square_real, even0), even1 * square_imaginary
    real, imaginary = _multiply_add(z_real, z_imaginary, odd_real, odd_imaginary, even_real, even_imaginary)
    real, imaginary = _multiply_add(q_real, q_imaginary, 2.0 * real, 2.0 * imaginary, 1.0 / _SQRT_PI, 0.0)
    return _multiply_add(q_real, q_imaginary, real, imaginary, 0.0, 0.0)


@jit_inline
def compute_expm1(x: Real) -> Real:
    """Return exp(x) − 1 for x ≤ 0. Unlike the C library's function, this one uses vector instructions."""
    reduced = select(x < -_EXP_RANGE, -_EXP_RANGE, x) * 0.5**_SQUARING_COUNT
    result = reduced * _EXP_COEFFICIENTS[0]
    for coefficient in _EXP_COEFFICIENTS[1:]:
        result = fma(result, reduced, coefficient * reduced)
    for _ in range(_SQUARING_COUNT):
        result = fma(result, result, result + result)
    return result


@jit_inline
def _compute_field(
    x: Real, y: Real, sigma_x: Real, sigma_y: Real, min_sigma_difference: float
) -> tuple[Real, Real, Real, Real]:
    """Return Ex and Ey, and Gx and Gy: minus the derivatives of the potential by σx² and σy²."""
    difference = abs(sigma_x - sigma_y)
    is_round = difference < min_sigma_difference
    ex, ey, gx, gy = x, y, x, y
    if any_lane(difference >= min_sigma_difference):
        ex, ey, gx, gy = _compute_elliptical_field(x, y, sigma_x, sigma_y)
    if any_lane(is_round):
        round_ex, round_ey, round_gx, round_gy = _compute_round_field(x, y, 0.5 * (sigma_x + sigma_y))
        ex, ey = select(is_round, round_ex, ex), select(is_round, round_ey, ey)
        gx, gy = select(is_round, round_gx, gx), select(is_round, round_gy, gy)
    return ex, ey, gx, gy


@jit_inline
def _compute_round_field(x: Real, y: Real, sigma: Real) -> tuple[Real, Real, Real, Real]:
    squared_radius, inverse_variance = x * x + y * y, 1.0 / (sigma * sigma)
    is_on_axis = squared_radius * inverse_variance < _MIN_SQUARED_RADIUS
    enclosed_charge = -compute_expm1(-0.5 * squared_radius * inverse_variance)
    gaussian = 1.0 - enclosed_charge
    gradient = select(is_on_axis, 0.5 * inverse_variance, enclosed_charge / squared_radius)
    cos_squared = select(is_on_axis, 0.5, x * x / squared_radius)
    gx = 0.5 * (gradient * (1.0 - 2.0 * cos_squared) + cos_squared * gaussian * inverse_variance)
    return gradient * x, gradient * y, gx, 0.5 * gaussian * inverse_variance - gx


@jit_inline
def _compute_elliptical_field(
    x: Real, y: Real, sigma_x: Real, sigma_y: Real
) -> tuple[Real, Real, Real, Real]:
    """The formula of Bassetti and Erskine (CERN-ISR-TH/80-06), in the first quadrant with a wide beam."""
    is_wide, aspect = sigma_x > sigma_y, sigma_x / sigma_y
    inverse_difference = 0.5 / (sigma_x * sigma_x - sigma_y * sigma_y)
    scale = math.sqrt(abs(inverse_difference))
    major, minor = scale * abs(select(is_wide, x, y)), scale * abs(select(is_wide, y, x))
    flatness = select(is_wide, 1.0 / aspect, aspect)
    exponent = x * x * (-0.5 / (sigma_x * sigma_x)) + y * y * (-0.5 / (sigma_y * sigma_y))
    gaussian = 1.0 + compute_expm1(exponent)
    outer_real, outer_imaginary = compute_faddeeva(major, minor)
    inner_real, inner_imaginary = compute_faddeeva(major * flatness, minor * (1.0 / flatness))
    along_major = _SQRT_PI * scale * fma(-gaussian, inner_imaginary, outer_imaginary)
    along_minor = _SQRT_PI * scale * fma(-gaussian, inner_real, outer_real)
    ex, ey = select(is_wide, along_major, along_minor), select(is_wide, along_minor, along_major)
    ex, ey = select(x < 0.0, -ex, ex), select(y < 0.0, -ey, ey)
    virial = x * ex + y * ey - 1.0
    gx = -inverse_difference * (virial + gaussian / aspect)
    return ex, ey, gx, inverse_difference * (virial + gaussian * aspect)


@jit_inline
def _multiply_add(a: Real, b: Real, c: Real, d: Real, real: Real, imaginary: Real) -> tuple[Real, Real]:
    """Return (a + i·b)(c + i·d) + real + i·imaginary."""
    return fma(a, c, fma(-b, d, real)), fma(a, d, fma(b, c, imaginary))
