import h5py
import numpy as np
import pytest
from scipy.io import savemat

from dacli.errors import InputError
from dacli.readers.array_files import is_array_file, open_arrays

STACK = np.arange(60, dtype=np.uint16).reshape(3, 4, 5)
CHARGE = np.array([0.5, 1.5, 2.5])
NAMES = ["BPM.1", "BPM.22", "é"]


def write_matlab_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["scan/frames"], file["scan/charge"], file["turns"] = STACK.T, CHARGE[:, None], [[7.0]]
        for index, name in enumerate(NAMES):
            file[f"#refs#/{index}"] = np.frombuffer(name.encode("utf-16-le"), "<u2")[:, None]
            file[f"#refs#/{index}"].attrs["MATLAB_class"] = np.bytes_("char")
        cells = [[file[f"#refs#/{index}"].ref] for index in range(3)]
        file.create_dataset("names", data=cells, dtype=h5py.ref_dtype).attrs["MATLAB_class"] = np.bytes_(
            "cell"
        )
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")


def write_matlab_5(path):
    savemat(path, {"scan": {"frames": STACK, "charge": CHARGE}, "turns": 7, "names": np.array(NAMES, object)})


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["scan/frames"], file["scan/charge"], file["turns"] = STACK.astype(">u2"), CHARGE, 7
        file["names"] = NAMES


def write_npz(path):
    arrays = {"scan/frames": np.asfortranarray(STACK), "scan/charge": CHARGE, "turns": 7, "names": NAMES}
    with path.open("wb") as stream:
        np.savez_compressed(stream, **arrays, settings={"never": "unpickled"})


@pytest.mark.parametrize("write_file", [write_matlab_73, write_matlab_5, write_hdf5, write_npz])
def test_all_formats_yield_identical_arrays(tmp_path, write_file):
    write_file(path := tmp_path / ("scan.npz" if write_file is write_npz else "scan.dat"))
    assert is_array_file(path)
    with open_arrays(path) as arrays:
        shapes = {name: array.shape for name, array in arrays.items()}
        assert shapes == {"scan/frames": (3, 4, 5), "scan/charge": (3,), "turns": (), "names": (3,)}
        assert arrays["names"].read().tolist() == NAMES
        assert arrays["turns"].read() == 7
        assert arrays["scan/charge"].read(slice(1, 9)).tolist() == [1.5, 2.5]
        np.testing.assert_array_equal(arrays["scan/frames"].read(slice(1, 3)), STACK[1:3])
        np.testing.assert_array_equal(arrays["scan/frames"].read(slice(2, 4), axis=2), STACK[..., 2:4])
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match="damaged"), open_arrays(path):
        pass


def test_records_are_split_into_fields(tmp_path):
    records = np.array(
        [(b"a", 1.5, [1, 2]), (b"b", 2.5, [3, 4])], [("name", "S1"), ("q", "f4"), ("xy", "i2", 2)]
    )
    np.save(tmp_path / "shots.npy", records)
    with open_arrays(tmp_path / "shots.npy") as arrays:
        values = {name: array.read(slice(1, 2)).tolist() for name, array in arrays.items()}
    assert values == {"shots/name": ["b"], "shots/q": [2.5], "shots/xy": [[3, 4]]}


def test_oversized_array_allows_only_partial_reads(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("frames", (10**6, 1000, 1000), "u2", chunks=(1, 1000, 1000))
    with open_arrays(tmp_path / "huge.h5") as arrays:
        assert arrays["frames"].read(slice(5, 6)).shape == (1, 1000, 1000)
        with pytest.raises(InputError, match="limit"):
            arrays["frames"].read()
