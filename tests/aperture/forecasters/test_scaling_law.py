import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import curve_fit
from scipy.special import lambertw

from dacli.aperture.curves import Curve
from dacli.aperture.forecasters.base import Model, fit_model
from dacli.aperture.forecasters.scaling_law import LambertLaw, fit_law
from dacli.aperture.forecasters.settings import ScalingLawSettings
from dacli.aperture.grid import Grid
from dacli.aperture.scan import Scan
from dacli.serialization import SavedModel

GRID = Grid(100, 100_000)
TURNS = np.geomspace(100, 10**6, 60).round().astype(int)


def compute_model_2(n, rho, kappa, n_s=1):
    return rho * (kappa / (2 * np.e * np.log(n / n_s))) ** kappa


def compute_model_4(n, rho, kappa, lam=0.5):
    x = -((rho / 6) ** (1 / kappa)) * (8 * n / 7) ** (-1 / (lam * kappa)) / (2 * np.e * lam)
    return rho / (-2 * np.e * lam * lambertw(x, -1).real) ** kappa


def compute_asymptote_law(n, b, kappa, d_inf):
    return d_inf + b / np.log(n) ** kappa


LAWS = {
    "plain": (compute_model_2, {"rho": 60, "kappa": 0.4}),
    "turn-scale": (compute_model_2, {"rho": 40, "kappa": 0.3, "n_s": 7}),
    "asymptote": (compute_asymptote_law, {"b": 30, "kappa": 1.2, "d_inf": 6}),
    "lambert": (compute_model_4, {"rho": 55, "kappa": 0.35}),
}


def make_curve(da, turns=TURNS, seed="1"):
    return Curve(seed, turns, da, int(turns[-1]))


def run_forecast(curves, grid=GRID, **overrides):
    return fit_model(ScalingLawSettings(**overrides), [], grid).forecaster.forecast(curves, grid)


@pytest.mark.parametrize("form", LAWS)
@pytest.mark.parametrize("step", [10**6, 10**9])
def test_the_parameters_of_an_exact_curve_are_recovered_at_any_step(form, step):
    law, parameters = LAWS[form]
    result = run_forecast([make_curve(law(TURNS, **parameters).round(6))], Grid(step, 10**9), form=form)
    assert {name: result.parameters[name][0] for name in parameters} == pytest.approx(parameters, rel=1e-3)
    assert result.da[0, -1] == pytest.approx(law(10**9, **parameters), rel=1e-5)
    assert result.parameters["r_squared"][0] == pytest.approx(1)
    assert not result.notes


@settings(max_examples=25)
@given(st.floats(5, 1000), st.floats(0.06, 1.95))
def test_model_4_equals_its_formula_and_its_parameters_are_recovered(rho, kappa):
    da = compute_model_4(TURNS, rho, kappa)
    assert LambertLaw(rho, kappa).compute_da(TURNS) == pytest.approx(da, rel=1e-9)
    law = fit_law(make_curve(da), ScalingLawSettings(form="lambert")).law
    assert (law.rho, law.kappa) == pytest.approx((rho, kappa), rel=1e-3)


@pytest.mark.parametrize("form", ["plain", "turn-scale", "lambert"])
def test_with_independent_noise_the_fit_and_its_errors_equal_scipy(form):
    law, parameters = LAWS[form]
    # Alternating noise has no positive correlation to correct for.
    da = law(TURNS, **parameters) * (1 + 0.001 * (-1) ** np.arange(len(TURNS)))
    fit = fit_law(make_curve(da), ScalingLawSettings(form=form, first_turn=100))
    values, covariance = curve_fit(
        lambda n, *p: np.log(law(n, *p)), TURNS, np.log(da), list(parameters.values()), fit.weights**-0.5
    )
    statistics = fit.statistics
    assert [statistics[name] for name in parameters] == pytest.approx(values, rel=1e-3)
    errors = [statistics[f"{name}_error"] for name in parameters]
    assert errors == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.01)


def test_standard_errors_match_the_scatter_of_curves_with_correlated_noise():
    log_turns, rng = np.log(TURNS), np.random.default_rng(0)
    covariance = 0.005**2 * np.exp(-np.abs(log_turns[:, None] - log_turns) / 0.5)
    noise = rng.multivariate_normal(0 * log_turns, covariance, 100, method="cholesky")
    curves = [
        make_curve(compute_model_2(TURNS, 60, 0.4) * np.exp(row), seed=str(i)) for i, row in enumerate(noise)
    ]
    parameters = run_forecast(curves, Grid(10**6, 10**7), first_turn=100).parameters
    assert parameters["kappa_error"].mean() == pytest.approx(parameters["kappa"].std(), rel=0.3)


def test_dense_late_points_weigh_no_more_than_sparse_early_ones():
    log_spaced, linear = np.geomspace(1000, 10**6, 61).round().astype(int), np.arange(1000, 10**6 + 1, 100)
    fits = [
        fit_law(make_curve(20 - np.log(turns), turns), ScalingLawSettings()) for turns in (log_spaced, linear)
    ]
    assert fits[1].law.kappa == pytest.approx(fits[0].law.kappa, rel=0.005)


def test_only_the_chosen_turns_are_fitted():
    da = compute_model_2(TURNS, 60, 0.4) + (TURNS < 5000) - (TURNS > 10**5)
    fit = fit_law(make_curve(da), ScalingLawSettings(first_turn=5000, last_turn=10**5))
    assert (fit.law.rho, fit.law.kappa) == pytest.approx((60, 0.4))


def test_the_edge_of_a_scan_is_not_fitted():
    scan = Scan.from_particles([45] * 3, [8, 9, 10], [10**5, 20_000, 3000], [False, True, True])
    stairs = Curve("1", np.array([1, 3001, 20_001]), np.array([10.0, 9, 8]), 10**5, scan)
    assert fit_law(stairs, ScalingLawSettings()).da.max() == 9


def test_a_parameter_on_its_bound_is_named_and_has_no_error():
    curves, grid = [make_curve(compute_model_2(TURNS, 60, 0.4, n_s=0.01))], Grid(10**6, 10**7)
    result = run_forecast(curves, grid, form="turn-scale")
    assert result.parameters["n_s"] == pytest.approx([1])
    assert np.isnan(result.parameters["n_s_error"][0])
    assert "N₀ ended on its bound" in result.notes[0]
    free = run_forecast(curves, grid, form="turn-scale", least_n0=0)
    assert free.parameters["n_s"] == pytest.approx([0.01], rel=0.01)


@pytest.mark.parametrize("form", LAWS)
@pytest.mark.parametrize(
    ("turns", "da", "max_turn"),
    [([1], [9.0], 5000), ([1, 300], [9.0, 0.0], 5000), ([100], [9.0], 100), ([1], [9.0], 1)],
    ids=["flat", "lost", "one point", "one turn"],
)
def test_an_undefined_law_keeps_the_last_value_and_adds_a_note(form, turns, da, max_turn):
    result = run_forecast([Curve("1", np.array(turns), np.array(da), max_turn)], form=form)
    assert (result.da[0, GRID.turns > max_turn] == da[-1]).all()
    assert np.isnan(result.parameters["kappa"][0])
    assert "No law can be fitted" in result.notes[0]


@settings(max_examples=60)
@given(
    st.sampled_from(list(LAWS)),
    st.dictionaries(st.integers(1, 10**4), st.floats(0.01, 30), min_size=1, max_size=8),
)
def test_forecasts_stay_between_zero_and_the_last_value(form, points):
    observed = make_curve(np.sort(list(points.values()))[::-1], np.sort(list(points)))
    result, is_future = run_forecast([observed], form=form), GRID.turns > observed.max_turn
    da, lower, upper = (values[0, is_future] for values in (result.da, *result.compute_intervals(0.9)))
    assert ((lower >= 0) & (lower <= da) & (da <= upper) & (upper <= observed.da[-1])).all()
    assert np.isfinite(result.final.draws).all()


def test_the_baseline_is_least_squares_in_log_log_on_the_grid():
    turns = GRID.turns[:50]
    da = np.sort(np.random.default_rng(0).uniform(8, 12, 50))[::-1]
    line = np.polyfit(np.log(np.log(turns)), np.log(da), 1)
    expected = np.exp(np.polyval(line, np.log(np.log(GRID.until))))
    assert run_forecast([make_curve(da, turns)], points="grid").da[0, -1] == pytest.approx(expected)


def test_a_law_stored_in_format_1_still_fits_the_grid_with_a_free_turn_scale():
    stored = {"kind": "scaling-law", "form": "turn-scale"}
    saved = SavedModel("forecast", {"settings": stored, "step": 100, "until": 100, "definition": None}, {})
    observed = make_curve(compute_model_2(GRID.turns, 60, 3, n_s=0.01), GRID.turns).until(10**4)
    result = Model.from_saved(saved).forecaster.forecast([observed], GRID)
    assert result.draw_da is None
    assert (result.parameters["n_s"][0], result.parameters["kappa"][0]) == pytest.approx((0.01, 3), rel=1e-3)
