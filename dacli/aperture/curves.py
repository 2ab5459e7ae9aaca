"""DA curves, and their computation from the survival times of a polar scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from dacli.aperture.definitions import Average
from dacli.aperture.scan import Scan
from dacli.arrays import Arrays, Bools, Floats, Ints


@dataclass(frozen=True, eq=False, repr=False)
class Curve:
    """One seed's DA as a step function: `da[i]` holds from `turns[i]` to the next break point."""

    seed: str
    turns: Ints
    """The break points, strictly increasing and at most `max_turn`."""
    da: Floats
    max_turn: int
    """The last turn at which the DA is known."""
    scan: Scan | None = None
    """The particles that the curve was computed from, if available."""

    def __repr__(self) -> str:
        return f"Curve(seed {self.seed}, {self.da[-1]:.4g} at turn {self.max_turn:,})"

    def get_da(self, turns: ArrayLike) -> Floats:
        """Return the DA at `turns`; NaN before the first break point and after `max_turn`."""
        turns = np.asarray(turns)
        index = np.searchsorted(self.turns, turns, side="right") - 1
        return np.where((index >= 0) & (turns <= self.max_turn), self.da[index], np.nan)

    def until(self, turn: int) -> Curve:
        """Return the curve as if tracking had stopped at `turn`, which is at least the first break point."""
        end = np.searchsorted(self.turns, turn, side="right")
        scan = self.scan.until(turn) if self.scan and turn < self.scan.max_turn else self.scan
        return Curve(self.seed, self.turns[:end].copy(), self.da[:end].copy(), min(self.max_turn, turn), scan)


def sample_curves(curves: Sequence[Curve], turns: Ints) -> Floats:
    """Return the DA at `turns`, of shape (curves, turns); NaN where a seed was not tracked."""
    return np.array([curve.get_da(turns) for curve in curves]).reshape(len(curves), len(turns))


def serialize_curves(curves: Sequence[Curve]) -> Arrays:
    return {
        "seeds": np.array([curve.seed for curve in curves], dtype=str),
        "tracked": np.array([curve.max_turn for curve in curves], dtype=np.int64),
        "lengths": np.array([len(curve.turns) for curve in curves], dtype=np.int64),
        "turns": np.concatenate([np.empty(0, np.int64), *(curve.turns for curve in curves)]),
        "da": np.concatenate([np.empty(0), *(curve.da for curve in curves)]),
    }


def deserialize_curves(arrays: Arrays) -> tuple[Curve, ...]:
    ends = np.cumsum(arrays["lengths"])
    turns, da = np.split(arrays["turns"], ends)[:-1], np.split(arrays["da"], ends)[:-1]
    rows = zip(arrays["seeds"].tolist(), turns, da, arrays["tracked"].tolist(), strict=True)
    return tuple(Curve(*row) for row in rows)


def compute_survival_curve(
    scan: Scan, seed: str, average: Average = "mean", max_turn: int | None = None, lost: Bools | None = None
) -> Curve:
    """Return the DA from the `lost` particles, up to `max_turn` or else the scan's last turn.

    With the default, the observed losses, it is exact where every particle inside the border was tracked that
    far, and otherwise an upper bound. With `scan.exists`, every stop counts as a loss: a lower bound.
    """
    lost = scan.lost if lost is None else lost
    max_turn = max_turn or scan.max_turn
    # A particle is inside r(N) for as long as it and all particles at lower amplitudes survive.
    exit_turns = np.minimum.accumulate(np.where(lost, np.minimum(scan.turns, max_turn), max_turn), axis=1)
    # The border therefore moves only at particles that are lost before all those at lower amplitudes.
    ray, step = np.nonzero(np.diff(exit_turns, axis=1, prepend=max_turn) < 0)
    loss_turns, loss_index = np.unique(exit_turns[ray, step], return_inverse=True)
    border_after = np.where(step > 0, scan.amplitude[ray, step - 1], 0)
    edge = np.nanmax(scan.amplitude, axis=1)
    if average == "minimum":
        minima = np.full(len(loss_turns) + 1, edge.min())
        np.minimum.at(minima, loss_index + 1, border_after)
        da = np.minimum.accumulate(minima)
    else:
        weights, power = _compute_moment_weights(tuple(scan.angle), average)
        border_before = np.where(np.diff(ray, append=-1) != 0, edge[ray], np.roll(border_after, -1))
        drops = weights[ray] * (border_before**power - border_after**power)
        shells = np.bincount(loss_index, drops, len(loss_turns))
        # Summing the shells backwards from the last loss keeps the curve monotonic, and allows an exact 0.
        final_moment = weights @ scan.find_borders(exit_turns < max_turn) ** power
        da = np.round(np.cumsum(np.append(shells, final_moment)[::-1])[::-1] ** (1 / power), 12)
    break_points = np.append(1, loss_turns + 1)
    is_distinct = np.diff(break_points, append=break_points[-1] + 1) > 0
    break_points, da = break_points[is_distinct], da[is_distinct]
    is_change = np.diff(da, prepend=np.inf) != 0
    return Curve(seed, break_points[is_change], da[is_change], max_turn, scan)


def average_over_angles(angles: Floats, borders: Floats, average: Average) -> Floats:
    """Reduce the last axis of `borders`, which runs over the rays at `angles`, to one DA."""
    if average == "minimum":
        return np.asarray(borders.min(axis=-1))
    weights, power = _compute_moment_weights(tuple(angles), average)
    return (borders**power @ weights) ** (1 / power)


def compute_area(angles: Floats, borders: Floats) -> Floats:
    """Reduce the last axis of `borders` to the area of the polygon through them and the origin."""
    sines = np.sin(np.radians(np.diff(angles))).clip(min=0)
    return np.asarray((borders[..., :-1] * borders[..., 1:]) @ sines / 2)


def compute_angle_weights(angles: Floats) -> Floats:
    """Return the fraction of the quadrant nearest to each angle, with all quadrants folded onto the first."""
    folded = np.round(90 - np.abs(angles % 180 - 90), 9)
    unique, index, counts = np.unique(folded, return_inverse=True, return_counts=True)
    edges = np.concatenate([[0], (unique[1:] + unique[:-1]) / 2, [90]])
    weights: Floats = np.diff(edges) / 90 / counts
    return weights[index]


@lru_cache(maxsize=16)  # The seeds of a study have the same angles.
def _compute_moment_weights(degrees: tuple[float, ...], average: Average) -> tuple[Floats, int]:
    """Return the weights w and the power p of DA = (Σ w·r^p)^(1/p)."""
    angles = np.array(degrees)
    if average == "phase-space":
        return np.pi / 2 * compute_angle_weights(angles) * np.abs(np.sin(2 * np.radians(angles))), 4
    return compute_angle_weights(angles), 1
