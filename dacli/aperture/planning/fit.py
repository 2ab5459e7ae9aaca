"""Fit the loss model by expectation-maximisation: a table of loss rates, and a mixed model of the scales."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.sparse import csr_array
from scipy.special import expit, log_expit, ndtr, softmax

from dacli.aperture.planning import tuning
from dacli.aperture.planning.short_run import ShortRun, compute_squared_distances, shift_rays
from dacli.aperture.scan import Scan
from dacli.aperture.study import Study
from dacli.arrays import Bools, Floats, Ints, select_even_indices

_NODES = np.linspace(-3.2, 3.2, 9)
NODE_WEIGHTS: Floats = softmax(-(_NODES**2) / 2).astype(np.float32)
"""The quadrature weights of the nodes: the quantiles over which a ray's posterior scale is summed."""
TICK_COUNT = 48
"""The log turns after the short run are quantized to this many ticks, to look up where a particle stopped."""

_TICKS = np.linspace(0, tuning.PERIOD_COUNT, TICK_COUNT + 1)
_CORE_FACTORS = 2.0 ** np.arange(-5, 4)
"""A ray's rate of isolated losses is that of the table times one of these."""
_OUTSIDE_COLUMN = 0
"""The column for particles so far outside the reference that they have no depth. It ignores the scale."""
_TAIL_START = 0.2
"""From this relative depth on, the rates must decrease."""
_DAMPING = 0.8
_ANGLE_BIN_WIDTH = 3.0
"""The residual losses are binned by this many degrees."""
_LOG_BIN_WIDTH, _AMPLITUDE_BIN_COUNT = 0.01, 250
"""Amplitudes are binned in their logarithm, down from the edge of the scan."""


class LossPosterior:
    """The posterior of the loss rates and of each ray's scale."""

    def __init__(self, study: Study, short_run: ShortRun, borders_only: bool) -> None:
        """Fit to all loss times. With `borders_only`, a settled ray contributes only its border."""
        self.short_run, rays, until = short_run, study.rays, short_run.until
        self.hazard = hazard = HazardTable()
        self.scales = scales = ScaleModel(study, short_run)
        levels = np.arange(*tuning.SCALE_LEVELS)
        log_scales = levels * tuning.LOG_STEP
        # The index of the rate for each (period, depth) of a particle and each scale of its ray.
        column = get_rate_column(np.arange(tuning.DEPTH_LEVEL_COUNT)[:, None], levels)
        cell = np.arange(hazard.prior.size).reshape(hazard.prior.shape)[:, column].reshape(-1, len(levels))
        core_weight = np.tile(hazard.core_weight[column], (tuning.PERIOD_COUNT, 1))
        is_censored = rays.is_settled(until) & borders_only
        turns, lost = _censor_outside_borders(rays, until, is_censored)
        exposure, losses = _count_events(turns, lost, short_run, np.ones(turns.shape))
        isolated_weights = np.where(is_censored[:, None], 1, _compute_isolated_weights(study, until))
        isolated_exposure, isolated_losses = _count_events(turns, lost, short_run, isolated_weights)
        dof = tuning.DEGREES_OF_FREEDOM
        has_data = np.diff(exposure.indptr) > 0

        for remaining in range(tuning.ITERATION_COUNT if exposure.nnz else 0, -1, -1):
            prior_mean, prior_variance = scales.compute_cavity()
            log_rates = hazard.log_rates.take(cell)
            log_likelihood = losses @ log_rates - exposure @ np.exp(log_rates)
            squares = (log_scales - prior_mean[:, None]) ** 2 / prior_variance[:, None]
            posterior = softmax(log_likelihood - (dof + 1) / 2 * np.log1p(squares / (dof - 2)), axis=1)
            mean = np.where(has_data, posterior @ log_scales, prior_mean)
            variance = posterior @ log_scales**2 - mean**2 + tuning.LOG_STEP**2 / 12
            variance = np.where(has_data, variance, prior_variance)
            self.core_level = _choose_core_levels(study, short_run.compute_fronts(mean))
            if remaining:
                scales.update_factors(mean, variance)
                front_counts = (1 - core_weight) * np.array([losses.T @ posterior, exposure.T @ posterior])
                scaled_posterior = _CORE_FACTORS[self.core_level, None] * posterior
                core_counts = [isolated_losses.T @ posterior, isolated_exposure.T @ scaled_posterior]
                hazard.update_rates(cell, *(front_counts + core_weight * core_counts))

        cumulative = posterior.cumsum(axis=1)[:, :-1]
        nodes = np.column_stack([(cumulative < probability).sum(axis=1) for probability in ndtr(_NODES)])
        ray_precision = np.maximum(1 / variance - 1 / prior_variance, 0) + 1 / scales.ray_variance
        self.common_fraction: Floats = np.clip(1 - 1 / (ray_precision * variance), 0, 1)
        """The fraction of the variance of each ray's log scale that it has in common with other rays."""
        self.node_scale: Ints = levels[nodes].astype(np.int16)
        """The scale level at each node, of shape (rays, nodes)."""
        fronts = short_run.compute_fronts(mean + np.sqrt(self.common_fraction * variance))
        floor = rays.amplitude.min(where=rays.is_lost_before(until), initial=float(fronts.min()))
        ratio = np.fmax(floor / np.maximum(rays.amplitude, 1e-6 * short_run.offset), 1)
        self.core_depth: Floats = np.log(ratio, dtype=np.float32)
        """log(floor / amplitude) for particles inside the study's lowest front and loss; otherwise 0."""

    def compute_past_hazards(self, ray: Ints, step: Ints) -> tuple[Floats, Floats]:
        """Return the hazards of particles at their ray's median scale: while tracked, and to the end."""
        short_run, level = self.short_run, self.core_level[ray]
        table = self.hazard.integrate_rates(tuning.PERIOD_COUNT)
        column = get_rate_column(short_run.depth[ray, step], self.node_scale[ray, len(_NODES) // 2])
        total = table[level, 0, column]
        return total - table[level, to_ticks(short_run, short_run.rays.turns[ray, step]), column], total

    def compute_residual_factors(self) -> Floats:
        """Return a factor on each particle's hazard: observed over expected losses of the long runs near it.

        The table knows only a particle's depth on its own ray, but resonances and the edge of the stable core
        lie at about the same amplitudes in all seeds. The factor is the posterior mean of a gamma variate,
        so it is 1 where few losses were expected.
        """
        short_run, rays = self.short_run, self.short_run.rays
        edge = np.nanmax(rays.amplitude)
        log_depth = np.log(edge / np.fmax(rays.amplitude, 1e-3 * edge), dtype=np.float32)
        amplitude_bin = np.minimum(log_depth / _LOG_BIN_WIDTH, _AMPLITUDE_BIN_COUNT - 1).astype(np.int16)
        angle_bin = np.rint((rays.angle - rays.angle.min()) / _ANGLE_BIN_WIDTH).astype(np.intp)

        ray, step = np.nonzero(rays.is_tracked_past(short_run.turn))
        expected, total_hazard = self.compute_past_hazards(ray, step)
        observed = rays.is_lost_before(short_run.until)[ray, step]
        weight = 1 / (1 + total_hazard / tuning.FRONT_HAZARD)
        widths = np.divide(tuning.RESIDUAL_WIDTHS, (_ANGLE_BIN_WIDTH, _LOG_BIN_WIDTH))

        def sum_nearby(values: Floats | Bools) -> Floats:
            sums = np.zeros((angle_bin.max() + 1, _AMPLITUDE_BIN_COUNT))
            np.add.at(sums, (angle_bin[ray], amplitude_bin[ray, step]), weight * values)
            smoothed = 2 * np.pi * widths.prod() * gaussian_filter(sums, widths, mode="constant")
            return np.asarray(smoothed + tuning.PRIOR_COUNT, np.float32)

        return (sum_nearby(observed) / sum_nearby(expected))[angle_bin[:, None], amplitude_bin]


def to_ticks(short_run: ShortRun, turns: Ints) -> Ints:
    return np.rint(short_run.to_periods(turns) * (TICK_COUNT / tuning.PERIOD_COUNT)).astype(np.intp)


def _choose_core_levels(study: Study, front: Floats) -> Ints:
    """Return the index in `_CORE_FACTORS` of the factor on each ray's rate of isolated losses.

    A chaotic layer that ends one ray continues as a thin layer through its neighbours. A ray whose front lies
    further out than theirs therefore has more isolated losses, and the lowest rays have fewer.
    """
    log_front = np.log(front)
    neighbour = np.minimum(*(shift_rays(study, log_front, shift, np.inf) for shift in (1, -1)))
    excess = np.where(neighbour < np.inf, log_front - neighbour, 0)
    log_factor = tuning.NEIGHBOUR_POWER * (excess - excess.mean())
    factor: Floats = np.exp(np.clip(log_factor, *np.log(_CORE_FACTORS[[0, -1]])))
    return np.searchsorted(np.sqrt(_CORE_FACTORS[1:] * _CORE_FACTORS[:-1]), factor / factor.mean())


def _compute_isolated_weights(study: Study, until: int) -> Floats:
    """Return the weight of each particle in the rate of isolated losses.

    Plans prefer particles just inside a loss, or next to a loss of an adjacent ray, and these are lost more
    often than others of their depth. Their weight is 0, except on the first ray of each layer of losses.
    """
    lost = study.rays.is_lost_before(until)
    weights = np.ones(lost.shape, np.float32)
    for shift, weight in ((-1, tuning.LAYER_START_WEIGHT), (1, 0)):
        adjacent_loss = shift_rays(study, lost, shift, False)
        for steps in range(tuning.LAYER_STEPS + 1):
            weights[:, steps:][adjacent_loss[:, : lost.shape[1] - steps]] = weight
    for steps in range(1, tuning.LAYER_STEPS + 1):
        weights[:, :-steps][lost[:, steps:]] = 0
    return weights


def _censor_outside_borders(rays: Scan, until: int, is_censored: Bools) -> tuple[Ints, Bools]:
    """Return the turns and losses to fit. On `is_censored` rays, particles count only inside the border.

    This is the exact likelihood of the border, which the many losses outside it would otherwise outweigh.
    It is invalid on a ray with gaps, since those outer losses determined which particles were tracked.
    """
    turns, lost = rays.turns.copy(), rays.is_lost_before(until)
    exit_turns = np.minimum.accumulate(np.where(lost, turns, until)[is_censored], axis=1)
    lost[is_censored] &= turns[is_censored] <= exit_turns
    turns[is_censored] = np.minimum(turns[is_censored], exit_turns)
    return turns, lost


def _count_events(turns: Ints, lost: Bools, short_run: ShortRun, weights: Floats) -> list[csr_array]:
    """Return the weighted time at risk and loss count for each ray and (period, depth)."""
    ray, step = np.nonzero(turns + lost > short_run.turn)
    time = short_run.to_periods(turns[ray, step])[:, None]
    periods = np.arange(tuning.PERIOD_COUNT)
    shape = len(turns), len(periods) * tuning.DEPTH_LEVEL_COUNT
    is_loss = lost[ray, step, None] & (np.minimum(np.floor(time), periods[-1]) == periods)

    def sum_by_cell(values: Floats | Bools) -> csr_array:
        particle, period = np.nonzero(values)
        column = period * tuning.DEPTH_LEVEL_COUNT + short_run.depth[ray, step][particle]
        counts = values[particle, period] * weights[ray, step][particle]
        return csr_array((counts, (ray[particle], column)), shape)

    return [sum_by_cell(np.clip(time - periods, 0, 1)), sum_by_cell(is_loss)]


def get_rate_column(depth: Ints, scale: Ints) -> Ints:
    """Return the column of `HazardTable` for a depth level and a scale level."""
    return (depth - scale + tuning.SCALE_LEVELS[1]) * (depth > 0)


class HazardTable:
    """Log loss rates against time and relative depth: a prior plus a smooth fitted correction.

    The rates have the shape (periods, columns). The derived tables have the shape (core factors, ticks + 1,
    columns), where the tick is the time at which a particle was stopped.
    """

    def __init__(self) -> None:
        first, last = tuning.SCALE_LEVELS
        depth = tuning.LOG_STEP * (np.arange(tuning.DEPTH_LEVEL_COUNT + last - first) - last)
        time = (np.arange(tuning.PERIOD_COUNT) + 0.5) / tuning.PERIOD_COUNT
        behind_front = depth + tuning.FRONT_START * (1 - time[:, None]) ** 1.5
        front = np.log(tuning.PEAK_RATE) + log_expit(-tuning.STEEPNESS * behind_front)
        tail = np.log(tuning.TAIL_RATE) - tuning.TAIL_DECAY * np.maximum(behind_front, 0)
        self.prior: Floats = np.logaddexp(front, tail)
        self.core_weight: Floats = expit(tuning.STEEPNESS * (depth - tuning.ISOLATED_DEPTH))
        """From 0 at the front to 1 in the core, where losses are rare and their rate is most uncertain."""
        self._min_decay = tuning.MIN_TAIL_DECAY * depth[depth > _TAIL_START]

        knots = np.arange(tuning.FIRST_KNOT, tuning.LAST_KNOT + 1e-9, tuning.KNOT_SPACING)
        distance = (np.maximum(depth, knots[0])[:, None] - knots) / tuning.KNOT_SPACING
        gaussians = tuning.RATE_SPREAD * np.exp(-(distance**2) / 2) / np.pi**0.25
        ramps = np.clip(depth[:, None] - np.array(tuning.RAMP_STARTS), 0, tuning.RAMP_LENGTH)
        depth_basis = np.column_stack([gaussians, tuning.TAIL_SPREAD * ramps, np.full(len(depth), 0.5)])
        depth_basis[_OUTSIDE_COLUMN] = 0
        # A constant, a slope centred on the last periods, which matter most, and a curvature.
        time_basis = np.column_stack([np.ones_like(time), 2 * (time - 0.8), 4 * (time - 0.5) ** 2 - 0.4])
        self.basis: Floats = np.kron(time_basis, depth_basis)
        self.precision: Floats = np.eye(self.basis.shape[1])
        self.coefficients = np.zeros(self.basis.shape[1])
        self.outside_rates: Floats = np.full(tuning.PERIOD_COUNT, tuning.PEAK_RATE / 2)

    @property
    def log_rates(self) -> Floats:
        log_rates = self.prior + (self.basis @ self.coefficients).reshape(self.prior.shape)
        log_rates[:, _OUTSIDE_COLUMN] = np.log(self.outside_rates)
        return log_rates

    def update_rates(self, cell: Ints, losses: Floats, exposure: Floats) -> None:
        """Take one Newton step on the penalised Poisson likelihood. `cell` indexes the rate of each count."""
        losses, exposure = (
            np.bincount(cell.ravel(), counts.ravel(), self.prior.size).reshape(self.prior.shape).astype(float)
            for counts in (losses, exposure)
        )
        expected = exposure * np.exp(self.log_rates)
        # A plain Newton step would overshoot where the losses far exceed their expectation.
        curvature = np.maximum(expected, (expected + losses) / 2)
        self.precision = np.eye(len(self.precision)) + (self.basis.T * curvature.ravel()) @ self.basis
        gradient = (losses - expected).ravel() @ self.basis - self.coefficients
        self.coefficients += np.linalg.solve(self.precision, gradient)
        outside_losses, outside_exposure = losses[:, _OUTSIDE_COLUMN], exposure[:, _OUTSIDE_COLUMN]
        self.outside_rates = (outside_losses + tuning.PEAK_RATE) / (outside_exposure + 2)

    def integrate_rates(self, time: float, optimism: float = 0.0) -> Floats:
        """Return the table of the cumulative hazard up to `time`, in periods.

        `optimism` raises each log rate by that many posterior standard deviations.
        """
        log_rates: Floats = self.log_rates + optimism * self._log_deviations
        tail = log_rates[:, -len(self._min_decay) :]
        tail[:] = np.minimum.accumulate(tail + self._min_decay, axis=1) - self._min_decay
        rates = np.exp(log_rates) * (1 + np.multiply.outer(_CORE_FACTORS - 1, self.core_weight))[:, None]
        overlaps = _compute_elapsed_fractions(time) - _compute_elapsed_fractions(np.minimum(_TICKS, time))
        return np.asarray(overlaps @ rates, np.float32)

    def compute_lifetimes(self, start: float) -> Floats:
        """Return the table of expected survival times, as fractions of the final turn.

        `start` is the length of the short run in the same unit.
        """
        turns = np.geomspace(start, 1, TICK_COUNT + 1)[:, None]
        survival = np.exp(-np.minimum(_compute_elapsed_fractions(_TICKS) @ np.exp(self.log_rates), 200))
        areas = np.zeros_like(survival)
        areas[:-1] = (survival[1:] + survival[:-1]) / 2 * np.diff(turns, axis=0)
        lifetimes = (turns + areas[::-1].cumsum(axis=0)[::-1] / survival).astype(np.float32)
        return np.tile(lifetimes, (len(_CORE_FACTORS), 1, 1))

    def compute_log_spread(self, weights: Floats) -> float:
        """Return the posterior standard deviation of log Σ weights × rates, for one weight per column."""
        terms = weights * np.exp(self.log_rates)
        gradient = terms.ravel() @ self.basis / (terms.sum() or 1)
        return float(np.sqrt(gradient @ np.linalg.solve(self.precision, gradient)))

    @cached_property
    def _log_deviations(self) -> Floats:
        variances: Floats = _compute_quadratic_form(self.basis, np.linalg.inv(self.precision))
        return np.sqrt(variances).reshape(self.prior.shape)


def _compute_elapsed_fractions(time: Floats | float) -> Floats:
    """Return the fraction of each period that has elapsed at `time`, along a new last axis."""
    return np.asarray(np.clip(np.subtract.outer(time, np.arange(tuning.PERIOD_COUNT)), 0, 1))


class ScaleModel:
    """A linear mixed model of the rays' log scales, fitted by expectation propagation.

    log scale = prior mean + common effects + the configuration's local effects + the ray's noise. Each ray's
    likelihood enters as a Gaussian factor with the natural parameters `factor_precision` and `factor_shift`.
    """

    def __init__(self, study: Study, short_run: ShortRun) -> None:
        scale = short_run.prior_drop + short_run.offset
        self.mean = np.log(2 * scale / short_run.offset)
        self.extra_variance: Floats = (short_run.reference_spread / scale) ** 2
        angle_count = max(len(scan.angle) for scan in study.scans)
        order = np.arange(min(angle_count, tuning.MAX_HARMONICS))
        # Cosines over all scanned quadrants, since sextupoles make a border differ between x and −x.
        quadrants = study.rays.angle / 90
        first, last = np.floor(quadrants.min()), np.ceil(quadrants.max())
        harmonics = np.cos(np.outer(np.pi * (quadrants - first) / max(last - first, 1), order))
        angle_basis = _normalize_basis(harmonics[:, 1:] / np.sqrt(order[1:]))
        feature_basis = _build_radial_basis(short_run.features, *tuning.FEATURE_BASIS)
        common = [harmonics[:, :1], short_run.features, feature_basis, angle_basis]
        if study.keys:
            point_basis = _build_radial_basis(study.point_ranks, *tuning.POINT_BASIS)
            common += [point_basis[study.point_of_ray] * harmonic[:, None] for harmonic in harmonics.T[:2]]
        local = [harmonics[:, :1], angle_basis]
        sizes = [block.shape[1] for block in common + local]
        self.group = np.arange(len(sizes)).repeat(sizes)
        self.variances = np.full(len(sizes), tuning.EFFECT_SPREAD**2)
        self.variances[0] = tuning.COMMON_SPREAD**2
        self.noise = tuning.RAY_SPREAD**2

        self.exists = np.arange(angle_count) < np.bincount(study.configuration_of_ray)[:, None]
        self.common, self.local = self._pad_rays(np.hstack(common)), self._pad_rays(np.hstack(local))
        self.factor_precision, self.factor_shift = np.zeros((2, len(harmonics)))
        self._solve_posterior()

    @property
    def ray_variance(self) -> Floats:
        return self.noise + self.extra_variance

    def compute_cavity(self) -> tuple[Floats, Floats]:
        """Return the mean and variance of each ray's log scale, given all other rays."""
        variance = self.effect_variance / (1 - self.factor_precision * self.effect_variance)
        effect = variance * (self.effect / self.effect_variance - self.factor_shift)
        return self.mean + effect, variance + self.ray_variance

    def update_factors(self, posterior_mean: Floats, posterior_variance: Floats) -> None:
        """Match each ray's factor to the moments of its posterior, then refit the variances."""
        mean, variance = self.compute_cavity()
        slope = (posterior_mean - mean) / variance
        curvature = np.maximum(variance - posterior_variance, 0) / variance**2
        variance_ratio = 1 - curvature * (variance - self.ray_variance)
        self.factor_precision += _DAMPING * (curvature / variance_ratio - self.factor_precision)
        shift = (slope + curvature * (mean - self.mean)) / variance_ratio
        self.factor_shift += _DAMPING * (shift - self.factor_shift)
        # A posterior that is wider than its cavity gives no factor, but is evidence of more noise.
        widening = np.maximum(posterior_variance - variance, 0) / variance**2
        noise_squares = self.noise**2 * (slope**2 + widening).sum()
        self.noise = _update_variance(noise_squares, self.noise * curvature.sum(), tuning.RAY_SPREAD)
        self._solve_posterior()
        squares = np.bincount(self.group, self._effect_squares, len(self.variances))
        counts = np.bincount(self.group, self._effective_counts, len(self.variances))
        self.variances[1:] = _update_variance(squares, counts, tuning.EFFECT_SPREAD)[1:]

    def draw_standard_effects(self, count: int, generator: np.random.Generator) -> Floats:
        """Return joint posterior draws of each ray's effect, with mean 0 and variance 1: (rays, count)."""
        configuration_count, _, size = self.local.shape
        common = np.linalg.cholesky(self.covariance) @ generator.normal(size=(len(self.covariance), count))
        local_normal = generator.normal(size=(configuration_count, size, count))
        local = np.linalg.cholesky(self.local_covariance) @ local_normal
        effects = self.reduced[self.exists] @ common + (self.local @ local)[self.exists]
        return np.asarray(effects / np.sqrt(self.effect_variance)[:, None])

    def _solve_posterior(self) -> None:
        """Compute the Gaussian posterior, with the local effects eliminated by a Schur complement."""
        size = self.common.shape[2]
        prior = self.variances[self.group]
        precision = self._pad_rays(self.factor_precision[:, None])
        shift = self._pad_rays(self.factor_shift[:, None])
        weighted = (precision * self.local).mT
        self.local_covariance = np.linalg.inv(weighted @ self.local + np.diag(1 / prior[size:]))
        coupling = self.local_covariance @ weighted @ self.common
        self.reduced = self.common - self.local @ coupling
        reduced, common = self.reduced.reshape(-1, size), self.common.reshape(-1, size)
        self.covariance = np.linalg.inv((common.T * precision.ravel()) @ reduced + np.diag(1 / prior[:size]))
        coefficients = self.covariance @ (reduced.T @ shift.ravel())
        local = (self.local_covariance @ (self.local.mT @ shift))[..., 0] - coupling @ coefficients
        self.effect = (self.common @ coefficients + (self.local @ local[..., None])[..., 0])[self.exists]
        variance = _compute_quadratic_form(reduced, self.covariance).reshape(self.exists.shape)
        variance = variance + _compute_quadratic_form(self.local, self.local_covariance)
        self.effect_variance = variance[self.exists]

        local_variance = self.local_covariance.diagonal(axis1=1, axis2=2)
        local_variance = local_variance + _compute_quadratic_form(coupling, self.covariance)
        self._effect_squares = np.append(coefficients**2, (local**2).sum(axis=0))
        local_counts = (1 - local_variance / prior[size:]).sum(axis=0)
        self._effective_counts = np.append(1 - self.covariance.diagonal() / prior[:size], local_counts)

    def _pad_rays(self, values: Floats) -> Floats:
        """Reshape (rays, columns) to (configurations, angles, columns), padded with zeros."""
        padded = np.zeros((*self.exists.shape, values.shape[1]))
        padded[self.exists] = values
        return padded


def _update_variance(squares: Any, effective_count: Any, prior_spread: float) -> Any:
    """Return MacKay's update of a variance, shrunk towards `prior_spread` squared."""
    weight = tuning.SPREAD_PRIOR_WEIGHT
    return (squares + weight * prior_spread**2) / (effective_count + weight)


def _compute_quadratic_form(rows: Floats, matrix: Floats) -> Floats:
    return np.asarray(((rows @ matrix) * rows).sum(axis=-1))


def _normalize_basis(basis: Floats) -> Floats:
    """Scale `basis` so that coefficients of variance 1 give effects of variance 1."""
    return basis / max(float(np.sqrt((basis**2).sum(axis=1).mean())), 1e-6)


def _build_radial_basis(points: Floats, count: int, width: float) -> Floats:
    """Return at most `count` centred Gaussian basis functions of the rows of `points`."""
    centres = points[select_even_indices(0, len(points) - 1, count)]
    distances = compute_squared_distances(points, centres)
    basis = np.exp(-distances / (width**2 * np.maximum(distances.mean(), 1e-6) / 2))
    return _normalize_basis(basis - basis.mean(axis=0))
