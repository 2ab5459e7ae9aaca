"""A fit with bad cells equals the fit without their rows, and keeps rare classes and heavy tails."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine

import dacli
from dacli.simulate.images import quadrupole_scan
from dacli.simulate.profiles import bunch_profiles

PROFILES = bunch_profiles(160, 32, 0.02, np.random.default_rng(0))[0]
BAD_ROWS = [0, 7, 8, 50, 90, 159]


def corrupt_cells(values):
    values = values.copy()
    values[BAD_ROWS, [3, 3, 3, 3, 9, 1]] = 65535, 65535, 65535, 65535, -9999, 1e30
    return values


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (PROFILES, {}),
        (PROFILES, {"scale": "standard", "method": "ica", "components": 2}),
        (load_wine().data, {"components": 3}),
    ],
)
def test_reduction_equals_that_without_the_bad_rows(values, options):
    result = dacli.reduce(corrupt_cells(values), **options)
    expected = dacli.reduce(np.delete(values, BAD_ROWS, axis=0), **options)
    np.testing.assert_allclose(result.latent.drop(BAD_ROWS), expected.latent)
    np.testing.assert_allclose(result.latent, result.details.encode(corrupt_cells(values)))
    assert result.metrics["held_out_explained_variance"] == expected.metrics["held_out_explained_variance"]
    assert result.rows["unusual"][BAD_ROWS].all()
    assert result.verdict.splitlines()[2].endswith("The fit excludes 6.")


def test_a_saved_model_also_gives_its_error_without_the_unusual_rows():
    model = dacli.reduce(PROFILES, components=4)
    metrics = dacli.predict(corrupt_cells(PROFILES), model=model).metrics
    assert metrics["rms_error"] > 1000
    assert metrics["ordinary_rms_error"] == pytest.approx(model.metrics["rms_error"], rel=0.05)


@pytest.mark.parametrize("options", [{"clusters": 4}, {"method": "dbscan", "components": 4, "radius": 0.3}])
def test_clustering_equals_that_without_the_bad_rows(options):
    result = dacli.cluster(corrupt_cells(PROFILES), **options)
    expected = dacli.cluster(np.delete(PROFILES, BAD_ROWS, axis=0), **options)
    np.testing.assert_array_equal(result.clusters.drop(BAD_ROWS), expected.clusters)


def test_streamed_fit_excludes_a_bad_frame(monkeypatch):
    monkeypatch.setattr("dacli.tasks.samples.pipeline.STREAM_THRESHOLD", 0)
    frames = quadrupole_scan(np.linspace(-1, 1, 40), (16, 20), np.random.default_rng(0))
    frames[5, 2, 3] = 65535
    result, expected = (dacli.reduce(stack, components=2) for stack in (frames, np.delete(frames, 5, axis=0)))
    np.testing.assert_allclose(result.latent.drop(5), expected.latent, atol=0.01)


def test_surrogate_ignores_bad_inputs_outputs_and_unpaired_rows():
    rng = np.random.default_rng(0)
    inputs, response = rng.normal(size=(160, 3)), rng.normal(size=(3, 14))
    outputs, unpaired, bad_inputs = corrupt_cells(inputs @ response), inputs[:2] @ response, inputs.copy()
    bad_inputs[20, 1] = unpaired[1, 5] = 65535
    sides = {"data": bad_inputs, "outputs": outputs, "unpaired_outputs": unpaired}
    spec = {"task": "surrogate", "model": {"kind": "ridge"}, "compress_outputs": {"components": 3}}
    result = dacli.run(spec | {key: {"path": values} for key, values in sides.items()})
    np.testing.assert_allclose(result.details.predict(inputs), inputs @ response, atol=1e-4)
    assert result.metrics["excluded"] == 7
    assert result.rows["unusual"][[*BAD_ROWS, 20]].all()


def test_rare_class_keeps_its_cluster():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["qx", "chroma"])
    table.loc[294:, "qx"] += 200
    result = dacli.cluster(table, clusters=2, scale="none")
    assert result.rows["unusual"][294:].all()
    assert result.clusters["cluster"].tolist() == [0] * 294 + [1] * 6


def test_rare_class_of_integer_profiles_is_fitted():
    profiles = PROFILES.copy()
    profiles[:5] = 3 * np.roll(profiles[:5], 10, axis=1)
    metrics = dacli.reduce((100 * profiles).round(), components=2).metrics
    assert (metrics["unusual"], metrics["excluded"]) == (5, 0)


def test_heavy_tail_is_marked_but_fitted():
    result = dacli.reduce(np.random.default_rng(0).standard_t(3, (2000, 3)), components=2)
    assert result.metrics["unusual"] > 0
    assert result.metrics["excluded"] == 0
