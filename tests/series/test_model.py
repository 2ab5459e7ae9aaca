import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.esn.settings import ModularSettings
from dacli.series.evaluation import Holdout, compute_normalised_errors, compute_scores, select_starts
from dacli.series.model import ApertureTrend, Framing, ValueRange, fit_series
from dacli.series.tuning import tune

TIMES = np.arange(300.0)[:, None]
WAVES = np.hstack([5 + np.sin(0.3 * TIMES), 1e-3 * np.cos(0.71 * TIMES)])
LAW = 40 / np.log(100 * (TIMES + 1)) ** 0.6
SMALL = ModularSettings(units=30, tanh_leak=None, ridge=1e-6, dropped_states=30, precision="double")


@pytest.mark.parametrize("framing", [Framing(), Framing(differences=True)])
@given(st.integers(0, 1000), st.integers(10, 90))
def test_a_perfect_network_reproduces_the_series(framing, random_state, known):
    values = np.random.default_rng(random_state).normal(size=(100, 2))
    generated = framing.transform(values)[known - 100 :]
    np.testing.assert_allclose(
        framing.invert_transform(values[:known], generated, ValueRange.from_values(values)), values[known:]
    )


def test_a_da_forecast_follows_the_law_and_never_rises():
    framing = Framing(trend=ApertureTrend(100, 100))
    np.testing.assert_allclose(framing.transform(LAW), 0, atol=1e-12)
    np.testing.assert_allclose(
        framing.invert_transform(LAW[:50], np.zeros((250, 1)), ValueRange.from_values(LAW)), LAW[50:]
    )
    oscillating = framing.invert_transform(LAW[:50], np.sin(TIMES[:250]), ValueRange.from_values(LAW))
    assert (np.diff(oscillating, axis=0, prepend=LAW[49:50]) <= 0).all()


def test_an_explosion_is_masked_but_a_steady_trend_is_not():
    known_range, trend = ValueRange.from_values(TIMES), np.arange(300.0, 30_000)[:, None]
    np.testing.assert_array_equal(known_range.mask_divergence(trend, TIMES), trend)
    masked = known_range.mask_divergence(np.array([[1.0], [1e6], [1.0]]), TIMES)
    np.testing.assert_array_equal(masked[:, 0], [1, np.nan, np.nan])


def test_a_forecast_ignores_the_values_after_its_start():
    model, starts = fit_series(SMALL, WAVES[:200]), np.array([210, 250])
    altered = np.vstack([WAVES[:210], -WAVES[210:]])
    forecasts = model.forecast_from_starts(WAVES, starts, 20)
    np.testing.assert_array_equal(model.forecast_from_starts(altered, starts, 20)[0], forecasts[0])
    np.testing.assert_allclose(forecasts[1], model.forecast(WAVES[:250], 20), rtol=1e-6)


def test_trials_that_share_work_equal_separate_fits():
    variants, starts = [SMALL, SMALL.model_copy(update={"ridge": 1e-4})], np.array([200, 240])
    framing = Framing(differences=True)
    for settings, shared in zip(
        variants, Holdout(WAVES, 200, starts, 20).forecast_variants(variants, framing, 3), strict=True
    ):
        separate = fit_series(settings, WAVES[:200], framing, 3).forecast_from_starts(WAVES, starts, 20)
        np.testing.assert_allclose(shared, separate, rtol=1e-6)


def test_baselines_are_exact_on_their_own_kind_of_series():
    starts = select_starts(200, 300, 50, max_count=3)
    assert starts.tolist() == [200, 225, 250]
    indices = starts[:, None] + np.arange(50)
    forecasts = dict(Holdout(WAVES, 200, starts, 50).forecast_baselines(None))
    np.testing.assert_allclose(forecasts["autoregression"], WAVES[indices], atol=1e-9)
    forecasts = dict(Holdout(LAW, 200, starts, 50).forecast_baselines(ApertureTrend(100, 100)))
    np.testing.assert_allclose(forecasts["scaling-law"], LAW[indices])
    forecasts = dict(Holdout(TIMES, 200, starts, 2).forecast_baselines(None))
    assert forecasts["last-value"][..., 0].tolist() == [[199, 199], [224, 224], [249, 249]]
    assert (forecasts["mean"] == 99.5).all()


def test_scores_exclude_and_count_diverged_forecasts():
    errors = np.array([[0.3, 0.5], [0.1, 0.1], [0.2, np.nan]])
    expected = {"nrmse": 0.3, "final_nrmse": 0.13**0.5, "valid_points": 1, "diverged": 1}
    assert compute_scores(errors) == pytest.approx(expected)


def tune_and_score(values, points=30, **keys):
    training = values[:-points]
    choice = tune(ModularSettings(units=40, **keys), training, points, points)
    forecast = fit_series(choice.settings, training, choice.framing).forecast(training, points)
    return choice, compute_normalised_errors(values[-points:], forecast, training)


@pytest.mark.parametrize(
    "values", [WAVES, 1e9 + 1e6 * WAVES, 0.05 * TIMES + np.sin(0.5 * TIMES), 0 * TIMES + 7]
)
def test_tuning_handles_any_unit_a_trend_and_a_constant(values):
    assert tune_and_score(values)[1].max() < 0.01


def test_tuning_prefers_following_chaos_for_a_while_to_a_flat_line():
    logistic = [0.3]
    for _ in range(400):
        logistic.append(3.9 * logistic[-1] * (1 - logistic[-1]))
    assert tune_and_score(np.array(logistic)[:, None], points=60)[1][:10].max() < 0.01


def test_tuning_keeps_explicit_settings():
    settings = tune_and_score(WAVES, leak=0.33, ridge=0.02, scaler="maxabs")[0].settings
    assert (settings.leak, settings.ridge, settings.scaler, settings.units) == (0.33, 0.02, "maxabs", 40)


@pytest.mark.parametrize("random_state", range(3))
def test_a_random_walk_is_continued_by_its_mean_drift(random_state):
    walk = np.random.default_rng(random_state).normal(0.1, 1, (400, 1)).cumsum(axis=0)
    choice = tune(ModularSettings(units=40), walk, 30, 30)
    forecast = fit_series(choice.settings, walk, choice.framing).forecast(walk, 30)
    drift = walk[-1] + np.diff(walk, axis=0).mean() * (TIMES[:30] + 1)
    np.testing.assert_allclose(forecast, drift, atol=0.5)


def test_deterministic_uncorrelated_differences_are_still_learnt():
    differences = [0.3]
    for _ in range(400):
        differences.append(1 - 2 * differences[-1] ** 2)  # Chaos whose successive values are uncorrelated.
    assert tune_and_score(np.cumsum(differences)[:, None], points=3)[1].max() < 0.01
