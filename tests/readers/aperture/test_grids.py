import numpy as np
import pytest

from dacli.readers.aperture.grids import restore_precision


def restore_amplitudes(*parts):
    amplitude = np.concatenate(parts)
    return restore_precision({"angle": np.full(len(amplitude), 45.0), "amplitude": amplitude})["amplitude"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "grid", [2 + np.arange(60) / 15, np.arange(8, 40) / 8, np.geomspace(5, 20, 25), 90 * np.arange(1, 7) / 7]
)
def test_rounded_values_are_replaced_by_their_originals(grid, dtype):
    parts = grid, grid[::2].round(3).astype(dtype), grid[1::3].round(2).astype(dtype)
    expected = np.concatenate([grid, grid[::2], grid[1::3]])
    np.testing.assert_allclose(restore_amplitudes(*parts), expected, rtol=2e-7)


@pytest.mark.parametrize(
    "parts",
    [
        (np.arange(4, 20) / 2, [6.55]),
        (np.arange(4, 20) / 2, 6.5 + 0.5 ** np.arange(2, 9)),
        (np.arange(2, 14, 2), 12 + np.arange(1, 9) / 25),
        (np.arange(20, 50) / 10, np.arange(20, 50) / 10 + 1e-3),
        (np.arange(2, 9), np.arange(400, 600) / 100),
        ([2.1333], 2 + np.arange(30) / 15 + 1e-5, 2 + np.arange(30) / 15 - 1e-5),
    ],
    ids=["extra point", "bisection", "coarse core", "twins", "finer pass", "scatter"],
)
def test_distinct_values_are_kept(parts):
    np.testing.assert_array_equal(restore_amplitudes(*parts), np.concatenate(parts))
