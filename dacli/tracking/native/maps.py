"""The element maps. Each is written for one particle, and changes a SIMD group of them in place.

A map takes a particle with the fields of `program.FIELDS`, and the parameters that its docstring lists.
It loses a particle by setting `x` to NaN, which every map preserves. A polynomial is in z = x + i·y, and its
coefficients alternate real and imaginary parts, highest order first. `steps.Kick` defines the field
polynomial P and the curvature terms. The maps at a magnet's face follow Forest, Beam Dynamics, chapters 12
and 13. A transverse aperture tests the position a drift `length` ahead, and does not move the particle.
"""

import math

import numpy as np

from dacli.arrays import Floats
from dacli.tracking.native.simd import Mask, Particle, Real, any_lane, fma, jit_inline, select


@jit_inline
def reduce_polynomials(coefficients: Floats, x: Real, y: Real) -> tuple[Real, Real, Real, Real]:
    """Return (a0, a1, b0, b1), where two interleaved real polynomials equal a0 + a1·z and b0 + b1·z at z.

    These are the remainders of a division by (Z − z)(Z − z̄), which takes as many multiply-adds as Horner's
    rule at half the latency (Knuth, TAOCP 4.6.4). The order must be at least 1.
    """
    trace, negative_norm = x + x, fma(-x, x, -y * y)
    a1, b1, a0, b0 = coefficients[0], coefficients[1], coefficients[2], coefficients[3]
    for index in range(4, len(coefficients), 2):
        a1, a0 = fma(trace, a1, a0), fma(negative_norm, a1, coefficients[np.uintp(index)])
        b1, b0 = fma(trace, b1, b0), fma(negative_norm, b1, coefficients[np.uintp(index + 1)])
    return a0, a1, b0, b1


@jit_inline
def _evaluate_polynomial(coefficients: Floats, x: Real, y: Real) -> tuple[Real, Real]:
    """Return the real and the imaginary part of a complex polynomial of order 1 or more."""
    a0, a1, b0, b1 = reduce_polynomials(coefficients, x, y)
    return fma(-y, b1, fma(x, a1, a0)), fma(y, a1, fma(x, b1, b0))


@jit_inline
def _evaluate_nth_polynomial(table: Floats, index: int, x: Real, y: Real) -> tuple[Real, Real]:
    """Evaluate polynomial `index` of the four polynomials of equal order in `table`."""
    size = len(table) // 4
    return _evaluate_polynomial(table[index * size : (index + 1) * size], x, y)


@jit_inline
def _compute_pz(xp: Real, yp: Real) -> Real:
    """Return the longitudinal momentum as a fraction of the total."""
    return math.sqrt(1.0 - xp * xp - yp * yp)


@jit_inline
def rotate_vector(x: Real, y: Real, cos: Real, sin: Real) -> tuple[Real, Real]:
    return cos * x - sin * y, sin * x + cos * y


@jit_inline
def apply_expanded_drift(particle: Particle, length: float, limit: float) -> None:
    xp, yp = particle.xp, particle.yp
    particle.x, particle.y = fma(length, xp, particle.x), fma(length, yp, particle.y)
    particle.path = fma(0.5 * length, fma(xp, xp, yp * yp), particle.path)
    _apply_global_limit(particle, limit)


@jit_inline
def apply_exact_drift(particle: Particle, parameters: Floats) -> None:
    """Parameters: the length, and the limit of |x| and |y| at the end."""
    length = parameters[0]
    path = length / _compute_pz(particle.xp, particle.yp)
    particle.x, particle.y = fma(path, particle.xp, particle.x), fma(path, particle.yp, particle.y)
    particle.path += path - length
    _apply_global_limit(particle, parameters[1])


@jit_inline
def apply_planar_transform(particle: Particle, parameters: Floats) -> None:
    """Map z = x + i·y to u·z + w. Parameters: the real and imaginary parts of u, with |u| = 1, and of w."""
    x, y = rotate_vector(particle.x, particle.y, parameters[0], parameters[1])
    particle.x, particle.y = x + parameters[2], y + parameters[3]
    particle.xp, particle.yp = rotate_vector(particle.xp, particle.yp, parameters[0], parameters[1])


@jit_inline
def apply_y_rotation(particle: Particle, parameters: Floats) -> None:
    """Rotate the frame about the y axis. Parameters: the cosine and sine of the angle."""
    cos, sin = parameters[0], parameters[1]
    pz = _compute_pz(particle.xp, particle.yp)
    particle.xp, new_pz = rotate_vector(particle.xp, pz, cos, sin)
    scaled_x = particle.x / new_pz
    particle.x = scaled_x * pz
    particle.y -= sin * scaled_x * particle.yp
    particle.path -= sin * scaled_x


@jit_inline
def apply_solenoid(particle: Particle, parameters: Floats) -> None:
    """The body of a uniform solenoid. Parameters: the length, ks / 2, and the limit of |x| and |y|."""
    length, strength = parameters[0], parameters[1] * particle.rpp
    path = length / _compute_pz(particle.xp + strength * particle.y, particle.yp - strength * particle.x)
    cos, sin = math.cos(strength * path), math.sin(strength * path)
    x, y = rotate_vector(particle.x, particle.y, cos, -sin)
    xp, yp = rotate_vector(particle.xp, particle.yp, cos, -sin)
    particle.x, particle.xp = cos * x + sin / strength * xp, cos * xp - sin * strength * x
    particle.y, particle.yp = cos * y + sin / strength * yp, cos * yp - sin * strength * y
    particle.path += path - length
    _apply_global_limit(particle, parameters[2])


@jit_inline
def apply_focusing(particle: Particle, parameters: Floats) -> None:
    """An upright quadrupole or a linear dipole edge. Parameters: Δpx / x and Δpy / y."""
    particle.xp = fma(particle.rpp * parameters[0], particle.x, particle.xp)
    particle.yp = fma(particle.rpp * parameters[1], particle.y, particle.yp)


@jit_inline
def apply_dipole(particle: Particle, parameters: Floats) -> None:
    """A pure horizontal dipole. Parameters: Δpx / x, Δpx at x = 0, and the angle of the frame."""
    x, angle = particle.x, parameters[2]
    particle.xp += fma(particle.rpp, fma(parameters[0], x, parameters[1]), angle)
    particle.path = fma(angle, x, particle.path)


@jit_inline
def apply_straight_multipole(particle: Particle, parameters: Floats) -> None:
    """Parameters: the coefficients of P."""
    real, imaginary = _evaluate_polynomial(parameters, particle.x, particle.y)
    particle.xp = fma(-particle.rpp, real, particle.xp)
    particle.yp = fma(particle.rpp, imaginary, particle.yp)


@jit_inline
def apply_curved_multipole(particle: Particle, parameters: Floats) -> None:
    """Parameters: the angle of the frame, k0h, k1h, and the coefficients of P."""
    x, y, angle, k0h, k1h = particle.x, particle.y, parameters[0], parameters[1], parameters[2]
    real, imaginary = _evaluate_polynomial(parameters[3:], x, y)
    real = fma(x, fma(k1h, x, k0h), fma(-0.5 * k1h, y * y, real))
    particle.xp += fma(-particle.rpp, real, angle)
    particle.yp = fma(particle.rpp, fma(k1h * x, y, imaginary), particle.yp)
    particle.path = fma(angle, x, particle.path)


@jit_inline
def apply_wedge(particle: Particle, parameters: Floats) -> None:
    """Rotate the frame inside a dipole field. Parameters: the cosine and sine of the angle, and k0 ≠ 0."""
    cos, sin, curvature = parameters[0], parameters[1], parameters[2] * particle.rpp
    x, xp, yp = particle.x, particle.xp, particle.yp
    pz = _compute_pz(xp, yp)
    free_xp, free_pz = rotate_vector(xp, pz, cos, -sin)
    new_xp = free_xp - curvature * x * sin
    pz_sum = _compute_pz(new_xp, yp) + free_pz
    deflection = curvature * x * sin * (free_xp * (free_xp + new_xp) / pz_sum + free_pz) / (1.0 - yp * yp)
    path = math.asin(deflection) / curvature
    particle.x = x * (cos + sin * (2.0 * cos * xp + sin * (2.0 * pz - curvature * x)) / pz_sum)
    particle.xp = new_xp
    particle.y += yp * path
    particle.path += path


@jit_inline
def apply_dipole_fringe(particle: Particle, parameters: Floats) -> None:
    """Parameters: k0, the gap term 2·k0·fint·hgap, and the soft-edge term k0² / (72·fint·hgap).

    The generating function is ½·Φ(px, py, δ)·y², with Φ = k0·tan(atan(u) − g).
    """
    k0, rpp = parameters[0], particle.rpp
    pz = _compute_pz(particle.xp, particle.yp)
    slope_x, slope_y = particle.xp / pz, particle.yp / pz
    gap = parameters[1] * rpp / pz
    y_norm = 1.0 + slope_y * slope_y
    u = slope_x / y_norm
    u_weight = 1.0 / (1.0 + u * u)
    g = gap * u_weight * (1.0 + slope_x * slope_x * (1.0 + y_norm))
    opposite, adjacent = rotate_vector(u, 1.0, math.cos(g), math.sin(g))
    tangent = opposite / adjacent

    # The derivatives of Φ by each slope and by ln(pz), over pz.
    scale = k0 * (1.0 + tangent * tangent) * rpp / pz
    by_u = (1.0 + 2.0 * u * g) / y_norm
    by_slope_x = scale * u_weight * (by_u - 2.0 * gap * slope_x * (1.0 + y_norm))
    by_slope_y = scale * u_weight * -2.0 * slope_y * (by_u * u + gap * slope_x * slope_x)
    by_pz = by_slope_x * slope_x + by_slope_y * slope_y - scale * g

    y = 2.0 * particle.y / (1.0 + math.sqrt(1.0 - 2.0 * (by_slope_y + by_pz * slope_y) * particle.y))
    soft_edge = parameters[2] * rpp * rpp * y * y
    particle.x += 0.5 * (by_slope_x + by_pz * slope_x) * y * y
    particle.y = y
    particle.yp -= (4.0 * soft_edge + k0 * rpp * tangent) * y
    particle.path += (0.5 * by_pz / pz + soft_edge) * y * y


@jit_inline
def apply_multipole_fringe(particle: Particle, parameters: Floats) -> None:
    """The hard-edge fringe. Parameters: polynomials G, H, G′ and H′.

    The position moves by −f / (1 + δ), where fx + i·fy = (Re G − i·Im H)·z.
    """
    x, y, rpp = particle.x, particle.y, particle.rpp
    g, _ = _evaluate_nth_polynomial(parameters, 0, x, y)
    _, h = _evaluate_nth_polynomial(parameters, 1, x, y)
    g_by_x, negative_g_by_y = _evaluate_nth_polynomial(parameters, 2, x, y)
    h_by_y, h_by_x = _evaluate_nth_polynomial(parameters, 3, x, y)
    fx, fy = rpp * (g * x + h * y), rpp * (g * y - h * x)

    # The momenta transform with the inverse transpose of the position's Jacobian.
    xx = 1.0 - rpp * (g_by_x * x + h_by_x * y + g)
    xy = -rpp * (h_by_y * y - negative_g_by_y * x + h)
    yx = -rpp * (g_by_x * y - h_by_x * x - h)
    yy = 1.0 - rpp * (g - negative_g_by_y * y - h_by_y * x)
    determinant = xx * yy - xy * yx
    xp = (yy * particle.xp - yx * particle.yp) / determinant
    yp = (xx * particle.yp - xy * particle.xp) / determinant
    particle.x, particle.xp, particle.y, particle.yp = x - fx, xp, y - fy, yp
    particle.path -= xp * fx + yp * fy


@jit_inline
def apply_quadrupole_fringe(particle: Particle, parameters: Floats) -> None:
    """The soft edge of an upright quadrupole. Parameters: k1 times each of its two signed integrals."""
    a, b = parameters[0] * particle.rpp, parameters[1] * particle.rpp
    x, xp, y, yp, growth = particle.x, particle.xp, particle.y, particle.yp, math.exp(a)
    particle.x, particle.xp = growth * x + b * xp, xp / growth
    particle.y, particle.yp = y / growth - b * yp, yp * growth
    momentum_term = xp * xp / growth * (1.0 + 0.5 * a) - yp * yp * growth * (1.0 - 0.5 * a)
    particle.path += a * (x * xp - y * yp) + b * momentum_term


@jit_inline
def apply_time_of_flight(particle: Particle, parameters: Floats) -> None:
    """Bring `zeta` up to date. Parameters: β0, the reference length since the last update, and an offset."""
    beta0, length = parameters[0], parameters[1]
    inverse_velocity = (1.0 + beta0 * beta0 * particle.pzeta) * particle.rpp
    particle.zeta += parameters[2] + length * (1.0 - inverse_velocity) - inverse_velocity * particle.path
    particle.path = 0.0


@jit_inline
def set_momenta(particle: Particle, px: Real, py: Real, pzeta: Real, beta0: float) -> None:
    ptau = beta0 * pzeta
    rpp = 1.0 / math.sqrt(ptau * ptau + 2.0 * pzeta + 1.0)
    particle.xp, particle.yp, particle.pzeta, particle.rpp = px * rpp, py * rpp, pzeta, rpp


@jit_inline
def apply_rf_kick(particle: Particle, parameters: Floats) -> None:
    """A cavity, crab cavity or RF multipole. Parameters: β0, the wavenumber k, and k·A, k·B, A′ and B′.

    The kick derives from the potential Re(A·cos kζ + B·sin kζ), with polynomials A and B.
    """
    wavenumber, polynomials, x, y = parameters[1], parameters[2:], particle.x, particle.y
    cos, sin = math.cos(wavenumber * particle.zeta), math.sin(wavenumber * particle.zeta)
    a, _ = _evaluate_nth_polynomial(polynomials, 0, x, y)
    b, _ = _evaluate_nth_polynomial(polynomials, 1, x, y)
    a_real, a_imaginary = _evaluate_nth_polynomial(polynomials, 2, x, y)
    b_real, b_imaginary = _evaluate_nth_polynomial(polynomials, 3, x, y)
    px = particle.xp / particle.rpp - (cos * a_real + sin * b_real)
    py = particle.yp / particle.rpp + (cos * a_imaginary + sin * b_imaginary)
    set_momenta(particle, px, py, particle.pzeta + (sin * a - cos * b), parameters[0])


@jit_inline
def _apply_global_limit(particle: Particle, limit: float) -> None:
    x, y = particle.x, particle.y
    # The inscribed circle is the cheaper test, and a multipole needs the same radius.
    if any_lane(fma(x, x, y * y) > limit * limit):
        particle.x = select((abs(x) > limit) | (abs(y) > limit), math.nan, x)


@jit_inline
def apply_rectangle(particle: Particle, length: float, parameters: Floats) -> None:
    """Parameters: min_x, max_x, min_y, max_y."""
    x, y = _project_position(particle, length)
    _mark_lost(particle, _is_outside_rectangle(x, y, parameters))


@jit_inline
def apply_ellipse(particle: Particle, length: float, parameters: Floats) -> None:
    """Parameters: a², b², a²·b²."""
    x, y = _project_position(particle, length)
    _mark_lost(particle, _is_outside_ellipse(x, y, parameters))


@jit_inline
def apply_rounded_corners(particle: Particle, length: float, parameters: Floats) -> None:
    """The corners of a racetrack. Parameters: those of their ellipse, then the bounds of their centres."""
    x, y = _project_position(particle, length)
    min_x, max_x, min_y, max_y = parameters[3], parameters[4], parameters[5], parameters[6]
    excess_x = select(x > max_x, x - max_x, select(x < min_x, min_x - x, 0.0))
    excess_y = select(y > max_y, y - max_y, select(y < min_y, min_y - y, 0.0))
    _mark_lost(particle, _is_outside_ellipse(excess_x, excess_y, parameters))


@jit_inline
def apply_polygon(particle: Particle, length: float, parameters: Floats) -> None:
    """Parameters: for each edge that is not horizontal, x and y of its start, y of its end, and dx/dy."""
    x, y = _project_position(particle, length)
    is_outside = x < math.inf  # False for a particle that is already lost.
    for edge in range(0, len(parameters), 4):
        start_x, start_y = parameters[edge], parameters[edge + 1]
        is_in_span = (y < start_y) ^ (y < parameters[edge + 2])
        is_outside = is_outside ^ (is_in_span & (x < start_x + parameters[edge + 3] * (y - start_y)))
    _mark_lost(particle, is_outside)


@jit_inline
def apply_longitudinal_limit(particle: Particle, parameters: Floats) -> None:
    """Parameters: min_zeta, max_zeta, min_pzeta, max_pzeta."""
    _mark_lost(particle, _is_outside_rectangle(particle.zeta, particle.pzeta, parameters))


@jit_inline
def _project_position(particle: Particle, length: float) -> tuple[Real, Real]:
    return fma(length, particle.xp, particle.x), fma(length, particle.yp, particle.y)


@jit_inline
def _is_outside_rectangle(x: Real, y: Real, parameters: Floats) -> Mask:
    return (x < parameters[0]) | (x > parameters[1]) | (y < parameters[2]) | (y > parameters[3])


@jit_inline
def _is_outside_ellipse(x: Real, y: Real, parameters: Floats) -> Mask:
    return fma(x * x, parameters[1], y * y * parameters[0]) > parameters[2]


@jit_inline
def _mark_lost(particle: Particle, is_lost: Mask) -> None:
    if any_lane(is_lost):
        particle.x = select(is_lost, math.nan, particle.x)
