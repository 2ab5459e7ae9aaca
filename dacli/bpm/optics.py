"""An optics model, and two fits of measurements along its ring: the phase path and a neighbour regression.

Measured minus model phase varies slowly around the ring, and jumps where the recorded turn begins and at an
AC dipole. The Viterbi algorithm finds the most likely such path. A monitor with reversed polarity or a turn
offset lies far from it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dacli.arrays import MAD_TO_SIGMA, Bools, Floats, Ints
from dacli.bpm import tuning
from dacli.bpm.kick import normalize_name
from dacli.bpm.signals import compute_trimmed_rms

_PHASE_GRID = np.linspace(-np.pi, np.pi, 96, endpoint=False)
_SHIFTS = np.delete(np.arange(-tuning.NEIGHBOUR_COUNT, tuning.NEIGHBOUR_COUNT + 1), tuning.NEIGHBOUR_COUNT)


@dataclass(frozen=True)
class Optics:
    names: Sequence[str]
    """In ring order."""
    positions: Floats
    """In metres."""
    phases: Mapping[str, Floats]
    """For each plane, in units of 2π."""
    betas: Mapping[str, Floats] | None = None
    """For each plane, in metres. Gains are measured against them."""

    def find_indices(self, names: Sequence[str]) -> Ints:
        """Return the index of each name in the model, or −1."""
        indices = {normalize_name(name): index for index, name in enumerate(self.names)}
        return np.array([indices.get(normalize_name(name), -1) for name in names], dtype=int)


@dataclass(frozen=True)
class PhasePath:
    """Arrays have an entry for each monitor, in ring order and in radians."""

    model: Floats
    """The model's phase as measured: a tune above one half is aliased, and its phase runs backwards."""
    baseline: Floats
    """Measured minus model phase of a healthy monitor at that position, unwrapped."""
    offsets: Floats
    """Each monitor's distance from `baseline`."""
    tolerance: Floats
    segments: Ints
    """The number of jumps before each monitor."""

    @property
    def on_path(self) -> Bools:
        return np.abs(self.offsets) < self.tolerance


def wrap_phase(angles: Floats) -> Floats:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def fit_phase_path(phase: Floats, error: Floats, model: Floats) -> PhasePath | None:
    """Fit phases in ring order to `model`, which is in units of 2π. Return None if they do not match it."""
    directions = (sign * 2 * np.pi * model for sign in (1, -1))
    model = min(directions, key=lambda candidate: _estimate_phase_scatter(phase - candidate))
    difference = phase - model
    scatter = _estimate_phase_scatter(difference)
    if scatter > np.hypot(tuning.MISFIT_PHASE_SCATTER, np.median(error)):
        return None
    scatter = np.clip(scatter, tuning.MIN_PHASE_SCATTER, tuning.MAX_PHASE_SCATTER)
    tolerance = tuning.FAULT_SIGMAS * np.hypot(scatter, error)
    baseline = np.unwrap(_find_viterbi_path(difference, tolerance))
    segments = np.cumsum(np.abs(np.diff(baseline, prepend=baseline[0])) > np.median(tolerance))
    path = PhasePath(model, baseline, wrap_phase(difference - baseline), tolerance, segments)
    return path if path.on_path.sum() >= tuning.MIN_COMPARED else None


def _find_viterbi_path(difference: Floats, tolerance: Floats) -> Floats:
    """Minimize a cost in faulty monitors. A state is a phase on the grid, before or after the first jump."""
    emission_costs = np.minimum((wrap_phase(difference[:, None] - _PHASE_GRID) / tolerance[:, None]) ** 2, 1)
    drift = (wrap_phase(_PHASE_GRID[:, None] - _PHASE_GRID) / (np.median(tolerance) / 2)) ** 2
    first_jump, later_jump = np.full_like(drift, tuning.FIRST_JUMP_COST), tuning.LATER_JUMP_COST
    transition_costs = np.block([[drift, first_jump + np.inf], [first_jump, np.minimum(drift, later_jump)]])
    states = np.arange(len(transition_costs))
    costs = np.where(states < len(_PHASE_GRID), 0, np.inf)
    backpointers = np.empty((len(difference), len(states)), int)
    for monitor, emission_cost in enumerate(np.tile(emission_costs, 2)):
        totals = transition_costs + costs
        backpointers[monitor] = totals.argmin(axis=1)
        costs = totals[states, backpointers[monitor]] + emission_cost
    path = [int(costs.argmin())]
    for pointers in backpointers[:0:-1]:
        path.append(pointers[path[-1]])
    return np.tile(_PHASE_GRID, 2)[path[::-1]]


def _estimate_phase_scatter(difference: Floats) -> float:
    return float(MAD_TO_SIGMA * np.median(np.abs(wrap_phase(np.diff(difference)))) / np.sqrt(2))


def fit_neighbours(
    design: Floats, values: Floats, errors: Floats, prior: Floats, segments: Ints, trust: Floats
) -> tuple[Floats, Floats]:
    """Fit `values ≈ design @ unknowns` robustly around each monitor, leaving that monitor out.

    `design` is (monitors, quantities, unknowns), in ring order; the unknowns vary slowly along the ring.
    `errors` are measurement errors, to which an estimated scatter per quantity is added. `prior` is each
    unknown's standard deviation about 0. A monitor predicts only within its segment, with weight `trust`.
    Return the residuals (monitors, quantities), and their standard deviations for a healthy monitor.
    """
    count, ridge = len(values), np.diag(prior**-2.0)
    indices = np.arange(count)[:, None]
    neighbours = (indices + _SHIFTS).clip(0, count - 1)
    is_neighbour = (neighbours - _SHIFTS == indices) & (segments[neighbours] == segments[:, None])
    median_variance = np.median(errors[trust > 0], axis=0) ** 2
    weights, scatter = trust, np.full(values.shape[1], tuning.INITIAL_SCATTER)

    def compute_residuals(kernel: Floats) -> tuple[Floats, Floats]:
        """Return the residuals, and the variance of the prediction."""
        kernel = (is_neighbour * kernel)[:, None]
        weighted = design * (weights[:, None] / (errors**2 + scatter**2))[..., None]
        products = (weighted.mT @ design).reshape(count, -1)[neighbours]
        normal, squared = ((k @ products).reshape(count, *ridge.shape) + ridge for k in (kernel, kernel**2))
        sensitivity = np.linalg.solve(normal, design.mT).mT
        predicted = sensitivity @ (kernel @ (values[:, None] @ weighted)[neighbours, 0]).mT
        return values - predicted[..., 0], np.vecdot(sensitivity @ squared, sensitivity)

    def compute_loss(kernel: Floats) -> float:
        return float(np.log(weights @ np.abs(compute_residuals(kernel)[0]) + 1e-12).sum())

    kernels = [np.exp((1 - np.abs(_SHIFTS)) / width) for width in tuning.KERNEL_WIDTHS]
    kernel = kernels[0]
    for iteration in range(2 * tuning.ROBUST_ITERATIONS):
        if iteration == tuning.ROBUST_ITERATIONS:
            kernel = min(kernels, key=compute_loss)
        residuals, fit_variance = compute_residuals(kernel)
        inflation = 1 + fit_variance / (errors**2 + scatter**2)
        pulls = residuals / np.sqrt((errors**2 + scatter**2) * inflation)
        pull_rms = np.array([compute_trimmed_rms(column) for column in pulls[trust > 0].T])
        excess_variance = (median_variance + scatter**2) * pull_rms**2 - median_variance
        scatter = np.sqrt(np.maximum(excess_variance, tuning.MIN_SCATTER**2))
        variance = (errors**2 + scatter**2) * inflation
        weights = trust / (1 + ((residuals**2 / variance).max(axis=1) / tuning.OUTLIER_SIGMAS**2) ** 2)

    # At a strong error in the optics, the two sides predict different values, and either may be right.
    left, left_variance = compute_residuals(kernel * (_SHIFTS < 0))
    right, right_variance = compute_residuals(kernel * (_SHIFTS > 0))
    conflict = (left - right) ** 2 - tuning.CONFLICT_SIGMAS**2 * (left_variance + right_variance)
    return residuals, np.sqrt(variance + conflict.clip(0) / 4)
