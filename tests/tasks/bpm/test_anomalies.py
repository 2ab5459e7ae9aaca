import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tfs
import turn_by_turn as tbt

import dacli
from dacli.errors import InputError
from dacli.examples import data_path
from dacli.simulate.monitors import simulate_kick
from dacli.simulate.settings import KickSettings

KICK, LABELS, TWISS = map(data_path, ("kick", "kick-labels", "kick-twiss"))
OMC3_PHRASES = (
    "flat bpm|spiky bpm|exact zero|found nan|svd|too far from average|main resonance has not been found"
    "|known bad bpm"
)


def read_anomalies(outcome):
    return pd.read_csv(outcome.directory / "anomalies.csv")


def make_ring_table(names, amplitude=1.0):
    rng = np.random.default_rng(0)
    motion = amplitude * np.cos(1.9 * np.arange(200)[:, None] + np.arange(len(names)))
    return pd.DataFrame(motion + rng.normal(0, 0.05, motion.shape), columns=names)


def test_example_matches_labels_and_writes_omc3_lists(cli):
    run = cli("anomalies", "--optics", TWISS, "--no-plots", out="run")
    table = read_anomalies(run)
    assert " ".join(table) == "file bunch plane bpm faulty reason score tune amplitude noise gain roll offset"
    assert table["reason"].fillna("healthy").tolist() == pd.read_csv(LABELS)["label"].tolist()
    for plane, rows in table[table["faulty"]].groupby("plane"):
        lines = (
            (run.directory / f"kick.sdds.bad_bpms_{plane.lower()}").read_text(encoding="utf-8").splitlines()
        )
        assert [line.split()[0] for line in lines] == rows["bpm"].tolist()
        assert pd.Series(lines).str.lower().str.contains(OMC3_PHRASES).all()
    rerun = cli("train", run.directory / "config.yaml", "--no-plots", "--jobs", 1, out="rerun")
    assert read_anomalies(rerun).equals(table)


def test_labels_give_error_counts_and_trade_off(cli):
    simulation = cli("simulate", "bpm", "--monitors", 60, "--turns", 200, out="simulation").directory
    run = cli("anomalies", simulation, "--labels", simulation / "labels.csv", out="run")
    phase_fault_count = pd.read_csv(simulation / "labels.csv")["label"].str.contains("polarity|a turn").sum()
    assert (run.summary["missed"], run.summary["removed"]) == (phase_fault_count, 0)
    curves = pd.read_csv(run.directory / "trade_off.csv").dropna().groupby("method")
    assert len(curves) == 7
    assert curves["missed"].is_monotonic_decreasing.all()
    assert curves["removed"].is_monotonic_increasing.all()
    assert {path.stem for path in run.directory.glob("plots/*")} == {
        "scores",
        "features",
        "signals-1",
        "trade-off",
    }


def test_failures_are_pooled_over_files_and_bunches(cli, tmp_path):
    names = [f"M{number}" for number in range(20)]
    bunches = [tbt.TransverseData(make_ring_table(names).T, make_ring_table(names).T) for _ in range(2)]
    bunches[0].X.loc["M3"] = bunches[1].X.loc["M3"] = bunches[1].Y.loc["M5"] = 1.0
    for day in ("monday", "tuesday"):
        (tmp_path / "kicks" / day).mkdir(parents=True)
        tbt.write(tmp_path / "kicks" / day / "a.sdds", tbt.TbtData(bunches, 200, [4, 9]))
    run = cli("anomalies", "kicks", "--no-plots", out="run")
    failures = pd.read_csv(run.directory / "failures.csv")
    assert failures.iloc[:3, :6].fillna("").to_numpy().tolist() == [
        ["M5", "Y", 2, 4, "flat", "intermittent"],
        ["M3", "X", 4, 4, "flat", "always"],
        ["M0", "X", 0, 4, "", "healthy"],
    ]
    assert (run.directory / "tuesday_a.sdds_bunchID9.bad_bpms_y").read_text().startswith("M5 Flat BPM")
    assert (run.directory / "monday_a.sdds_bunchID4.bad_bpms_y").read_text() == ""


def test_turns_and_known_bad_options(cli, tmp_path):
    table = make_ring_table(list("ABCDEFGIJKLM"))
    table.loc[150, "C"] += 3
    table.to_csv(tmp_path / "kick.csv", index=False)
    (tmp_path / "bad.txt").write_text("a\nZ9\n")
    late = cli("anomalies", "kick.csv", "--turns", "100:", "--no-plots", out="late")
    assert "at turn 150" in (late.directory / "kick.csv.bad_bpms_x").read_text()
    early = cli(
        "anomalies", "kick.csv", "--turns", "0:100", "--known-bad", "bad.txt", "--no-plots", out="early"
    )
    assert (early.directory / "kick.csv.bad_bpms_x").read_text() == "A Known bad BPM\n"
    assert early.summary["notes"] == ["Listed as known bad, but not in the data: Z9."]
    assert "200 turns" in cli("anomalies", "kick.csv", "--turns", "300:400", out="past", status=2).stderr


def test_no_oscillation_is_reported_and_names_are_escaped(cli, tmp_path):
    special_names = ["=1+1", "[red]", "$x$", "<b>"]
    table = make_ring_table([*special_names, *"ABCDEFGIJKLM"], amplitude=0)
    table[special_names] *= 10
    table.to_csv(tmp_path / "kick.csv", index=False)
    run = cli("anomalies", "kick.csv", "--kind", "kick", out="run")
    table = read_anomalies(run)
    assert "No oscillation" in run.summary["verdict"]
    assert table["tune"].isna().all()
    assert table["bpm"][table["faulty"]].tolist() == ["'=1+1", *special_names[1:]]
    assert all(name in run.stdout for name in special_names)
    assert "&lt;b&gt;" in (run.directory / "report.html").read_text(encoding="utf-8")


def test_all_flat_monitors_are_reported(cli, tmp_path):
    (make_ring_table(list("ABCDE")) * 0).to_csv(tmp_path / "kick.csv", index=False)
    assert cli("anomalies", "kick.csv", "--method", "knn", out="run").summary["reasons"] == {"flat": 5}


def test_feature_outliers_name_their_column(cli, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["current", "loss"])
    table.loc[7, "loss"], table.loc[9, "current"] = 20, np.nan
    table.assign(name=[f"shot {row}" for row in range(200)]).to_csv(tmp_path / "shots.csv", index=False)
    table = read_anomalies(cli("anomalies", "shots.csv", "--set", "data.kind=features", out="run"))
    assert table[table["faulty"]][["name", "reason"]].to_numpy().tolist() == [
        ["shot 7", "outlier, most of all in loss"],
        ["shot 9", "missing values"],
    ]


def test_search_ranks_trials_by_labels(cli, tmp_path):
    shutil.copy(LABELS, tmp_path / "labels.csv")
    spec = "task: anomalies\ndata: {example: kick}\nsearch: {grid: {model.threshold: [0.3, 1, 50]}}\n"
    (tmp_path / "spec.yaml").write_text(spec)
    assert "needs `labels`" in cli("gridsearch", "spec.yaml", "--jobs", 1, out="unlabelled", status=2).stderr
    run = cli("gridsearch", "spec.yaml", "--set", "labels=labels.csv", "--no-plots", "--jobs", 1, out="run")
    trials = pd.read_csv(run.directory / "trials.csv").set_index("model.threshold")
    assert trials["errors"].idxmin() == 1
    assert trials.loc[1, ["missed", "removed"]].tolist() == [6, 0]


def test_optics_without_matching_names_are_rejected(cli, tmp_path):
    make_ring_table(list("ABCDE")).to_csv(tmp_path / "kick.csv", index=False)
    assert "`optics`" in cli("anomalies", "kick.csv", "--optics", TWISS, out="r", status=2).stderr


@pytest.mark.parametrize("has_optics", [False, True])
def test_measured_lhc_kicks(cli, reference_data, has_optics):
    directory = reference_data / "bpm"
    flags = ["--optics", directory / "lhc_b1_injection.twiss.dat"] if has_optics else []
    table = read_anomalies(cli("anomalies", directory / "lhc_2024", *flags, "--no-plots", out="run"))
    merged = table.merge(pd.read_csv(directory / "lhc_2024_labels.csv")).query("label != 'unsure'")
    is_healthy = merged["label"] == "healthy"
    assert len(merged) == 3044 + 104
    assert (~merged["faulty"] & ~is_healthy).sum() <= 1
    assert (merged["faulty"] & is_healthy).sum() <= 6
    assert merged[is_healthy].groupby("plane")["tune"].median().tolist() == pytest.approx(
        [0.27, 0.322], abs=5e-5
    )


def test_measured_files_of_other_machines(cli, reference_data):
    table = read_anomalies(cli("anomalies", reference_data / "bpm" / "*.sdds", "--no-plots", out="run"))
    unkicked = table[table["file"] == "superkekb_no_kick.sdds"]
    assert set(unkicked["bpm"][unkicked["faulty"]]) == {"MQEAE20", "MQEAE25", "MQD3E18"}
    assert unkicked.groupby("plane")["tune"].median().tolist() == pytest.approx(
        [np.nan, 0.4], abs=5e-4, nan_ok=True
    )
    assert (table.query("file == 'sps.sdds'")["reason"] == "NaN readings").sum() == 4


@pytest.mark.parametrize(("columns", "method"), [(3, "auto"), (30, "knn")])
def test_likely_feature_table_requires_explicit_layout(cli, tmp_path, columns, method):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, columns))).add_prefix("f")
    table.to_csv(tmp_path / "shots.csv", index=False)
    failure = cli("anomalies", "shots.csv", "--method", method, status=2)
    assert "--kind features" in failure.stderr
    explicit = cli("anomalies", "shots.csv", "--set", "data.monitors=columns", "--no-plots", out="explicit")
    assert explicit.summary["channels"] == columns


def test_terminal_lists_every_faulty_monitor(cli):
    run = cli("anomalies", "--no-plots", out="run")
    faulty = read_anomalies(run).query("faulty")
    assert len(faulty) > 15
    answer, caveat = run.summary["verdict"].splitlines()
    assert len(answer) <= 110
    assert sum(map(int, re.findall(r"\d+", answer.partition(": ")[2]))) == len(faulty)
    assert caveat.endswith("add --optics FILE.")
    assert set(faulty["bpm"]) <= set(run.stdout.replace(",", " ").split())


def test_api_with_in_memory_inputs_matches_command(cli):
    simulation = cli(
        "simulate",
        "bpm",
        "--turns",
        200,
        "--set",
        "simulation.misinstalled=0.04",
        "--no-plots",
        out="simulation",
    )
    table, twiss = simulation.directory / "bpm.csv", simulation.directory / "twiss.tfs"
    command_table = read_anomalies(cli("anomalies", table, "--optics", twiss, "--no-plots", out="run"))
    result = dacli.anomalies(
        pd.read_csv(table), optics=tfs.read(twiss), labels=pd.read_csv(simulation.directory / "labels.csv")
    )
    assert result.anomalies["reason"].tolist() == command_table["reason"].fillna("").tolist()
    assert (result.metrics["missed"], result.metrics["removed"]) == (0, 0)
    assert {"gain", "rolled", "swapped with", "swapped planes", "own line"} <= set(result.metrics["reasons"])
    assert all(result.plot(name).get_children() for name in ("calibration", "signals-1", "signals-2"))
    assert len(repr(result)) < 600

    unlabelled = dacli.anomalies(
        make_ring_table(list("ABCDEFGIJKLM")), plane="Y", turns=(0, 100), known_bad=["c"]
    )
    assert unlabelled.faulty[["bpm", "plane", "reason"]].to_numpy().tolist() == [["C", "Y", "known bad"]]
    assert unlabelled.diagnoses[0].kick.turn_count == 100


@pytest.mark.parametrize(
    ("monitor_count", "amplitude", "turn_count", "cause"),
    [(12, 0, 200, "No oscillation"), (3, 1, 200, "Under 4 monitors"), (12, 1, 20, "Under 24 turns")],
)
def test_skipped_test_makes_the_verdict_inconclusive(monitor_count, amplitude, turn_count, cause):
    table = make_ring_table([f"M{number}" for number in range(monitor_count)], amplitude)[:turn_count]
    result = dacli.anomalies(table.rename_axis("turn").reset_index())
    assert result.summary["health"] == "inconclusive"
    assert cause in result.verdict
    assert "healthy" not in result.verdict


def test_verdict_names_both_groups():
    names = [f"M{number}" for number in range(30)]
    table = make_ring_table(names)
    table[names[:18]] = make_ring_table(names, amplitude=0)[names[:18]]
    result = dacli.anomalies(table, tunes=(0.3, 0.2))
    assert result.metrics["disagreements"][0]["groups"] == [names[:18], names[18:]]
    assert "18 monitors have the fault 'no beam signal' and 12 do not" in result.verdict
    assert "M0, M1 and 16 more. Without: M18, M19 and 10 more" in result.verdict


def test_beam_loss_and_padding_are_reported():
    table = make_ring_table([f"M{number}" for number in range(30)])
    table[150:] = np.random.default_rng(1).normal(0, 3, (50, 30))
    table.loc[:1, "M4"] = 0
    result = dacli.anomalies(table)
    assert "All 30 channels look healthy.\nThe beam was lost at turn 150" in result.verdict
    assert result.verdict.endswith("were not tested: add --optics FILE.")
    assert "turns 0 to 149" in result.notes[0]
    assert result.notes[1].endswith("M4.")


@pytest.mark.parametrize(
    ("file", "tunes"),
    [("beam_lost.csv.gz", [0.28]), ("zero_filled_plane.csv.gz", [0.28, 0.31])],
)
def test_edge_case_files_have_one_noisy_monitor(reference_data, file, tunes):
    result = dacli.anomalies(reference_data / "awkward" / "bpm" / file)
    assert result.faulty[["bpm", "reason"]].to_numpy().tolist() == [["PU07", "noisy"]]
    assert [diagnosis.tune for diagnosis in result.diagnoses] == pytest.approx(tunes, abs=1e-4)


@pytest.mark.parametrize("option", [{"write_clean": True}, {"known_bad": ["A"]}, {"optics": TWISS}])
def test_monitor_options_are_rejected_for_features(option):
    with pytest.raises(InputError, match=next(iter(option))):
        dacli.anomalies(make_ring_table(list("ABC")), kind="features", **option)


@pytest.mark.parametrize("kick_count", [1, 2])
def test_threads_do_not_change_the_result(kick_count):
    settings = KickSettings(monitors=130, turns=2000)  # Large enough to be threaded.
    kicks = [kick for seed in range(kick_count) for kick in simulate_kick(settings, seed).kicks]
    serial, threaded = (dacli.anomalies(kicks, jobs=jobs).anomalies for jobs in (1, 2))
    pd.testing.assert_frame_equal(serial, threaded, check_exact=True)


def test_small_kick_does_not_import_joblib():
    code = f"import sys, dacli; dacli.anomalies({str(KICK)!r}, jobs=2); sys.exit('joblib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
