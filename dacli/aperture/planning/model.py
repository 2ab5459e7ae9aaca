"""The loss probability of each particle in a partly tracked study, and the borders that follow from it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from dacli.aperture.planning import tuning
from dacli.aperture.planning.fit import NODE_WEIGHTS, TICK_COUNT, LossPosterior, get_rate_column, to_ticks
from dacli.aperture.planning.short_run import ShortRun
from dacli.aperture.scan import Borders
from dacli.aperture.study import Study
from dacli.arrays import Bools, Floats, Ints

_BLOCK_SIZE = 20_000
"""Particles per block, few enough to stay in the processor's cache."""
_MAX_DRAWS, _MIN_DRAWS, _MAX_DRAWN_VALUES = 400, 100, 10_000_000
"""Draws per border. A study with very many rays gets fewer, to limit the total number of values."""


@dataclass(frozen=True, eq=False)
class Block:
    """Some particles, with arrays of the shape (rays, nodes, steps). A node is a possible scale of a ray."""

    window: tuple[Ints, slice]
    """The rays and the steps."""
    indices: Ints
    """Flat indices into a table of `HazardTable`."""
    factors: Floats

    def get_hazards(self, table: Floats) -> Floats:
        return table.take(self.indices) * self.factors


class LossModel:
    """A survival model to turn `until` of a study's particles, however far each was tracked.

    docs/methods.md has its equations. The fit is deterministic; `random_state` seeds the borders' draws.
    With `borders_only`, the losses outside the border of a settled ray are ignored.
    """

    def __init__(self, study: Study, until: int, random_state: int = 0, borders_only: bool = True) -> None:
        self.study, self.rays, self.until, self.random_state = study, study.rays, until, random_state
        self.short_run = ShortRun(study, until)
        self.posterior = LossPosterior(study, self.short_run, borders_only)
        self._residual_factors = self.posterior.compute_residual_factors()

    def compute_loss_probabilities(self, turn: int) -> Floats:
        """Return the probability that each particle is lost before `turn`, of shape (rays, steps)."""
        model = self._particle_model
        probabilities = self.rays.is_lost_before(turn).astype(np.float32)
        table = model.compute_hazard_table(turn)
        for block in model.iter_blocks(self.rays.find_undecided(turn)):
            probabilities[block.window] += NODE_WEIGHTS @ -np.expm1(-block.get_hazards(table))
        for ray, lost in self.short_run.impute_losses(turn):
            probabilities[ray] += (1 - probabilities[ray]) * lost.mean(axis=0)
        return np.minimum(probabilities, 1)

    @cached_property
    def expected_costs(self) -> Floats:
        """Each particle's observed or expected survival time, as a fraction of `until`."""
        costs: Floats = np.minimum(self.rays.turns / self.until, 1)
        undecided = self.rays.find_undecided(self.until)
        table = self.posterior.hazard.compute_lifetimes(self.short_run.turn / self.until)
        for block in self.iter_blocks(undecided):
            expected = NODE_WEIGHTS @ table.take(block.indices)
            costs[block.window] = np.where(undecided[block.window], expected, costs[block.window])
        for ray, lost in self.short_run.impute_losses(self.until):
            costs[ray] *= np.maximum(1 - lost.mean(axis=0), 1 / self.until)
        return costs

    def estimate_borders(self, turn: int) -> Borders:
        """Return the border of each ray at `turn` ≤ `until`. No draw increases with `turn`."""
        mean, draws = self._final_borders if turn == self.until else self._compute_mean_and_draws(turn)
        return Borders(np.clip(mean + self._median_shift, *self.rays.bounds(turn)), draws.T)

    def draw_minima(self) -> Floats:
        """Return draws of each working point's lowest border at `until`, of shape (draws, points)."""
        draws, point = self._final_borders[1], self.study.point_of_configuration
        starts = np.flatnonzero(np.diff(self.study.configuration_of_ray, prepend=-1))
        minima = np.full((point.max() + 1, draws.shape[1]), np.inf)
        np.minimum.at(minima, point, np.minimum.reduceat(draws, starts))
        return minima.T

    def find_candidates(self, turn: int) -> Bools:
        """Return the undecided particles inside their ray's innermost loss, which can move its border."""
        return self.rays.find_undecided(turn) & self.rays.is_inside_lowest_loss(turn)

    def compute_hazard_table(self, turn: int, optimism: float = 0.0) -> Floats:
        """Return the table of the cumulative hazard from the turn at which a particle stopped to `turn`."""
        return self.posterior.hazard.integrate_rates(float(self.short_run.to_periods(turn)), optimism)

    def iter_blocks(self, mask: Bools, shallow: Bools | None = None) -> Iterator[Block]:
        """Yield the particles of `mask` in blocks. Particles outside `mask` have a hazard of 0.

        The depth of the `shallow` particles is capped where the isolated losses start.
        """
        posterior, short_run = self.posterior, self.short_run
        selected_rays = np.flatnonzero(mask.any(axis=1))
        selected_rays = selected_rays[np.argsort(mask[selected_rays, ::-1].argmax(axis=1), kind="stable")]
        column_count = posterior.hazard.prior.shape[1]
        rays_per_block = max(_BLOCK_SIZE // mask.shape[1], 1)
        for start in range(0, len(selected_rays), rays_per_block):
            rays = selected_rays[start : start + rays_per_block]
            first, last = np.flatnonzero(mask[rays].any(axis=0))[[0, -1]]
            steps = slice(first, last + 1)
            tick = np.minimum(to_ticks(short_run, self.rays.turns[rays, steps]), TICK_COUNT - 1)
            tick = np.where(mask[rays, steps], tick, TICK_COUNT)
            extra_depth = tuning.CORE_DECAY * posterior.core_depth[rays, steps] ** 2
            depth = short_run.depth[rays, steps] + np.rint(extra_depth / tuning.LOG_STEP).astype(np.int32)
            depth = np.minimum(depth, tuning.DEPTH_LEVEL_COUNT - 1)
            column = get_rate_column(depth[:, None], posterior.node_scale[rays, :, None])
            if shallow is not None:
                max_column = tuning.SCALE_LEVELS[1] + round(tuning.ISOLATED_DEPTH / tuning.LOG_STEP)
                column = np.where(shallow[rays, None, steps], np.minimum(column, max_column), column)
            row = tick + (TICK_COUNT + 1) * posterior.core_level[rays, None]
            indices = column + (row * column_count)[:, None]
            yield Block((rays, steps), indices, self._residual_factors[rays, None, steps])

    def _compute_mean_and_draws(self, turn: int) -> tuple[Floats, Floats]:
        """Return the mean border of each ray at `turn`, and draws of shape (rays, draws)."""
        node, threshold, factors = self._random_variates
        hazard, short_run = self.posterior.hazard, self.short_run
        mean = self.rays.find_borders(self.rays.is_lost_before(turn))
        draws = mean[:, None].repeat(node.shape[1], axis=1)
        border_if_lost = np.pad(self.rays.amplitude, ((0, 0), (1, 0)))
        table = self.compute_hazard_table(turn)
        early_table = hazard.integrate_rates(min(float(short_run.to_periods(turn)), tuning.PERIOD_COUNT / 2))
        front_weight = (1 - hazard.core_weight).astype(np.float32)
        tables = table, front_weight * table, front_weight * early_table
        for block in self.iter_blocks(self.find_candidates(turn) & (turn > short_run.turn)):
            rays, steps = block.window
            total, front, early = map(block.get_hazards, tables)
            is_core = self.posterior.core_depth[rays, None, steps] > 0
            parts = total, front * ~is_core, total * is_core, early * ~is_core
            components = [part.cumsum(axis=2) for part in parts]
            levels = np.fmin(border_if_lost[rays, steps.start : steps.stop + 1], mean[rays, None])
            levels[:, -1] = mean[rays]
            mean[rays] -= (NODE_WEIGHTS @ -np.expm1(-components[0]) * np.diff(levels)).sum(axis=1)
            surviving_steps = _count_surviving_steps(components, factors, node[rays], threshold[rays])
            draws[rays] = np.take_along_axis(levels, surviving_steps, 1)
        for ray, lost in short_run.impute_losses(turn):
            borders = np.where(lost.any(axis=1), border_if_lost[ray, lost.argmax(axis=1)], np.inf)
            draws[ray] = np.minimum(draws[ray], np.resize(borders, node.shape[1]))
            mean[ray] = draws[ray].mean()
        return mean, draws

    @cached_property
    def _particle_model(self) -> LossModel:
        """The model for single particles, which is also fitted to the losses outside settled borders."""
        if not self.rays.is_tracked_past(self.short_run.turn)[self.rays.is_settled(self.until)].any():
            return self
        return LossModel(self.study, self.until, self.random_state, borders_only=False)

    @cached_property
    def _final_borders(self) -> tuple[Floats, Floats]:
        return self._compute_mean_and_draws(self.until)

    @cached_property
    def _median_shift(self) -> Floats:
        """The shift of each ray's mean that makes a seed's rays average to that seed's median.

        The median minimises the absolute error. The mean is lowered by rare deep losses, whose rate is the
        most uncertain part of the model. The shift of the final turn applies to all, so that no curve rises.
        """
        configuration = self.study.configuration_of_ray
        mean, draws = self._final_borders
        upper_bound = self.rays.bounds(self.until)[1]
        starts = np.flatnonzero(np.diff(configuration, prepend=-1))
        mean_drop = np.add.reduceat(upper_bound - mean, starts)
        median_drop = np.median(np.add.reduceat(upper_bound[:, None] - draws, starts), axis=1)
        ratio = np.divide(median_drop, mean_drop, out=np.ones(len(starts)), where=mean_drop > median_drop)
        # No ray is shifted below the estimate of its working point's minimum.
        min_shift = np.median(self.draw_minima(), axis=0)[self.study.point_of_ray] - mean
        return np.asarray(np.maximum((1 - ratio[configuration]) * (upper_bound - mean), min_shift))

    @cached_property
    def _random_variates(self) -> tuple[Ints, Floats, Floats]:
        """The node and the cumulative hazard of the first loss, per ray and draw; and the rate factors."""
        generator, posterior = np.random.default_rng(self.random_state), self.posterior
        common_fraction = posterior.common_fraction[:, None]
        count = int(np.clip(_MAX_DRAWN_VALUES // len(common_fraction), _MIN_DRAWS, _MAX_DRAWS))
        normal = np.sqrt(common_fraction) * posterior.scales.draw_standard_effects(count, generator)
        normal += np.sqrt(1 - common_fraction) * generator.normal(size=normal.shape)
        node = np.searchsorted(NODE_WEIGHTS.cumsum()[:-1], ndtr(normal)).astype(np.int8)
        # Gamma factors, as for Poisson counts: where no loss was seen, a rate near 0 remains likely.
        shapes = self._compute_rate_spreads()[:, None] ** -2
        front, isolated = generator.gamma(shapes, 1 / shapes, (2, count))
        isolated *= tuning.ISOLATED_MEAN
        # The lowest loss lies at the edge of the core, and counts half.
        core = generator.gamma(tuning.PRIOR_COUNT + 0.5, size=count)
        core /= tuning.PRIOR_COUNT + self._compute_core_exposure()
        early = front * np.expm1(tuning.EARLY_MISFIT * generator.normal(size=count))
        # The weights of the total hazard, and of its parts at the front, in the core and at early turns.
        factors = np.array([isolated, front - isolated, isolated * (core - 1), early], np.float32)
        if not (self.rays.is_lost_before(self.until) & (self.rays.turns >= self.short_run.turn)).any():
            factors[:, : round(tuning.STATIC_PROBABILITY * count)] = 0
        seed_normal = generator.standard_normal((len(self.study), count), np.float32)
        seed_factor = np.exp(tuning.SEED_MISFIT * seed_normal)[self.study.configuration_of_ray]
        return node, generator.standard_exponential(node.shape, np.float32) / seed_factor, factors

    def _compute_core_exposure(self) -> float:
        """Return the losses that were expected of the long runs inside the lowest front, which had none."""
        is_tracked = self.rays.is_tracked_past(self.short_run.turn)
        ray, step = np.nonzero(is_tracked & (self.posterior.core_depth > 0))
        return float(self.posterior.compute_past_hazards(ray, step)[0].sum())

    def _compute_rate_spreads(self) -> Floats:
        """Return the relative standard deviations of the rates at the front, and of isolated losses."""
        hazard, table = self.posterior.hazard, self.compute_hazard_table(self.until)
        influence = np.zeros(table.size)
        for block in self.iter_blocks(self.find_candidates(self.until)):
            survival = np.exp(-block.get_hazards(table).cumsum(axis=2)) * NODE_WEIGHTS[:, None]
            outer_survival = survival[..., ::-1].cumsum(axis=2)[..., ::-1]
            influence += np.bincount(block.indices.ravel(), outer_survival.ravel(), table.size)
        weights = influence.reshape(table.shape)[:, :-1].sum(axis=(0, 1))
        spreads = [hazard.compute_log_spread(part) for part in (weights, weights * hazard.core_weight)]
        return np.asarray(np.hypot(spreads, tuning.MISFIT))


def _count_surviving_steps(components: list[Floats], factors: Floats, node: Ints, threshold: Floats) -> Ints:
    """Count, for each ray and draw, the steps whose cumulative hazard at `node` is within `threshold`.

    The hazard is the sum of the `components`, each of shape (rays, nodes, steps), times the draw's `factors`.
    """
    ray_count, node_count, step_count = components[0].shape
    start = (np.arange(ray_count)[:, None] * node_count + node) * step_count

    def get_hazard(index: Ints, weights: Floats) -> Floats:
        return np.asarray(sum(row * part.take(index) for row, part in zip(weights, components, strict=True)))

    counts = np.full(node.shape, step_count)
    is_lost = get_hazard(start + step_count - 1, factors) > threshold
    start, threshold, factors = start[is_lost], threshold[is_lost], factors.take(is_lost.nonzero()[1], axis=1)
    # A vectorised binary search for the last surviving step, over the draws that have a loss.
    survivor, end = start - 1, start + step_count - 1
    for stride in 2 ** np.arange((step_count - 1).bit_length())[::-1]:
        survivor += stride * (get_hazard(np.minimum(survivor + stride, end), factors) <= threshold)
    counts[is_lost] = survivor + 1 - start
    return counts
