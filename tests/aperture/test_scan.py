import numpy as np
import pytest

from dacli.aperture.scan import Scan, fill_scan_gaps

MAX_TURN = 100


@pytest.mark.parametrize(
    ("amplitudes", "lower_bound"),
    [
        ([1, 2, 3, 4, 6, 7, 8], 4),
        ([1, 3, 4, 5, 6], 1),
        ([1, 2, 3, 3 + 1e-7, 4, 9, 10], 4),
        (np.round(np.delete(2 + np.arange(20) / 15, 9), 2), 2.53),
        (np.geomspace(1, 20, 12), 20),
        ([2, 4, 6, *np.linspace(6.1, 8, 20)], 8),
        ([*np.linspace(1, 3, 21), 4, 5, 6, 7, 8], 8),
    ],
    ids=["gap", "early gap", "overlapping jobs", "rounded", "uneven", "coarse core", "coarse edge"],
)
@pytest.mark.parametrize("has_second_scan", [False, True])
def test_the_lower_bound_stops_at_a_gap_but_not_at_a_change_of_step(amplitudes, lower_bound, has_second_scan):
    scans = [
        Scan.from_particles(*np.broadcast_arrays(45, values, MAX_TURN, False))
        for values in (amplitudes, np.pi * np.arange(1, 30) / 7)
    ]
    scan = fill_scan_gaps(scans[: 1 + has_second_scan])[0]
    assert np.ravel(scan.bounds(MAX_TURN)) == pytest.approx([lower_bound, max(amplitudes)])
