import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from dacli.simulate.ring import (
    LOSS_RADIUS,
    compute_cell_phases,
    count_survived_turns,
    draw_multipoles,
    track_particles,
    track_study,
)
from dacli.simulate.settings import RingSettings, TrackingSettings

RING = RingSettings()
MULTIPOLES = draw_multipoles(RING, np.random.default_rng(0))
SMALL_SCAN = {"turns": 300, "angles": 3, "amplitudes": {"first": 8, "last": 20, "step": 0.5}}


def track_turns(start, turns, multipoles=MULTIPOLES, ring=RING):
    particles = np.array(start, float).reshape(4, -1).copy()
    track_particles(particles, multipoles, compute_cell_phases(ring, np.arange(turns)))
    return particles


@given(st.lists(st.floats(-6, 6), min_size=4, max_size=4))
def test_a_turn_is_symplectic(point):
    steps = 1e-5 * np.eye(4)
    point = np.array(point)[:, None]
    jacobian = (track_turns(point + steps, 1) - track_turns(point - steps, 1)) / 2e-5
    form = np.kron(np.eye(2), [[0, 1], [-1, 0]])
    np.testing.assert_allclose(jacobian.T @ form @ jacobian, form, atol=1e-7)


def test_a_linear_ring_advances_the_phase_by_its_rippling_tunes():
    turns = 100
    x, px, y, py = track_turns([3, 0, 2, 0], turns, 0 * MULTIPOLES)[:, 0]
    ripple = RING.ripple * np.sin(2 * np.pi * np.arange(turns) / RING.ripple_period).sum()
    expected = [3, 2] * np.exp(-2j * np.pi * (turns * np.array(RING.tunes) + ripple))
    np.testing.assert_allclose([x + 1j * px, y + 1j * py], expected, atol=1e-10)


def test_one_sextupole_is_the_henon_map():
    ring = RingSettings(
        cells=1, tunes=(0.168, 0.201), systematic=(10, 0, 0, 0), errors=(0, 0, 0, 0), ripple=0
    )
    x, px, y, py = start = 0.1, 0.0, 0.2, 0.0
    for _ in range(50):
        horizontal, vertical = [x + 1j * px, y + 1j * py] * np.exp(-2j * np.pi * np.array(ring.tunes))
        x, y = horizontal.real, vertical.real
        px, py = horizontal.imag + x**2 - y**2, vertical.imag - 2 * x * y
    multipoles = draw_multipoles(ring, np.random.default_rng(0))
    np.testing.assert_allclose(track_turns(start, 50, multipoles, ring)[:, 0], [x, px, y, py], atol=1e-12)


def test_dropping_lost_particles_changes_no_loss_turn():
    start = np.outer([1, 0, 1, 0], np.linspace(6, 14, 60))
    survived = count_survived_turns(start, MULTIPOLES, RING, 3000)
    unchunked = track_particles(start.copy(), MULTIPOLES, compute_cell_phases(RING, np.arange(3000)))
    np.testing.assert_array_equal(survived, unchunked)
    assert survived.max() == 3000
    assert len(set(survived)) > 15


def test_a_particle_is_lost_in_the_turn_after_its_last():
    start = np.array([[14.0], [0], [14], [0]])
    (survived,) = count_survived_turns(start, MULTIPOLES, RING, 1000)
    assert np.hypot(*track_turns(start, survived)[::2, 0]) < LOSS_RADIUS
    assert np.isnan(track_turns(start, survived + 1)[0, 0])


def test_a_seed_is_the_same_for_any_jobs_and_number_of_seeds():
    three_seeds = track_study(TrackingSettings(seeds=3, **SMALL_SCAN), jobs=2).turns
    np.testing.assert_array_equal(three_seeds[:2], track_study(TrackingSettings(seeds=2, **SMALL_SCAN)).turns)
    assert (three_seeds[0] != three_seeds[1]).any()
    assert (
        three_seeds[0] != track_study(TrackingSettings(seeds=1, **SMALL_SCAN), random_state=1).turns[0]
    ).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 10**9}, "10,000,000 particles"),
        ({"turns": 10**8}, "particles × turns × cells"),
        ({"amplitudes": {"first": 9, "last": 8}}, "`step`"),
    ],
)
def test_oversized_or_empty_scans_are_rejected(options, message):
    with pytest.raises(ValidationError, match=message):
        TrackingSettings(**options)
