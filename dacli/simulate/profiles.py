"""Longitudinal profiles of a bunch that switches between four regimes."""

import numpy as np

from dacli.arrays import Floats, Ints

REGIMES = ("matched", "lengthened", "split", "tilted")
_SYNCHROTRON_PERIOD_FRAMES = 23.0


def bunch_profiles(frames: int, bins: int, noise: float, rng: np.random.Generator) -> tuple[Floats, Ints]:
    """Return line densities (frames, bins), and each frame's index into `REGIMES`.

    Each regime occurs twice. All have small dipole and quadrupole oscillations, and charge jitter.
    `noise` is the rms noise of a bin, in units of the matched bunch's peak.
    """
    order = rng.permutation(len(REGIMES))
    segments = np.concatenate([order, order[[1, 0, 3, 2]]])
    ends = np.cumsum(rng.uniform(0.6, 1.4, len(segments)))
    regimes = segments[np.searchsorted(ends, (np.arange(frames) + 0.5) / frames * ends[-1])]
    phase = 2 * np.pi * (np.arange(frames)[:, None] / _SYNCHROTRON_PERIOD_FRAMES + rng.random())
    time = (np.linspace(-1, 1, bins) - 0.02 * np.sin(phase)) / (1 + 0.04 * np.cos(2 * phase))

    def make_bunch(centre: float, length: float) -> Floats:
        """Return a Gaussian with the charge of the matched bunch, whose peak is 1."""
        return np.asarray(0.16 / length * np.exp(-0.5 * ((time - centre) / length) ** 2))

    shapes = [
        make_bunch(0.0, 0.16),
        make_bunch(0.0, 0.3),
        (make_bunch(-0.27, 0.12) + make_bunch(0.27, 0.12)) / 2,
        0.6 * make_bunch(-0.22, 0.11) + 0.4 * make_bunch(0.05, 0.22),
    ]
    density = np.choose(regimes[:, None], shapes) * rng.normal(1, 0.02, (frames, 1))
    pedestal = 4 * noise
    return np.maximum(density + rng.normal(pedestal, noise, density.shape), 0), regimes
