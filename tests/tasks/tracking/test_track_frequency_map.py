"""The frequency map of a run, against pyAT's harmonic analysis of plain Xsuite tracking."""

import numpy as np
import pandas as pd
import pytest
import xtrack as xt
from at.physics.harmonic_analysis import get_tunes_harmonic

import dacli
from dacli.examples import data_path
from dacli.tasks.tracking.plots import find_resonances

LINE = data_path("lattice") / "seed_1.json.gz"
SCAN = {"until": 1000, "angles": 1, "amplitudes": (0.01, 28.01, 4), "emittance": 2.5e-6, "jobs": 1}
COLUMNS = ["tune_x", "tune_y", "tune_diffusion"]


def test_both_engines_give_the_tunes_and_a_finished_run_gains_them(tmp_path):
    run = tmp_path / "run"
    before = dacli.track(LINE, **SCAN, dimensions=4, batch=3, out=run)
    native = dacli.track(LINE, resume=run, jobs=1, frequency_map=True)
    pd.testing.assert_frame_equal(native.survival.drop(columns=COLUMNS), before.survival)
    assert native.metrics["share_of_full_scan"] == before.metrics["share_of_full_scan"]
    xsuite = dacli.track(LINE, **SCAN, dimensions=4, batch=3, engine="xsuite", frequency_map=True)

    line = xt.load(LINE)
    line["vrf"] = 0
    twiss, start = line.twiss(method="4d"), np.array([0.01, 4.01]) / np.sqrt(2)
    particles = line.build_particles(
        x_norm=start, y_norm=start, nemitt_x=2.5e-6, nemitt_y=2.5e-6, method="4d"
    )
    line.track(particles, num_turns=1000, turn_by_turn_monitor=True)
    expected = [get_tunes_harmonic(getattr(line.record_last_track, name), fmax=0.5) for name in "xy"]
    for table in native.survival, xsuite.survival:
        tunes = table[COLUMNS[:2]].to_numpy()
        np.testing.assert_allclose(tunes[0], np.array([twiss.qx, twiss.qy]) % 1, rtol=0, atol=1e-7)
        np.testing.assert_allclose(tunes[:2].T, expected, rtol=0, atol=1e-6)
        assert (table["tune_diffusion"][:2] < -5).all()
        assert table.loc[table["turns"] < table["turn_max"], COLUMNS].isna().all(axis=None)
        assert table["tune_x"].isna().any()

    journal = run / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:-1]))
    pd.testing.assert_frame_equal(dacli.track(LINE, resume=run, jobs=1).survival, native.survival)
    assert len(journal.read_text().splitlines()) == len(lines)
    shorter = dacli.track(LINE, resume=run, jobs=1, frequency_window=100)
    assert shorter.metrics["frequency_map"]["window"] == 100
    assert all(shorter.plot(name).axes for name in ("diffusion", "frequency_map"))


def test_a_tracking_function_is_refused():
    with pytest.raises(dacli.InputError, match="no turn-by-turn data"):
        dacli.track(len, until=100, angles=1, amplitudes=(1, 5, 1), frequency_map=True)


def test_each_resonance_has_its_lowest_order_and_spans_the_box():
    lower, upper = np.array([62.3, 60.29]), np.array([62.35, 60.34])
    assert [set(find_resonances(order, lower, upper)) for order in (1, 2, 4)] == [set(), {(1, -1, 2)}, set()]
    segments = find_resonances(3, lower, upper)
    assert set(segments) == {(3, 0, 187), (2, 1, 185), (1, 2, 183), (0, 3, 181)}
    np.testing.assert_allclose(segments[3, 0, 187], [[187 / 3, 60.29], [187 / 3, 60.34]])
