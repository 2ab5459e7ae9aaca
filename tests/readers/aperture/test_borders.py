import gzip
import struct

import numpy as np
import pytest

from dacli.errors import InputError
from dacli.readers.aperture.study import read_study

ANGLES = np.radians([180, 135, 90, 45, 0])
RADII = np.array([20.0, 10, 5, 10, 12])
"""In mm. With the weights 1/8, 1/4, 1/4, 1/4 and 1/8, their mean is 10.25."""


def make_points(radii=RADII):
    """Return the columns x, y and sLost, in metres."""
    return np.column_stack([radii * np.cos(ANGLES) / 1000, radii * np.sin(ANGLES) / 1000, ANGLES])


def encode_elegant(pages, mode="binary", byte_order="<", currents=None):
    header = (
        f"SDDS1\n!# {'little' if byte_order == '<' else 'big'}-endian\n"
        '&description text="n-line aperture search--input: a&b.ele", &end\n'
        "&parameter name=Step, type=long, &end\n"
        "&parameter name=Version, type=string, fixed_value=unknown, &end\n"
        "&parameter name=SVNVersion, type=string, &end\n"
        + ("&parameter name=SF.K2, type=double, &end\n" if currents else "")
        + "".join(f"&column name={name}, units=m, type=double, &end\n" for name in ("x", "y", "sLost"))
        + f"&data mode={mode}, &end\n"
    )
    content = header.encode()
    for step, points in enumerate(pages):
        varied = currents[step : step + 1] if currents else []
        if mode == "ascii":
            rows = (" ".join(map(str, row)) for row in points)
            content += "\n".join(map(str, ["! page", step, "abc", *varied, len(points), *rows, ""])).encode()
        else:
            content += struct.pack(f"{byte_order}3i3s{len(varied)}d", len(points), step, 3, b"abc", *varied)
            content += points.astype(f"{byte_order}f8").tobytes("F" if "column_major" in mode else "C")
    return content


def format_bmad(radii_by_delta):
    text = "# da_param%n_turn = 2000\n# da_param%n_angle = 5\n## gnuplot plotting command:\n"
    for delta, radii in radii_by_delta.items():
        text += f'\n\n"pz ={delta:14.9f}"\n"x_ref_orb = 0.003"  # offset\n#  x  y  turn_lost\n'
        text += "".join(f"{x:14.9f}{y:14.9f}     37   Lost_Pos_XQF\n" for x, y, _ in make_points(radii))
    return text


def read_da(path, **options):
    return [curve.da.item() for curve in read_study(path, **options).curves]


@pytest.mark.parametrize(
    "options", [{}, {"byte_order": ">"}, {"mode": "ascii"}, {"mode": "binary, column_major_order=1"}]
)
def test_elegant_pages_are_seeds(tmp_path, options):
    content = encode_elegant([make_points(), make_points(2 * RADII)], **options)
    (tmp_path / "run.aper.gz").write_bytes(gzip.compress(content))
    study = read_study(tmp_path)
    assert (study.names, study.unit, study.turns_known) == (["1", "2"], "mm", False)
    assert "5.000 mm, for seed 1" in study.notes[0]
    assert read_da(tmp_path) == pytest.approx([10.25, 20.5])
    assert read_da(tmp_path, average="minimum") == pytest.approx([5, 10])


def test_elegant_files_with_one_page_are_seeds(tmp_path):
    for seed in (3, 4):
        (tmp_path / f"run{seed}.aper").write_bytes(encode_elegant([make_points(seed * RADII)]))
    assert read_study(tmp_path).names == ["3", "4"]


def test_elegant_varied_quantity_is_a_scan_key(tmp_path):
    pages = [make_points(scale * RADII) for scale in (1, 2, 3, 4)]
    (tmp_path / "run.aper").write_bytes(encode_elegant(pages, currents=[0.5, 0.5, 1.5, 1.5]))
    labels = read_study(tmp_path).labels.to_dict("list")
    assert labels == {"SF.K2": [0.5, 0.5, 1.5, 1.5], "seed": ["1", "2", "1", "2"]}


def test_elegant_rays_without_a_stable_point_are_zero(tmp_path):
    unstable, partial = np.tile([1.0, -1, 0], (5, 1)), make_points(RADII * [0, 1, 0, 1, 1])
    (tmp_path / "run.aper").write_bytes(encode_elegant([unstable, partial, unstable[:0]]))
    assert read_da(tmp_path) == pytest.approx([0, 6.5, 0])


def test_elegant_ray_without_a_loss_is_a_lower_bound(tmp_path):
    points = make_points()
    points[0, 2] = np.finfo(float).max
    (tmp_path / "run.aper").write_bytes(encode_elegant([points]))
    assert "lower bound" in read_study(tmp_path).notes[0]


def test_written_curves_of_elegant_can_be_read_again(cli, tmp_path):
    (tmp_path / "run.aper").write_bytes(encode_elegant([make_points()]))
    cli("curves", tmp_path / "run.aper", "--no-plots", "--out", tmp_path / "out")
    assert read_da(tmp_path / "out/curves.csv") == pytest.approx([10.25])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_bmad_blocks_are_a_scan_over_delta(tmp_path, encoding):
    (tmp_path / "da.dat").write_text(format_bmad({0: RADII, -0.01: RADII / 2, 0.01: RADII / 2}), encoding)
    study = read_study(tmp_path)
    assert (study.labels["delta"].tolist(), study.max_turn, study.unit) == ([-0.01, 0, 0.01], 2000, "mm")
    assert read_da(tmp_path) == pytest.approx([5.125, 10.25, 5.125])
    assert read_da(tmp_path, average="minimum", select={"delta": 0}) == pytest.approx([5])


@pytest.mark.parametrize(
    "content",
    [
        encode_elegant([make_points()]),
        encode_elegant([make_points()], "ascii"),
        format_bmad({0: RADII}).encode(),
    ],
    ids=["binary", "ascii", "bmad"],
)
@pytest.mark.parametrize("missing_bytes", [30, 60, 130])
def test_truncated_border_file_is_rejected(tmp_path, content, missing_bytes):
    (tmp_path / "da.dat").write_bytes(content[:-missing_bytes])
    with pytest.raises(InputError, match="truncated"):
        read_study(tmp_path)


def test_ascii_row_with_a_missing_value_is_rejected(tmp_path):
    (tmp_path / "run.aper").write_bytes(encode_elegant([make_points()], "ascii").replace(b"0.012 ", b""))
    with pytest.raises(InputError, match="5 rows of 3 values"):
        read_study(tmp_path)
