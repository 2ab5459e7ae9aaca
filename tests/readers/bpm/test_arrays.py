import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from scipy.io import loadmat, savemat

from dacli.errors import InputError
from dacli.readers.bpm.content import ReadOptions
from dacli.readers.bpm.kicks import read_kicks, read_recording, rewrite_recording
from dacli.simulate.monitors import simulate_kick
from dacli.simulate.settings import KickSettings

KICKS = simulate_kick(KickSettings(monitors=60, turns=48, faults=0)).kicks
NAMES, (X, Y) = KICKS[0].names, (kick.readings for kick in KICKS)


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w", **options) as file:
        file.update(arrays)


def write_matlab_73(path, version=b"7.3"):
    write_hdf5(path, {"x": X.T, "y": Y.T}, userblock_size=512)
    with path.open("r+b") as stream:
        stream.write(b"MATLAB %b MAT-file" % version)


LAYOUTS = {
    "named.npz": lambda path: np.savez(path, x=X, y=Y, names=NAMES, energy=6.0),
    "transposed.npz": lambda path: np.savez_compressed(path, hor=X.T, ver=Y.T, sum=X.T, bpms=NAMES),
    "stacked.npy": lambda path: np.save(path, [X, Y]),
    "planes.h5": lambda path: write_hdf5(
        path, {"tbt/pos_x": X.T, "tbt/pos_y": Y.T, "bpm": np.array(NAMES, "S")}
    ),
    "channels.h5": lambda path: write_hdf5(
        path,
        {
            f"{name}/{p}": row
            for p, readings in zip("xy", (X, Y), strict=True)
            for name, row in zip(NAMES, readings, strict=True)
        },
    ),
    "structure.mat": lambda path: savemat(path, {"data": {"X": X, "Z": Y, "names": np.array(NAMES, object)}}),
    "large.mat": write_matlab_73,
    "large-7.0.mat": lambda path: write_matlab_73(path, b"7.0"),
}


def modify_readings(kicks):
    return [
        replace(kick, readings=-kick.readings * np.append(np.nan, np.ones(59))[:, None]) for kick in kicks
    ]


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_round_trips(tmp_path, name):
    LAYOUTS[name](path := tmp_path / name)
    recording = read_recording(path)
    assert [kick.plane for kick in recording.kicks] == ["X", "Y"]
    assert recording.kicks[1].names[1] == ("2" if name.startswith(("stacked", "large")) else NAMES[1])
    np.testing.assert_array_equal([kick.readings for kick in recording.kicks], [X, Y])
    path.write_bytes(rewrite_recording(recording, modify_readings))
    np.testing.assert_array_equal(read_kicks(path)[1].readings, modify_readings(KICKS)[1].readings)


def test_esrf_file_has_multiple_kicks_and_a_names_file(tmp_path):
    path = tmp_path / "kicks.mat"
    savemat(path, {"allx": np.dstack([X.T, 2 * X.T]), "allz": np.dstack([Y.T, 2 * Y.T]), "current": 5})
    (tmp_path / "bpm_names.json").write_text(json.dumps(NAMES))
    recording = read_recording(path)
    assert [(k.bunch, k.plane, k.names) for k in recording.kicks] == [
        (b, p, NAMES) for b in (0, 1) for p in "XY"
    ]
    np.testing.assert_array_equal(recording.kicks[3].readings, 2 * Y)
    path.write_bytes(rewrite_recording(recording, modify_readings))
    assert loadmat(path)["current"] == 5
    np.testing.assert_array_equal(loadmat(path)["allz"][:, 1:, 1], -2 * Y[1:].T)


def test_integer_dataset_is_rewritten_as_float(tmp_path):
    write_hdf5(path := tmp_path / "counts.h5", {"x": (1000 * X).astype("i2")})
    path.write_bytes(rewrite_recording(read_recording(path), modify_readings))
    assert np.isnan(read_kicks(path)[0].readings).all(axis=1).tolist() == [True] + [False] * 59


def test_readings_in_a_linked_file_are_not_rewritten(tmp_path):
    write_hdf5(tmp_path / "data.h5", {"x": X})
    write_hdf5(path := tmp_path / "master.h5", {"x": h5py.ExternalLink("data.h5", "x")})
    with pytest.raises(InputError, match="links 'x' to another HDF5 file"):
        rewrite_recording(read_recording(path), modify_readings)


def test_monitor_axis_is_inferred_from_spectrum_except_for_noise():
    for array in (X, X.T):
        np.testing.assert_array_equal(read_kicks(array)[0].readings, X)
    noise = np.random.default_rng(0).normal(size=(40, 50))
    with pytest.raises(InputError, match=r"data\.monitors"):
        read_kicks(noise)
    assert read_kicks(noise, ReadOptions(monitors="columns"))[0].readings.shape == (50, 40)


def test_ambiguous_arrays_require_columns_option():
    with pytest.raises(InputError, match="a, b"):
        read_kicks({"a": X, "b": Y})
    (kick,) = read_kicks({"a": X, "b": Y}, ReadOptions(columns={"y": "b"}))
    assert (kick.plane, kick.readings.tolist()) == ("Y", Y.tolist())
