"""Synthetic camera frames with a Gaussian spot."""

import numpy as np

Y, X = np.mgrid[:90, :120]
NOISE = np.random.default_rng(0).normal(size=X.shape)


def make_spot(x=55.3, y=41.7, size_x=7.0, size_y=4.0, peak=1000):
    return peak * np.exp(-0.5 * (((X - x) / size_x) ** 2 + ((Y - y) / size_y) ** 2))
