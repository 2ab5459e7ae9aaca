"""Readouts, which map a network's features to its next value, and their least-squares solvers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from dacli.arrays import Floats
from dacli.esn.reservoir import Predictor
from dacli.unsupervised import neural

ROUNDING_TOLERANCE = 10 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class Readout:
    weights: Floats
    """Shape (features, columns)."""
    correction: neural.Perceptron | None = None
    """The MLP whose output is added to the linear one, if it passed validation."""
    learning_curves: neural.LearningCurves = field(default_factory=dict)
    """Of an `mlp` readout. They are not saved."""

    def __call__(self, features: Floats) -> Floats:
        linear = features @ self.weights
        return linear if self.correction is None else linear + self.correction(features)


def combine_readouts(readouts: Sequence[Readout], series_counts: Sequence[int]) -> Predictor:
    """Return one predictor for a batch in which `readouts[i]` applies to the next `series_counts[i]` rows."""
    if all(readout.correction is None for readout in readouts):
        weights = np.repeat([readout.weights for readout in readouts], series_counts, axis=0)
        return lambda features: np.matmul(features[:, None], weights)[:, 0]
    ranges = list(zip(readouts, series_counts, np.cumsum(series_counts), strict=True))
    return lambda features: np.vstack([readout(features[end - size : end]) for readout, size, end in ranges])


@dataclass(frozen=True, eq=False)
class Moments:
    """Sufficient statistics of the rows Z = [X, Y]: ZᵀZ, or a factor R with RᵀR = ZᵀZ.

    Their size is independent of the row count. ZᵀZ is faster to accumulate but squares the condition
    number, so the smallest ridges need R.
    """

    matrix: Floats
    is_factored: bool

    @classmethod
    def from_rows(cls, rows: Floats, is_factored: bool) -> Self:
        return cls(np.asarray(np.linalg.qr(rows, mode="r")) if is_factored else rows.T @ rows, is_factored)

    def compute_squared_error(self, weights: Floats) -> float:
        """Return |Y − X·weights|²."""
        coefficients = np.vstack([weights, -np.eye(weights.shape[1])])
        product = self.matrix @ coefficients
        return float(np.sum(product * (product if self.is_factored else coefficients)))

    def __add__(self, other: Moments) -> Moments:
        if self.is_factored:
            return Moments.from_rows(np.vstack([self.matrix, other.matrix]), is_factored=True)
        return Moments(self.matrix + other.matrix, is_factored=False)


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """The problem |Y − X·diag(scales)·w|² + penalty(w), factorised once for all penalties.

    Solutions have shape (features, columns) and include `scales`, so they apply to X directly.
    """

    moments: Moments
    scales: Floats

    def solve_ridge(self, ridge: float) -> Floats:
        """Return the solution for the penalty ridge·Σw²."""
        if self.moments.is_factored:
            eigenvectors, eigenvalues, projections = self._spectrum
            solution = eigenvectors @ (projections / (eigenvalues + ridge)[:, None])
        else:  # A dozen solves cost less than one eigendecomposition.
            solution = np.linalg.solve(self._compute_hessian(ridge), self._normal_equations[1])
        return self.scales[:, None] * solution

    def solve_elastic_net(self, ridge: float, l1_ratio: float) -> Floats:
        """Return the solution for the penalty ridge·(l1_ratio·Σ|w| + (1 − l1_ratio)·Σw²)."""
        linear_terms = self._normal_equations[1].T
        if ridge * l1_ratio <= ROUNDING_TOLERANCE * max(np.abs(linear_terms).max(), 1):
            return self.solve_ridge(ridge)
        hessian = self._compute_hessian(ridge * (1 - l1_ratio))
        solutions = [_minimise_l1_quadratic(hessian, term, ridge * l1_ratio / 2) for term in linear_terms]
        return self.scales[:, None] * np.array(solutions).T

    def _compute_hessian(self, ridge: float) -> Floats:
        """Return XᵀX + ridge·I, with a jitter that keeps it regular where states coincide."""
        hessian = self._normal_equations[0].copy()
        hessian.flat[:: len(hessian) + 1] += ridge + ROUNDING_TOLERANCE * hessian.diagonal()
        return hessian

    @cached_property
    def _normal_equations(self) -> tuple[Floats, Floats]:
        """XᵀX and XᵀY."""
        matrix, scales, size = self.moments.matrix, self.scales, len(self.scales)
        products = scales[:, None] * (matrix.T @ matrix if self.moments.is_factored else matrix)[:size]
        return products[:, :size] * scales, products[:, size:]

    @cached_property
    def _spectrum(self) -> Sequence[Floats]:
        """The eigenvectors V and the eigenvalues of XᵀX, and VᵀXᵀY, from the factor R."""
        factor, targets = np.hsplit(self.moments.matrix, [len(self.scales)])
        left, singular, right = np.linalg.svd(factor * self.scales, full_matrices=False)
        mask = singular > ROUNDING_TOLERANCE * singular[0]
        return right[mask].T, singular[mask] ** 2, singular[mask, None] * (left[:, mask].T @ targets)


def _minimise_l1_quadratic(hessian: Floats, linear_term: Floats, penalty: float) -> Floats:
    """Minimise ½·wᵀ·hessian·w − linear_term·w + penalty·Σ|w| by a primal-dual interior-point method.

    Reservoir states are so nearly collinear that coordinate descent takes millions of sweeps; this takes
    a few dozen Newton steps. w is the difference of the two positive rows of `primal`.
    """
    signs = np.array([[1.0], [-1.0]])
    primal, dual = np.ones((2, len(linear_term))), np.full((2, len(linear_term)), penalty)
    centring = 0.1
    for _ in range(200):
        duality_gap = np.mean(primal * dual)
        if duality_gap < 1e-13 * penalty:
            break
        residual = linear_term - hessian @ (primal[0] - primal[1]) - (dual[1] - dual[0]) / 2
        centring_step, ratios = centring * duality_gap / dual - primal, primal / dual
        offset, diagonal = centring_step[0] - centring_step[1], 1 / ratios.sum(axis=0)
        newton_step = np.linalg.solve(hessian + np.diag(diagonal), residual + diagonal * offset)
        dual_step = -signs * diagonal * (newton_step - offset)
        primal_step = centring_step - ratios * dual_step
        max_decrease = -min(np.min(primal_step / primal), np.min(dual_step / dual))
        step_length = 0.99 / max(max_decrease, 0.99)
        primal, dual = primal + step_length * primal_step, dual + step_length * dual_step
        centring = max(0.02, 0.5 * (1 - step_length))
    is_inactive = np.all(primal < 1e-6 * dual / penalty, axis=0) & (primal.max(axis=0) < 1e-10)
    return np.where(is_inactive, 0, primal[0] - primal[1])
