"""Errors, matching and slicing, against MAD-X's numbers and plain Xsuite scripts."""

import gzip

import numpy as np
import pytest
import xtrack as xt
from scipy import stats

from dacli.config.raw import RawConfig
from dacli.errors import InputError
from dacli.examples import data_path
from dacli.tasks.tracking.track import load_lattice
from dacli.tracking.engines import prepare_line, read_coordinates
from dacli.tracking.loading import export_line, load_line
from dacli.tracking.machines import load_machine
from dacli.tracking.magnets import compute_errors, draw_coefficients
from dacli.tracking.settings import FamilyErrors
from dacli.tracking.trackers import UntrackableError

FILE = data_path("lattice") / "seed_1.json.gz"
SCAN = {"task": "track", "until": 10, "angles": 1, "amplitudes": (1, 2, 1), "emittance": 2.5e-6}
ELECTRON = {"energy": 3e9, "species": "electron"}
MAGNETS = """
mb: multipole, knl={0.01}; mq: multipole, knl={0, -0.03}; tb: sbend, l=2, angle=-0.02, k1=2;
tq: quadrupole, l=2, k1=0.02; ts: sextupole, l=0.5, k2=-0.6; off: multipole, knl={0, 0};
mq2..1: multipole, knl={0, 0.01}; mq2..2: multipole, knl={0, 0.01};
ring: sequence, l=30;
mb, at=1; mq, at=2; tb, at=5; tq, at=9; ts, at=12; off, at=13; mq2..1, at=14; mq2..2, at=15; mq, at=20;
endsequence;
"""
FODO = """
qf: quadrupole, l=0.5, k1:=kf; qd: quadrupole, l=0.5, k1:=kd; mb: sbend, l=2, angle=0.1;
ring: sequence, l=10; qf, at=0.25; mb, at=2.5; qd, at=5.25; mb, at=7.5; endsequence;
"""
TABLE = '@ NAME %06s "EFIELD"\n* NAME K0L K1SL K2L DX\n$ %s %le %le %le %le\n "RING$START" 0 0 0 0\n'


def load_sources(path, **keys):
    return load_lattice(RawConfig(SCAN | {"data": {"path": path}} | keys).validate(), {}, 1).sources


@pytest.fixture
def compute_magnet_errors(tmp_path):
    def compute(*errors):
        (tmp_path / "ring.madx").write_text(MAGNETS)
        source = load_sources(tmp_path / "ring.madx", errors=list(errors), **ELECTRON)[1]
        return dict(compute_errors(*load_line(source), source.errors))

    return compute


def test_relative_errors_equal_those_of_efcomp(compute_magnet_errors):
    normal, skew = {1: {"mean": 1}, 3: {"mean": 2}, 5: {"mean": 3}}, {2: {"mean": 1}, 3: {"mean": 4}}
    errors = compute_magnet_errors({"elements": "MB|mq|t.", "radius": 0.017, "normal": normal, "skew": skew})
    # K0L, K2L, K4L, K1SL and K2SL from MAD-X 5.09.03, after
    # efcomp, order=N, radius=0.017, dknr={1e-4, 0, 2e-4, 0, 3e-4}, dksr={0, 1e-4, 4e-4};
    expected = {
        "mb": [1e-06, 0.01384083045, 862.0586439, 5.882352941e-05, 0.0276816609],
        "mq": [-5.1e-08, -0.0007058823529, -43.96499084, -3e-06, -0.001411764706],
        "tb": [-2e-06, -0.0276816609, -1724.117288, -0.0001176470588, -0.0553633218],
        "tq": [6.8e-08, 0.0009411764706, 58.61998779, 4e-06, 0.001882352941],
        "ts": [-4.335e-09, -6e-05, -3.737024221, -2.55e-07, -0.00012],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(errors[name][[0, 0, 0, 1, 1], [0, 2, 4, 1, 2]], values, rtol=1e-9)


def test_slices_share_a_draw_and_repeated_magnets_do_not(compute_magnet_errors):
    errors = compute_magnet_errors({"elements": "mq2?", "radius": 0.02, "normal": {3: {"std": 1}}})
    first, slice_1, slice_2, second = (strengths[0, 2] for strengths in errors.values())
    assert slice_1 == slice_2 != 0
    assert first != second


def test_draws_are_independent_truncated_gaussians():
    normal = {3: {"mean": -4, "std": 1.5}}
    family = FamilyErrors(elements="mb", radius=0.02, normal=normal, skew={3: {"std": 1}}, truncate=2)
    b3, a3 = draw_coefficients(family, 5000, (0, 1, 0))[:, :, 2].T
    assert stats.kstest(b3, stats.truncnorm(-2, 2, loc=-4, scale=1.5).cdf).pvalue > 0.01
    assert abs(a3).max() <= 2
    assert abs(np.corrcoef(b3, a3)[0, 1]) < 0.05


def test_a_table_sets_each_occurrence_and_divides_a_magnet_among_its_slices(compute_magnet_errors, tmp_path):
    (tmp_path / "seed_1.tfs").write_text(TABLE + ' "MQ" 0 0 0 0\n "MQ2" 0 4e-5 0.5 0\n "MQ" 0 0 -2 0\n')
    errors = compute_magnet_errors({"tables": tmp_path / "seed_*.tfs"})
    assert [strengths[0, 2] for strengths in errors.values()] == [0, -2, 0.25, 0.25]
    assert errors["mq2..2"][1, 1] == 2e-5


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"elements": "m"}, "matches no magnet"),
        ({"elements": "off"}, "'off' has no main field"),
        (' "MX" 0 0 1 0', "errors for mx"),
        (' "MQ" 0 0 1 0', "each of the 2 magnets"),
        (' "MB" 0 0 1 1e-3', "misalignments in DX"),
    ],
)
def test_errors_that_do_not_fit_the_line_are_rejected(compute_magnet_errors, tmp_path, entry, message):
    if isinstance(entry, str):
        (tmp_path / "errors.tfs").write_text(f"{TABLE}{entry}\n")
        entry = {"tables": tmp_path / "errors.tfs"}
    else:
        entry = entry | {"radius": 0.02, "normal": {3: {"std": 1}}}
    with pytest.raises(InputError, match=message):
        compute_magnet_errors(entry)


def test_a_matched_seed_equals_a_plain_script_and_does_not_depend_on_earlier_ones():
    errors = [
        {"elements": r"bend\d+", "radius": 0.05, "normal": {2: {"std": 1}}},
        {"elements": "qd", "radius": 0.05, "normal": {3: {"mean": 5}}},
    ]
    match = {"qx": [2.27], "qy": 2.32, "vary": ["kqd", {"elements": "qf", "order": 2}]}
    sources = load_sources(FILE, errors=errors, match=match, seeds=2)
    first = load_machine(sources[2], {"qx": 2.27})
    exported, matched, optics = export_line(first.line), first.matched_knobs, first.optics
    start = read_coordinates(first.particles)

    line = xt.load(FILE)
    for index, draw in enumerate(draw_coefficients(FamilyErrors(**errors[0]), 16, (0, 2, 0))):
        line[f"bend{index}"].knl[1] += 1e-4 * draw[0, 1] * np.pi / 8 / 0.05
    line["ksd"] += 5e-4 * line["kqd"] * 2 / 0.05
    line["kqf"], line["kqd"] = (
        line["kqf"] + matched["dacli_trim_2"],
        matched["kqd"],
    )
    twiss = line.twiss()
    assert (twiss.qx, twiss.qy) == pytest.approx((2.27, 2.32), abs=1e-6)
    assert (twiss.dqx, twiss.dqy) == pytest.approx((optics["dqx"], optics["dqy"]), abs=1e-4)
    assert xt.load(string=gzip.decompress(exported), format="json").twiss(chrom=False).qy == optics["qy"]

    for matched_knobs in {}, matched:
        with pytest.raises(UntrackableError):
            load_machine(sources[1], {"qx": 2.29}, {"kqd": 1.0})
        again = load_machine(sources[2], {"qx": 2.27}, matched_knobs)
        assert (again.matched_knobs, again.optics) == (matched, optics)
        np.testing.assert_array_equal(read_coordinates(again.particles), start)


def test_a_chromaticity_is_matched_with_a_knob_that_is_named_like_a_target():
    match = {"qx": "2.27:2.29:0.02", "dqx": 2, "vary": ["qx", "ksf"]}
    scanned = load_machine(load_sources(FILE, match=match, dimensions=4)[1], {"qx": 2.27})
    twiss = scanned.line.twiss(method="4d")
    assert twiss.qx == scanned.optics["qx"] == pytest.approx(2.27, abs=1e-6)
    assert twiss.dqx == scanned.optics["dqx"] == pytest.approx(2, abs=1e-3)


def test_a_trim_adds_its_strength_to_each_magnet_of_its_family():
    family = {"elements": "bend[12]", "order": 4}
    line, _ = load_line(load_sources(FILE, trims={"ko": family})[1])
    before = np.array([line[f"bend{number}"].knl[3] for number in (1, 2, 3)])
    line["ko"] = 0.5
    np.testing.assert_allclose([line[f"bend{number}"].knl[3] for number in (1, 2, 3)] - before, [0.5, 0.5, 0])
    with pytest.raises(InputError, match="'koct', which is a knob"):
        load_line(load_sources(FILE, trims={"koct": family})[1])


def test_a_madx_lattice_is_tracked_thick_unless_it_is_sliced(tmp_path):
    files = tmp_path / "ring.seq", tmp_path / "optics.str"
    files[0].write_text(FODO)
    files[1].write_text("kf = 0.5; kd = -0.45;")
    line = xt.load(list(map(str, files)))["ring"]
    line.set_particle_ref("electron", energy0=3e9)
    line["mb"].knl[2] = 10e-4 * 0.1 * 2 / 0.02**2
    errors = [{"elements": "mb", "radius": 0.02, "normal": {3: {"mean": 10}}}]
    for slices, engine in (None, "xsuite"), (4, "native"):
        if slices:
            line.slice_thick_elements([xt.Strategy(xt.Teapot(slices))])
        source = load_sources(files, errors=errors, slices=slices, **ELECTRON)[1]
        setup, twiss = prepare_line(source, {})[0], line.twiss(method="4d")
        assert (setup.engine, setup.optics["energy"], np.isnan(setup.optics["qs"])) == (engine, 3e9, True)
        assert (setup.optics["qx"], setup.optics["dqx"]) == pytest.approx((twiss.qx, twiss.dqx), rel=1e-6)
    for keys, message in ({"energy": 3}, "in eV"), ({"species": "electorn"}, "got 'electorn'"):
        with pytest.raises(InputError, match=message):
            load_line(load_sources(files, **ELECTRON | keys)[1])
