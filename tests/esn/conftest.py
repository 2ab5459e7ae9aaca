import numpy as np
import pytest


@pytest.fixture
def waves():
    """Series of two columns and unequal length."""
    rng = np.random.default_rng(0)
    series = []
    for length in (60, 45, 60, 23, 51, 60):
        phase = 0.3 * np.arange(length) + rng.uniform(0, 6)
        series.append(
            np.column_stack([3 + np.sin(phase), 2 * np.cos(phase)]) + rng.normal(0, 0.02, (length, 2))
        )
    return series
