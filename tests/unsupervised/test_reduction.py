import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from dacli.errors import InputError
from dacli.simulate.images import quadrupole_scan
from dacli.unsupervised.reduction import Reducer, fit_reducer, reduce_stream
from dacli.unsupervised.rows import RowStream
from dacli.unsupervised.scaling import fit_scaling
from dacli.unsupervised.settings import Autoencoder, Ica, Nmf, Pca, Uncompressed
from tests.unsupervised.scores import compute_explained_variance

DIGITS = load_digits().data


def fit_unscaled(values, settings):
    return fit_reducer(values, settings, fit_scaling(values, "none")).reducer


def make_stream(values):
    return RowStream(values.shape, lambda start, stop: values[start:stop])


def score_reconstruction(values, settings):
    reducer = fit_unscaled(values, settings)
    return compute_explained_variance(values, reducer.decode(reducer.encode(values)))


@given(st.sampled_from([(5, 40), (60, 8), (4000, 30)]), st.integers(1, 4), st.sampled_from([0, 1e6]))
def test_pca_equals_the_truncated_svd(shape, count, offset):
    values = offset + np.random.default_rng(count).normal(size=shape) * np.linspace(1, 3, shape[1])
    mean = values.mean(axis=0)
    left, singular_values, right = np.linalg.svd(values - mean, full_matrices=False)
    reducer = fit_unscaled(values, Pca(components=count))
    expected = mean + (left[:, :count] * singular_values[:count]) @ right[:count]
    np.testing.assert_allclose(reducer.decode(reducer.encode(values)), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("method", "variance"), [(Pca, 0.5), (Pca, 0.9), (Nmf, 0.5)])
def test_variance_selects_the_minimum_component_count(method, variance):
    values = DIGITS[:300]
    count = fit_unscaled(values, method(variance=variance)).component_count
    assert (
        score_reconstruction(values, method(components=count - 1))
        < variance
        <= score_reconstruction(values, method(components=count))
    )


def test_ica_unmixes_independent_sources():
    rng = np.random.default_rng(0)
    sources = np.column_stack([rng.uniform(-1, 1, 2000), rng.laplace(size=2000)])
    values = sources @ rng.normal(size=(2, 6))
    latent = fit_unscaled(values, Ica(components=2)).encode(values)
    assert np.abs(np.corrcoef(sources.T, latent.T)[:2, 2:]).max(axis=1).min() > 0.99
    assert score_reconstruction(values, Ica(components=2)) == pytest.approx(1)
    with pytest.raises(InputError, match="2; got 3"):
        fit_unscaled(values, Ica(components=3))


def test_nmf_finds_non_negative_parts_and_shifts_a_baseline_only_on_request():
    values = np.random.default_rng(0).exponential(size=(100, 3)) ** 2 @ np.repeat(np.eye(3), 4, axis=1)
    reducer = fit_unscaled(values, Nmf(components=3))
    np.testing.assert_allclose(np.sort(reducer.basis, axis=0), np.outer([0, 0, 0.5], np.ones(12)), atol=0.01)
    assert reducer.encode(values).min() >= 0
    with pytest.raises(InputError, match="negative"):
        fit_unscaled(values - 1, Nmf(components=3))
    assert score_reconstruction(values - 1, Nmf(components=3, shift=True)) > 0.999


def test_the_autoencoder_outperforms_pca_on_digits():
    assert score_reconstruction(DIGITS, Autoencoder(components=2, epochs=15)) > 1.4 * score_reconstruction(
        DIGITS, Pca(components=2)
    )


@pytest.mark.parametrize(
    "settings",
    [
        Uncompressed(),
        Pca(components=3),
        Ica(components=3),
        Nmf(components=3),
        Autoencoder(components=3, epochs=1),
    ],
)
def test_a_reducer_round_trips_through_arrays_and_encodes_rows_independently(settings):
    reducer = fit_reducer(DIGITS[:100], settings).reducer
    restored, new = Reducer.from_arrays(reducer.to_arrays()), DIGITS[100:110]
    np.testing.assert_allclose(
        restored.decode(restored.encode(new[:1]))[0], reducer.decode(reducer.encode(new))[0], atol=1e-9
    )


def test_stacks_of_images_are_accepted_and_nan_is_rejected():
    images = DIGITS[:50].reshape(50, 8, 8)
    assert fit_reducer(images, Pca(components=2)).reducer.encode(images).shape == (50, 2)
    with pytest.raises(InputError, match="NaN"):
        fit_reducer(np.where(images > 15, np.nan, images))


@pytest.mark.parametrize(("rows", "max_count"), [(5, 5), (100, 64)])
def test_too_many_components_are_rejected(rows, max_count):
    with pytest.raises(InputError, match=f"at most {max_count} "):
        fit_reducer(DIGITS[:rows], Pca(components=70))


@pytest.mark.parametrize(
    ("rows", "columns", "rank", "noise"),
    [
        (300, 5, 3, 0.01),
        (300, 30, 20, 0.1),
        (150, 150, 7, 1),
        (40, 500, 4, 1),
        (300, 10, 3, 0),
        (20, 100, 3, 0),
    ],
)
def test_the_default_component_count_is_the_signal_rank(rows, columns, rank, noise):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))
    assert fit_unscaled(signal + noise * rng.normal(size=signal.shape), Pca()).component_count == rank


def test_independent_settings_are_all_kept_but_the_noise_of_a_profile_is_not():
    noise = np.random.default_rng(0).uniform(size=(200, 12))
    assert fit_reducer(noise[:, :5] * [1, 10, 100, 1000, 0]).reducer.component_count == 4
    assert fit_reducer(noise).reducer.component_count == 1


@pytest.mark.parametrize("independent_count", [0, 1, 3])
def test_each_independent_column_beside_correlated_ones_adds_a_component(independent_count):
    rng = np.random.default_rng(0)
    correlated = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 6)) + 0.05 * rng.normal(size=(300, 6))
    values = np.hstack([correlated, 1000 * rng.uniform(size=(300, independent_count)), np.ones((300, 1))])
    reducer = fit_reducer(values).reducer
    assert reducer.component_count == 2 + independent_count
    assert np.all((reducer.decode(reducer.encode(values)) - values).std(axis=0) <= 0.3 * values.std(axis=0))


def test_counting_noise_is_not_taken_for_signal():
    rng, position = np.random.default_rng(0), np.linspace(-4, 4, 64)
    charge, shift = rng.normal(size=(2, 1000, 1))
    counts = rng.poisson(
        200 * np.exp(-(position**2) / 2) * (1 + 0.1 * charge + 0.05 * position * shift).clip(0)
    )
    assert fit_unscaled(counts.astype(float), Pca()).component_count == 2


@pytest.mark.parametrize(
    ("shots", "settings"), [(150, Pca(components=6)), (8, Pca(components=6)), (80, Ica(components=3))]
)
def test_the_streamed_reduction_equals_the_truncated_svd_with_any_number_of_threads(shots, settings):
    rows = quadrupole_scan(np.linspace(-1, 1, shots), (70, 70), np.random.default_rng(0)).reshape(shots, -1)
    mean, count = rows.mean(axis=0), settings.components
    left, singular_values, right = np.linalg.svd(rows - mean, full_matrices=False)
    fit, latent, errors, deviations = reduce_stream(make_stream(rows), mean, settings)
    expected = mean + (left[:, :count] * singular_values[:count]) @ right[:count]
    np.testing.assert_allclose(fit.reducer.decode(latent), expected, atol=1)
    residual_fraction = np.sum(singular_values[count:] ** 2) / np.sum(singular_values**2)
    assert np.sum(errors**2) / np.sum(deviations**2) == pytest.approx(residual_fraction, abs=2e-6)
    np.testing.assert_allclose(fit.reducer.encode(rows), latent, atol=1e-4 * latent.max())
    np.testing.assert_array_equal(reduce_stream(make_stream(rows), mean, settings, jobs=2)[1], latent)


@pytest.mark.parametrize("noise", [0, 1])
def test_the_default_component_count_of_a_stream_is_the_signal_rank(noise):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(120, 4)) @ rng.normal(size=(4, 3000)) + noise * rng.normal(size=(120, 3000))
    assert reduce_stream(make_stream(rows), rows.mean(axis=0), Pca())[1].shape == (120, 4)
