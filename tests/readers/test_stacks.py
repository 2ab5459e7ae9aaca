import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from scipy.io import savemat

from dacli.errors import InputError
from dacli.readers.samples import open_samples, read_samples
from dacli.simulate.images import quadrupole_scan
from dacli.unsupervised.rows import map_blocks

K1 = np.linspace(-1, 1, 11)
FRAMES = quadrupole_scan(K1, (14, 18), np.random.default_rng(0))


def make_directory_writer(suffix, save):
    def write_directory(path):
        path.mkdir()
        for shot, frame in enumerate(FRAMES):
            save(path / f"shot{shot}{suffix}", frame)

    return write_directory


def write_with_pillow(path, frame, **options):
    Image.fromarray(frame).save(path, **options)


def write_lzw_stack(path):
    first, *others = map(Image.fromarray, FRAMES)
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("entry/camera/frames", data=FRAMES, compression="gzip")
        file["entry/camera/dark"], file["entry/magnets/k1"] = FRAMES[0], K1


def write_hdf5_groups(path):
    with h5py.File(path, "w") as file:
        for shot, frame in enumerate(FRAMES):
            file[f"shot_{shot}/image"], file[f"shot_{shot}/k1"] = frame, K1[shot]


def write_matlab_73(path, version=b"7.3"):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["frames"], file["k1"] = np.moveaxis(FRAMES, 0, 2).T, K1[None]
    with path.open("r+b") as stream:
        stream.write(b"MATLAB %b MAT-file" % version)


def write_animated_png(path, still_images=()):
    first, *others = map(Image.fromarray, [*still_images, *FRAMES])
    first.save(path, save_all=True, append_images=others, default_image=bool(still_images))


def write_twelve_bit_pgm(path, frame):
    path.write_bytes(b"P5\n# camera 1\n18 14\n4095\n" + frame.astype(">u2").tobytes())


def write_linked_hdf5(path):
    write_hdf5(path.with_name("data.h5"))
    with h5py.File(path, "w") as file:
        file["entry/data"] = h5py.ExternalLink("/acquisition/data.h5", "entry/camera/frames")
        file["entry/magnets"] = h5py.ExternalLink("data.h5", "entry/magnets")


def write_virtual_hdf5(path):
    write_hdf5(path.with_name("data.h5"))
    layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
    layout[:] = h5py.VirtualSource("data.h5", "entry/camera/frames", FRAMES.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("frames", layout)


def make_settings_writer(name):
    def write_directory(path):
        path.mkdir()
        WRITERS[name](path / name)
        np.save(path / "k1.npy", K1)
        np.savez(path / "correctors.npz", currents=np.ones((11, 3)))

    return write_directory


WRITERS = {
    "png": make_directory_writer(".png", write_with_pillow),
    "tiff": make_directory_writer(".TIF", lambda path, frame: tifffile.imwrite(path, frame, byteorder=">")),
    "npy": make_directory_writer(".npy", np.save),
    "stack.tif": lambda path: tifffile.imwrite(path, FRAMES.astype(float), bigtiff=True),
    "imagej.tif": lambda path: tifffile.imwrite(path, FRAMES, imagej=True, truncate=True),
    "lzw.tif": write_lzw_stack,
    "volume.tif": lambda path: tifffile.imwrite(path, FRAMES, volumetric=True, tile=(2, 16, 16)),
    "planes.tif": lambda path: tifffile.imwrite(path, FRAMES, photometric="minisblack", planarconfig=2),
    "white.tif": lambda path: tifffile.imwrite(path, 65535 - FRAMES, photometric="miniswhite"),
    "pgm": make_directory_writer(".pgm", write_twelve_bit_pgm),
    "text_pgm": make_directory_writer(
        ".pgm", lambda path, frame: np.savetxt(path, frame, "%d", header="P2 18 14 4095", comments="")
    ),
    "animated.png": write_animated_png,
    "still_and_animated.png": lambda path: write_animated_png(path, [0 * FRAMES[0]]),
    "virtual.h5": write_virtual_hdf5,
    "k1_linked.h5": write_linked_hdf5,
    "k1_74.mat": lambda path: write_matlab_73(path, b"7.0"),
    **{f"k1_beside_{name}": make_settings_writer(name) for name in ("stack.npy", "stack.tif", "npy", "png")},
    "stack.npy": lambda path: np.save(path, FRAMES),
    "channel.npy": lambda path: np.save(path, FRAMES[..., None]),
    "first_axis.mat": lambda path: savemat(path, {"frames": FRAMES}),
    "last_axis.mat": lambda path: savemat(path, {"frames": np.moveaxis(FRAMES, 0, 2)}),
    "k1.mat": lambda path: savemat(path, {"scan": {"frames": np.moveaxis(FRAMES, 0, 2), "k1": K1}}),
    "k1_73.mat": write_matlab_73,
    "k1.npz": lambda path: np.savez_compressed(path, frames=FRAMES, k1=K1),
    "k1.h5": write_hdf5,
    "k1_groups.h5": write_hdf5_groups,
    "k1_files": make_directory_writer(
        ".npz", lambda path, frame: np.savez(path, image=frame, k1=K1[int(path.stem[4:])])
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_all_formats_yield_identical_frames(name, tmp_path):
    WRITERS[name](tmp_path / name)
    samples = read_samples([tmp_path / name])
    assert samples.shape == (14, 18)
    np.testing.assert_array_equal(samples.values, FRAMES.reshape(11, -1))
    np.testing.assert_array_equal(
        open_samples([tmp_path / name]).rows[np.array([7, 2])], samples.values[[7, 2]]
    )
    blocks = map_blocks(np.copy, open_samples([tmp_path / name]).rows, "", jobs=2, block_size=2)
    np.testing.assert_array_equal(np.concatenate(list(blocks)), samples.values)
    if name.startswith("k1"):
        np.testing.assert_array_equal(samples.labels["k1"], K1)
        np.testing.assert_array_equal(read_samples([tmp_path / name], columns=["k1"]).values, K1[:, None])


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P"])
def test_eight_bit_grey_is_read_in_any_colour_mode(mode, tmp_path):
    grey = (FRAMES[3] // 16).astype(np.uint8)
    Image.fromarray(grey).convert(mode).save(tmp_path / "shot.png")
    np.testing.assert_array_equal(read_samples([tmp_path / "shot.png"]).values, grey.reshape(1, -1))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_compressed_min_is_white_tiff_is_inverted_once(dtype, tmp_path):
    stored = (FRAMES[3] // 16).astype(dtype)
    write_with_pillow(path := tmp_path / "shot.tif", stored, compression="tiff_lzw")
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags["PhotometricInterpretation"].overwrite(0)
    np.testing.assert_array_equal(read_samples([path]).values[0], np.iinfo(dtype).max - stored.ravel())


@pytest.mark.parametrize("name", ["k1_linked.h5", "virtual.h5"])
def test_linked_file_is_read_once_and_named_if_missing(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert len(read_samples([tmp_path]).values) == 11  # The directory has each frame once.
    (tmp_path / "data.h5").unlink()
    with pytest.raises(InputError, match=r"data.h5, which is not in its directory"):
        read_samples([tmp_path / name])


@pytest.mark.parametrize(
    ("dtype", "marker"),
    [
        *((dtype, np.iinfo(dtype).max) for dtype in ("u2", "i2", "u4", "i4", "u8")),
        *(
            ("u4", 65535),
            ("f4", 2**32 - 1),
            ("i4", -1),
            ("i4", -2),
            ("i2", -32768),
            ("u2", 0),
            ("f4", np.nan),
        ),
    ],
)
def test_detector_gaps_are_filled_from_their_edges(dtype, marker):
    frames = (FRAMES + 1).astype(dtype)
    expected = frames.copy()
    frames[:, :, 7:9], expected[:, :, 7:9] = marker, expected[:, :, [6, 9]]
    samples = read_samples(frames)
    np.testing.assert_array_equal(samples.values, expected.reshape(11, -1))
    assert "28 masked pixels" in samples.notes[0]


def test_wide_integer_marker_in_one_frame_is_filled():
    frames = FRAMES.astype("u4")
    frames[4, 0, 0] = 2**32 - 1
    assert read_samples(frames).values[4, 0] in (FRAMES[4, 0, 1], FRAMES[4, 1, 0])


def test_saturation_and_negative_noise_are_not_masks():
    spot = np.exp(-np.sum(np.square(np.mgrid[-7:7, -9:9]), axis=0) / 4)
    saturated = (spot * np.linspace(1000, 2000, 11)[:, None, None]).clip(max=255).astype("u1")
    for frames in (saturated, 255 - saturated, np.random.default_rng(0).integers(-2, 3, FRAMES.shape)):
        np.testing.assert_array_equal(read_samples(frames).values, frames.reshape(11, -1))


@pytest.mark.parametrize("key", ["image", "shot", None])
def test_sidecar_table_provides_labels(key, tmp_path):
    WRITERS["png"](directory := tmp_path / "scan")
    table = pd.DataFrame(
        {"image": [f"C:\\data\\shot{shot}.png" for shot in range(11)], "shot": range(11), "k1": K1}
    )
    (table[[key, "k1"]][::-1] if key else table[["k1"]]).to_csv(directory / "SETTINGS.CSV", index=False)
    (directory / "Thumbs.db").write_bytes(b"\0\1")
    np.testing.assert_allclose(read_samples([directory]).labels["k1"], K1)


def test_shape_distinguishes_profile_files_from_frames(tmp_path):
    WRITERS["npy"](tmp_path / "scan")
    assert "data.shape=[18]" in read_samples([tmp_path / "scan"]).notes[0]
    np.testing.assert_array_equal(
        read_samples([tmp_path / "scan"], shape=(18,)).values, FRAMES.reshape(-1, 18)
    )


@pytest.mark.parametrize(("name", "save"), [("png", write_with_pillow), ("npy", np.save)])
def test_shape_mismatch_error_names_the_file(name, save, tmp_path):
    WRITERS[name](tmp_path / name)
    save(tmp_path / name / f"shot4.{name}", FRAMES[4, 1:])
    with pytest.raises(InputError, match=r"shot4.*13 × 18"):
        read_samples([tmp_path / name])


@pytest.mark.parametrize(
    "name", ["png", "stack.tif", "imagej.tif", "lzw.tif", "stack.npy", "k1.h5", "k1.mat"]
)
def test_truncated_file_is_rejected(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    file = path / "shot5.png" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{file.name} is damaged"):
        read_samples([path])


def test_oversized_stack_is_rejected_before_reading(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("frames", (10**6, 1000, 1000), "u2", chunks=(1, 1000, 1000))
    with pytest.raises(InputError, match="limits"):
        open_samples([tmp_path / "huge.h5"])
