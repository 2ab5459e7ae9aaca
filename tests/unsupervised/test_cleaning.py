import numpy as np
import pytest

from dacli.errors import InputError
from dacli.unsupervised.cleaning import FrameCleaner, find_hot_pixels, find_persistent_hot_pixels
from dacli.unsupervised.moments import compute_moments
from tests.unsupervised.spots import NOISE, make_spot


def test_cleaning_equals_its_steps_and_keeps_the_moments_to_camera_pixels():
    dark = 100 + 5 * NOISE
    cleaner = FrameCleaner((90, 120), (10, 75, 8, 110), 3, dark[10:75, 8:110])
    cleaned = FrameCleaner.from_arrays(cleaner.to_arrays())((make_spot() + dark).reshape(1, -1)).reshape(
        1, 21, 34
    )
    np.testing.assert_allclose(
        cleaned[0], make_spot()[10:73, 8:110].reshape(21, 3, 34, 3).sum((1, 3)), atol=1e-9
    )
    moments = cleaner.to_camera_pixels(compute_moments(cleaned))[0]
    np.testing.assert_allclose(moments, [make_spot().sum(), 55.3, 41.7, 7, 4], rtol=0.002)


def test_hot_pixels_are_found_alone_in_pairs_and_in_corners_but_a_sharp_spot_is_kept():
    frame = make_spot() + make_spot(20, 20, 0.8, 0.8) + NOISE
    assert len(find_hot_pixels(frame)) == 0
    hot = [0, 700, 701, 42 * 120 + 55]
    frame.flat[hot] += 900
    assert find_hot_pixels(frame).tolist() == hot


def test_a_persistent_hot_pixel_is_replaced_even_under_the_beam():
    frames = np.array([make_spot(x) + NOISE for x in (15, 25, 48, 90, 100)])
    truth = frames.copy()
    frames[:, 41, 55] += 100
    cleaner = FrameCleaner((90, 120), (0, 90, 0, 120), hot_pixels=find_persistent_hot_pixels(frames))
    assert len(find_hot_pixels(frames[2])) == 0
    np.testing.assert_allclose(cleaner(frames), truth.reshape(5, -1), atol=25)


@pytest.mark.parametrize(("region", "binning"), [((0, 91, 0, 5), 1), ((5, 5, 0, 5), 1), ((0, 4, 0, 9), 5)])
def test_a_region_or_binning_outside_the_frame_is_rejected(region, binning):
    with pytest.raises(InputError, match=r"`roi`|`binning`"):
        FrameCleaner((90, 120), region, binning)
