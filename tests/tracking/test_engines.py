import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
import xtrack as xt

from dacli.examples import data_path
from dacli.readers.lines import read_lines
from dacli.tracking import machines
from dacli.tracking.engines import (
    load_optimized_machine,
    prepare_line,
    read_coordinates,
    track_one_turn,
)
from dacli.tracking.loading import LineSource
from dacli.tracking.machines import load_machine
from dacli.tracking.native.cpu import track_particles
from dacli.tracking.native.elements import CONVERTERS
from dacli.tracking.settings import LineSettings
from dacli.tracking.state import LineSetup
from dacli.tracking.trackers import UntrackableError, compute_normalised_coordinates

FILE = data_path("lattice") / "seed_1.json.gz"
ANGLES, AMPLITUDES = np.array([30.0, 60.0]), np.arange(12, 24, 0.5)
BEAM = LineSettings(emittance=(2.5e-6, 2e-6), delta=3e-4)
ALL_INDICES = np.arange(48)


def make_source(line=None, name=None):
    """Return a source for a line, its gzipped JSON, or the example line."""
    packed = read_lines(line)[0].packed_text if isinstance(line, xt.Line) else line or FILE.read_bytes()
    return LineSource(packed, name, BEAM, ANGLES, AMPLITUDES)


def track_with_plain_xsuite(line, turn_max, method="6d"):
    start = compute_normalised_coordinates(ANGLES.repeat(len(AMPLITUDES)), np.tile(AMPLITUDES, 2))
    twiss = {"method": method, "delta0": 3e-4 if method == "4d" else None}
    particles = line.build_particles(**start, delta=3e-4, nemitt_x=2.5e-6, nemitt_y=2e-6, **twiss)
    line.track(particles, num_turns=turn_max)
    particles.sort(interleave_lost_particles=True)
    return np.array(particles.at_turn)


def track_with_xsuite(machine, indices, turn_max):
    return machine.track_particles(indices, np.full(len(indices), turn_max), indices)[0]


def prepare_native_line(source):
    return prepare_line(replace(source, settings=source.settings.model_copy(update={"engine": "native"})), {})


def load_thick_line():
    line = xt.load(FILE)
    line.append("thick", xt.Sextupole(length=0.1, k2=0.1))
    line.append("marker", xt.Marker())
    return line


def test_any_part_of_a_scan_equals_a_plain_script_with_and_without_rf(monkeypatch):
    expected = {}
    for voltage, method in ((2e6, "6d"), (0.0, "4d")):
        line = xt.load(FILE)
        line["vrf"] = voltage
        expected[voltage] = track_with_plain_xsuite(line, 1500, method)
        assert len(set(expected[voltage])) > 10

    loads, load, source = [], xt.load, make_source()
    monkeypatch.setattr(xt, "load", lambda **keys: loads.append(1) or load(**keys))
    for part in map(np.sort, np.split(np.random.default_rng(0).permutation(48), [1, 4, 20])):
        for voltage, turns in expected.items():
            scanned = load_machine(source, {"vrf": voltage})
            assert track_with_xsuite(scanned, part, 1500).tolist() == turns[part].tolist()
            assert scanned.dimensions == (6 if voltage else 4)
    assert len(loads) == 1


def track_with_each_engine(source, turn_max):
    """Return the survived turns, after checking that they are equal with and without optimisation."""
    native = prepare_native_line(source)[1]
    turns = track_particles(native.program, native.start, turn_max)[0].tolist()
    for load_line in load_machine, load_optimized_machine:
        assert track_with_xsuite(load_line(source, {}), ALL_INDICES, turn_max).tolist() == turns
    return turns


def test_a_reversed_twiss_default_does_not_change_the_start():
    line = xt.load(FILE)
    expected = load_machine(make_source(line), {})
    line.twiss_default["reverse"] = True
    scanned = load_machine(make_source(line), {})
    np.testing.assert_array_equal(read_coordinates(scanned.particles), read_coordinates(expected.particles))
    assert (bool(scanned.find_legacy_error()), expected.find_legacy_error()) == (True, None)


@pytest.mark.parametrize(("voltage", "dimensions"), [(0.0, None), (2e6, 4)])
def test_in_4d_the_closed_orbit_at_delta_is_a_fixed_point(voltage, dimensions):
    line = xt.load(FILE)
    line["vrf"] = voltage
    beam = LineSettings(emittance=2.5e-6, delta=8e-4, dimensions=dimensions)
    scanned = load_machine(replace(make_source(line), settings=beam, amplitudes=np.zeros(1)), {})
    start = read_coordinates(scanned.particles)
    final = track_one_turn(scanned.line, start)
    np.testing.assert_allclose(final[:, :4], start[:, :4], rtol=0, atol=1e-9)
    np.testing.assert_allclose(scanned.particles.delta, 8e-4)
    assert scanned.find_legacy_error()


def test_4_dimensions_track_a_line_as_if_its_cavity_were_off():
    line = xt.load(FILE)
    source = replace(make_source(line), settings=BEAM.model_copy(update={"dimensions": 4}))
    turns = track_with_each_engine(source, 15)
    native = prepare_native_line(source)[1]
    expected = native.start[0, 5]
    assert track_particles(native.program, native.start[:1], 15)[1][0, 5] == pytest.approx(
        expected, abs=1e-15
    )
    final = track_one_turn(
        load_optimized_machine(source, {}).line, np.add(native.start[:1], [0, 0, 0, 0, 0.1, 0])
    )
    assert final[0, 5] == expected
    line["vrf"] = 0.0
    assert turns == track_with_xsuite(load_machine(make_source(line), {}), ALL_INDICES, 15).tolist()


@pytest.mark.parametrize(("limit", "expected"), [(0.1, [0, 0]), (1.0, [1, 0]), (5.0, [1, 1]), (None, [1, 1])])
def test_any_global_limit_applies_without_compiling_a_kernel(limit, expected):
    drift = xt.Drift(length=1)
    line = xt.Line([xt.Multipole(knl=[0, 0.1]), drift, xt.Multipole(knl=[0, -0.102]), drift.copy()])
    line.particle_ref = xt.Particles(p0c=1e9)
    line.config.XTRACK_GLOBAL_XY_LIMIT = limit
    scanned = load_optimized_machine(replace(make_source(line), settings=LineSettings(emittance=1e-9)), {})
    particles = scanned.line.build_particles(x=[0.5, 3.0])
    scanned.line.track(particles)
    particles.sort(interleave_lost_particles=True)
    assert particles.at_turn.tolist() == expected
    assert bool(scanned.find_legacy_error()) == (limit is None)


@pytest.mark.parametrize("limit", [0.03, None])
def test_the_engines_lose_the_same_particles_with_another_global_limit_or_none(limit):
    line = xt.load(FILE)
    line.config.XTRACK_GLOBAL_XY_LIMIT = limit
    turns = track_with_each_engine(make_source(line), 15)
    assert min(turns) < max(turns) == 15


def test_each_working_point_gets_a_program_that_agrees_with_xsuite():
    source = make_source()
    for tune in 2.27, 2.29:
        line = xt.load(FILE)
        line["qx"] = tune
        setup, native = prepare_line(source, {"qx": tune})
        assert setup == LineSetup(6, "native")
        # Chaos has not yet amplified the rounding errors.
        assert (
            track_particles(native.program, native.start, 15)[0].tolist()
            == track_with_plain_xsuite(line, 15).tolist()
        )


def test_a_working_point_without_optics_fails_without_affecting_the_others():
    source = make_source()
    _, before = prepare_line(source, {"qx": 2.28})
    with pytest.raises(UntrackableError, match="closed orbit"):
        prepare_line(source, {"qx": -20.0})
    _, after = prepare_line(source, {"qx": 2.28})
    np.testing.assert_array_equal(after.start, before.start)
    np.testing.assert_array_equal(after.program.instructions, before.program.instructions)


def test_a_line_that_cannot_be_tracked_names_the_cause():
    frozen = xt.load(FILE)
    frozen.config.FREEZE_VAR_zeta = True
    rotated = xt.load(FILE)
    rotated.append("mb", xt.Bend(length=0.1, angle=1e-6, rot_y_rad=1e-5))
    rotated.slice_thick_elements([xt.Strategy(xt.Teapot(1))])
    for source, knobs, cause in (
        (make_source(rotated), {}, "reference particle at 'mb..0'"),
        (make_source(), {"kocd": 1}, "no knob 'kocd'. Did you mean 'koct'"),
        (make_source(gzip.compress(b'{"x": 1}')), {}, "cannot load the file"),
        (make_source(xt.Line([xt.Drift(length=1)])), {}, "no reference particle"),
        (make_source(frozen), {}, "XSUITE_ALLOW_KERNEL_COMPILATION=1"),
    ):
        with pytest.raises(UntrackableError, match=cause):
            prepare_line(source, knobs)


def test_a_line_is_found_in_an_environment_or_beside_its_particle(tmp_path):
    expected = prepare_line(make_source(), {})[1].start
    line = xt.load(FILE)
    line.env["b1"], line.env["b2"] = line, line.env.new_line(components=["gap"])
    line.env.to_json(tmp_path / "both.json.gz")
    both = (tmp_path / "both.json.gz").read_bytes()
    with pytest.raises(UntrackableError, match="b1, b2"):
        prepare_line(make_source(both), {})
    np.testing.assert_array_equal(prepare_line(make_source(both, "b1"), {})[1].start, expected)

    content = json.loads(gzip.decompress(FILE.read_bytes()))
    packed = gzip.compress(json.dumps({"particle": content.pop("particle_ref"), "line": content}).encode())
    np.testing.assert_array_equal(prepare_line(make_source(packed), {})[1].start, expected)


def test_an_unsupported_line_falls_back_to_its_optimised_form_unless_native_is_required():
    line = load_thick_line()
    source = make_source(line)
    setup, native = prepare_line(source, {})
    assert (setup.engine, native) == ("xsuite", None)
    assert "'thick'" in setup.fallback_reason
    with pytest.raises(UntrackableError, match="'thick'"):
        prepare_native_line(source)

    for tune in 2.27, 2.29, 2.27:
        line["qx"] = tune
        optimised = load_optimized_machine(source, {"qx": tune})
        assert "marker" not in optimised.line.element_names
        assert (
            track_with_xsuite(optimised, ALL_INDICES, 15).tolist()
            == track_with_plain_xsuite(line, 15).tolist()
        )


def test_optimising_keeps_the_first_of_several_apertures_of_one_name():
    line = load_thick_line()
    line.env.elements["jaws"] = xt.LimitRect(min_x=-0.012, max_x=0.012)
    line.env.new("short", xt.Drift, length=1e-3)
    names = list(line.element_names)
    after_defocusing = names.index("qd") + 1
    names[after_defocusing:after_defocusing] = ["jaws", "short", "jaws", "short", "jaws"]
    line.element_names = [*names[:1], "jaws", *names[1:]]
    source = replace(make_source(line), amplitudes=np.linspace(1, 12, 24))
    turns = track_with_xsuite(load_machine(source, {}), ALL_INDICES, 100)
    assert 0 < (turns < 100).sum() < 48
    optimised = load_optimized_machine(source, {})
    aperture_names = [name for name in optimised.line.element_names if name.startswith("jaws")]
    assert len(aperture_names) == 3
    assert track_with_xsuite(optimised, ALL_INDICES, 100).tolist() == turns.tolist()


def test_an_optimisation_that_changes_the_physics_is_discarded(monkeypatch):
    monkeypatch.setattr(xt.Line, "optimize_for_tracking", lambda line, **keys: line.set("koct", 1e-2))
    assert load_optimized_machine(make_source(load_thick_line()), {}).line["koct"] == 0


@pytest.mark.parametrize("field", ["voltage", "frequency"])
def test_the_probe_names_an_element_whose_map_is_wrong_by_a_millionth(monkeypatch, field):
    line = xt.load(FILE)
    line.append("last", xt.Drift(length=1e-3))
    known_fields, convert = CONVERTERS["Cavity"]

    def convert_wrongly(element):
        cavity = line.get("rf").copy()
        setattr(cavity, field, getattr(cavity, field) * (1 + 1e-6))
        return convert(replace(element, struct=cavity._xobject))

    monkeypatch.setitem(CONVERTERS, "Cavity", (known_fields, convert_wrongly))
    setup, _ = prepare_line(make_source(line), {})
    assert setup.engine == "xsuite"
    assert setup.fallback_reason.endswith("'rf'")


def test_time_dependent_knobs_stay_active():
    line = xt.load(FILE)
    line["t_turn_s"] = 0
    line["koct"] = "3e6 * t_turn_s"
    static_turns = track_with_plain_xsuite(line, 100)
    line.enable_time_dependent_vars = True
    source = make_source(line)
    assert "time-dependent" in prepare_line(source, {})[0].fallback_reason
    scanned = load_optimized_machine(source, {})
    particles = scanned.particles.copy()
    line.track(particles, num_turns=100)
    particles.sort(interleave_lost_particles=True)
    assert particles.at_turn.tolist() != static_turns.tolist()
    for part in ALL_INDICES[::2], ALL_INDICES:
        assert track_with_xsuite(scanned, part, 100).tolist() == particles.at_turn[part].tolist()


def test_quantum_radiation_starts_on_the_orbit_of_mean_radiation_and_stays_random():
    starts = {}
    for model in "mean", "quantum":
        line = xt.load(FILE)
        line.particle_ref = xt.Particles(p0c=2e9, mass0=xt.ELECTRON_MASS_EV)
        line["vrf"] = 2e5
        line.build_tracker()
        line.configure_radiation(model=model)
        source = make_source(line)
        assert "radiation" in prepare_line(source, {})[0].fallback_reason
        scanned = load_optimized_machine(source, {})
        starts[model] = read_coordinates(scanned.particles)
        final = track_one_turn(scanned.line, np.zeros((2, 6)))
        assert (final[0, 5] != final[1, 5]) == (model == "quantum")
    np.testing.assert_allclose(starts["quantum"], starts["mean"], atol=1e-9)


def test_a_worker_keeps_only_its_most_recent_lines(monkeypatch):
    monkeypatch.setattr(machines, "_MAX_CACHED_ELEMENTS", 1000)
    monkeypatch.setattr(machines.gc, "collect", int)  # It is slow in a test process.
    monkeypatch.setattr(machines, "CACHE", machines.MachineCache())
    sources = [make_source() for _ in range(3)]
    lines = [load_machine(source, {}).line for source in sources]
    assert load_machine(sources[1], {}).line is lines[1]
    assert load_machine(sources[0], {}).line is not lines[0]


@pytest.mark.parametrize(
    ("name", "last_amplitude"), [("hllhc_errors", 12), ("sps", 4), ("hllhc_beam_beam", 8)]
)
def test_a_turn_of_a_real_line_agrees_with_xsuite(reference_data, name, last_amplitude):
    packed = (reference_data / f"lattices/{name}.json.gz").read_bytes()
    beam = LineSettings(emittance=2.5e-6, delta=2.7e-4)
    source = LineSource(packed, None, beam, ANGLES, np.linspace(1, last_amplitude, 8))
    _, native = prepare_native_line(source)
    expected = track_one_turn(load_machine(source, {}).line, native.start)
    _, final = track_particles(native.program, native.start, 1)
    assert np.isfinite(expected[:, 0]).sum() > 8
    amplitudes = np.fmax(np.nanmax(abs(expected), axis=0), abs(native.start).max(axis=0))
    amplitudes[4] = 0.05  # `zeta` starts at 0, and later oscillates by more than this, in metres.
    np.testing.assert_allclose(final / amplitudes, expected / amplitudes, rtol=0, atol=1e-10)
