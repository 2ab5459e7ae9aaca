import numpy as np

from dacli.simulate.images import simulate_image_pairs


def test_the_line_conserves_charge_within_the_screen():
    upstream, downstream = simulate_image_pairs(20, 40, 0, np.random.default_rng(0))
    transmission = downstream.sum(axis=(1, 2)) / upstream.sum(axis=(1, 2))
    assert 0.9 < transmission.min() <= transmission.max() < 1.001
    assert (downstream.max(axis=(1, 2)) < upstream.max(axis=(1, 2))).all()
