import numpy as np
import pytest
import xtrack as xt
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import wofz

from dacli.examples import data_path
from dacli.tracking.engines import read_coordinates
from dacli.tracking.native.beam_beam import compute_expm1, compute_faddeeva
from dacli.tracking.native.cpu import track_particles
from dacli.tracking.native.flatten import flatten_line
from tests.tracking.native.random_elements import (
    KINDS,
    build_line,
    generate_line,
    generate_particles,
)


@pytest.fixture(scope="module")
def map_checks():
    return [
        make_subset_check(flatten_line(generate_line(kind, seed)), generate_particles(40), 3)
        for kind in KINDS
        for seed in (1, 2)
    ]


@pytest.fixture(scope="module")
def check_ring():
    """The check of a ray of particles, from the stable core to beyond the border."""
    line = xt.load(data_path("lattice") / "seed_1.json.gz")
    ray = np.linspace(5, 14, 300)
    particles = line.build_particles(x_norm=ray, y_norm=ray, delta=3e-4, nemitt_x=2.5e-6, nemitt_y=2.5e-6)
    return make_subset_check(flatten_line(line), read_coordinates(particles), 500)


def make_subset_check(program, start, turn_max):
    """Return a function that asserts that a subset tracks as in the whole block, and returns all turns."""
    turns, final = track_particles(program, start, turn_max)

    def check_subset(subset):
        subset_turns, subset_final = track_particles(program, start[subset], turn_max)
        np.testing.assert_array_equal(subset_turns, turns[subset])
        np.testing.assert_array_equal(subset_final, final[subset])
        return turns

    return check_subset


@given(st.lists(st.integers(0, 299), min_size=1, max_size=200))
def test_a_chaotic_particle_does_not_depend_on_its_block(check_ring, subset):
    assert len(set(check_ring(subset))) > 30


@given(st.lists(st.integers(0, 39), min_size=1, max_size=30))
def test_no_map_depends_on_the_block(map_checks, subset):
    for check_subset in map_checks:
        check_subset(subset)


def test_loss_turns_equal_those_of_xsuite_in_regular_motion():
    line = build_line(
        xt.Drift(length=2),
        xt.LimitEllipse(a=0.03, b=0.02),
        xt.Multipole(knl=[0, 0.3]),
        xt.Drift(length=2),
        xt.LimitRect(min_x=-0.015, max_x=0.02),
        xt.Multipole(knl=[0, -0.3], ksl=[0, 0.003]),
    )
    start = generate_particles(500)
    particles = line.build_particles(
        **dict(zip(("x", "px", "y", "py", "zeta", "pzeta"), start.T.copy(), strict=True))
    )
    line.track(particles, num_turns=200)
    particles.sort(interleave_lost_particles=True)
    assert len(set(particles.at_turn)) > 20
    assert track_particles(flatten_line(line), start, 200)[0].tolist() == particles.at_turn.tolist()


def test_without_a_global_limit_a_particle_is_lost_when_it_overflows():
    line = build_line(xt.Drift(length=1), xt.Multipole(knl=[0, 0, 0, -6]))
    line.config.XTRACK_GLOBAL_XY_LIMIT = None
    turns, _ = track_particles(flatten_line(line), np.array([[0.0] * 6, [10, 0, 0, 0, 0, 0]]), 100)
    # x grows as 10^(3^turn), which passes 1.8e308 after six whole turns.
    assert turns.tolist() == [100, 6]


@given(st.floats(-8, 6), st.floats(0, np.pi / 2))
def test_the_faddeeva_function_equals_that_of_scipy(log_radius, angle):
    z = 10**log_radius * np.exp(1j * angle)
    assert complex(*compute_faddeeva(z.real, z.imag)) == pytest.approx(wofz(z), rel=5e-14, abs=0)


@given(st.floats(-12, 3))
def test_the_exponential_equals_that_of_numpy(log_argument):
    argument = -(10**log_argument)
    assert compute_expm1(argument) == pytest.approx(np.expm1(argument), rel=1e-15, abs=0)
