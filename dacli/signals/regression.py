"""Linear predictions of a signal, from its past and from the other signals. Arrays are (signals, rows)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dacli.arrays import Floats
from dacli.signals import tuning


def fit_filter(signal: Floats, is_drifting: bool) -> Floats:
    """Return the filter that gives the one-step prediction errors of the autoregression of least BIC."""
    # A drifting signal has no level to return to, so only its increments are predicted.
    series, taps = (np.diff(signal), np.array([1.0, -1])) if is_drifting else (signal, np.ones(1))
    for order in range(tuning.MAX_ORDER, 0, -1):
        lags = sliding_window_view(series, order + 1)[:: len(series) // tuning.MAX_FIT_ROWS + 1, ::-1]
        lags = lags[np.isfinite(lags.sum(axis=1))]
        if (count := len(lags)) >= tuning.ROWS_PER_ORDER * order:
            covariance, sizes = np.cov(lags.T), np.arange(1, order + 2)
            ridge = tuning.RESOLUTION**2 * covariance.max(initial=1) * np.eye(order + 1)
            # The first row of the inverse of each leading block is an error filter over its error variance.
            whitening = np.linalg.inv(np.linalg.cholesky(covariance + ridge))
            rows = np.cumsum(whitening[:, :1] * whitening, axis=0)
            best = np.argmin(sizes * np.log(count) - count * np.log(rows[:, 0]))
            taps = np.convolve(taps, rows[best, : best + 1] / rows[best, 0])
            break
    return np.pad(taps, (0, tuning.MAX_ORDER + 2 - len(taps)))


def apply_filter(signal: Floats, padded_taps: Floats) -> Floats:
    """Return the prediction errors; NaN where a value that they need is missing, or precedes `signal`."""
    taps = padded_taps[: np.flatnonzero(padded_taps)[-1] + 1]
    return np.convolve(np.append(np.full(len(taps) - 1, np.nan), signal), taps, "valid")


def fit_relations(levels: Floats) -> tuple[Floats, Floats]:
    """Return the weights that subtract each signal's regression on the others, and held-out residuals."""
    folds = np.array_split(np.array(list(map(_interpolate_missing, levels))), tuning.FOLD_COUNT, axis=1)
    fold_grams = np.array([fold @ fold.T for fold in folds])
    gram = fold_grams.sum(axis=0)
    grams = np.array([gram, *(gram - fold_grams)]) / levels.shape[1]
    weights, min_errors = np.zeros_like(grams), np.full(len(levels), np.inf)
    for ridge in tuning.RIDGES:
        # Row j of an inverse covariance, over its entry j, regresses signal j on all others.
        precisions = np.linalg.inv(grams + ridge * np.eye(len(levels)))
        candidates = precisions / np.diagonal(precisions, axis1=1, axis2=2)[..., None]
        errors = (candidates[1:] @ fold_grams * candidates[1:]).sum(axis=(0, 2))
        weights[:, errors < min_errors] = candidates[:, errors < min_errors]
        min_errors = np.minimum(errors, min_errors)
    # Any two trends are correlated, so a relation has to explain more than those.
    detrended = list(map(_remove_trend, folds))
    held_out = np.hstack(list(map(np.matmul, weights[1:], detrended, strict=True)))
    min_variances = tuning.MIN_RELATION_GAIN * held_out.var(axis=1) + tuning.RESOLUTION**2
    is_related = (np.hstack(detrended).var(axis=1) > min_variances)[:, None]
    if np.any(levels, where=~is_related):  # An unrelated predictor only adds errors when it drifts.
        return fit_relations(np.where(is_related, levels, 0))
    parts = map(apply_relations, np.array_split(levels, tuning.FOLD_COUNT, axis=1), weights[1:], strict=True)
    return weights[0], np.where(is_related, np.hstack(list(parts)), np.nan)


def _interpolate_missing(signal: Floats) -> Floats:
    rows = np.flatnonzero(np.isfinite(signal))
    return np.interp(np.arange(len(signal)), rows, signal[rows])


def _remove_trend(values: Floats) -> Floats:
    basis = np.linalg.qr(np.vander(np.arange(values.shape[1]), 2)).Q
    return values - values @ basis @ basis.T


def apply_relations(levels: Floats, weights: Floats) -> Floats:
    """Return `weights @ levels`, with each missing value replaced by its prediction from the others."""
    is_missing, rows_by_pattern = np.isnan(levels), dict[bytes, list[int]]()
    residuals = weights @ np.where(is_missing, 0, levels)
    for row in np.flatnonzero(is_missing.any(axis=0)).tolist():
        rows_by_pattern.setdefault(is_missing[:, row].tobytes(), []).append(row)
    for rows in rows_by_pattern.values():
        columns = weights[:, mask := is_missing[:, rows[0]]]
        residuals[:, rows] -= columns @ np.linalg.solve(columns[mask], residuals[:, rows][mask])
    return np.where(is_missing, np.nan, residuals)
