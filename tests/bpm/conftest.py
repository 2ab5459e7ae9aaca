from itertools import accumulate

import numpy as np
import pytest

from dacli.bpm.diagnosis import diagnose_planes
from dacli.bpm.kick import Kick
from dacli.bpm.optics import Optics


@pytest.fixture(scope="session")
def make_readings():
    """Return a generator of healthy readings that shares no code with the simulator."""

    def generate_readings(
        monitors=60, turns=400, tune=0.31, amplitude=1.0, noise=0.05, decay=np.inf, start=0, seed=0
    ):
        rng = np.random.default_rng(seed)
        phases = np.cumsum(rng.uniform(0.4, 1.2, monitors))[:, None]
        amplitudes = amplitude * np.exp(rng.normal(0, 0.3, (monitors, 1)))
        time = np.arange(turns) - start
        motion = (time >= 0) * np.exp(-time.clip(0) / decay) * np.cos(2 * np.pi * tune * time + phases)
        sigmas = noise * np.exp(rng.normal(0, 0.2, (monitors, 1)))
        return (
            amplitudes * motion + rng.normal(0, 0.3, (monitors, 1)) + sigmas * rng.normal(size=motion.shape)
        )

    return generate_readings


@pytest.fixture(scope="session")
def ring():
    """Return a thin-lens ring with gradient errors and skew quadrupoles, and its ideal model."""
    return Ring()


class Ring:
    """Tracked with transfer matrices, so beta beating and coupling are exact."""

    def __init__(self, cell_count=40, turns=256):
        strengths = np.tile([0.31, -0.285], cell_count)
        errors, skews = np.random.default_rng(0).normal(0, [[0.004], [0.0005]], (2, 2 * cell_count))
        self.names = [f"M{row}" for row in range(2 * cell_count)]
        state, positions = np.array([1.0, 0, 0.8, 0]), []
        matrices = np.array(
            [
                self._build_transfer_matrix(strength, skew)
                for strength, skew in zip(strengths * (1 + errors), skews, strict=True)
            ]
        )
        for _ in range(turns + 2):
            for matrix in matrices:
                positions.append(state[::2])
                state = matrix @ state
        self.beam = np.reshape(positions, (turns + 2, -1, 2)).T
        waves = [
            self._compute_periodic_wave(
                [self._build_transfer_matrix(strength, 0)[start:, start:][:2, :2] for strength in strengths]
            )
            for start in (0, 2)
        ]
        self.optics = Optics(
            self.names,
            4.0 * np.arange(2 * cell_count),
            {plane: np.unwrap(np.angle(wave)) / (2 * np.pi) for plane, wave in zip("XY", waves, strict=True)},
            {plane: np.abs(wave) ** 2 for plane, wave in zip("XY", waves, strict=True)},
        )

    @staticmethod
    def _build_transfer_matrix(strength, skew):
        lens = np.array([[1, 0, 0, 0], [-strength, 1, skew, 0], [0, 0, 1, 0], [skew, 0, strength, 1]])
        return np.kron(np.eye(2), [[1, 4], [0, 1]]) @ lens

    @staticmethod
    def _compute_periodic_wave(matrices):
        vector = np.linalg.eig(matrices[1] @ matrices[0]).eigenvectors[:, 0]
        vector = vector if (vector[0].conjugate() * vector[1]).imag > 0 else vector.conj()
        return np.array([state[0] for state in accumulate(matrices[:-1], lambda v, m: m @ v, initial=vector)])

    def make_readings(self, seed=0, noise=0.005, gain_sigma=0.02, roll_sigma=0.01):
        """Return readings of shape (planes, monitors, turns), with typical gain and roll scatter."""
        rng, beam = np.random.default_rng(seed), self.beam[..., 1:-1]
        rotated = (beam[0] + 1j * beam[1]) * np.exp(-1j * rng.normal(0, roll_sigma, (len(self.names), 1)))
        readings = np.array([rotated.real, rotated.imag]) * rng.normal(1, gain_sigma, (*beam.shape[:2], 1))
        return readings + rng.normal(0, 0.2, (*beam.shape[:2], 1)) + rng.normal(0, noise, beam.shape)

    def diagnose_readings(self, readings, optics=True, file=""):
        kicks = [
            Kick(self.names, values, plane, file=file) for values, plane in zip(readings, "XY", strict=True)
        ]
        return diagnose_planes(kicks, self.optics if optics is True else optics)

    def get_flags(self, readings, optics=True):
        diagnoses = self.diagnose_readings(readings, optics)
        return {
            f"{d.kick.plane}{row}": reason
            for d in diagnoses
            for row, reason in enumerate(d.reasons)
            if reason
        }
