"""Beam images: on two screens around a short nonlinear line, and during a quadrupole scan."""

import numpy as np
from numpy.typing import NDArray

from dacli.arrays import Floats

_ROTATION, _SEXTUPOLE = 0.6, 0.7
_PEDESTAL, _READ_NOISE = 40, 4


def simulate_image_pairs(
    shot_count: int, pixels: int, noise: float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return upstream and downstream images, each (shots, pixels, pixels), in units of the upstream peak.

    Each shot is a Gaussian beam of random position and sizes. The line rotates it like a solenoid, bends it
    like a sextupole, and enlarges it in proportion to its density, like space charge.
    """
    centre_x, centre_y = rng.uniform(-0.25, 0.25, (2, shot_count, 1, 1))
    size_x, size_y = rng.uniform(0.16, 0.32, (2, shot_count, 1, 1))

    def render_beam(x: Floats, y: Floats, growth: Floats) -> Floats:
        radius_squared = ((x - centre_x) / size_x) ** 2 + ((y - centre_y) / size_y) ** 2
        density = np.exp(-0.5 * radius_squared / growth**2) / growth**2
        return np.asarray(np.maximum(density + rng.normal(0, noise, density.shape), 0))

    x, y = np.meshgrid(*[np.linspace(-1, 1, pixels)] * 2)
    rotated_x = np.cos(_ROTATION) * x + np.sin(_ROTATION) * y
    bent_y = np.cos(_ROTATION) * y - np.sin(_ROTATION) * x - _SEXTUPOLE * rotated_x**2
    return render_beam(x, y, np.ones(1)), render_beam(rotated_x, bent_y, 1 + 0.012 / (size_x * size_y))


def quadrupole_scan(
    strengths: Floats,
    shape: tuple[int, int],
    rng: np.random.Generator,
    peak: float = 2000,
    waist: float = 0.04,
    jitter: float = 0.01,
    gain: Floats | float = 1,
    shift: Floats | float = 0,
) -> NDArray[np.uint16]:
    """Return (shots, height, width): 12-bit frames of a Gaussian beam, with shot noise and a pedestal.

    Parameters
    ----------
    strengths : (shots,), from −1 to 1. That range takes the beam through a waist in each plane
    shape : the height and width of a frame, in pixels
    rng : the source of the jitter and noise
    peak : the height of the brightest spot, in counts
    waist, jitter, shift : the minimum rms size, rms centroid jitter and x offset, as fractions of the frame
    gain : a factor on the charge. It and `shift` may have one value per shot
    """
    count = len(strengths)
    sizes = np.hypot(waist, 0.07 * (strengths - np.array([[-0.3], [0.4]]))) * rng.normal(1, 0.02, (2, count))
    centres = rng.normal(0.5, jitter, (2, count))
    centres[1] += shift
    profile_y, profile_x = (
        np.exp(-0.5 * (((np.arange(length) + 0.5) / length - centre[:, None]) / size[:, None]) ** 2)
        for length, centre, size in zip(shape, centres, sizes, strict=True)
    )
    heights = gain * rng.normal(1, 0.05, count) * peak * waist * np.hypot(waist, 0.049) / sizes.prod(axis=0)
    frames: Floats = ((heights[:, None] * profile_y)[:, :, None] * profile_x[:, None]).astype(np.float32)
    frames += np.sqrt(frames + _READ_NOISE**2) * rng.standard_normal(frames.shape, np.float32) + _PEDESTAL
    return frames.round().clip(0, 4095).astype(np.uint16)
