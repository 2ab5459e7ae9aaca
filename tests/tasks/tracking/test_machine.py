"""The table of the machine, and the checks of a dry run."""

import pandas as pd
import pytest
import xtrack as xt

import dacli
from dacli.examples import data_path

FILE = data_path("lattice") / "seed_1.json.gz"
SCAN = {"until": 100, "angles": 1, "amplitudes": (10, 30, 2), "emittance": 2.5e-6, "budget": 1, "jobs": 1}
ERRORS = {"elements": r"bend\d+", "radius": 0.05, "normal": {3: {"std": 2}}}


def test_each_point_keeps_its_row_and_its_line_through_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("dacli.tracking.machines._BROYDEN_ITERATIONS", 2)
    monkeypatch.setattr("dacli.tracking.machines._NEWTON_ITERATIONS", 1)
    run, match = tmp_path / "run", {"qx": [2.27, 9.0], "vary": ["kqf"]}
    result = dacli.track(FILE, **SCAN, errors=[ERRORS], match=match, out=run)
    assert result.machine["qx_set"].tolist() == result.scan["qx"].tolist() == [2.27, 9.0]
    for table in result.machine, result.scan:
        assert [status.partition(",")[0] for status in table["status"]] == ["ok", "unmatched"]
    assert result.verdict.endswith("leave out the lattice at qx = 9: see the note.")

    resumed = dacli.track(resume=run, save_lines=True, jobs=1)
    pd.testing.assert_frame_equal(resumed.machine, result.machine)
    twiss = xt.load(run / "lines/qx=2.27/seed_1.json.gz").twiss()
    sizes = twiss.get_beam_covariance(nemitt_x=2.5e-6, nemitt_y=2.5e-6)
    expected = [
        twiss.qx,
        twiss.qy,
        twiss.dqx,
        twiss.dqy,
        twiss.qs,
        100.0044e9,
        sizes.sigma_x[0],
        sizes.sigma_y[0],
    ]
    assert resumed.machine.loc[0, "qx":"sigma_y"].tolist() == pytest.approx(expected, rel=1e-3)
    with pytest.raises(dacli.InputError, match="keeps its own 'errors'"):
        dacli.track(resume=run, errors=[ERRORS | {"radius": 0.04}])


def test_a_sliced_lattice_states_its_tunes():
    assert any("the tunes are 2.2800 / 2.3100" in note for note in dacli.track(FILE, **SCAN, slices=2).notes)


def test_a_dry_run_describes_the_machine():
    assert dacli.track(FILE, **SCAN, dry_run=True).verdict.splitlines()[1:] == [
        "It would track the lattice in 6D on the native engine, with radiation off.",
        "It has tunes 2.2800 / 2.3100, chromaticities 5.0 / 5.0, energy [GeV] 100.004, "
        "beam size [mm] 1.24 / 0.462.",
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"knobs": {"kocd": [1]}}, "no knob 'kocd'"),
        ({"knobs": {"kqf": [1]}}, "closed orbit"),
        ({"errors": [ERRORS | {"elements": "bend"}]}, "matches no magnet"),
        ({"match": {"qx": 2.27, "qy": 2.3, "vary": ["kqf"]}}, "at least one for each"),
        ({"seeds": 2}, "needs `errors`"),
    ],
)
def test_a_dry_run_finds_what_would_stop_the_run(keys, message):
    with pytest.raises(dacli.InputError, match=message):
        dacli.track(FILE, **SCAN, **keys, dry_run=True)
