"""Every supported element against Xsuite, and against the identities of a symplectic map."""

import numpy as np
import pytest
import xtrack as xt
from hypothesis import given, settings
from hypothesis import strategies as st

from dacli.tracking.engines import track_one_turn
from dacli.tracking.native.cpu import track_particles
from dacli.tracking.native.elements import CONVERTERS, UnsupportedLineError
from dacli.tracking.native.flatten import flatten_line
from tests.tracking.native.random_elements import (
    APERTURES,
    KINDS,
    PARTICLE_SCALES,
    build_line,
    build_sliced_line,
    draw_line,
    generate_line,
    generate_particles,
)

SYMPLECTIC_FORM = np.kron(np.eye(3), [[0, 1], [-1, 0]])
START = generate_particles(40)


def assert_equals_xsuite(line, start=START):
    line.build_tracker()
    expected = track_one_turn(line, start)
    turns, final = track_particles(flatten_line(line), start, 1)
    np.testing.assert_allclose(final / PARTICLE_SCALES, expected / PARTICLE_SCALES, rtol=0, atol=1e-12)
    assert turns.tolist() == np.isfinite(expected[:, 0]).tolist()
    return expected


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(random=st.randoms(use_true_random=True))
def test_an_element_tracks_as_in_xsuite(kind, random):
    assert_equals_xsuite(draw_line(kind, random.randint))


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if kind not in (aperture.__name__ for aperture in APERTURES)]
)
@settings(max_examples=5)
@given(random=st.randoms(use_true_random=True))
def test_an_element_is_symplectic(kind, random):
    program = flatten_line(draw_line(kind, random.randint))
    point, steps = generate_particles(1, random.randrange(2**32)), np.diag(1e-3 * PARTICLE_SCALES)
    # A fourth-order central difference.
    weights = {2: -1 / 12, 1: 8 / 12, -1: -8 / 12, -2: 1 / 12}
    change = sum(
        weight * track_particles(program, point + shift * steps, 1)[1] for shift, weight in weights.items()
    )
    jacobian = change.T / steps.diagonal()
    np.testing.assert_allclose(jacobian.T @ SYMPLECTIC_FORM @ jacobian, SYMPLECTIC_FORM, rtol=0, atol=1e-8)


def test_the_drawn_lines_hold_every_supported_type():
    lines = [generate_line(kind, 0) for kind in KINDS]
    assert {type(line.get(name)).__name__ for line in lines for name in line.element_names} == set(CONVERTERS)


@pytest.mark.parametrize("aperture", APERTURES)
def test_a_drawn_aperture_loses_some_particles_and_keeps_others(aperture):
    is_lost = np.isnan(assert_equals_xsuite(generate_line(aperture.__name__, 1), generate_particles(400)))
    assert 0 < is_lost.mean() < 1


@pytest.mark.parametrize("model", ["expanded", "exact"])
def test_the_global_limit_applies_within_a_turn_and_not_in_a_rolled_frame(model):
    rolled_bend = xt.Multipole(knl=[1e-3], hxl=1e-3, rot_s_rad=np.pi / 4, shift_s=1e-3, shift_x=0.2)
    line = build_line(xt.Drift(length=100, model=model), rolled_bend, xt.Drift(length=-100, model=model))
    is_lost = np.isnan(assert_equals_xsuite(line, generate_particles(400) * [1, 3, 1, 3, 1, 1]))
    assert 0.1 < is_lost.mean() < 0.5


def test_a_replica_is_tracked_as_its_parent():
    line = build_line(xt.Drift(length=1), xt.Multipole(knl=[0, 0.3]))
    line.env.new("copy", line.element_names[1], mode="replica")
    line.append("copy")
    expected = assert_equals_xsuite(line)
    np.testing.assert_allclose(expected[:, 1], START[:, 1] - 0.6 * expected[:, 0], atol=1e-17)


def test_cached_steps_follow_a_change_to_the_parent_of_slices():
    line, step_cache = build_sliced_line(xt.Quadrupole(length=1, k1=0.1)), {}
    line.build_tracker()
    before, entry_count = flatten_line(line, step_cache=step_cache).instructions, len(step_cache)
    line["e0"].k1 = 0.2
    after = flatten_line(line, step_cache=step_cache).instructions
    assert before.tolist() != after.tolist() == flatten_line(line).instructions.tolist()
    assert len(step_cache) == entry_count


def test_a_misaligned_straight_magnet_costs_no_extra_instruction():
    def count_values(**misalignment):
        line = build_line(xt.Drift(length=1), xt.Multipole(knl=[0, 0.1, 2], **misalignment))
        return len(flatten_line(line).instructions)

    assert count_values(shift_x=1e-3, shift_y=-2e-3, rot_s_rad=0.3) == count_values()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            build_line(xt.Drift(length=1), xt.Quadrupole(length=1, k1=0.1)),
            r"'e1' \(Quadrupole\) is a thick magnet",
        ),
        (build_line(xt.Multipole(length=1, isthick=True)), "thick magnet"),
        (build_line(xt.Multipole(knl=[0.1], radiation_flag=1)), "radiation"),
        (build_sliced_line(xt.Bend(length=1, angle=0.1, radiation_flag=2)), "radiation"),
        (build_line(xt.Cavity(voltage=1e6, absolute_time=True)), "absolute_time"),
        (build_line(xt.Cavity(voltage=1e6, length=1, integrator="teapot", num_kicks=3)), "cavity"),
        (build_line(xt.UniformSolenoid(length=1, knl=[0, 0.1])), "solenoid"),
        (build_line(xt.Wire(L_phy=1, L_int=1, current=1, xma=0.1)), "unsupported type"),
    ],
)
def test_an_unsupported_element_is_named(line, cause):
    line.build_tracker()
    with pytest.raises(UnsupportedLineError, match=cause):
        flatten_line(line)


def test_an_unknown_compile_option_is_refused():
    line = build_line(xt.Drift(length=1))
    line.config.XTRACK_CAVITY_PRESERVE_ANGLE = True
    with pytest.raises(UnsupportedLineError, match="XTRACK_CAVITY_PRESERVE_ANGLE"):
        flatten_line(line)


def test_the_option_for_exact_drifts_equals_the_exact_model():
    line, exact = build_line(xt.Drift(length=2)), build_line(xt.Drift(length=2, model="exact"))
    line.config["XTRACK_USE_EXACT_DRIFTS"] = True
    np.testing.assert_allclose(
        track_particles(flatten_line(line), START, 1)[1], assert_equals_xsuite(exact), atol=1e-14
    )
