"""The fraction of a Gaussian beam that is lost over time, and the beam lifetime."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from dacli.aperture.curves import compute_angle_weights
from dacli.aperture.estimation import Estimator
from dacli.aperture.posterior import Posterior, compute_interval, interpolate_log_turns
from dacli.aperture.scan import Scan
from dacli.aperture.study_da import StudyDA
from dacli.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Beam:
    revolution: float
    """The revolution frequency in Hz."""
    size: float
    """The rms size, in the unit of the scan."""
    dimensions: int
    """2 for a Gaussian in the two amplitudes, or 4 for one in all transverse coordinates."""

    def compute_tail_fraction(self, radius: Floats) -> Floats:
        """Return the fraction of the beam outside a circular border."""
        action = (radius / self.size) ** 2 / 2
        return np.exp(-action) * (1 + action if self.dimensions == 4 else 1)

    def compute_particle_weights(self, scan: Scan) -> Floats:
        """Return the fraction between each particle and the previous one. The last one includes the tail."""
        ray_weights = compute_angle_weights(scan.angle)
        if self.dimensions == 4:
            ray_weights = ray_weights * np.maximum(np.abs(np.sin(2 * np.radians(scan.angle))), 1e-9)
        ray_weights = ray_weights / ray_weights.sum()
        inner_amplitude = np.pad(scan.amplitude[:, :-1], ((0, 0), (1, 0)))
        tail = np.where(scan.exists, self.compute_tail_fraction(inner_amplitude), 0)
        return np.asarray(-ray_weights[:, None] * np.diff(tail, axis=1, append=0))


@dataclass(frozen=True, eq=False)
class BeamLoss:
    """Lost fractions, of shape (configurations, grid points). A settled value has a NaN interval."""

    beam: Beam
    lost: Floats
    lower: Floats
    upper: Floats
    final_draws: Floats | None

    def compute_final_mean(self, mask: Bools, coverage: float) -> dict[str, float]:
        """Return `lost, lower, upper` at the final turn, averaged over the configurations in `mask`."""
        mask = mask & ~np.isnan(self.lost[:, -1])
        mean = float(self.lost[mask, -1].mean())
        if self.final_draws is None or np.isnan(self.lower[mask, -1]).all():
            return {"lost": mean, "lower": np.nan, "upper": np.nan}
        lower, upper = compute_interval(self.final_draws[:, mask].mean(axis=1), coverage, mean)
        return {"lost": mean, "lower": float(lower), "upper": float(upper)}


def compute_lifetime(lost: float, seconds: float) -> float:
    """Return the time constant of the exponential decay that loses the fraction `lost` in `seconds`."""
    with np.errstate(divide="ignore"):
        return float(seconds / np.abs(np.log1p(-np.minimum(lost, 1))))


def compute_beam_loss(da: StudyDA, beam: Beam) -> BeamLoss:
    """Return the losses from the particles if the study has any, or else for a circular border at the DA."""
    if da.estimator:
        return _compute_particle_losses(da, da.estimator, beam)
    upper, lower = map(beam.compute_tail_fraction, da.intervals)
    draws = da.posterior.final.draws
    draws = None if draws is None else beam.compute_tail_fraction(draws)
    return BeamLoss(beam, beam.compute_tail_fraction(da.values), lower, upper, draws)


def _compute_particle_losses(da: StudyDA, estimator: Estimator, beam: Beam) -> BeamLoss:
    """Sum the weights of the lost particles. A particle that stopped early counts by its loss probability."""
    scans, turns = da.study.scans, da.grid.turns
    min_lost = np.array([_accumulate_losses(scan, scan.lost, turns, beam) for scan in scans])
    max_lost = np.array([_accumulate_losses(scan, scan.exists, turns, beam) for scan in scans])
    is_open = ~np.isnan(da.values) & (max_lost > min_lost * (1 + 1e-6))
    settled = np.where(np.isnan(da.values), np.nan, min_lost)
    if not is_open.any():
        return BeamLoss(beam, settled, np.nan * min_lost, np.nan * min_lost, None)

    # The attenuation, -ln(lost fraction), falls smoothly with the turn as the DA does.
    draw = cache(lambda index: _to_attenuation(_draw_losses(estimator, int(turns[index]), beam)))
    estimate = interpolate_log_turns(turns, is_open, lambda index: np.median(draw(index), axis=0))
    bounds = _to_attenuation(max_lost), _to_attenuation(min_lost)
    posterior = Posterior(turns, estimate, draw, bounds=bounds, mask=is_open)
    lost, upper, lower = np.exp(np.negative([posterior.da, *posterior.compute_intervals(da.coverage)]))
    return BeamLoss(beam, np.where(is_open, lost, settled), lower, upper, np.exp(-draw(len(turns) - 1)))


def _draw_losses(estimator: Estimator, turn: int, beam: Beam) -> Floats:
    """Return each configuration's lost fraction for each draw of its borders: (draws, configurations)."""
    study, borders = estimator.study, estimator.model.estimate_borders(turn)
    probabilities = estimator.model.compute_loss_probabilities(turn)
    normal = np.sort(np.random.default_rng(estimator.random_state).normal(size=len(borders.draws)))
    draws = []
    for configuration, scan in enumerate(study.scans):
        rays = study.configuration_of_ray == configuration
        weights = beam.compute_particle_weights(scan)
        probability = probabilities[rays, : weights.shape[1]]
        pairs = zip(scan.amplitude, borders.draws.T[rays], strict=True)
        first_lost = np.array([np.searchsorted(*pair, side="right") for pair in pairs])
        # The losses of one ray are fully correlated, so their deviations add. Rays are independent.
        deviations = weights * np.sqrt(probability * (1 - probability))
        first_weight, outer_mean, outer_deviation = (
            np.take_along_axis(np.pad(values, ((0, 0), (0, 1))), first_lost, axis=1)
            for values in (weights, _sum_outer_steps(weights * probability), _sum_outer_steps(deviations))
        )
        # Low borders indicate a lossy seed, so those draws also get the high losses outside the border.
        rank = (first_weight + outer_mean).sum(axis=0).argsort(kind="stable").argsort()
        outer = outer_mean.sum(axis=0) + normal[rank] * np.linalg.norm(outer_deviation, axis=0)
        draws.append(first_weight.sum(axis=0) + np.maximum(outer, 0))
    return np.transpose(draws)


def _sum_outer_steps(values: Floats) -> Floats:
    """Return, for each particle, the sum over the particles at larger amplitudes of its ray."""
    return np.pad(np.cumsum(values[:, :0:-1], axis=1)[:, ::-1], ((0, 0), (0, 1)))


def _accumulate_losses(scan: Scan, lost: Bools, turns: Ints, beam: Beam) -> Floats:
    """Return the total weight of the `lost` particles that survived fewer than each of `turns`."""
    bins = np.searchsorted(turns, scan.turns[lost], side="right")
    weights = beam.compute_particle_weights(scan)[lost]
    return np.cumsum(np.bincount(bins, weights, len(turns) + 1), dtype=float)[:-1]


def _to_attenuation(fractions: Floats) -> Floats:
    return -np.log(np.maximum(fractions, np.finfo(float).tiny))
