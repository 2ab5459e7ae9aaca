"""The DA of a whole study, tracked or estimated, and its statistics over seeds, angles and working points."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from dacli.aperture.curves import average_over_angles, compute_area, sample_curves
from dacli.aperture.definitions import Average, Quantity, format_estimate
from dacli.aperture.estimation import Estimator, RayReducer, reduce_by_configuration
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import FinalValues, Posterior, SpecificationCheck
from dacli.aperture.scan import Borders, get_pass_threshold
from dacli.aperture.study import Study
from dacli.arrays import Bools, Floats, Ints

_MINIMUM_DEFINITIONS = ("minimum", "lowest lost amplitude")
"""The definitions of tabulated curves that are a minimum over angles."""


@dataclass(frozen=True, eq=False, repr=False)
class StudyDA:
    """The DA of every configuration on a grid of turns: the result of `curves`, `predict` and `plan`."""

    study: Study
    average: Average
    grid: Grid
    coverage: float
    """The nominal coverage of all intervals."""
    posterior: Posterior
    estimator: Estimator | None = None
    """The source of the loss model, if the study has particles."""

    @classmethod
    def from_study(
        cls,
        study: Study,
        average: Average,
        grid: Grid,
        coverage: float,
        random_state: int,
        to_end: bool = False,
    ) -> Self:
        """Return each configuration as far as it was tracked, with its missing particles estimated.

        With `to_end`, the loss model also estimates the DA from there to the end of `grid`.
        """
        if not study.scans:
            known = sample_curves(study.curves, grid.turns)
            return cls(study, average, grid, coverage, Posterior(grid.turns, np.nan * known, known=known))
        estimator = Estimator(study, average, grid.turns, random_state)
        posterior = estimator.predict(to_end or estimator.is_tracked)
        return cls(study, average, grid, coverage, posterior, estimator)

    @property
    def quantity(self) -> Quantity:
        return self.study.get_quantity(self.average)

    @property
    def has_minimum_over_angles(self) -> bool:
        """Whether the data determines the minimum over angles."""
        return bool(self.study.scans) or self.study.definition in _MINIMUM_DEFINITIONS

    @property
    def final_turn(self) -> int | None:
        """None if the data does not record it."""
        return self.grid.until if self.study.turns_known else None

    @property
    def values(self) -> Floats:
        """The known or estimated DA, of shape (configurations, grid points)."""
        return self.posterior.values

    @cached_property
    def intervals(self) -> tuple[Floats, Floats]:
        """The lower and upper edges of the estimated `values`; NaN elsewhere."""
        return self.posterior.compute_intervals(self.coverage)

    @cached_property
    def borders(self) -> Borders:
        """Each ray's border at the final turn; NaN where it is neither settled nor estimated."""
        lower, upper = self.study.rays.bounds(self.grid.until)
        if self.posterior.estimate_borders is None:
            settled = np.where(lower == upper, upper, np.nan)
            return Borders(settled, settled[None])
        borders = self.posterior.estimate_borders(self.grid.point_count - 1)
        factor = np.where(np.isnan(self.values[self.study.configuration_of_ray, -1]), np.nan, 1)
        return Borders(factor * borders.estimate, factor * borders.draws)

    @cached_property
    def has_ray_estimates(self) -> bool:
        """Whether each ray of a configuration with a DA has a border. A model of curves gives none."""
        if not self.study.scans:
            return False
        has_da = ~np.isnan(self.values[self.study.configuration_of_ray, -1])
        return not (self.posterior.failures or np.isnan(self.borders.estimate[has_da]).any())

    @cached_property
    def rays(self) -> FinalValues | None:
        if not self.study.scans:
            return None
        particles, turn = self.study.rays, self.grid.until
        point, da, draws = self.study.point_of_ray, self.borders.estimate, self.borders.draws
        lower_bound, scan_border = particles.bounds(turn)
        lost = particles.is_lost_before(turn)
        has_loss = lost.any(axis=1)
        # A ray whose innermost particle is lost must fail a specification of that amplitude.
        below_scan = get_pass_threshold(get_pass_threshold(particles.amplitude[:, 0]))
        upper_bound = np.where(has_loss, np.where(lost[:, 0], below_scan, scan_border), np.inf)
        # If no ray of a working point has a loss, there is no evidence that its border lies within the scan.
        is_point_lossless = (np.bincount(point, has_loss) == 0)[point]
        is_at_edge = is_point_lossless | (np.median(draws, axis=0) >= scan_border)
        is_censored = lost[:, 0] | (~has_loss & is_at_edge)
        is_settled = lower_bound == scan_border
        return FinalValues(da, draws, lower_bound, upper_bound, scan_border, is_settled, is_censored)

    @cached_property
    def configurations(self) -> FinalValues:
        final = self.posterior.final
        if self.study.scans:
            return self._reduce_rays(partial(average_over_angles, average=self.average), final)
        # A curve never rises, so its last value bounds all later ones.
        upper = np.where(final.is_settled, final.da, [curve.da[-1] for curve in self.study.curves])
        return replace(final, lower_bound=np.where(final.is_settled, final.da, 0), upper_bound=upper)

    @cached_property
    def areas(self) -> FinalValues | None:
        """The area inside each configuration's border, between its first and last angle."""
        if self.has_ray_estimates and all(len(scan.angle) > 1 for scan in self.study.scans):
            return self._reduce_rays(compute_area)
        return None

    @cached_property
    def checked_values(self) -> FinalValues:
        """What a specification is checked on: the rays, or the configurations if they are equivalent."""
        if self.rays is None or self.average == "minimum" or len(self.rays.da) == len(self.study):
            return self.configurations
        return self.rays

    @cached_property
    def seeds(self) -> pd.DataFrame:
        """One row per configuration: its final DA, its probability of being lowest, and fitted parameters."""
        study, final = self.study, self.configurations
        columns = final.to_columns(self.coverage)
        probabilities = np.full(len(study), np.nan)
        for point in range(len(study.points)):
            if (mask := (study.point_of_configuration == point) & ~np.isnan(final.da)).any():
                probabilities[mask] = final.take(mask).compute_minimum_probabilities()
        columns = {"final_da": columns.pop("da"), **columns, "chance_of_minimum": probabilities}
        if self.areas:
            columns |= _rename_estimate("area", self.areas.to_columns(self.coverage))
        return study.labels.assign(tracked=study.tracked_turns, **columns, **self.posterior.parameters)

    @property
    def curves(self) -> pd.DataFrame:
        """One row per configuration and turn with a DA; with `lower` and `upper` if any is an estimate."""
        lower, upper = self.intervals
        interval = {} if np.isnan(lower).all() else {"lower": lower, "upper": upper}
        return self.to_long_table({"da": self.values, **interval}).dropna(subset="da", ignore_index=True)

    @cached_property
    def angles(self) -> pd.DataFrame | None:
        """One row per ray that has a border at the final turn, or else has only the particles' bounds."""
        if (rays := self.rays) is None:
            return None
        labels = self.study.labels.iloc[self.study.configuration_of_ray]
        table = labels.assign(angle=self.study.rays.angle, **rays.to_columns(self.coverage))
        if self.has_ray_estimates:
            return table.dropna(subset="da", ignore_index=True)
        lower = np.where(rays.is_settled, table["lower"], rays.lower_bound)
        upper = np.where(rays.is_settled, np.nan, rays.upper_bound)
        return table.assign(lower=lower, upper=upper).reset_index(drop=True)

    @cached_property
    def minimum_over_angles(self) -> dict[str, Any] | None:
        """`da, lower, upper` of the lowest ray, with the labels and angle of the ray most likely to be it.

        If the model does not give it, `da` is NaN, and `lower` and `upper` are the particles' bounds.
        """
        rays, values = self.rays, self.checked_values
        if rays is None or self.angles is None or self.angles.empty or self.posterior.failures:
            return None
        minimum: dict[str, Any] = values.compute_statistic("minimum", self.coverage)
        if self.has_ray_estimates:
            row = rays.take(~np.isnan(rays.da)).compute_minimum_probabilities().argmax()
        else:
            row = rays.upper_bound.argmin()
            if values is rays and not rays.lower_bound.min() >= minimum["da"]:
                minimum = {"da": np.nan, "lower": rays.lower_bound.min(), "upper": rays.upper_bound.min()}
        return {**minimum, **self.angles.drop(columns=list(minimum)).iloc[[row]].to_dict("records")[0]}

    def summarize_configurations(self, mask: Bools | bool = True) -> pd.DataFrame:
        """Return the rows `mean` and `minimum` over the configurations in `mask`, at the final turn."""
        # If the model failed on some seeds, the remaining ones are a biased sample.
        return self.configurations.summarize(self.coverage, mask & (not self.posterior.failures))

    def summarize_points(self, above: float | None = None) -> pd.DataFrame:
        """Return one row per working point, with the mean and minimum over its rays, and its mean area.

        Without `has_ray_estimates`, the minimum is over the seeds' DA.
        """
        study, means = self.study, self.configurations
        if study.scans and self.average != "mean":
            means = self._reduce_rays(partial(average_over_angles, average="mean"))
        definition = self.quantity.definition
        has_mean = self.has_ray_estimates or definition == "mean"
        has_mean |= not study.scans and definition not in _MINIMUM_DEFINITIONS
        minima = self.checked_values if self.has_ray_estimates else self.configurations
        rows = []
        for point in range(len(study.points)):
            is_at_point = study.point_of_configuration == point
            mean = means.compute_statistic("mean", self.coverage, is_at_point & has_mean)
            minimum = minima.compute_statistic("minimum", self.coverage, self._get_points(minima) == point)
            row = _rename_estimate("mean", mean) | _rename_estimate("minimum", minimum)
            if above is not None:
                check = self.check_specification(above, point)
                row["probability_above"] = np.nan if check.probability is None else check.probability
                row["specification"] = check.status.value
            if self.areas:
                area = self.areas.compute_statistic("mean", self.coverage, is_at_point)
                row |= _rename_estimate("area", area)
            rows.append(row)
        return pd.concat([study.points, pd.DataFrame(rows)], axis="columns")

    def check_specification(self, above: float, point: int = 0) -> SpecificationCheck:
        """Check every ray of a working point against `above`; every seed, if the data has no angles."""
        values = self.checked_values
        return values.take(self._get_points(values) == point).check_specification(above)

    def format_estimate(self, estimate: Any, is_brief: bool = False) -> str:
        return format_estimate(estimate, self.coverage, self.study.unit, is_brief)

    def to_long_table(self, columns: dict[str, Floats]) -> pd.DataFrame:
        """Return one row per configuration and turn, from arrays of shape (configurations, grid points)."""
        labels = self.study.labels.iloc[np.arange(len(self.study)).repeat(self.grid.point_count)]
        values = {name: array.ravel() for name, array in columns.items()}
        turns = np.tile(self.grid.turns, len(self.study)) if self.study.turns_known else np.nan
        return labels.reset_index(drop=True).assign(turn=turns, **values)

    def _get_points(self, values: FinalValues) -> Ints:
        return self.study.point_of_ray if values is self.rays else self.study.point_of_configuration

    def _reduce_rays(self, reduce: RayReducer, final: FinalValues | None = None) -> FinalValues:
        """Return each configuration's value with its bounds. `final` replaces the estimate and the draws."""
        rays, study = self.rays, self.study
        assert rays is not None
        reduce_rays = partial(reduce_by_configuration, study, reduce=reduce)
        da = final.da if final else reduce_rays(self.borders.estimate)
        draws = final.draws if final else reduce_rays(self.borders.draws)
        lower, scan_border = reduce_rays(rays.lower_bound), reduce_rays(rays.scan_border)
        # A configuration is unbounded, or censored, if raising its unbounded or censored rays changes it.
        cap = 2 * np.nanmax(study.rays.amplitude)
        upper = reduce_rays(np.minimum(rays.upper_bound, cap))
        is_unbounded = reduce_rays(np.minimum(rays.upper_bound, 2 * cap)) > upper
        borders = np.where(np.isnan(rays.da), rays.scan_border, rays.da)
        is_censored = reduce_rays(borders + rays.is_censored) > reduce_rays(borders)
        upper = np.where(is_unbounded, np.inf, upper)
        return FinalValues(da, draws, lower, upper, scan_border, scan_border - lower < 1e-9, is_censored)


def _rename_estimate(name: str, estimate: Any) -> dict[str, Any]:
    """Return the entries `da, lower, upper` as `name, name_lower, name_upper`."""
    return {name: estimate["da"], f"{name}_lower": estimate["lower"], f"{name}_upper": estimate["upper"]}
