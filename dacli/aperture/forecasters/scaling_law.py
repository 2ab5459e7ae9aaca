"""The scaling laws of DA against turns: their weighted least-squares fits, and forecasts from them.

Models 2 and 4 are those of Bazzani and others, Phys. Rev. Accel. Beams 22, 104003 (2019).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.forecasters.base import DRAW_COUNT, Forecaster, create_seed_rng
from dacli.aperture.forecasters.settings import LawForm, ScalingLawSettings
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import Posterior
from dacli.aperture.study import format_seeds
from dacli.arrays import Arrays, Floats, Ints

POINTS_PER_DECADE = 20
DEFAULT_FIRST_TURN = 1000
"""The laws describe slow losses, not those of the first turns."""
MAX_GRID_POINTS = 500
"""For the forms with a scanned parameter."""
PUBLISHED_KAPPA_BOUNDS = 0.01, 2.0
"""Of Models 2 and 4."""
ASYMPTOTE_KAPPA_BOUNDS = 0.01, 10.0
MAX_KAPPA = 100
"""Only a step between close turns gives a larger κ, whose powers would overflow."""
N0_GAP_BOUNDS = 0.1, 30.0
"""The bounds of ln(first turn / N₀)."""

FREE_PARAMETERS: dict[LawForm, tuple[str, ...]] = {
    "plain": ("b", "kappa"),
    "turn-scale": ("b", "kappa", "n_s"),
    "asymptote": ("b", "kappa", "d_inf"),
    "lambert": ("rho", "kappa"),
}

# These three were chosen for the coverage of the intervals on the development sets of docs/benchmarks.md.
LAW_ERROR_FRACTION = 0.5
"""The error of the law as a fraction of its drop, common to all seeds."""
SHARED_VARIANCE_FRACTION = 0.75
"""The fraction of a fit's variance that is common to all seeds, which deviate from the law alike."""
FALLBACK_KAPPA = 0.5
"""The κ of the plain law that sets the interval of a curve with no defined fit."""

PARAMETER_SYMBOLS = {"rho": "ρ", "kappa": "κ", "n_s": "N₀", "b": "b", "d_inf": "D∞"}


@dataclass(frozen=True)
class LogLaw:
    """D = d_inf + b / ln(N / n_s)^kappa. With d_inf = 0 this is Model 2, and n_s is its N₀."""

    b: float
    kappa: float
    n_s: float = 1.0
    d_inf: float = 0.0

    @property
    def rho(self) -> float:
        """From b = ρ·(κ / 2e)^κ."""
        return float(self.b / (max(self.kappa, 0) / (2 * np.e)) ** max(self.kappa, 0))

    def compute_da(self, turns: Ints | Floats) -> Floats:
        return self.d_inf + self.b * np.log(turns / self.n_s) ** -self.kappa


@dataclass(frozen=True)
class LambertLaw:
    """Model 4 with λ = 1/2: D = ρ / (-e·W(-(ρ / 6)^(1/κ)·(8N / 7)^(-2/κ) / e))^κ, on W's lower branch."""

    rho: float
    kappa: float

    def compute_da(self, turns: Ints | Floats) -> Floats:
        return self.rho / (np.e * _solve_lambert(np.log(self.rho), self.kappa, turns)) ** self.kappa


type Law = LogLaw | LambertLaw
type _Solution = tuple[Law, dict[str, bool]]
"""A law, and for each bounded parameter whether it ended on a bound."""


@dataclass(frozen=True, eq=False)
class LawFit:
    curve: Curve
    form: LawForm
    law: Law
    turns: Ints
    da: Floats
    weights: Floats
    on_bound: tuple[str, ...] = ()
    """The parameters that ended on a bound. They count as fixed, and have no standard error."""
    is_defined: bool = True
    """False if the points do not determine the law, as on a flat curve. `law` is then the last value."""

    @property
    def residuals(self) -> Floats:
        """The data minus the law, in the unit of the DA."""
        return self.da - self.law.compute_da(self.turns)

    @property
    def rms_residual(self) -> float:
        return float(np.sqrt(np.average(self.residuals**2, weights=self.weights)))

    @cached_property
    def statistics(self) -> dict[str, float]:
        """Each parameter and its standard error, and the goodness of fit. NaN if the law is not defined."""
        names = [*FREE_PARAMETERS[self.form], *(["rho"] if self.form in ("plain", "turn-scale") else [])]
        keys = [*names, *(f"{name}_error" for name in names), "r_squared", "rms_residual"]
        if not self.is_defined:
            return dict.fromkeys(keys, np.nan)

        def get_parameters(law: Law) -> Floats:
            return np.array([getattr(law, name) for name in names])

        errors = np.where(np.isin(names, self.on_bound), np.nan, self.compute_standard_error(get_parameters))
        r_squared = 1 - self.rms_residual**2 / float(np.cov(self.da, aweights=self.weights, ddof=0))
        values = [*get_parameters(self.law), *errors, r_squared, self.rms_residual]
        return dict(zip(keys, values, strict=True))

    def compute_standard_error(self, function: Callable[[Law], Floats]) -> Floats:
        """Return the standard error of `function(law)`, by the delta method."""
        return np.linalg.norm(self._compute_jacobian(function) @ self._covariance_factor, axis=1)

    @cached_property
    def _covariance_factor(self) -> Floats:
        """R, where R·Rᵀ is the covariance of the logarithms of the free parameters.

        Neighbouring residuals of a DA curve are strongly correlated. They are modelled as an AR(1) series,
        so that denser points do not shrink the errors.
        """
        root_weights = np.sqrt(self.weights / self.weights.mean())
        jacobian = self._compute_jacobian(lambda law: np.log(law.compute_da(self.turns)))
        residuals = root_weights * np.log(self.da / self.law.compute_da(self.turns))
        (point_count, parameter_count), sse = jacobian.shape, residuals @ residuals
        correlation = max(residuals[1:] @ residuals[:-1] / sse, 0) if sse else 0
        dof = max(point_count * (1 - correlation) / (1 + correlation) - parameter_count, 1)
        std = np.sqrt(sse / dof) if point_count > parameter_count else np.nan
        return std * np.linalg.pinv(root_weights[:, None] * jacobian)

    def _compute_jacobian(self, function: Callable[[Law], Floats], step: float = 1e-6) -> Floats:
        names = [name for name in FREE_PARAMETERS[self.form] if name not in self.on_bound]
        perturbed = [replace(self.law, **{name: getattr(self.law, name) * (1 + step)}) for name in names]
        return (np.array([function(law) for law in perturbed]) - function(self.law)).T / step


def fit_law(curve: Curve, settings: ScalingLawSettings, grid_turns: Ints | None = None) -> LawFit:
    """Fit the law to the points of `curve`, evenly in log N, or with `points: grid` to `grid_turns`."""
    form = settings.form
    if settings.points == "grid" and grid_turns is not None:
        first_turn, last_turn = max(curve.turns[0], settings.first_turn or 2), _get_last_turn(curve, settings)
        turns = grid_turns[(grid_turns >= first_turn) & (grid_turns <= last_turn)]
        form = form if len(turns) >= len(FREE_PARAMETERS[form]) else "plain"
        turns = turns if form == "plain" else turns[:: math.ceil(len(turns) / MAX_GRID_POINTS)]
        weights: Floats = np.ones(len(turns))
    else:
        turns, weights = _select_points(curve, settings)
    da = curve.get_da(turns)
    if len(turns) >= len(FREE_PARAMETERS[form]) and 0 < da.min() < da.max():
        solvers: dict[LawForm, Callable[[], _Solution]] = {
            "plain": lambda: (fit_plain_law(turns, da, weights), {}),
            "turn-scale": lambda: _fit_turn_scale(turns, da, weights, settings),
            "asymptote": lambda: _fit_asymptote(turns, da, weights),
            "lambert": lambda: _fit_lambert(turns, da, weights),
        }
        with np.errstate(over="ignore"):
            law, is_on_bound = solvers[form]()
        if abs(law.kappa) <= MAX_KAPPA:
            on_bound = tuple(name for name in is_on_bound if is_on_bound[name])
            return LawFit(curve, form, law, turns, da, weights, on_bound)
    return LawFit(curve, form, LogLaw(float(curve.da[-1]), 0), turns, da, weights, is_defined=False)


def _compute_mean_curve(curves: Sequence[Curve], settings: ScalingLawSettings) -> Curve | None:
    """Return the mean over seeds at the turns that can be fitted in all `curves`; None if there are none."""
    last_turn = min(curve.max_turn for curve in curves)
    if any(curve.turns[0] > last_turn for curve in curves):
        return None
    turns_by_curve = [_select_points(curve.until(last_turn), settings)[0] for curve in curves]
    first_turn = max(turns[0] if len(turns) else np.inf for turns in turns_by_curve)
    turns = np.unique(np.concatenate(turns_by_curve))
    if not len(turns := turns[turns >= first_turn]):
        return None
    return Curve("mean", turns, sample_curves(curves, turns).mean(axis=0), int(turns[-1]))


def _select_points(curve: Curve, settings: ScalingLawSettings) -> tuple[Ints, Floats]:
    """Return turns at which the DA was measured, and how many log-spaced turns each one represents."""
    last, scan = _get_last_turn(curve, settings), curve.scan
    if not (first := settings.first_turn):
        # The turns before every ray has lost a particle show the edge of the scan, not the DA.
        edge_turn = int(np.where(scan.lost, scan.turns, last).min(axis=1).max()) if scan else 0
        first = max(min(max(DEFAULT_FIRST_TURN, edge_turn + 1), last // 10), 2)
    first = max(first, int(curve.turns[0]))
    if first > last:
        return np.zeros(0, int), np.zeros(0)
    point_count = max(round(POINTS_PER_DECADE * np.log10(last / first)), POINTS_PER_DECADE)
    log_spaced = np.geomspace(first, last, point_count)
    turns = log_spaced.round().astype(np.int64)
    # Particles give the DA at every turn; a table gives it only at its rows.
    if scan is None:
        turns = np.append(curve.turns, curve.max_turn)
        if len(turns := np.unique(turns[(turns >= first) & (turns <= last)])):
            turns = turns[np.searchsorted(np.sqrt(turns[1:] * 1.0 * turns[:-1]), log_spaced)]
    turns, counts = np.unique(turns, return_counts=True)
    return turns, counts.astype(float)


def _get_last_turn(curve: Curve, settings: ScalingLawSettings) -> int:
    return min(curve.max_turn, settings.last_turn or curve.max_turn)


def fit_plain_law(turns: Ints, da: Floats, weights: Floats | None = None) -> LogLaw:
    """Regress ln D on ln ln N."""
    weights = np.ones(len(da)) if weights is None else weights
    intercept, slope, _ = _fit_lines(np.log(np.log(turns)), np.log(da), weights)
    return LogLaw(b=float(np.exp(intercept)), kappa=-float(slope))


def _fit_turn_scale(turns: Ints, da: Floats, weights: Floats, settings: ScalingLawSettings) -> _Solution:
    """Regress ln D on ln ln(N / N₀), and scan N₀. With `points: grid`, κ has no bound."""
    kappa_bounds = (-np.inf, np.inf) if settings.points == "grid" else PUBLISHED_KAPPA_BOUNDS

    def fit_gaps(log_gaps: Floats) -> tuple[Floats, Floats, Floats]:
        log_logs = np.log(np.log(turns / turns[0]) + np.exp(log_gaps)[..., None])
        return _fit_lines(-log_logs, np.log(da), weights, kappa_bounds)

    (min_gap, max_gap), min_n0 = N0_GAP_BOUNDS, settings.least_n0
    max_gap = min(np.log(turns[0] / min_n0), max_gap) if min_n0 else max_gap
    log_gap, is_on_bound = _find_minimum(lambda x: fit_gaps(x)[2], np.log(min_gap), np.log(max_gap))
    intercept, kappa, _ = fit_gaps(log_gap)
    n_s = max(float(turns[0] * np.exp(-np.exp(log_gap))), min_n0)
    law = LogLaw(float(np.exp(intercept)), float(kappa), n_s)
    return law, {"kappa": law.kappa in kappa_bounds, "n_s": is_on_bound}


def _fit_asymptote(turns: Ints, da: Floats, weights: Floats) -> _Solution:
    """Regress D on (ln N)^-κ, and scan κ. If that gives a negative D∞, fit the plain law."""

    def fit_kappas(log_kappas: Floats) -> tuple[Floats, Floats, Floats]:
        return _fit_lines(np.log(turns) ** -np.exp(log_kappas)[..., None], da, weights)

    log_kappa, is_on_bound = _find_minimum(lambda x: fit_kappas(x)[2], *np.log(ASYMPTOTE_KAPPA_BOUNDS))
    d_inf, b, _ = fit_kappas(log_kappa)
    if d_inf < 0:
        return fit_plain_law(turns, da, weights), {"d_inf": True}
    return LogLaw(float(b), float(np.exp(log_kappa)), d_inf=float(d_inf)), {"kappa": is_on_bound}


def _fit_lambert(turns: Ints, da: Floats, weights: Floats) -> _Solution:
    """Fit ln D by Gauss-Newton steps in ln ρ, and scan κ."""
    log_da, weights = np.log(da), weights / weights.sum()

    def fit_kappas(log_kappas: Floats) -> tuple[Floats, Floats]:
        kappa = np.exp(log_kappas)[..., None]
        log_rho = log_da[-1] + kappa * np.log(2 * np.e * np.log(turns[-1]) / kappa)
        for _ in range(4):
            w = _solve_lambert(log_rho, kappa, turns)
            residuals, slopes = log_da - log_rho + kappa * (1 + np.log(w)), w / (w - 1)
            log_rho += (residuals * slopes @ weights / (slopes**2 @ weights))[..., None]
        return log_rho[..., 0], residuals**2 @ weights

    log_kappa, is_on_bound = _find_minimum(lambda x: fit_kappas(x)[1], *np.log(PUBLISHED_KAPPA_BOUNDS))
    law = LambertLaw(float(np.exp(fit_kappas(log_kappa)[0])), float(np.exp(log_kappa)))
    return law, {"kappa": is_on_bound}


def _solve_lambert(log_rho: Floats, kappa: Floats | float, turns: Ints | Floats) -> Floats:
    """Return -W(-exp(-1 - u)) of Model 4, by Newton's method on w - ln w = 1 + u.

    SciPy's `lambertw` needs exp(-u), which underflows for a small κ.
    """
    u = np.maximum((2 * np.log(8 * turns / 7) - log_rho + np.log(6)) / kappa, 1e-6)
    w: Floats = 1 + u + np.log1p(u + np.sqrt(2 * u))
    for _ in range(3):
        w = w * (np.log(w) + u) / (w - 1)
    return w


def _fit_lines(
    x: Floats, y: Floats, weights: Floats, slope_bounds: tuple[float, float] = (-np.inf, np.inf)
) -> tuple[Floats, Floats, Floats]:
    """Return the intercept, slope and mean squared error of `y` (points,) on each `x` (..., points)."""
    weights = weights / weights.sum()
    x_mean, y_mean = x @ weights, y @ weights
    dx, dy = x - x_mean[..., None], y - y_mean
    slope = np.clip(dx * dy @ weights / (dx**2 @ weights), *slope_bounds)
    return y_mean - slope * x_mean, slope, (dy - slope[..., None] * dx) ** 2 @ weights


def _find_minimum(objective: Callable[[Floats], Floats], low: float, high: float) -> tuple[Floats, bool]:
    """Return the minimiser of `objective` on [low, high], and whether it is on a bound.

    The search refines a grid. Unlike a descent, its first pass covers every local minimum.
    """
    bounds = low, high
    for _ in range(5):
        values = np.linspace(low, high, 33)
        index = int(np.argmin(objective(values)))
        low, high = values[max(index - 1, 0)], values[min(index + 1, len(values) - 1)]
    return np.asarray(values[index]), values[index] in bounds


@dataclass(frozen=True)
class ScalingLaw(Forecaster[ScalingLawSettings]):
    """Fits a law to each observed curve alone."""

    settings: ScalingLawSettings
    random_state: int
    training: tuple[Curve, ...] = ()

    @classmethod
    def fit(
        cls, settings: ScalingLawSettings, training: Sequence[Curve], grid: Grid, random_state: int
    ) -> Self:
        return cls(settings, random_state)

    @classmethod
    def from_arrays(cls, settings: ScalingLawSettings, arrays: Arrays) -> Self:
        return cls(settings, int(arrays.get("random_state", 0)))

    def to_arrays(self) -> Arrays:
        return {"random_state": np.array(self.random_state)}

    def forecast(self, observed: Sequence[Curve], grid: Grid) -> Posterior:
        turns = grid.turns
        fits = [fit_law(curve, self.settings, turns) for curve in observed]
        if self.settings.points == "own":
            parameters = {
                name: np.array([fit.statistics[name] for fit in fits]) for name in fits[0].statistics
            }
            posterior = extrapolate_fits(fits, turns, self.random_state)
            return replace(posterior, notes=list(_describe_fits(fits)), parameters=parameters)
        # The baseline is the uncapped law, with no intervals.
        da = np.array([fit.law.compute_da(np.maximum(turns, fit.curve.max_turn + 1)) for fit in fits])
        da[turns <= np.array([[curve.max_turn] for curve in observed])] = np.nan
        names = FREE_PARAMETERS[self.settings.form]
        parameters = {name: np.array([getattr(fit.law, name) for fit in fits]) for name in names}
        return Posterior(turns, da, parameters=parameters)


@dataclass(frozen=True, eq=False)
class LawAnalysis:
    seed_fits: Sequence[LawFit]
    """The chosen law of each seed."""
    mean_fits: Sequence[LawFit]
    """Every law that the mean over seeds defines. The chosen one comes first."""
    records: Sequence[dict[str, Any]]
    """The rows of laws.csv: those of `mean_fits`, then those of the seeds."""


def analyse_laws(
    settings: ScalingLawSettings, curves: Sequence[Curve], until: int, coverage: float, random_state: int = 0
) -> LawAnalysis:
    """Fit the laws to `curves` and to their mean, and extrapolate them to turn `until`."""
    seed_fits, mean_fits = [fit_law(curve, settings) for curve in curves], []
    if mean_curve := curves[0] if len(curves) == 1 else _compute_mean_curve(curves, settings):
        forms = dict.fromkeys([settings.form, *FREE_PARAMETERS])
        fits = [fit_law(mean_curve, settings.model_copy(update={"form": form})) for form in forms]
        mean_fits = [fit for fit in fits if fit.is_defined]
    fits = [*mean_fits, *(fit for fit in seed_fits if fit.curve is not mean_curve)]
    records = [_build_record(fit, until, coverage, random_state) for fit in fits]
    return LawAnalysis(seed_fits, mean_fits, records)


def _build_record(fit: LawFit, until: int, coverage: float, random_state: int) -> dict[str, Any]:
    record: dict[str, Any] = {"seed": fit.curve.seed, "form": fit.form, **fit.statistics}
    if fit.is_defined:
        record |= {"first_turn": fit.turns[0], "last_turn": fit.turns[-1], "on_bound": " ".join(fit.on_bound)}
    if until <= fit.curve.max_turn:
        return record | {"final_da": float(fit.curve.get_da(until))}
    final = extrapolate_fits([fit], np.array([until]), random_state).final
    [da], [lower], [upper] = final.to_columns(coverage).values()
    return record | {"final_da": da, "lower": lower, "upper": upper}


def extrapolate_fits(fits: Sequence[LawFit], turns: Ints, random_state: int = 0) -> Posterior:
    """Continue the curve of each of `fits` by its law, with normal errors."""
    curves = [fit.curve for fit in fits]
    da, seed_std, shared_std = np.swapaxes([_extrapolate_fit(fit, turns) for fit in fits], 0, 1)
    noise = np.transpose([create_seed_rng(random_state, c.seed).standard_normal(DRAW_COUNT) for c in curves])
    shared = np.random.default_rng(random_state).standard_normal((DRAW_COUNT, 1))
    return Posterior.from_errors(
        curves, turns, da, lambda i: seed_std[:, i] * noise + shared_std[:, i] * shared
    )


def _extrapolate_fit(fit: LawFit, turns: Ints) -> tuple[Floats, Floats, Floats]:
    """Return the DA, capped at its last value, and the standard deviations of its seed and shared errors."""
    last_da, turns = max(fit.curve.da[-1], 0), np.maximum(turns, fit.curve.max_turn)
    if not fit.is_defined:
        ratio = (np.log(max(fit.curve.max_turn, 2)) / np.log(np.maximum(turns, 2))) ** FALLBACK_KAPPA
        return np.full(len(turns), last_da), last_da * (1 - ratio), np.zeros(len(turns))
    da = fit.law.compute_da(turns)
    standard_error = fit.compute_standard_error(lambda law: law.compute_da(turns))
    variance = np.nan_to_num(standard_error) ** 2 + fit.rms_residual**2
    law_error = LAW_ERROR_FRACTION * (fit.law.compute_da(fit.turns[-1:]) - da)
    shared_std = np.sqrt(SHARED_VARIANCE_FRACTION * variance + law_error**2)
    return np.minimum(da, last_da), np.sqrt((1 - SHARED_VARIANCE_FRACTION) * variance), shared_std


def _describe_fits(fits: Sequence[LawFit]) -> Iterator[str]:
    if seeds := [fit.curve.seed for fit in fits if not fit.is_defined]:
        yield (
            f"No law can be fitted to {format_seeds(seeds, len(fits) > 1)}, so the last value is kept: the "
            "curve is flat, reaches zero or has too few points between model.first_turn and model.last_turn."
        )
    for name, symbol in PARAMETER_SYMBOLS.items():
        if seeds := [fit.curve.seed for fit in fits if name in fit.on_bound]:
            names = format_seeds(seeds, len(fits) > 1)
            yield f"For {names}, {symbol} ended on its bound: it is no measurement, and has no error."
