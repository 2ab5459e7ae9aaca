import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.aperture.curves import (
    average_over_angles,
    compute_angle_weights,
    compute_survival_curve,
)
from dacli.aperture.scan import Scan

AVERAGES = st.sampled_from(["mean", "phase-space", "minimum"])
TURNS = np.arange(1, 51)


@st.composite
def generate_scans(draw):
    """Draw angles, amplitudes and turns on a full grid, with islands, tracked for 50 turns."""
    generator = np.random.default_rng(draw(st.integers(0, 10**6)))
    angles = np.sort(generator.choice(91, draw(st.integers(1, 7)), replace=False)).astype(float)
    angle, amplitude = np.meshgrid(angles, 2 + 0.25 * np.arange(draw(st.integers(2, 15))), indexing="ij")
    turns = np.minimum(generator.integers(0, 200, angle.shape), 50)
    turns[0, 0] = 50
    return angle, amplitude, turns


def make_scan(angle, amplitude, turns):
    return Scan.from_particles(angle, amplitude, turns, np.less(turns, 50))


def compute_da(angle, amplitude, turns, average="mean"):
    return compute_survival_curve(make_scan(angle, amplitude, turns), "1", average).get_da(TURNS)


def compute_reference_da(angle, amplitude, turns, average, turn):
    radii = []
    for amplitudes, survival_times in zip(amplitude, turns, strict=True):
        lost = [index for index, value in enumerate(survival_times) if value < turn]
        radii.append([0, *amplitudes][lost[0] if lost else -1])
    nearest = np.abs(np.arange(0.25, 90, 0.5)[:, None] - angle[:, 0]).argmin(axis=1)
    weights, radii = np.bincount(nearest) / 180, np.array(radii)
    volume = np.pi / 2 * np.sum(weights * radii**4 * np.sin(np.radians(2 * angle[:, 0])))
    return {"mean": weights @ radii, "phase-space": volume**0.25, "minimum": radii.min()}[average]


@given(generate_scans(), AVERAGES)
def test_the_curve_follows_the_definition_and_never_rises(scan, average):
    values = compute_da(*scan, average)
    np.testing.assert_allclose(
        values, [compute_reference_da(*scan, average, turn) for turn in TURNS], atol=1e-9
    )
    assert (np.diff(values) <= 0).all()


@given(generate_scans(), AVERAGES)
def test_row_order_and_repeated_particles_change_nothing(scan, average):
    rows = np.random.default_rng(0).permutation(scan[0].size + 3) % scan[0].size
    np.testing.assert_array_equal(
        compute_da(*(array.ravel()[rows] for array in scan), average), compute_da(*scan, average)
    )


@given(generate_scans(), AVERAGES)
def test_islands_change_nothing(scan, average):
    angle, amplitude, turns = scan
    without_islands = np.minimum.accumulate(turns, axis=1)
    np.testing.assert_array_equal(
        compute_da(angle, amplitude, without_islands, average), compute_da(*scan, average)
    )


def test_a_circle_has_its_radius_under_every_average():
    angle, amplitude = np.meshgrid(np.linspace(0, 90, 181), [4.0, 5.0, 6.0])
    for average in ("mean", "phase-space", "minimum"):
        assert compute_da(angle, amplitude, np.where(amplitude < 6, 50, 0), average) == pytest.approx(
            5, rel=1e-4
        )


def test_a_full_circle_of_angles_is_weighted_evenly():
    np.testing.assert_allclose(compute_angle_weights(np.arange(0.0, 360, 15)), 1 / 24)


@given(generate_scans(), AVERAGES, st.integers(1, 50))
def test_the_curve_is_the_average_of_the_borders(scan, average, turn):
    particles = make_scan(*scan)
    lower, upper = particles.bounds(turn)
    np.testing.assert_array_equal(lower, upper)
    assert average_over_angles(particles.angle, upper, average) == pytest.approx(
        compute_da(*scan, average)[turn - 1]
    )


@given(generate_scans(), AVERAGES, st.integers(0, 10**6))
def test_stopping_any_particles_leaves_the_truth_between_the_bounds(scan, average, random_state):
    angle, amplitude, turns = scan
    stop = np.random.default_rng(random_state).choice([0, 20, 50], turns.shape)
    stopped = Scan.from_particles(angle, amplitude, np.minimum(turns, stop), turns < stop)
    lower = compute_survival_curve(stopped, "1", average, 50, stopped.exists).get_da(TURNS)
    upper = compute_survival_curve(stopped, "1", average, 50).get_da(TURNS)
    assert (lower - 1e-9 <= compute_da(*scan, average)).all()
    assert (compute_da(*scan, average) <= upper + 1e-9).all()


def test_a_small_scan_gives_the_expected_break_points():
    curve = compute_survival_curve(make_scan([30, 30, 60, 60, 60], [1, 2, 1, 2, 3], [50, 7, 20, 3, 50]), "1")
    assert curve.turns.tolist() == [1, 4, 8, 21]
    assert curve.da.tolist() == [2.5, 1.5, 1, 0.5]
