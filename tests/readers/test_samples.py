import numpy as np
import pandas as pd
import pytest

from dacli.errors import InputError
from dacli.readers.samples import read_samples, select_features

VALUES = np.random.default_rng(0).normal(size=(12, 20)).round(3)
BINS = pd.DataFrame(VALUES).add_prefix("bin")
TIMES = pd.DataFrame(VALUES, columns=np.linspace(-1, 1, 20).round(3))

WRITERS = {
    "plain.csv": lambda path: BINS.to_csv(path, index=False),
    "index.csv": lambda path: BINS.to_csv(path),
    "numbered.csv": lambda path: pd.DataFrame(VALUES).to_csv(path, index=False),
    "times.csv": lambda path: TIMES.to_csv(path, index=False),
    "times_and_index.csv": lambda path: TIMES.to_csv(path),
    "bare.txt": lambda path: np.savetxt(path, VALUES),
    "counted.txt": lambda path: np.savetxt(path, np.column_stack([40 * np.arange(12), VALUES])),
    "tagged.csv": lambda path: BINS.assign(mode=[1, 2] * 6, ms=np.arange(12) / 3, who="a").to_csv(
        path, index=False
    ),
    "stack.npy": lambda path: np.save(path, np.asfortranarray(VALUES.astype(">f8"))),
    "stack.npz": lambda path: np.savez(path, profiles=VALUES, frame=np.arange(12), axis=np.arange(20)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_all_layouts_yield_identical_features(name, tmp_path):
    WRITERS[name](tmp_path / name)
    np.testing.assert_allclose(read_samples([tmp_path / name]).values, VALUES)


@pytest.mark.parametrize(
    ("name", "is_label"),
    [
        *((name, True) for name in ("frame", "Shot No.", "shotID", "true_label", "Time [ms]")),
        *((name, False) for name in ("rise_time", "target current", "cluster_size", "target", "t")),
    ],
)
def test_labels_are_detected_by_name(name, is_label, tmp_path):
    pd.DataFrame(VALUES[:, :2], columns=["voltage", name]).to_csv(tmp_path / "a.csv", index=False)
    assert list(read_samples([tmp_path / "a.csv"]).labels) == [name] * is_label


def test_columns_and_labels_override_detection(tmp_path):
    BINS.to_csv(tmp_path / "a.csv", index_label="frame")
    samples = read_samples([tmp_path / "a.csv"], columns=["Frame", "bin1*"], labels=["bin1?"])
    assert samples.names == ("frame", "bin1")
    with pytest.raises(InputError, match="'frame'"):
        read_samples([tmp_path / "a.csv"], labels=["fram"])


def test_files_are_concatenated_by_column_name(tmp_path):
    BINS[:5].to_csv(tmp_path / "a2.csv", index=False)
    BINS[5:].iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "a10.csv", index=False)
    samples = read_samples([tmp_path])
    np.testing.assert_allclose(samples.values, VALUES)
    assert samples.labels["file"].tolist() == ["a2.csv"] * 5 + ["a10.csv"] * 7


def test_text_cell_error_names_column_and_row(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1.5,2\n0.5,oops\n3.5,4\n")
    with pytest.raises(InputError, match=r"'b'.*'oops'.*row 2"):
        read_samples([tmp_path / "a.csv"])


def test_numbers_with_units_are_not_detected_as_labels(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1.5,2.0 kV\n0.5,2.5 kV\n3.5,4.1 kV\n")
    with pytest.raises(InputError, match="column 'b'"):
        read_samples([tmp_path / "a.csv"])


def test_images_keep_their_shape_and_a_single_image_is_one_sample(tmp_path):
    np.save(tmp_path / "stack.npy", VALUES.reshape(12, 4, 5))
    np.save(tmp_path / "one.npy", VALUES[0].reshape(4, 5))
    stack = read_samples([tmp_path / "stack.npy"])
    assert stack.shape == (4, 5)
    single = select_features(read_samples([tmp_path / "one.npy"]), (), (4, 5), "the model")
    np.testing.assert_array_equal(single.values, VALUES[:1])
    with pytest.raises(InputError, match=r"4 × 5.*5 × 4"):
        select_features(stack, (), (5, 4), "the model")


def test_one_of_several_stacks_must_be_named(tmp_path):
    np.savez(tmp_path / "a.npz", first=VALUES, second=2 * VALUES)
    np.testing.assert_array_equal(read_samples([tmp_path / "a.npz"], array="second").values, 2 * VALUES)
    with pytest.raises(InputError, match="first, second"):
        read_samples([tmp_path / "a.npz"])


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_nothing_is_unpickled(name, save, tmp_path):
    save(tmp_path / name, np.array([[FailOnUnpickle()]]))
    with pytest.raises(InputError, match="Python objects"):
        read_samples([tmp_path / name])


@pytest.mark.parametrize(("order", "shape"), [(range(6), (2, 3)), ([0, 3, 1, 4, 2, 5], (6,))])
def test_pixels_named_in_row_major_order_form_an_image(tmp_path, order, shape):
    names = [f"pixel_{index // 3}_{index % 3}" for index in order]
    pd.DataFrame(np.eye(6) / 2, columns=names).to_csv(tmp_path / "images.csv", index=False)
    assert read_samples([tmp_path / "images.csv"]).shape == shape


def test_unnamed_time_column_and_row_numbers_are_labels(tmp_path):
    values = np.random.default_rng(0).normal(size=(30, 20))
    np.savetxt(tmp_path / "profiles.txt", np.c_[0.37 * np.arange(30), values])
    np.testing.assert_allclose(read_samples([tmp_path / "profiles.txt"]).values, values)
    table = pd.DataFrame({"current": values[:, 0], "step": np.arange(30), "gap": 5 + 2 * np.arange(30)})
    table.to_csv(tmp_path / "scan.csv", index=False)
    assert read_samples([tmp_path / "scan.csv"]).names == ("current", "gap")
