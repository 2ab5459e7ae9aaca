import dacli


def test_simulate_bpm_labels_every_channel():
    result = dacli.simulate_bpm(monitors=20, turns=64)
    assert len(result.labels) == len(result.bpm) == 40
    assert (result.labels["label"] != "healthy").sum() == result.summary["faulty"] == 4


def test_simulate_profiles_gives_a_regime_for_every_frame():
    result = dacli.simulate_profiles(frames=32, bins=16, pairs=2, unpaired=1)
    assert result.profiles.shape == (32, 17)
    assert result.regimes["frame"].equals(result.profiles["frame"])
    assert result.regimes["regime"].nunique() == 4
