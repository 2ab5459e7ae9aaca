import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dacli.unsupervised.moments import compute_moments, detect_polarity, is_saturated
from tests.unsupervised.spots import NOISE, X, Y, make_spot


@given(st.floats(40, 80), st.floats(1.5, 8), st.floats(-50, 50), st.sampled_from([1, -1]))
def test_moments_are_those_of_the_gaussian_on_any_sloping_background(x, size, slope, polarity):
    frames = (polarity * make_spot(x, size_x=size) + 300 + slope * (X + 2 * Y) / 100 + NOISE)[None]
    assert detect_polarity(frames) == polarity
    expected = [1000 * 2 * np.pi * size * 4, x, 41.7, size, 4]
    np.testing.assert_allclose(compute_moments(frames, polarity)[0, :5], expected, rtol=0.005)


def test_noise_has_no_centroid_and_is_no_beam():
    assert np.isnan(compute_moments(NOISE[None])[0, 1:5]).all()
    assert detect_polarity(NOISE[:, None]) == 0


def test_only_a_flat_top_is_saturation():
    frame = (make_spot() + NOISE).round()
    with_hot_pixels = np.where((X % 20 == 0) & (Y == 5), 4095, frame)
    frames = np.array([frame, with_hot_pixels, 0 * frame, frame.clip(max=700), (4.5 * frame).clip(max=4095)])
    assert is_saturated(frames).tolist() == [False, False, False, True, True]
