import io

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score

from dacli import examples

PROFILES = examples.data_path("profiles")
WINE = load_wine(as_frame=True).frame


@pytest.fixture
def run_cli(cli):
    def call_cli(*arguments, out="run", status=0):
        return cli(*arguments, "--no-plots", "--jobs", 1, out=out, status=status)

    return call_cli


def write_spec(directory, **keys):
    (directory / "spec.yaml").write_text(yaml.safe_dump(keys))
    return directory / "spec.yaml"


def get_plot_names(outcome):
    return {path.stem for path in (outcome.directory / "plots").iterdir()}


def test_reduction_matches_svd_and_decodes_its_latent_file(cli, run_cli):
    reduced = cli("reduce", PROFILES, "--components", 3, "--jobs", 1, out="reduced")
    table = pd.read_csv(PROFILES, index_col="frame")
    left, singular_values, right = np.linalg.svd(table - table.mean(), full_matrices=False)
    assert reduced.summary["explained_variance"] == pytest.approx(
        sum(singular_values[:3] ** 2) / sum(singular_values**2)
    )
    assert reduced.summary["held_out_explained_variance"] == pytest.approx(0.96, abs=0.02)
    assert {"variance", "components", "reconstructions", "latent_map", "waterfall"} <= get_plot_names(reduced)

    decoded = run_cli("predict", reduced.directory / "latent.csv", "--model", reduced.directory, "--inverse")
    expected = table.mean().to_numpy() + (left[:, :3] * singular_values[:3]) @ right[:3]
    np.testing.assert_allclose(
        pd.read_csv(decoded.directory / "decoded.csv", index_col="frame"), expected, atol=1e-5
    )


@pytest.mark.parametrize(("command", "file"), [("reduce", "latent.csv"), ("cluster", "clusters.csv")])
def test_a_saved_model_matches_columns_by_name(command, file, run_cli, tmp_path):
    WINE.to_csv(tmp_path / "wine.csv", index=False)
    WINE.iloc[:, ::-1].assign(extra=1.5).to_csv(tmp_path / "shuffled.csv", index=False)
    WINE.drop(columns="hue").to_csv(tmp_path / "short.csv", index=False)
    fitted = run_cli(command, "wine.csv", out="fitted")
    applied = run_cli("predict", "shuffled.csv", "--model", "fitted")
    expected = pd.read_csv(fitted.directory / file)
    pd.testing.assert_frame_equal(pd.read_csv(applied.directory / file)[expected.columns], expected)
    assert fitted.summary["scaling"] == "standard"
    assert "hue" in run_cli("predict", "short.csv", "--model", "fitted", out="rejected", status=2).stderr


@pytest.mark.parametrize("method", ["kmeans", "dbscan"])
def test_clustering_recovers_simulated_regimes_and_config_reproduces_it(method, cli, run_cli):
    simulated = run_cli(
        "simulate", "profiles", "--frames", 150, "--set", "simulation.unpaired=1", out="simulated"
    ).directory
    options = "--method", method, "--components", 5, "--jobs", 1
    fitted = cli("cluster", simulated / "profiles.csv", *options, out="fitted")
    clusters = pd.read_csv(fitted.directory / "clusters.csv")
    assert list(clusters) == ["frame", "cluster"]
    assert adjusted_rand_score(pd.read_csv(simulated / "regimes.csv")["regime"], clusters["cluster"]) > 0.9
    assert get_plot_names(fitted) == {"cluster_order", "typical", "latent_map", "choice"}
    assert pd.read_csv(run_cli("train", fitted.directory / "config.yaml").directory / "clusters.csv").equals(
        clusters
    )


def test_rows_with_missing_values_are_skipped_or_filled(run_cli, tmp_path):
    table = pd.read_csv(PROFILES).assign(dead=np.nan, cluster="given")
    table.loc[3, "bin30"], table.loc[7, "bin2"] = np.nan, np.inf
    table.to_csv(tmp_path / "gaps.csv", index=False)
    skipped = run_cli("cluster", "gaps.csv", "--clusters", 4, out="skipped")
    clusters = pd.read_csv(skipped.directory / "clusters.csv")
    assert list(clusters) == ["frame", "input_cluster", "cluster"]
    assert clusters.index[clusters["cluster"].isna()].tolist() == [3, 7]
    assert "data row 4, 'bin30'" in " ".join(skipped.summary["notes"])
    filled = run_cli("cluster", "gaps.csv", "--clusters", 4, "--set", "data.missing=fill").directory
    assert pd.read_csv(filled / "clusters.csv")["cluster"].tolist() == clusters["cluster"].ffill().tolist()


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        ("a,b\n1,2\n1,2\n1,2\n", ["reduce"], "constant"),
        ("a,b\n1,2\n3,1\n", ["reduce"], "at least 3"),
        ("a,b\nx,y\nz,w\nu,v\n", ["cluster"], "no numeric"),
        ("a,b\n1,2\n3,-1\n2,2\n", ["reduce", "--method", "nmf"], "negative"),
        ("a,b\n1,2\n3,1\n2,1e300\n", ["reduce"], "beyond"),
        ("a,b\n1,2\n3,1\n2,2\n", ["cluster", "--clusters", 4], "model.clusters"),
        ("a,b,c\n1,,2\n,1,3\n2,2,\n3,1,2\n", ["reduce"], "missing=fill"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(text, arguments, cause, run_cli, tmp_path):
    (tmp_path / "bad.csv").write_text(text)
    assert cause in run_cli(*arguments, "bad.csv", status=2).stderr


def encode_file(save):
    save(stream := io.BytesIO(), WINE.to_numpy()[:8, :3])
    return stream.getvalue()


VALID_FILES = {
    "a.npy": encode_file(np.save),
    "a.npz": encode_file(np.savez),
    "a.csv": WINE.iloc[:8, :3].to_csv().encode(),
}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(VALID_FILES)), st.integers(0, 300), st.integers(0, 9), st.binary(max_size=9))
def test_a_corrupted_file_succeeds_or_is_rejected(run_cli, tmp_path_factory, name, offset, length, noise):
    file = tmp_path_factory.mktemp("corrupted") / name
    file.write_bytes(VALID_FILES[name][:offset] + noise + VALID_FILES[name][offset + length :])
    assert run_cli("reduce", file, out=file.parent / "run", status=None).status in (0, 2)


def test_a_surrogate_of_images_beats_the_uncompressed_model_and_inverts(cli, run_cli, tmp_path):
    fitted = cli("train", examples.get_spec_path("surrogate"), "--jobs", 1, out="fitted")
    assert fitted.summary["rms_error"] < fitted.summary["uncompressed"]["rms_error"]
    assert get_plot_names(fitted) == {"predictions", "agreement", "inversions"}
    inputs = np.load(examples.data_path("images"))["unpaired_inputs"][:5].astype(float)
    np.save(tmp_path / "inputs.npy", inputs)
    predicted = (
        run_cli("predict", "inputs.npy", "--model", "fitted", out="predicted").directory / "predictions.npy"
    )
    recovered = np.load(
        run_cli("predict", predicted, "--model", "fitted", "--inverse").directory / "inputs.npy"
    )
    assert np.std(recovered - inputs) < 0.15 * np.std(inputs)


def test_pairs_are_matched_by_their_index_and_the_rest_are_unpaired(run_cli, tmp_path):
    inputs = WINE[["hue", "proline"]]
    inputs.to_csv(tmp_path / "in.csv", index_label="shot")
    outputs = (inputs["hue"] - inputs["proline"] / 1000).rename("loss").sample(40, random_state=0)
    outputs.to_csv(tmp_path / "out.csv", index_label="shot")
    spec = write_spec(tmp_path, task="surrogate", data={"path": "in.csv"}, outputs={"path": "out.csv"})
    summary = run_cli("train", spec, "--set", "model.kind=ridge").summary
    assert (summary["training_pairs"], summary["test_pairs"]) == (32, 8)
    assert summary["explained_variance"] == pytest.approx(1)
    outputs.to_csv(tmp_path / "out.csv", index=False)
    assert "178 inputs but 40 outputs" in run_cli("train", spec, out="rejected", status=2).stderr


@pytest.mark.parametrize(
    ("task", "key", "values", "best"),
    [
        ("reduce", "model.components", [1, 4], 4),
        ("cluster", "model.clusters", [2, 4, 6], 4),
        ("surrogate", "compress_inputs.components", [1, 10], 10),
    ],
)
def test_a_search_ranks_on_validation_rows(task, key, values, best, run_cli, tmp_path):
    example = yaml.safe_load(examples.get_spec_path(task).read_text())
    if task == "surrogate":
        example |= {"model": {"kind": "ridge"}, "unpaired_inputs": None, "unpaired_outputs": None}
    searched = run_cli(
        "gridsearch", write_spec(tmp_path, **example, search={"grid": {key: values}, "folds": 2})
    )
    section, name = key.split(".")
    assert yaml.safe_load((searched.directory / "best.yaml").read_text())[section][name] == best


def test_the_first_component_follows_the_measured_bunch_length(run_cli, reference_data):
    file = reference_data / "profiles" / "psb_rotation.csv"
    latent = pd.read_csv(run_cli("reduce", file, "--components", 2).directory / "latent.csv")
    profiles = pd.read_csv(file, index_col="frame").to_numpy()
    lengths = np.sum(profiles > profiles.min() + 0.2 * np.ptp(profiles), axis=1)
    assert abs(np.corrcoef(latent["component_1"], lengths)[0, 1]) > 0.95


def write_paired_spec(directory, input_shots, output_shots):
    """The output of a shot is twice its input."""
    setting = np.random.default_rng(0).normal(size=100)
    pd.DataFrame({"shot": input_shots, "x": setting[input_shots]}).to_csv(directory / "x.csv", index=False)
    pd.DataFrame({"shot": output_shots, "y": 2 * setting[output_shots]}).to_csv(
        directory / "y.csv", index=False
    )
    sides = {"data": {"path": "x.csv"}, "outputs": {"path": "y.csv"}}
    return write_spec(directory, task="surrogate", model={"kind": "ridge"}, **sides)


def test_partly_overlapping_tables_are_paired_by_index(run_cli, tmp_path):
    outcome = run_cli("train", write_paired_spec(tmp_path, np.arange(60), np.arange(40, 100)))
    assert outcome.summary["explained_variance"] > 0.999


def test_pairing_by_position_must_agree_with_a_non_unique_index(run_cli, tmp_path):
    shots = np.array([*range(30), 7])
    outcome = run_cli("train", write_paired_spec(tmp_path, shots, shots[::-1]), status=2)
    assert "'shot' is 0 in the inputs but 7" in " ".join(outcome.stderr.split())
    assert (
        run_cli("train", write_paired_spec(tmp_path, shots, shots), out="b").summary["explained_variance"]
        > 0.999
    )


@pytest.mark.parametrize("damage", [lambda anchors: anchors[1:], lambda anchors: anchors * np.nan])
def test_a_clustering_with_damaged_anchors_is_rejected(run_cli, damage):
    path = run_cli("cluster", PROFILES, "--clusters", 4, out="fitted").directory / "model.npz"
    with np.load(path) as saved:
        arrays = dict(saved)
    np.savez(path, **arrays | {"clusterer.anchors": damage(arrays["clusterer.anchors"])})
    assert "damaged" in run_cli("predict", PROFILES, "--model", path, status=2).stderr
