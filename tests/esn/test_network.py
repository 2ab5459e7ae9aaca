import numpy as np
import pytest
from pydantic import ValidationError
from sklearn import preprocessing

from dacli.errors import InputError
from dacli.esn import reservoir, training
from dacli.esn.network import Network, decompose_series, fit_network, fit_scaler, generate_cross_validated
from dacli.esn.settings import LongShortSettings, ModularSettings

FOLDS = [(np.array([0, 1, 2, 3]), np.array([4, 5])), (np.array([2, 3, 4]), np.array([0]))]


@pytest.mark.parametrize(
    "settings",
    [
        ModularSettings(units=10, noise=0.01),
        ModularSettings(units=10, readout="elastic-net", degree=2),
        ModularSettings(units=10, readout="mlp", epochs=3, layers=(4,), ridge=100),
        LongShortSettings(units=10, short_units=6, memory=3, weights={"long": 2}),
    ],
)
def test_a_network_is_reproducible_and_round_trips_through_arrays(settings, waves):
    network = fit_network(settings, waves, 1)
    assert (network.readout.correction is not None) == (settings.readout == "mlp")
    observed = [series[:7] for series in waves]
    expected = network.generate(observed, 20)
    for replica in (
        network,
        fit_network(settings, waves, 1),
        Network.from_arrays(settings, network.to_arrays()),
    ):
        np.testing.assert_array_equal(replica.generate(observed, 20), expected)
    assert not np.allclose(fit_network(settings, waves, 2).generate(observed, 20), expected)


def test_arrays_of_other_settings_are_rejected(waves):
    arrays = fit_network(ModularSettings(units=10), waves).to_arrays()
    with pytest.raises(ValueError, match="shape"):
        Network.from_arrays(ModularSettings(units=11), arrays)


def test_noise_shrinks_the_readout():
    wave = np.sin(0.3 * np.arange(300))[:, None]
    noiseless, noisy = (
        fit_network(ModularSettings(units=30, leak=1, input_scaling=0.1, ridge=1e-9, noise=noise), [wave])
        for noise in (0, 0.1)
    )
    assert np.linalg.norm(noisy.readout.weights) < np.linalg.norm(noiseless.readout.weights) / 2


def test_a_diverging_series_does_not_affect_the_others(waves):
    network = fit_network(ModularSettings(units=10, degree=3), waves)
    stable, diverging = waves[0][:5], waves[0][:5] * 1e6
    batched = network.generate([stable, diverging], 40)
    assert not np.isfinite(batched[1]).all()
    np.testing.assert_allclose(batched[0], network.generate([stable], 40)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "precision"),
    [
        ({}, np.float32),
        ({"ridge": 1e-7}, np.float64),
        ({"ridge": 1e-3, "weights": {"short": 100}}, np.float64),
    ],
)
def test_precision_follows_the_effective_ridge(overrides, precision, waves):
    assert (
        fit_network(LongShortSettings(units=5, **overrides), waves).reservoirs[0].weights.dtype == precision
    )


@pytest.mark.parametrize(("length", "dropped", "message"), [(1, 0, "got 1"), (9, 8, "dropped_states.* 7 ")])
def test_too_few_steps_are_rejected(length, dropped, message):
    with pytest.raises(InputError, match=message):
        fit_network(ModularSettings(units=5, dropped_states=dropped), [np.ones((length, 1))])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"units": 130_000}, "5000"),
        ({"units": 5000, "degree": 2}, "10,000"),
        ({"scale_range": (1, -1)}, "scale_range"),
        ({"weights": {"regular": 0, "short": 0}}, "at least one"),
    ],
)
def test_infeasible_settings_are_rejected(overrides, message):
    with pytest.raises(ValidationError, match=message):
        LongShortSettings(**overrides)


def test_cross_validation_equals_separate_fits(waves, monkeypatch):
    monkeypatch.setattr("dacli.esn.network.MAX_BATCH_SERIES", 7)
    common = {"units": 8, "memory": 3, "precision": "double", "input_scaling": 0.3}
    readouts = [
        {"ridge": 1},
        {"ridge": 1e-5},
        {"readout": "elastic-net"},
        {"readout": "mlp", "epochs": 2, "layers": (4,), "ridge": 100},
        {"weights": {"short": 3}},
        {"weights": {"long": 1}},
    ]
    variants = [
        LongShortSettings(**common, **overrides, leak=leak) for overrides in readouts for leak in (0.3, 0.6)
    ]
    observed = [series[: 5 + index] for index, series in enumerate(waves)]
    batched = generate_cross_validated(variants, waves, observed, FOLDS, 20, 0)
    for settings, generated in zip(variants, batched, strict=True):
        expected = [
            fit_network(settings, [waves[i] for i in training_indices]).generate(
                [observed[i] for i in validation_indices], 20
            )
            for training_indices, validation_indices in FOLDS
        ]
        np.testing.assert_allclose(generated, np.concatenate(expected), atol=1e-6)


def test_cross_validation_does_shared_work_once(waves, monkeypatch):
    calls = []
    for module, name in ((reservoir, "compute_spectral_radius"), (training, "iter_training_blocks")):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, name=name, function=function: calls.append(name) or function(*args)
        )
    variants = [
        ModularSettings(units=20, ridge=ridge, spectral_radius=radius)
        for ridge in (1, 2, 3, 4)
        for radius in (0.1, 0.2, 0.3)
    ]
    assert len(list(generate_cross_validated(variants, waves, waves, FOLDS, 60, 0))) == 12
    assert calls == ["compute_spectral_radius", *["iter_training_blocks"] * 3]


@pytest.mark.parametrize(
    ("overrides", "reference"),
    [
        ({"scaler": "none"}, preprocessing.FunctionTransformer()),
        ({"scaler": "standard"}, preprocessing.StandardScaler()),
        ({"scaler": "maxabs"}, preprocessing.MaxAbsScaler()),
        ({"scaler": "minmax", "scale_range": (-0.5, 2)}, preprocessing.MinMaxScaler((-0.5, 2))),
    ],
)
def test_scalers_equal_scikit_learn_even_on_a_constant_column(overrides, reference, waves):
    waves = [np.column_stack([series, np.full(len(series), 0.1)]) for series in waves]
    scaler = fit_scaler(ModularSettings(**overrides), waves)
    expected = reference.fit(np.concatenate(waves)).transform(waves[1])
    np.testing.assert_allclose(scaler.transform(waves[1]), expected, atol=1e-12)
    np.testing.assert_allclose(scaler.inverse_transform(expected), waves[1], atol=1e-12)


def test_the_trend_is_a_trailing_mean():
    components = decompose_series(np.array([[9.0], [6], [6], [3], [3]]), 3)
    np.testing.assert_allclose(components, [[9, 0], [8, -2], [7, -1], [5, -2], [4, -1]], atol=1e-12)


@pytest.mark.parametrize("length", [0, 1, 4, 30])
def test_the_decomposition_is_causal_and_invertible(waves, length):
    scaler = fit_scaler(ModularSettings(decompose=True), waves)
    components = scaler.transform(waves[0])
    np.testing.assert_allclose(scaler.transform(waves[0][:length]), components[:length], atol=1e-12)
    np.testing.assert_allclose(scaler.inverse_transform(components), waves[0])
