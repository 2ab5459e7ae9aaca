"""Orbit archives of real light-source optics, with a few moving magnets and injected faults."""

from functools import cache
from importlib.resources import files

import numpy as np
from scipy.signal import lfilter

LATTICES = {"australian_synchrotron.m": 98, "soleil.m": 122, "thomx.m": 12}
"""Accelerator Toolbox's lattice files, and the number of monitors to place in each."""
FAULTS = ("step", "drift", "wander")
_FAULT_SIZE = 10


@cache
def load_optics(name):
    """Return β, phase and dispersion at each element, of shape (elements, 2), and the tunes."""
    import at

    ring = at.load_lattice(files("machine_data") / name).disable_6d(copy=True)
    _, _, optics = ring.get_optics(refpts=range(len(ring) + 1))
    return optics.beta, optics.mu, optics.dispersion[:, ::2], optics.mu[-1] / (2 * np.pi), optics.s_pos


def draw_slow_signals(rng, count, sample_count, correlation_samples):
    """Return Ornstein-Uhlenbeck processes of unit variance."""
    decay = np.exp(-1 / correlation_samples)
    start = rng.normal(size=(count, 1)) * decay
    return lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=(count, sample_count)), zi=start)[0]


def simulate_orbit(rng, name, sample_count):
    """Return the closed orbit at the monitors, in units of their typical noise."""
    beta, phase, dispersion, tunes, position = load_optics(name)
    plane, time = rng.integers(2), np.arange(sample_count)
    monitors = position.searchsorted(position[-1] * (np.arange(LATTICES[name]) + 0.5) / LATTICES[name])

    def draw_responses(count):
        sources = rng.integers(len(beta), size=count)
        advances = np.abs(phase[monitors, plane, None] - phase[sources, plane])
        responses = np.sqrt(beta[monitors, plane, None]) * np.cos(advances - np.pi * tunes[plane])
        return responses / np.sqrt(np.mean(responses**2) * count)

    count = rng.integers(3, 13)
    orbit = rng.uniform(3, 15) * draw_responses(count) @ draw_slow_signals(rng, count, sample_count, 200)
    orbit += rng.uniform(0.5, 3) * draw_responses(count) @ draw_slow_signals(rng, count, sample_count, 1)
    orbit += (
        rng.uniform(0, 20) * draw_responses(1) * np.sin(2 * np.pi * (time / sample_count / 2 + rng.random()))
    )
    energy = rng.uniform(0, 5) * draw_slow_signals(rng, 1, sample_count, 500)
    orbit += dispersion[monitors, plane, None] / dispersion[monitors, 0].std() * energy
    orbit += rng.uniform(0, 30) * draw_responses(1) * np.exp(-(time % rng.integers(40, 150)) / 2)  # Top-up.
    for _ in range(rng.integers(4)):  # The gap of an insertion device changes.
        ramp = np.clip((time - rng.integers(sample_count)) / rng.integers(1, 20), 0, 1)
        orbit += rng.uniform(5, 40) * draw_responses(1) * ramp
    return orbit


def simulate_archive(name, random_state):
    """Return the readings (monitors, samples), and the injected fault of each monitor."""
    rng = np.random.default_rng([random_state, LATTICES[name]])
    sample_count = int(rng.choice([500, 1500, 3000]))
    orbit, time = simulate_orbit(rng, name, sample_count), np.linspace(0, 1, sample_count)
    noise = rng.lognormal(0, 0.35, (len(orbit), 1))
    readings = orbit + noise * rng.normal(size=orbit.shape) + rng.normal(0, 300, noise.shape)
    truth, shared_start = ["healthy"] * len(orbit), rng.uniform(0.2, 0.8)
    for row in rng.permutation(len(orbit))[: rng.integers(1, min(len(orbit) // 6, 5) + 1)]:
        truth[row], start = rng.choice(FAULTS), rng.choice([shared_start, rng.uniform(0.2, 0.8)])
        walk = draw_slow_signals(rng, 1, sample_count, sample_count / 5)[0]
        walk = lfilter([0.05], [1, -0.95], walk - walk[0])
        shapes = {
            "step": time > start,
            "drift": np.clip((time - start + 0.2) / (1.2 - start), 0, 1),
            "wander": walk / np.abs(walk - walk.mean()).max(),
        }
        readings[row] += rng.choice([-1, 1]) * _FAULT_SIZE * noise[row] * shapes[truth[row]]
    resolution = rng.choice([0.01, 1])
    return (readings / resolution).round() * resolution, truth
