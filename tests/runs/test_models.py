import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.errors import InputError
from dacli.examples import data_path
from dacli.runs.models import read_model, write_model
from dacli.serialization import SavedModel

MODEL = SavedModel("forecast", {"step": 100}, {"weights": np.arange(6.0).reshape(2, 3)})


def encode_model():
    stream = io.BytesIO()
    write_model(MODEL, stream)
    return stream.getvalue()


@given(st.data())
def test_a_damaged_model_is_refused_or_else_intact(tmp_path_factory, data):
    content = bytearray(encode_model())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(0, 255))
    file = tmp_path_factory.mktemp("damaged") / "model.npz"
    file.write_bytes(content)
    try:
        model = read_model(file)
    except InputError:
        return
    assert (model.task, model.metadata) == (MODEL.task, MODEL.metadata)
    assert all((array == MODEL.arrays["weights"]).all() for array in model.arrays.values())


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    header = json.dumps({"format_version": 1, "task": "forecast", "metadata": {}})
    np.savez(tmp_path / "model.npz", **{"dacli.json": header, "payload": np.array([Payload()])})
    with pytest.raises(InputError, match="not a dacli model"):
        read_model(tmp_path)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"x": np.zeros(3)}, "not written by dacli"),
        ({"dacli.json": '{"format_version": 99}'}, "newer dacli"),
        ({"dacli.json": '{"format_version": 1, "task": "forecast", "metadata": {}}'}, "damaged"),
        ({"dacli.json": '{"format_version": 1, "task": "forecast", "metadata": {}}', "da": [np.nan]}, "NaN"),
    ],
)
def test_foreign_and_newer_models_are_named_as_such(cli, entries, message):
    np.savez("model.npz", **entries)
    assert message in cli("predict", data_path("ring-10k"), "--model", "model.npz", status=2).stderr


def test_a_newer_run_directory_is_refused_by_every_command(cli, tmp_path):
    (tmp_path / "summary.json").write_text('{"format_version": 99}')
    (tmp_path / "model.npz").write_bytes(encode_model())
    for command in (["predict", "x.csv", "--model", "."], ["compare", "."], ["gridsearch", "--resume", "."]):
        assert "format version 99" in cli(*command, status=2).stderr
