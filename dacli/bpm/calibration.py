"""Installation and calibration faults: gain, polarity, turn offsets, swapped cables, roll and swapped planes.

Beta beating is a wave at twice the betatron phase μ. To first order it adds Re(b·exp(−2iμ)) to a monitor's
log amplitude, and the imaginary part to its phase. Phases are independent of gains, so they determine the
local b, and the residual amplitude is the gain.

A monitor rolled by θ reads x·cos θ + y·sin θ and y·cos θ − x·sin θ. Coupling also adds the vertical line to
x, but there it propagates like any horizontal oscillation. So the neighbours predict it, and the residual in
phase with the monitor's y is its roll.
"""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from dacli.arrays import MAD_TO_SIGMA, Bools, Complexes, Floats, Ints
from dacli.bpm import tuning
from dacli.bpm.faults import ADDITIVE_FAULTS, MAX_SCORE, Fault, Finding, Repair
from dacli.bpm.fitting import PlaneState
from dacli.bpm.motion import BetatronLine
from dacli.bpm.optics import Optics, PhasePath, fit_neighbours, fit_phase_path, wrap_phase
from dacli.bpm.signals import Signals, compute_trimmed_rms

_SIGNATURES = ((Fault.POLARITY, -1, 0), (Fault.EARLY, 1, -1), (Fault.LATE, 1, 1))
"""The faults that add a known phase, each with the sign and delay of its repair."""
_ROLL_SYMPTOMS = (*ADDITIVE_FAULTS, Fault.WRONG_TUNE, Fault.GAIN)
"""A monitor with these faults still has its lines, and a large roll can resemble them."""
_SWAPPED_PLANES_SYMPTOMS = (Fault.WRONG_TUNE, Fault.NO_BEAM, Fault.GAIN_DRIFT, Fault.SPURIOUS_LINE)


class _Comparison:
    """One plane against the model. Arrays have an entry for each monitor in `rows`, which is in ring order.

    `measured`, its `residuals` from the prediction of the model and the neighbours, and their `errors` have
    two columns: log amplitude and phase. Without beta functions, the errors of amplitudes are infinite.
    """

    def __init__(
        self, plane: PlaneState, rows: Ints, path: PhasePath, optics: Optics, offsets: pd.DataFrame
    ) -> None:
        assert plane.line
        self.plane, self.rows, self.path = plane, rows, path
        names = [plane.kick.names[row] for row in rows]
        self.indices = {name: index for index, name in enumerate(names)}
        self.signature_phases = 2 * np.pi * np.array([0.5, plane.line.tune, -plane.line.tune])
        """The phase that each of `_SIGNATURES` adds."""
        self.measured = np.column_stack([np.log(plane.amplitudes[rows]), plane.phases[rows]])
        self.swaps: dict[str, Finding] = {}

        cos, sin, zero = np.cos(2 * path.model), np.sin(2 * path.model), np.zeros(len(rows))
        design = np.array([[cos, sin, zero], [-sin, cos, zero + 1]]).transpose(2, 0, 1)
        values = np.column_stack([zero, path.baseline + path.offsets])
        if optics.betas:
            betas = optics.betas[plane.kick.plane][optics.find_indices(names)]
            values[:, 0] = np.log(plane.amplitudes[rows] / np.sqrt(betas))
            values[:, 0] -= np.median(values[path.on_path, 0])  # The action is constant around the ring.
        columns = slice(0 if optics.betas else 1, None)
        prior = np.array([tuning.OPTICS_PRIOR, tuning.OPTICS_PRIOR, 1e3])
        noise = np.column_stack([plane.phase_errors[rows]] * 2)[:, columns]
        residuals, errors = np.zeros_like(values), np.full_like(values, np.inf)
        residuals[:, columns], errors[:, columns] = fit_neighbours(
            design[:, columns], values[:, columns], noise, prior, path.segments, path.on_path * 1.0
        )
        if optics.betas:
            squares = np.column_stack([offsets.loc[names].fillna(0).to_numpy() ** 2, betas])
            residuals[:, 0], errors[:, 0] = _correct_nonlinearity(residuals[:, 0], errors[:, 0], squares)
        self.residuals, self.errors = residuals, errors * (1 + tuning.SMALL_SAMPLE_CORRECTION / len(rows))
        self.chi2 = ((self.residuals / self.errors) ** 2).sum(axis=1)
        # The model is wrong where a monitor's neighbours also have a high χ², and not a far lower one.
        limit = np.maximum(tuning.SWAP_MAX_CHI2, self.chi2 / tuning.SWAP_CLEAR_RATIO)
        self.is_model_wrong = _estimate_local_misfit(self.chi2) > limit

    def compute_swap_chi2(self, source: int, target: int) -> float:
        """Return the χ² of the measurement of monitor `source` as that of the beam at monitor `target`."""
        difference = self.measured[source] - self.measured[target] + self.residuals[target]
        difference[1] = wrap_phase(difference[1])
        return float(((difference / self.errors[target]) ** 2).sum())

    def compute_signature_chi2(self, indices: list[int]) -> float:
        """Return the χ² of those monitors if each has a reversed polarity or a turn offset."""
        amplitude, phase = self.residuals[indices].T
        phase = np.abs(wrap_phase(phase[:, None] - self.signature_phases)).min(axis=1)
        return float(((np.column_stack([amplitude, phase]) / self.errors[indices]) ** 2).sum())


def check_against_optics(planes: Sequence[PlaneState], optics: Optics) -> bool | None:
    """Add gains, phase offsets and findings to each plane, and return True.

    Add nothing and return False if the model is of other optics, or None if too few monitors have a phase.
    """
    comparisons: list[_Comparison] = []
    offsets = pd.DataFrame({plane.kick.plane: pd.Series(plane.offsets, plane.kick.names) for plane in planes})
    for plane in planes:
        indices = optics.find_indices(plane.kick.names)
        has_phase = plane.find_healthy(ADDITIVE_FAULTS) & (plane.phase_errors < tuning.COMPARABLE_PHASE_ERROR)
        rows = np.flatnonzero((indices >= 0) & (plane.find_healthy() | has_phase))
        rows = rows[np.argsort(indices[rows])]
        if plane.line and plane.line.has_phase and len(rows) >= tuning.MIN_COMPARED:
            model_phases = optics.phases[plane.kick.plane][indices[rows]]
            if (path := fit_phase_path(plane.phases[rows], plane.phase_errors[rows], model_phases)) is None:
                return False
            comparisons.append(_Comparison(plane, rows, path, optics, offsets))
    _assign_swaps(comparisons)
    if not all(map(_is_model_valid, comparisons)):
        return False
    for comparison in comparisons:
        _add_findings(comparison)
    return True if comparisons else None


def _correct_nonlinearity(log_gains: Floats, errors: Floats, squared_radii: Floats) -> tuple[Floats, Floats]:
    """Regress out the loss of button gain off centre. Each column of `squared_radii` may have any unit."""
    log_gains = log_gains - np.median(log_gains)
    if len(log_gains) < tuning.SMALL_RING_SIZE:
        return log_gains, errors
    # An offset far beyond the others' comes from the electronics, and is not the beam's position.
    capped = np.minimum(
        squared_radii, (tuning.FAULT_SIGMAS * MAD_TO_SIGMA) ** 2 * np.median(squared_radii, axis=0)
    )
    design = np.column_stack([np.ones(len(capped)), capped / np.maximum(capped.max(axis=0), 1e-300)])
    corrected = log_gains
    for _ in range(tuning.ROBUST_ITERATIONS):
        weights = 1 / errors / np.sqrt(1 + (corrected / errors / tuning.OUTLIER_SIGMAS) ** 8)
        corrected = log_gains - design @ np.linalg.lstsq(design * weights[:, None], log_gains * weights)[0]
    before, after = (max(compute_trimmed_rms(values / errors), 1e-9) for values in (log_gains, corrected))
    return corrected, np.maximum(errors * after / before, tuning.MIN_SCATTER)


def _is_model_valid(comparison: _Comparison) -> bool:
    """Test whether the model fits. Other optics shift phases by any amount, and faults by known ones."""
    path = comparison.path
    is_outlier = np.abs(path.offsets) > path.tolerance
    outliers = [i for name, i in comparison.indices.items() if is_outlier[i] and name not in comparison.swaps]
    unexplained = sum(comparison.compute_signature_chi2([i]) > 2 * tuning.SWAP_MAX_CHI2 for i in outliers)
    cost = unexplained + tuning.LATER_JUMP_COST * max(path.segments[-1] - 2, 0)
    max_cost = max(tuning.MISFIT_COUNT, tuning.MISFIT_PHASE_FRACTION * len(path.offsets))
    max_wrong_gains = max(tuning.MISFIT_COUNT, tuning.MISFIT_GAIN_FRACTION * len(path.offsets))
    has_valid_gains = np.count_nonzero(_measure_gains(comparison)[1] > 1) <= max_wrong_gains
    # The phase that the baseline gains around the ring between its jumps is 2π times the tune error.
    slip = np.diff(path.baseline) @ (np.diff(path.segments) == 0)
    return bool(cost <= max(max_cost, len(outliers) - unexplained) and abs(slip) < np.pi and has_valid_gains)


def _add_findings(comparison: _Comparison) -> None:
    plane, rows = comparison.plane, comparison.rows
    plane.phase_offsets[rows] = wrap_phase(comparison.residuals[:, 1])
    gains, scores = _measure_gains(comparison)
    # Broken electronics jump in phase with the beam, so a noisy line measures neither gain nor timing.
    has_clear_line = plane.find_healthy() | (plane.noise < tuning.CLEAR_LINE_NOISE * plane.amplitudes)
    for name, index in comparison.indices.items():
        row = rows[index]
        if name in comparison.swaps:
            plane.add_finding(row, comparison.swaps[name])
        elif has_clear_line[row]:
            plane.gains[row] = gains[index]
            plane.add_finding(row, _classify_phase(comparison, name))
            detail = f"{gains[index]:.2f} times what its neighbours and the model give"
            plane.add_finding(row, Finding(Fault.GAIN, scores[index], detail))


def _measure_gains(comparison: _Comparison) -> tuple[Floats, Floats]:
    """Return each monitor's gain, and its score."""
    on_path = comparison.path.on_path & [name not in comparison.swaps for name in comparison.indices]
    log_gain, error = comparison.residuals[:, 0], comparison.errors[:, 0]
    amplitude_residuals, phase_residuals = comparison.residuals.T * on_path
    # Where phases or several amplitudes deviate from their predictions, the model is wrong.
    error = np.sqrt(error**2 + _estimate_model_variance(phase_residuals, comparison.errors[:, 1]))
    error = np.maximum(error, _estimate_local_misfit(amplitude_residuals) / tuning.CONFLICT_SIGMAS)
    significance = np.abs(log_gain) / error / tuning.FAULT_SIGMAS
    scores = np.minimum(significance, np.abs(np.expm1(log_gain)) / tuning.MIN_GAIN_ERROR)
    return np.where(np.isfinite(error), np.exp(log_gain), np.nan), scores


def _estimate_model_variance(residuals: Floats, errors: Floats) -> Floats:
    """Estimate the fit's variance near each monitor, from a second quantity that a fault leaves unchanged."""
    excess = np.maximum(residuals**2 - (tuning.CONFLICT_SIGMAS * errors) ** 2, 0)
    return sliding_window_view(np.pad(excess, 2), 5).max(axis=1)


def _estimate_local_misfit(residuals: Floats) -> Floats:
    """Return the third largest residual among each monitor's nearest neighbours, as two may be faulty."""
    count = tuning.NEAREST_COUNT
    windows = sliding_window_view(np.pad(np.abs(residuals), count), 2 * count + 1)
    return np.sort(np.delete(windows, count, axis=1), axis=1)[:, -3]


def _classify_phase(comparison: _Comparison, name: str) -> Finding:
    index = comparison.indices[name]
    offset, tolerance = comparison.path.offsets[index], comparison.path.tolerance[index]
    detail = f"{np.degrees(offset):+.0f} degrees from the model's phase"
    distances = np.abs(wrap_phase(offset - comparison.signature_phases))
    if distances.min() >= min(tolerance, abs(offset) / 2):
        return Finding(Fault.WRONG_PHASE, abs(offset) / (tolerance + tuning.UNEXPLAINED_PHASE), detail)
    fault, sign, delay = _SIGNATURES[distances.argmin()]
    # Near the half integer the three signatures coincide, and the wrong repair would corrupt the data.
    second = distances.argsort()[1]
    obstacle = f"its phase also fits '{_SIGNATURES[second][0]}'" if distances[second] <= tolerance else ""
    repair = Repair(name, comparison.plane.kick.plane, sign, delay)
    return Finding(fault, abs(offset) / tolerance, detail, repair, obstacle=obstacle)


# ---- Swapped cables


def _assign_swaps(comparisons: Sequence[_Comparison]) -> None:
    """Add to `swaps` the finding of each channel that reads what is predicted for another monitor."""
    chi2: dict[str, float] = {}
    for comparison in comparisons:
        for name, index in comparison.indices.items():
            chi2[name] = chi2.get(name, 0) + comparison.chi2[index]
    suspects = sorted((name for name in chi2 if chi2[name] > tuning.SWAP_MAX_CHI2), key=lambda n: -chi2[n])
    pairs = combinations(suspects[: tuning.MAX_SWAP_SUSPECTS], 2)
    candidates = [(*_score_swap(comparisons, pair), pair) for pair in pairs]
    swapped_names: set[str] = set()
    detail = "each has the other's phase and amplitude"
    # In a periodic lattice, one plane alone may also match a third monitor, so two planes take priority.
    candidates.sort(key=lambda candidate: (-len(candidate[1]), -candidate[0]))
    for score, agreeing, pair in candidates:
        if score > 1 and swapped_names.isdisjoint(pair):
            swapped_names.update(pair)
            for comparison, (name, partner) in product(agreeing, (pair, pair[::-1])):
                repair = Repair(partner, comparison.plane.kick.plane)
                comparison.swaps[name] = Finding(Fault.SWAPPED, score, detail, repair)


def _score_swap(comparisons: Sequence[_Comparison], pair: Sequence[str]) -> tuple[float, list[_Comparison]]:
    """Return the score of a swap of the two monitors, and the planes that agree with it."""
    chi2_drop = 0.0
    agreeing, is_ambiguous, max_chi2 = [], False, tuning.SWAP_MAX_CHI2
    for comparison in comparisons:
        if not all(name in comparison.indices for name in pair):
            continue
        first, second = indices = [comparison.indices[name] for name in pair]
        swapped = comparison.compute_swap_chi2(first, second) + comparison.compute_swap_chi2(second, first)
        unswapped = float(comparison.chi2[indices].sum())
        if swapped < min(max(2 * max_chi2, unswapped / tuning.SWAP_CLEAR_RATIO), unswapped + max_chi2):
            agreeing.append(comparison)
            chi2_drop += unswapped - swapped
            # In one plane alone, two other faults or a wrong model may match by chance.
            is_ambiguous |= comparison.compute_signature_chi2(indices) < swapped + max_chi2
            is_ambiguous |= abs(first - second) > 1 and bool(comparison.is_model_wrong[indices].any())
    return (0 if is_ambiguous and len(agreeing) == 1 else chi2_drop / tuning.SWAP_MIN_CHI2_DROP), agreeing


# ---- Roll and swapped planes


def check_rolls(horizontal: PlaneState, vertical: PlaneState, optics: Optics | None) -> None:
    """Set `rolls` in both planes, and add findings on rolled monitors and swapped planes."""
    planes = horizontal, vertical
    lines = {axis: plane.line for axis, plane in enumerate(planes) if plane.line and plane.line.has_phase}
    rows = _find_common_rows(horizontal, vertical, optics)
    if not lines or rows.shape[1] < tuning.MIN_COMPARED:
        return
    lifetime = min(line.lifetime for line in lines.values())
    if len(lines) == 2 and abs(lines[0].tune - lines[1].tune) * lifetime <= 1:
        return  # The two lines are within an FFT bin, and cannot be resolved.
    # amplitudes[plane][line] is that line's complex amplitude in that plane, for each monitor.
    amplitudes = [_fit_line_amplitudes(plane.signals, rows[axis], lines) for axis, plane in enumerate(planes)]
    usable = horizontal.find_healthy(_ROLL_SYMPTOMS)[rows[0]] & vertical.find_healthy(_ROLL_SYMPTOMS)[rows[1]]
    if len(lines) == 2:
        usable &= ~_flag_swapped_planes(planes, rows, amplitudes)
    for axis, line in lines.items():
        usable &= np.abs(planes[axis].tunes[rows[axis]] - line.tune) * line.lifetime < tuning.MIN_TUNE_GAP
    if usable.sum() < tuning.MIN_COMPARED:
        return

    rows, estimates = rows[:, usable], []
    for axis, line in lines.items():
        other = 1 - axis
        noise = planes[other].noise[rows[other]] * np.sqrt(2 / line.lifetime)
        if other in lines:
            wave = amplitudes[other][other][usable]
        else:
            wave = _compute_model_wave(planes[other], rows[other], optics)
        coupled, source = amplitudes[other][axis][usable], amplitudes[axis][axis][usable]
        slope, error = _estimate_roll_slope(coupled, source, noise, wave, is_ordered=optics is not None)
        estimates.append((slope if axis else -slope, error))
    rolls, error = _combine_roll_estimates(*np.array(estimates).transpose(1, 0, 2))
    limit = np.maximum(tuning.FAULT_SIGMAS * np.degrees(error), tuning.MIN_ROLL_DEGREES)
    for plane, plane_rows in zip(planes, rows, strict=True):
        plane.rolls[plane_rows] = rolls
        for row, roll, score in zip(plane_rows, rolls, np.abs(rolls) / limit, strict=True):
            plane.add_finding(row, Finding(Fault.ROLLED, score, f"by {roll:+.1f} degrees"))


def _find_common_rows(horizontal: PlaneState, vertical: PlaneState, optics: Optics | None) -> Ints:
    """Return the rows (2, monitors) of the monitors active in both planes, in ring order or file order."""
    vertical_rows = pd.Index(vertical.kick.names).get_indexer(horizontal.kick.names)
    is_common = horizontal.signals.is_active & np.isin(vertical_rows, vertical.signals.active_rows)
    rows = np.array([np.flatnonzero(is_common), vertical_rows[is_common]])
    if optics is None:
        return rows
    model_indices = optics.find_indices(horizontal.kick.names)[rows[0]]
    return rows[:, np.argsort(model_indices)[np.count_nonzero(model_indices < 0) :]]


def _fit_line_amplitudes(
    signals: Signals, rows: Ints, lines: dict[int, BetatronLine]
) -> dict[int, Complexes]:
    basis = np.array([part for line in lines.values() for part in (line.wave.real, -line.wave.imag)])
    parts = signals.scaled @ np.linalg.pinv(basis).astype(np.float32) * signals.scales[:, None]
    amplitudes = parts[:, ::2] + 1j * parts[:, 1::2]
    return {axis: signals.expand_rows(column)[rows] for axis, column in zip(lines, amplitudes.T, strict=True)}


def _flag_swapped_planes(
    planes: Sequence[PlaneState], rows: Ints, amplitudes: list[dict[int, Complexes]]
) -> Bools:
    """Flag the monitors whose channels both follow the other plane's line, and return their mask."""
    medians = [plane.line.median_amplitude for plane in planes if plane.line]
    is_swapped = np.ones(rows.shape[1], bool)
    for axis, plane in enumerate(planes):
        direct, crossed = np.abs(amplitudes[axis][axis]), np.abs(amplitudes[axis][1 - axis])
        relative = crossed / medians[1 - axis]
        is_swapped &= tuning.UNKICKED_FRACTION * relative > direct / medians[axis]
        is_swapped &= (relative > tuning.WEAK_FRACTION) & (crossed > plane.noise[rows[axis]])
    for axis, plane in enumerate(planes):
        detail = f"it follows the line of plane {planes[1 - axis].kick.plane}"
        for row in rows[axis][is_swapped]:
            plane.remove_findings(row, _SWAPPED_PLANES_SYMPTOMS)
            plane.add_finding(row, Finding(Fault.SWAPPED_PLANES, MAX_SCORE, detail))
    return is_swapped


def _compute_model_wave(plane: PlaneState, rows: Ints, optics: Optics | None) -> Complexes:
    """Return the complex amplitudes that a kick would give in an unkicked plane, or zeros without a model."""
    if not (optics and optics.betas):
        return np.zeros(len(rows), complex)
    indices, name = optics.find_indices(plane.kick.names)[rows], plane.kick.plane
    return np.sqrt(optics.betas[name][indices]) * np.exp(2j * np.pi * optics.phases[name][indices])


def _estimate_roll_slope(
    coupled: Complexes, source: Complexes, noise: Floats, wave: Complexes, is_ordered: bool
) -> tuple[Floats, Floats]:
    """Return tan θ and its error, from a line's amplitudes in its `source` plane and the `coupled` one.

    Coupling adds C₁·wave + C₂·conj(wave) to `coupled`, where `wave` is the oscillation of that plane.
    """
    wave = wave * np.median(np.abs(source)) / max(np.median(np.abs(wave)), 1e-300)
    terms = np.column_stack([wave, 1j * wave, wave.conj(), 1j * wave.conj()]) / source[:, None]
    ratio, error = coupled / source, noise / np.abs(source)
    design = np.stack([terms.real, terms.imag], axis=1)
    values, sigmas = np.column_stack([ratio.real, ratio.imag]), np.column_stack([error, error])
    prior, segments = np.full(4, tuning.OPTICS_PRIOR), np.zeros(len(ratio), int)
    residuals, errors = fit_neighbours(design, values, sigmas, prior, segments, trust=np.ones(len(ratio)))
    slope, quadrature = residuals.T
    # A roll is in phase with the source, so the quadrature residual measures the error of the coupling.
    variance = errors[:, 0] ** 2 + _estimate_model_variance(quadrature, errors[:, 1])
    if not is_ordered and wave.any():
        # The file's order may not be the ring's, so any part of the coupling may remain in the residual.
        scale = np.abs(wave / source)
        coupling, noise = ratio.imag / scale, error / scale
        excess = np.quantile(coupling**2 - (tuning.CONFLICT_SIGMAS * noise) ** 2, tuning.COUPLING_QUANTILE)
        variance += np.maximum(excess / 4, _estimate_model_variance(coupling, noise)) * scale**2
    return slope, np.sqrt(variance)


def _combine_roll_estimates(slopes: Floats, errors: Floats) -> tuple[Floats, Floats]:
    """Return each monitor's roll in degrees and its error in radians, from one or two lines."""
    weights = errors**-2 / (errors**-2).sum(axis=0)
    # Both errors include the same true scatter of the rolls, so averaging does not reduce them.
    slope, error = (weights * slopes).sum(axis=0), np.sqrt((weights * errors**2).sum(axis=0))
    error *= 1 + tuning.SMALL_SAMPLE_CORRECTION / len(slope)
    # Two estimates that disagree indicate something other than a roll.
    disagreement = np.sqrt((weights * (slopes - slope) ** 2).sum(axis=0)) / (1 + slope**2)
    return np.degrees(np.arctan(slope)), np.maximum(error, disagreement / 2)
