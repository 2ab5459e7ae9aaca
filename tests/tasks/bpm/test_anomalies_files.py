"""End-to-end tests of orbit archives, multiple kicks, clean files and bad-BPM lists."""

import shlex
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import turn_by_turn as tbt

import dacli
from dacli.errors import InputError
from dacli.readers.bpm.acquisitions import encode_lhc_sdds
from dacli.readers.bpm.kicks import read_kicks
from dacli.readers.bpm.lists import read_known_bad
from dacli.readers.bpm.tables import build_kick_table
from dacli.readers.bpm.twiss import format_twiss
from dacli.simulate.monitors import simulate_kick
from dacli.simulate.settings import KickSettings


def simulate_healthy_kick():
    return simulate_kick(KickSettings(monitors=48, turns=256, noise=0.02, faults=0), 0)


def make_rows_flat(kicks, *rows):
    readings = kicks[0].readings.copy()
    readings[list(rows)] = 1
    return [replace(kicks[0], readings=readings), kicks[1]]


def test_archive_report_has_start_times_and_plots(tmp_path):
    rng, times = np.random.default_rng(0), pd.date_range("2026-03-01", periods=500, freq="10s", name="time")
    readings = 5 * rng.normal(size=(500, 3)) @ rng.normal(size=(3, 40)) + rng.normal(size=(500, 40))
    readings[200:, 3] += 20
    readings[:, 12] += np.linspace(0, 30, 500)
    readings[[310, 420], 21] += 40
    readings[100:300, 30] = readings[100, 30]
    readings[450:470] = 0
    pd.DataFrame(readings, times).add_prefix("BPM").to_csv(tmp_path / "bpm.csv")
    result = dacli.anomalies(tmp_path / "bpm.csv", out=tmp_path / "run", plot_format=None)
    table = result.anomalies
    assert table["tune"].isna().all()
    assert dict(table["reason"][table["faulty"]]) == {3: "step", 12: "drift", 21: "spikes", 30: "frozen"}
    assert pd.to_datetime(table["since"][[3, 21, 30]]).tolist() == times[[200, 310, 100]].tolist()
    assert [plot.name for plot in result.report.plots] == ["residuals", "signals-1"]
    assert len(result.plot("residuals").axes[0].get_yticklabels()) == 4
    assert result.verdict.splitlines()[1].startswith(f"The beam was lost or not recorded at {times[450]}")
    assert any("no beam" in note for note in result.notes)
    assert not list((tmp_path / "run").glob("*.bad_bpms_?"))
    figure = result.plot("signals-1")
    assert len(figure.axes[0].collections) == 1  # A line through each bin's extremes would be a sawtooth.
    assert "median noise" in figure.legends[0].texts[1].get_text()
    assert all(len(axes.get_title("left").split()) > 2 for axes in figure.axes)


@pytest.mark.parametrize(("monitors", "beam_samples"), [(4, 100), (8, 10)])
def test_untested_archive_is_not_called_healthy(tmp_path, monitors, beam_samples):
    readings = (
        np.random.default_rng(0).normal(size=(100, monitors)) * (np.arange(100) < beam_samples)[:, None]
    )
    times = pd.date_range("2026-03-01", periods=100, freq="10s", name="time")
    pd.DataFrame(readings, times).add_prefix("BPM").to_csv(tmp_path / "bpm.csv")
    verdict = dacli.anomalies(tmp_path / "bpm.csv").verdict
    assert "not tested" in verdict
    assert "healthy" not in verdict


def test_beam_trip_is_in_the_verdict_and_health_in_the_summary(reference_data):
    result = dacli.anomalies(reference_data / "bpm/aps_beam_trip.sdds")
    assert result.verdict.splitlines()[1].startswith("The beam was lost at Time [s] 10.2")
    assert result.summary["health"] == "inconclusive"


def test_csv_that_starts_with_pk_is_rewritten_as_text(tmp_path):
    kick = make_rows_flat(simulate_healthy_kick().kicks, 3)[0]
    table = pd.DataFrame(kick.readings.T, columns=[f"PKU{number}" for number in range(48)])
    table.to_csv(tmp_path / "kick.csv", index=False)
    dacli.anomalies(tmp_path / "kick.csv", write_clean=True).save(tmp_path / "run", None)
    original, clean = (pd.read_csv(tmp_path / name) for name in ("kick.csv", "run/clean/kick.csv"))
    pd.testing.assert_frame_equal(clean, original.assign(PKU3=np.nan))


def test_reference_archives(reference_data):
    assert not len(dacli.anomalies(reference_data / "awkward/bpm/orbit_healthy.csv.gz").faulty)
    faulty = dacli.anomalies(reference_data / "awkward/bpm/orbit_faulty.csv.gz").faulty
    assert dict(faulty["reason"]) == {5: "step", 10: "drift", 20: "frozen", 30: "noisy", 40: "spikes"}


@pytest.mark.parametrize("name", ["my 'kick' $HOME.sdds", "kick.csv"])
def test_clean_file_restores_readings_and_omc3_command_reads_it(cli, tmp_path, name):
    simulation = simulate_healthy_kick()
    expected = np.array([kick.readings for kick in simulation.kicks])
    corrupted = expected.copy()
    corrupted[0, 5] *= -1
    corrupted[0, 14, 1:], corrupted[1, 20, :-1] = expected[0, 14, :-1], expected[1, 20, 1:]
    corrupted[1, [30, 31]], corrupted[:, 38], corrupted[0, 43] = expected[1, [31, 30]], expected[::-1, 38], 1
    kicks = [
        replace(kick, readings=readings) for kick, readings in zip(simulation.kicks, corrupted, strict=True)
    ]
    is_table = name.endswith("csv")
    (tmp_path / name).write_bytes(
        build_kick_table(kicks).to_csv(index=False).encode() if is_table else encode_lhc_sdds(*kicks)
    )
    (tmp_path / "twiss.tfs").write_text(format_twiss(simulation.optics))
    output_directory = tmp_path / "a run"
    flags = "--optics", "twiss.tfs", "--write-clean", "--no-plots"
    notes = cli("anomalies", name, *flags, out=output_directory).summary["notes"]

    expected[0, 43] = expected[:, 38] = np.nan
    clean = np.array([kick.readings for kick in read_kicks(output_directory / "clean" / name)])
    np.testing.assert_allclose(clean[..., 1:-1], expected[..., 1:-1], atol=1e-6)
    np.testing.assert_allclose(clean, expected, atol=0.4)  # Includes the two extrapolated turns.
    arguments = shlex.split((output_directory / "omc3.sh").read_text())
    options = dict(pairwise(arguments))
    assert shlex.split(notes[-1].partition(": ")[2]) == arguments
    assert (options["--unit"], arguments[arguments.index("--turns") + 1 :][:2]) == ("mm", ["1", "255"])
    (for_omc3,) = tbt.read(options["--files"], options["--tbt_datatype"]).matrices
    np.testing.assert_allclose([for_omc3.X, for_omc3.Y], clean, atol=1e-6)


def test_pooled_failures_list_intermittent_first_and_mark_new_ones():
    kicks = simulate_healthy_kick().kicks
    acquisitions = [
        *make_rows_flat(kicks, 2, 4),
        *make_rows_flat(kicks, 2, 4, 9),
        *make_rows_flat(kicks, 2, 4),
    ]
    result = dacli.anomalies(acquisitions, known_bad=["BPM.3 X"])
    failing = result.failures[result.failures["verdict"] != "healthy"]
    assert failing[["bpm", "verdict", "failed", "new"]].to_numpy().tolist() == [
        ["BPM.10", "intermittent", 1, True],
        ["BPM.3", "always", 3, False],
        ["BPM.5", "always", 3, True],
    ]
    assert "New against the list: BPM.10 X, BPM.5 X." in result.verdict.splitlines()
    axes = result.plot("night-1").axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["BPM.10 X", "BPM.5 X"]
    assert read_known_bad(result.failures, kicks[0].names) == {"X": {"BPM.3", "BPM.5", "BPM.10"}, "Y": set()}


def test_nanometres_are_converted_to_micrometres_for_omc3(tmp_path):
    x, y = simulate_healthy_kick().kicks
    data = {"x": 1e6 * x.readings, "y": 1e6 * y.readings, "names": x.names}
    np.savez(tmp_path / "kick.npz", **data)
    dacli.anomalies(tmp_path / "kick.npz", write_clean=True, out=tmp_path / "run", plot_format=None)
    options = dict(pairwise(shlex.split((tmp_path / "run/omc3.sh").read_text())))
    assert options["--unit"] == "um"
    np.testing.assert_allclose(read_kicks(options["--files"])[0].readings, 1e3 * x.readings, rtol=1e-6)


@pytest.mark.parametrize("filler", [0, np.nan])
def test_single_plane_monitors_are_not_flagged(filler):
    rng = np.random.default_rng(0)
    x, y = simulate_healthy_kick().kicks
    orbit = rng.normal(size=(2, *x.readings.shape))
    kick = np.array([x.readings, y.readings])
    for readings in (orbit, kick):
        readings[0, 1::2] = readings[1, ::2] = filler
    times = 1.7e9 + np.arange(x.turn_count)
    archive = dacli.anomalies({"x": orbit[0], "y": orbit[1], "names": x.names, "time": times}).anomalies
    assert (len(archive), archive["faulty"].sum()) == (48, 0)
    vertical = dacli.anomalies({"x": kick[0], "y": kick[1], "names": x.names}, plane="Y").anomalies
    assert (list(vertical["bpm"]), vertical["faulty"].sum()) == (x.names[1::2], 0)


def test_empty_channel_of_long_table_is_noted():
    x, y = simulate_healthy_kick().kicks
    table = pd.DataFrame({"x": x.readings.ravel(), "y": y.readings.ravel()})
    table = table.assign(bpm=np.repeat(x.names, x.turn_count), turn=table.index % x.turn_count)
    table.loc[table["bpm"] == "BPM.7", "y"] = np.nan
    assert "No readings in plane Y, so not judged there: BPM.7." in dacli.anomalies(table).notes


def test_colliding_and_long_file_names_get_distinct_lists(cli, tmp_path):
    kicks = [
        replace(kick, names=[name.replace(".", " ") for name in kick.names])
        for kick in simulate_healthy_kick().kicks
    ]
    files = ["a/k", "a_k", "b/k", "é" * 125 + "1.csv", "é" * 125 + "2.csv"]
    for row, file in enumerate(files):
        (path := tmp_path / "kicks" / file).parent.mkdir(parents=True, exist_ok=True)
        build_kick_table(make_rows_flat(kicks, row)).to_csv(path, index=False)
    (tmp_path / "kicks/acquire").write_text("#!/bin/sh\nfor n in 1 2 3; do kick --save $n; done\n")
    (tmp_path / "kicks/shift.txt").write_text(
        "".join(f"22:{n:02d}:00 kick {n} saved, all well\n" for n in range(50))
    )
    notes = cli("anomalies", "kicks", "--write-clean", "--no-plots", out="run").summary["notes"]
    assert "Passed over, as they hold no readings: acquire, shift.txt." in notes
    listed = [read_known_bad(path, kicks[0].names)["X"] for path in (tmp_path / "run").glob("*.bad_bpms_x")]
    assert sorted(map(list, listed)) == [[f"BPM {row + 1}"] for row in range(len(files))]
    assert len(list((tmp_path / "run/clean").iterdir())) == len(files)


def test_directory_without_data_files_raises(tmp_path):
    (tmp_path / "data.json").write_text("[]")
    with pytest.raises(InputError, match=r"has no data files: .* JSON are skipped"):
        dacli.anomalies(tmp_path)


def test_one_damaged_file_in_a_directory_raises(tmp_path):
    text = build_kick_table(simulate_healthy_kick().kicks).to_csv(index=False)
    (tmp_path / "1.csv").write_text(text)
    (tmp_path / "2.csv").write_text(text[:-500])
    with pytest.raises(InputError, match="truncated"):
        dacli.anomalies(tmp_path)
