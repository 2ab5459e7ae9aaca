"""Camera frames and unusual rows, through the command line and the Python functions."""

import re
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dacli
from dacli import cluster, reduce
from dacli.simulate.images import quadrupole_scan

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format-1"
FAULTS = ["no beam"] * 6 + ["saturated", "displaced"]
K1 = np.resize(np.linspace(-1, 1, 15), 150)


def simulate_scan(random_state, strengths=K1, faulty=True):
    gain, shift = np.ones(len(strengths)), np.zeros(len(strengths))
    if faulty:
        gain[:6], gain[6], shift[7] = 0, 4, 0.15
    frames = quadrupole_scan(strengths, (32, 40), np.random.default_rng(random_state), gain=gain, shift=shift)
    frames[:, 3, 4] = 4095
    return frames


def apply_model(data, model, **options):
    return dacli.predict(data, saved_model=model, **options)


def assert_only_faults_are_unusual(rows):
    assert rows["reason"][:8].tolist() == FAULTS
    assert (rows["unusual"] == (rows["novelty"] > 1)).all()
    assert rows["unusual"][8:].mean() < 0.01


@pytest.mark.parametrize("run_task", [reduce, cluster])
def test_faulty_shots_are_unusual_in_training_and_new_data(run_task, tmp_path):
    fitted = run_task(simulate_scan(0), **({"clusters": 3} if run_task is cluster else {}))
    assert_only_faults_are_unusual(fitted.rows)
    assert "8 frames are unusual: no beam (6), saturated (1), displaced (1)." in fitted.verdict
    assert len(lines := fitted.verdict.splitlines()) <= 3
    assert max(map(len, lines)) <= 110
    assert sum(table.in_terminal for table in fitted.report.tables) == 1
    assert_only_faults_are_unusual(apply_model(simulate_scan(1), fitted.save(tmp_path / "run", None)).rows)


@pytest.mark.parametrize("stream_threshold", [np.inf, 0])
def test_cleaning_preserves_saturation_with_negative_polarity(stream_threshold, monkeypatch):
    monkeypatch.setattr("dacli.tasks.samples.pipeline.STREAM_THRESHOLD", stream_threshold)
    frames = simulate_scan(0)
    frames[:, 3, 4] = frames[:, 3, 5]
    for steps in ({}, {"roi": (0, 32, 0, 40)}):
        assert reduce(4095 - frames, **steps).rows["reason"][6] == "saturated"


@pytest.mark.parametrize("name", ["psb_rotation", "psb_phase_noise"])
def test_faulty_rows_are_unusual_among_measured_profiles(name, reference_data):
    profiles = pd.read_csv(reference_data / "profiles" / f"{name}.csv", index_col="frame").to_numpy()
    empty = np.random.default_rng(0).choice(profiles[:, :20].ravel(), (6, profiles.shape[1]))
    clipped = profiles[30].clip(max=profiles.min() + 0.7 * np.ptp(profiles[30]))
    rows = reduce(np.r_[empty, [clipped, np.roll(profiles[60], profiles.shape[1] // 20)], profiles]).rows
    assert rows.index[rows["unusual"]].tolist() == list(range(8))


@pytest.mark.parametrize("command", ["reduce", "cluster"])
def test_image_directory_is_reported_as_frames(cli, tmp_path, command):
    (tmp_path / "scan").mkdir()
    for shot, frame in enumerate(simulate_scan(0)[:40]):
        Image.fromarray(frame).save(tmp_path / "scan" / f"shot_{shot}.png")
    outcome = cli(command, "scan", "--no-plots", out="raw")
    text = " ".join(outcome.stdout.split()).replace("rows.csv", "")
    assert "1 hot pixel, at (x, y) = (4, 3)" in " ".join(outcome.summary["notes"])
    assert {"centroid_x", "size_y"} <= set(text.split())
    assert not re.search(r"\b(rows?|columns?|scaling)\b", " ".join([text, *outcome.summary["notes"]]))
    assert "--hot-pixels" not in str(
        cli(command, "scan", "--hot-pixels", "--no-plots", out="clean").summary["notes"]
    )


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        (["cam2_0.png", "cam2_1.png", "cam2_2.png", "cam2_12.png"], [0, 1, 2, 12]),
        (["a.png", "b.png", "c.png", "d.png"], [1, 2, 3, 4]),
        (["a_5.png", "a_6.png", "b_5.png", "b_6.png"], [1, 2, 3, 4]),
    ],
)
def test_frames_are_drawn_at_the_numbers_in_their_names(tmp_path, names, numbers):
    for name, frame in zip(names, simulate_scan(0, K1[:4], faulty=False), strict=True):
        Image.fromarray(frame).save(tmp_path / name)
    bottom_axes = reduce(tmp_path, components=1).plot("moments").axes[-1]
    assert bottom_axes.lines[0].get_xdata().tolist() == numbers
    assert "pixels" in bottom_axes.get_ylabel()


def test_saved_model_repeats_the_cleaning_steps(cli, tmp_path):
    frames = simulate_scan(0)[:40]
    (tmp_path / "scan").mkdir()
    for shot, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / "scan" / f"{shot}.png")
    pd.DataFrame({"k1": K1[:40]}).to_csv(tmp_path / "scan" / "k1.csv", index=False)
    np.save(tmp_path / "dark.npy", frames[:6])
    steps = ["--background", "dark.npy", "--hot-pixels", "--roi", "2:32,0:40", "--binning", 2]
    fitted = cli("reduce", "scan", *steps, "--jobs", 1, out="fitted")
    assert "40 frames of 15 × 20 pixels" in fitted.summary["verdict"]
    assert {"unusual", "novelty", "moments"} <= {path.stem for path in fitted.directory.glob("plots/*")}
    moments = pd.read_csv(fitted.directory / "moments.csv")[8:]
    np.testing.assert_allclose(moments["size_x"], 40 * np.hypot(0.04, 0.07 * (K1[8:40] - 0.4)), rtol=0.08)
    np.testing.assert_allclose(moments[["centroid_x", "centroid_y"]].mean(), [19.5, 15.5], atol=0.2)
    assert pd.read_csv(fitted.directory / "follows.csv")["k1"][0] > 0.8

    latent = pd.read_csv(fitted.directory / "latent.csv").filter(like="component")
    applied = cli("predict", "scan/12.png", "--model", "fitted", "--no-plots", out="applied").directory
    np.testing.assert_allclose(pd.read_csv(applied / "latent.csv"), latent[12:13], atol=1e-6)
    brighter = apply_model(frames + 100, fitted.directory, background=frames[:6] + 100)
    np.testing.assert_allclose(brighter.latent, latent, atol=0.1)
    decoded = apply_model(latent, fitted.directory, inverse=True)
    np.testing.assert_allclose(apply_model(decoded.details, fitted.directory).latent, latent, atol=1e-6)
    with pytest.raises(dacli.InputError, match="background"):
        apply_model(frames, fitted.directory, clean={"binning": 4})


def test_streamed_results_match_in_memory_results(monkeypatch, tmp_path):
    options = {"components": 4, "background": "border", "binning": 2}
    in_memory, in_memory_clustering = (
        reduce(simulate_scan(0), **options),
        cluster(simulate_scan(0), clusters=3, **options),
    )
    monkeypatch.setattr("dacli.tasks.samples.pipeline.STREAM_THRESHOLD", 0)
    streamed = reduce(simulate_scan(0), **options)
    assert "read in parts" in " ".join(streamed.notes)
    applied = apply_model(simulate_scan(0), streamed.save(tmp_path / "run", None))
    for result in (streamed, applied):
        np.testing.assert_allclose(result.latent, in_memory.latent, atol=1)
        np.testing.assert_allclose(result.rows["error"], in_memory.rows["error"], rtol=1e-3)
        np.testing.assert_allclose(result.moments[8:], in_memory.moments[8:], rtol=1e-3)
        assert_only_faults_are_unusual(result.rows)
    assert streamed.metrics["explained_variance"] == pytest.approx(
        in_memory.metrics["explained_variance"], abs=1e-5
    )
    assert applied.metrics["rms_error"] == pytest.approx(
        np.sqrt(np.mean(in_memory.rows["error"] ** 2)), rel=1e-3
    )
    streamed_clustering = cluster(simulate_scan(0), clusters=3, **options)
    assert streamed_clustering.clusters.equals(in_memory_clustering.clusters)
    assert streamed_clustering.plot("typical").axes


def test_surrogate_uses_per_shot_values_and_flags_novel_rows(tmp_path):
    with h5py.File(path := tmp_path / "scan.h5", "w") as file:
        file["frames"], file["k1"], file["shot"] = (
            simulate_scan(0, K1 / 2, False)[:60],
            K1[:60] / 2,
            np.arange(60),
        )
    fitted = dacli.run({"task": "surrogate", "data": {"path": path}, "outputs": {"path": path}})
    assert fitted.metrics["input_components"] == 1
    assert not fitted.rows["unusual"].any()
    model = fitted.save(tmp_path / "run", None)
    predicted = apply_model(pd.DataFrame({"k1": [-0.5, 0.03, 0.5, 0.6]}), model)
    assert predicted.rows["unusual"].tolist() == [False, False, False, True]
    assert not apply_model(path, model).rows["unusual"].any()
    shots = simulate_scan(1, np.array([-0.3, 0.1, 0.3, -1.5, 0.2, 0]), False)
    shots[4], shots[5, 14:18] = 40, 40
    inverted = apply_model(shots, model, inverse=True)
    np.testing.assert_allclose(inverted.inputs["k1"][:3], [-0.3, 0.1, 0.3], atol=0.15)
    assert inverted.rows["unusual"].tolist() == [False] * 3 + [True] * 3


def test_inversion_flags_out_of_range_inputs_and_unexplained_outputs(tmp_path):
    settings = np.random.default_rng(0).uniform(-1, 1, (80, 2))
    response = np.array([[1, 0, 1], [0, 1, 1]])
    sides = {"data": {"path": settings}, "outputs": {"path": settings @ response}}
    model = dacli.run({"task": "surrogate", "model": {"kind": "ridge"}, **sides}).save(tmp_path / "run", None)
    outputs = np.array([[0.5, 0.2, 0.7], [1.2, 0, 1.2], [0.5, 0.2, 0.5]])
    reasons = apply_model(outputs, model, inverse=True).rows["reason"].fillna("")
    assert reasons.tolist() == ["", "outside known inputs", "output not explained"]


def test_rescaled_rows_are_unusual_and_data_frame_index_is_kept(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"qx": rng.normal(0.31, 0.01, 80), "chroma": rng.choice([5, 15], 80) + rng.normal(size=80)}
    )
    table.index = pd.Index(rng.permutation(80), name="knob")
    fitted = cluster(table, clusters=2)
    assert fitted.clusters["knob"].tolist() == table.index.tolist()
    scaled = table / table.std(ddof=0)
    errors = np.sqrt(
        ((scaled - scaled.groupby(fitted.clusters["cluster"].to_numpy()).transform("mean")) ** 2).mean(axis=1)
    )
    np.testing.assert_allclose(fitted.rows["error"], errors)
    applied = apply_model(table * [1, 1000], fitted.save(tmp_path / "run", None))
    assert applied.rows["unusual"].all()
    assert "80 rows are unusual: unlike training rows (80)" in applied.verdict


@pytest.mark.parametrize("task", ["reduce", "cluster", "surrogate"])
def test_result_as_saved_model_matches_its_run_directory(task, tmp_path):
    frames = simulate_scan(0, K1[:40], faulty=False)
    outputs = {"outputs": {"path": K1[:40, None]}} if task == "surrogate" else {}
    fitted = dacli.run({"task": task, "data": {"path": frames}, **outputs})
    actual, expected = (apply_model(frames, model) for model in (fitted, fitted.save(tmp_path / "run", None)))
    assert actual.verdict == expected.verdict
    for name, table in expected.frames.items():
        pd.testing.assert_frame_equal(actual.frames[name], table)


def test_apply_requires_a_saved_model():
    with pytest.raises(dacli.InputError, match="saved_model"):
        dacli.run({"task": "apply", "data": {"path": np.eye(3)}, "saved_model": None})


@pytest.mark.parametrize("run", ["pca", "kmeans", "dbscan"])
def test_format_1_model_reports_errors_without_novelty(run):
    result = apply_model(FORMAT_1 / "samples.csv", FORMAT_1 / "runs" / run)
    assert (result.rows["error"] > 0).all()
    assert result.rows[["novelty", "unusual"]].isna().all(axis=None)
    assert "cannot tell which rows are unusual" in result.notes[-1]


def test_format_1_surrogate_checks_its_input_range():
    table = pd.read_csv(FORMAT_1 / "samples.csv")
    table.loc[0, "a"] += 1000
    rows = apply_model(table, FORMAT_1 / "runs" / "surrogate-ridge").rows
    assert rows.index[rows["unusual"]].tolist() == [0]
