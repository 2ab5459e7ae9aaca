"""Tunes against synthetic motion with known frequencies."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm

from dacli.tracking.frequency_map import (
    NormalForm,
    choose_window,
    compute_tune_columns,
    estimate_frequencies,
    measure_batch,
)
from dacli.tracking.state import ParticleGrid, TrackingState

TUNES, SYNCHROTRON_TUNE, CHROMATICITY = np.array([0.31, 0.78]), 0.01, 15.0


def make_normal_form():
    """Return strongly coupled optics, with dispersion and an orbit."""
    generator = np.random.default_rng(0)
    matrix = generator.normal(0, 0.2, (6, 6))
    w_matrix = expm(np.kron(np.eye(3), [[0, 1], [-1, 0]]) @ (matrix + matrix.T))
    w_matrix[5] = np.eye(6)[5]
    return NormalForm(
        generator.normal(size=6), w_matrix, TUNES + 20, np.full(2, CHROMATICITY), SYNCHROTRON_TUNE
    )


def make_coordinates(form, tunes, delta=0.0):
    """Return the (turns, 6) motion with the (turns, 2) `tunes`, and a momentum oscillation of `delta`."""
    momentum = delta * np.cos(2 * np.pi * SYNCHROTRON_TUNE * np.arange(len(tunes)))
    qx, qy = 2 * np.pi * np.cumsum(tunes + CHROMATICITY * momentum[:, None], axis=0).T
    normalised = np.column_stack([np.cos(qx), -np.sin(qx), np.cos(qy), -np.sin(qy), 0 * qx, momentum])
    return form.orbit + normalised @ form.w_matrix.T


def test_frequencies_are_exact_beside_a_weaker_line_and_a_larger_offset():
    expected, turns = np.random.default_rng(1).uniform(0.1, 0.9, 50), np.arange(1000)
    phases = 2j * np.pi * expected[:, None] * turns
    signals = 5 + np.exp(phases) + 0.5 * np.exp(phases + 0.3j * turns)
    is_allowed = abs(np.fft.fftfreq(len(turns))) >= 0.02
    np.testing.assert_allclose(estimate_frequencies(signals, is_allowed), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("vertical_tune", "horizontal_lines", "expected"),
    [
        (0.77, {2 * 0.77: 1, -2 * 0.77: 0.5, 0.305: 0.3}, 0.305),
        (0.77, {0.77: 1, 0.305: 0.3}, 0.305),
        (0.64, {2 * 0.64: 1, 0.29: 0.3}, 0.28),
        (0.77, {0.28: 1, 0.31: 0.3}, 0.28),
    ],
    ids=["sextupole", "coupling", "resonance", "sideband"],
)
def test_only_a_driven_line_is_replaced_by_a_weaker_one(vertical_tune, horizontal_lines, expected):
    phases = 2j * np.pi * np.arange(500)
    x = sum(height * np.exp(frequency * phases) for frequency, height in horizontal_lines.items())
    y = 10 * np.exp(vertical_tune * phases)
    coordinates = np.column_stack([x.real, -x.imag, y.real, -y.imag, np.zeros((500, 2))])
    tunes = NormalForm(np.zeros(6), np.eye(6), TUNES, np.zeros(2), 0).measure_tunes(coordinates[:, None])
    np.testing.assert_allclose(tunes[0], [expected, vertical_tune], rtol=0, atol=1e-4)


@pytest.mark.parametrize("delta", [0, 1.3e-3])
def test_coupled_tunes_are_found_even_below_higher_synchrotron_sidebands(delta):
    form, window = make_normal_form(), choose_window(100, SYNCHROTRON_TUNE)
    coordinates = make_coordinates(form, np.tile(TUNES, (window, 1)), delta)
    np.testing.assert_allclose(form.measure_tunes(coordinates[:, None])[0], TUNES, rtol=0, atol=1e-9)


def test_the_default_window_follows_until_and_the_synchrotron_period():
    assert [choose_window(until, 0) for until in (10, 1000, 10**6)] == [250, 500, 1000]
    assert [choose_window(10**6, tune) for tune in (0.02, 0.002, 1e-9)] == [1000, 4000, 20_000]


def test_diffusion_is_the_tune_step_of_the_excited_planes_and_nan_after_a_loss(monkeypatch):
    monkeypatch.setattr("dacli.tracking.frequency_map._MAX_RECORDED_TURNS", 5 * 400)
    form = make_normal_form()
    motion = make_coordinates(form, TUNES + np.repeat([[0, 0], [3e-4, 4e-4]], 200, axis=0))
    coordinates = np.repeat(motion[:, None], 12, axis=1)
    coordinates[-1, 2::3] = np.nan
    particles = np.arange(12)
    machine = SimpleNamespace(normal_form=form, record_turns=lambda indices, _: coordinates[:, indices])
    batch = measure_batch(particles, 1000, 200, machine, particles)
    grid = ParticleGrid(pd.DataFrame({"seed": [1]}), np.array([0.0, 45, 90, 180]), np.arange(3.0))
    state = TrackingState(grid)
    state.apply_event(batch)
    columns = np.stack(list(compute_tune_columns(state, particles).values()), axis=1).reshape(4, 3, 3)
    assert np.isnan(columns[:, [0, 2]]).all()
    horizontal, vertical = [0.31, np.nan, np.log10(3e-4)], [np.nan, 0.78, np.log10(4e-4)]
    expected = [horizontal, [*TUNES, np.log10(5e-4)], vertical, horizontal]
    np.testing.assert_allclose(columns[:, 1], expected, atol=1e-6)
    assert batch.particle_turns == 12 * 400 - 4
