import numpy as np

from dacli.simulate.profiles import bunch_profiles


def test_each_regime_occurs_twice_and_conserves_the_charge():
    profiles, regimes = bunch_profiles(200, 100, 0, np.random.default_rng(0))
    segments = regimes[np.flatnonzero(np.diff(regimes, prepend=-1))]
    assert sorted(segments) == [0, 0, 1, 1, 2, 2, 3, 3]
    np.testing.assert_allclose(profiles.sum(axis=1) * 2 / 99, 0.16 * np.sqrt(2 * np.pi), rtol=0.12)
