"""The goal of a plan: the gain of tracking each particle to the final turn, and when the goal is met."""

import numpy as np

from dacli.aperture.estimation import average_by_configuration
from dacli.aperture.planning import tuning
from dacli.aperture.planning.fit import NODE_WEIGHTS
from dacli.aperture.planning.model import LossModel
from dacli.aperture.planning.settings import Goal
from dacli.aperture.planning.short_run import shift_rays
from dacli.arrays import Bools, Floats

_MAX_PICKS = 24
"""The maximum number of particles per ray that are ranked greedily. The others rank below all of them."""
_MIN_ROUND_SIZE = 16
"""Fewer long runs would leave the cores of any machine idle."""


def compute_gains(model: LossModel, eligible: Bools, goal: Goal, allowance: float) -> Floats:
    """Return each `eligible` particle's gain towards `goal`, in a round of `allowance` long runs."""
    if goal == "proof":
        return model.compute_loss_probabilities(model.until) * eligible
    pick_count = 4 + int(3 * allowance / max(int(eligible.any(axis=1).sum()), 1))
    weight = _compute_minimum_weights(model)
    if goal == "mean":
        weight = 1 + tuning.MINIMUM_WEIGHT * np.sqrt(len(weight) / len(model.study.points)) * weight
    else:
        weight, pick_count = weight + tuning.OTHER_RAYS_WEIGHT, 3 * pick_count
    return _compute_greedy_gains(model, eligible, weight * _compute_step_widths(model), pick_count)


def is_below_minimum(model: LossModel) -> Bools:
    """Return whether the loss of each particle would lower the minimum of its working point."""
    rays, point = model.rays, model.study.point_of_ray
    minima = np.full(point.max() + 1, np.inf)
    np.minimum.at(minima, point, rays.bounds(model.until)[1])
    return np.asarray(rays.amplitude <= minima[point, None])


def _compute_greedy_gains(model: LossModel, eligible: Bools, step_values: Floats, pick_count: int) -> Floats:
    """Return the expected decrease of the border from each particle, if better ones are tracked too.

    A loss removes the `step_values` of its step and all outer steps. On each ray, `pick_count` particles
    are chosen greedily by gain over cost, and each pick discounts the values that it may already remove.
    """
    optimism = tuning.OPTIMISM * len(eligible) / (len(eligible) + tuning.HALF_OPTIMISM_RAYS)
    table, gain = model.compute_hazard_table(model.until, optimism), np.zeros(eligible.shape)
    for block in model.iter_blocks(eligible, _is_next_to_loss(model)):
        (block_rays, block_steps), hazard = block.window, block.get_hazards(table)
        # Steps are the first axis, outermost first, so that a sum over outer steps is a cumulative sum.
        probability = np.ascontiguousarray(-np.expm1(-hazard).T[::-1])
        block_values = step_values[block.window].astype(np.float32)
        block_values[:, -1] = step_values[block_rays, block_steps.stop - 1 :].sum(axis=1)
        discount = np.exp(-np.minimum(tuning.LOOK_AHEAD * hazard.cumsum(axis=2), 20))
        value = np.ascontiguousarray((NODE_WEIGHTS[:, None] * block_values[:, None] * discount).T[::-1])
        cost = np.maximum(model.expected_costs[block.window], 1e-9).T[::-1]
        rays, steps = np.arange(len(block_rays)), np.arange(len(probability))[:, None, None]
        picked_rate, max_rate = np.zeros(cost.shape), np.full(len(rays), np.inf)
        for _ in range(min(pick_count, _MAX_PICKS, len(probability))):
            rate = np.einsum("snr,snr->sr", probability, value.cumsum(axis=0)) / cost
            best = rate.argmax(axis=0)
            max_rate = np.minimum(max_rate * (1 - 1e-6), rate[best, rays])
            picked_rate[best, rays] += max_rate
            value *= 1 - probability[best, :, rays].T * (steps <= best)
            probability[best, :, rays] = 0
        gain[block.window] = (np.where(picked_rate > 0, picked_rate, 1e-6 * rate) * cost)[::-1].T
    return gain * eligible


def _compute_step_widths(model: LossModel) -> Floats:
    """Return the amplitude that each particle adds to the border's upper bound: 0 from a loss on."""
    widths = np.diff(model.rays.amplitude, prepend=0)
    if widths.shape[1] > 1:
        widths[:, 0] = np.fmin(widths[:, 0], widths[:, 1])
    return np.where(model.rays.is_inside_lowest_loss(model.until), widths, 0)


def _compute_minimum_weights(model: LossModel) -> Floats:
    """Return, per particle, the tempered probability that no other ray of its point has a lower loss."""
    table, probabilities = model.compute_hazard_table(model.until), np.zeros(model.rays.turns.shape)
    for block in model.iter_blocks(model.find_candidates(model.until)):
        probabilities[block.window] = NODE_WEIGHTS @ -np.expm1(-block.get_hazards(table).cumsum(axis=2))
    log_survival = np.log1p(-np.minimum(np.maximum.accumulate(probabilities, axis=1), 1 - 1e-6))
    amplitude, point = np.nan_to_num(model.rays.amplitude), model.study.point_of_ray
    bin_count, point_count = 2 * amplitude.shape[1], point.max() + 1
    bins = (amplitude * ((bin_count - 1) / amplitude.max())).astype(int) + bin_count * point[:, None]
    sums = np.bincount(bins.ravel(), np.diff(log_survival, prepend=0).ravel(), bin_count * point_count)
    log_others = sums.reshape(-1, bin_count).cumsum(axis=1).take(bins) - log_survival
    return np.asarray(np.exp(np.minimum(log_others, 0) * tuning.MINIMUM_POWER) * is_below_minimum(model))


def _is_next_to_loss(model: LossModel) -> Bools:
    """Return whether each particle is next to the innermost loss of its ray or of an adjacent ray.

    A layer of losses that crosses one ray often continues there, at any depth.
    """
    rays = model.rays
    inside_count = rays.is_inside_lowest_loss(model.until).sum(axis=1, keepdims=True)
    is_near: Bools = np.arange(rays.turns.shape[1]) >= inside_count - tuning.LAYER_STEPS
    border = rays.bounds(model.until)[1]
    for shift in (1, -1):
        outside = rays.amplitude > shift_rays(model.study, border, shift, np.inf)[:, None]
        is_near |= outside & (outside.cumsum(axis=1, dtype=np.int32) <= tuning.LAYER_STEPS)
    return is_near


# A plan without a budget


def list_round_ends(model: LossModel) -> Floats:
    """Return the number of long runs after each round, up to more than the study has particles."""
    rays = model.rays
    steps_per_ray = tuning.ROUND_WIDTH * float(np.median(model.short_run.reference)) / rays.amplitude_step
    size = max(len(rays.angle) * max(steps_per_ray, 1.0), _MIN_ROUND_SIZE)
    ends = [size]
    while ends[-1] <= 2 * rays.turns.size:
        ends.append(ends[-1] + max(size, tuning.ROUND_GROWTH * ends[-1]))
    return np.array(ends)


def find_required_survivors(model: LossModel) -> Bools:
    """Return the particles whose survival the loss model may not assume.

    A few configurations have too few losses to fit the rare ones that lie deep inside the border.
    """
    rays = model.rays
    size = min(len(model.study) / tuning.SMALL_STUDY[0], len(rays.angle) / tuning.SMALL_STUDY[1])
    depth = tuning.SURVIVOR_DEPTH * np.clip(2 - size, 0, 1)
    first_loss = rays.bounds(model.until)[1][:, None] + rays.amplitude_step
    return np.asarray(rays.amplitude >= (1 - depth) * first_loss)


def find_unmet_goal(model: LossModel, goal: Goal) -> Goal | None:
    """Return `mean` or `minimum` if that figure is not yet accurate, and else None.

    The goal `mean` covers each configuration's mean and each working point's minimum.
    """
    borders, step = model.estimate_borders(model.until), model.rays.amplitude_step
    if goal == "mean":
        estimate = average_by_configuration(model.study, borders.estimate, "mean")
        if not _is_accurate(estimate, average_by_configuration(model.study, borders.draws, "mean"), step):
            return "mean"
    minima = model.draw_minima()
    return None if _is_accurate(np.median(minima, axis=0), minima, step) else "minimum"


def _is_accurate(estimate: Floats, draws: Floats, step: float) -> bool:
    """Return whether the mean absolute error is more likely than not within its limit."""
    tolerance = np.maximum(tuning.TOLERANCE * estimate, step)
    return bool(np.median((np.abs(draws - estimate) / tolerance).mean(axis=1)) <= tuning.MAX_MEAN_ERROR)
