"""Surrogate models: encode the inputs, regress the latent outputs on them, and decode."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from threadpoolctl import threadpool_limits

from dacli.arrays import Floats, compute_rms_scale
from dacli.errors import InputError
from dacli.limits import MAX_GAUSSIAN_PROCESS_PAIRS
from dacli.serialization import ArraySerializable
from dacli.unsupervised import neural, tuning
from dacli.unsupervised.reduction import Reducer
from dacli.unsupervised.rows import map_rows, subsample_rows
from dacli.unsupervised.settings import GaussianProcess, Mlp, Regression, Ridge

MAX_UNCOMPRESSED_COLUMNS = 12
"""Up to this many columns are taken as separate machine settings, which are not compressed."""
_RIDGE_PENALTIES = np.geomspace(1e-9, 1e2, 23)
_PENALTY_SEARCH_ROWS = 5000
_KERNEL_FIT_ROWS = 250
_KERNEL_FIT_OUTPUTS = 32
_MAX_LENGTH_SCALES = 12
_MAX_START_POINTS = 500
_STARTS_PER_ROW = 3
_MAX_INVERSION_STEPS = 40
_DIFFERENCE_STEP = 1e-5


@dataclass(frozen=True)
class KernelExpansion(ArraySerializable):
    """A weighted sum of Gaussians, one centred on each training input."""

    centres: Floats
    lengths: Floats
    weights: Floats

    def __call__(self, inputs: Floats) -> Floats:
        from scipy.spatial.distance import cdist

        centres = self.centres / self.lengths
        blocks = np.array_split(inputs / self.lengths, 1 + len(inputs) * len(centres) // 2_000_000)
        kernels = (np.exp(-0.5 * cdist(block, centres, "sqeuclidean")) for block in blocks)
        return np.concatenate([kernel @ self.weights for kernel in kernels])


@dataclass(frozen=True)
class Regressor(ArraySerializable):
    """A linear map, plus an optional nonlinear term from a network or a kernel expansion."""

    STORED_KEYS: ClassVar = {"kernel_expansion": "bumps"}

    weights: Floats
    biases: Floats
    errors: Floats
    """The rms error of each output on held-out pairs."""
    network: neural.Perceptron | None = None
    kernel_expansion: KernelExpansion | None = None

    def __call__(self, inputs: Floats) -> Floats:
        linear = inputs @ self.weights + self.biases
        nonlinear = self.network or self.kernel_expansion
        return linear + nonlinear(inputs) if nonlinear else linear


@dataclass(frozen=True)
class Surrogate(ArraySerializable):
    STORED_KEYS: ClassVar = {
        "input_reducer": "inputs",
        "output_reducer": "outputs",
        "start_points": "starts",
        "covariance_factor": "spread",
    }

    input_reducer: Reducer
    output_reducer: Reducer
    regressor: Regressor
    start_points: Floats
    """The latent components of a sample of the training inputs, from which an inversion starts."""
    covariance_factor: Floats
    """(directions, components): F, where FᵀF is the latent covariance of the training inputs."""
    error_limits: Floats | None = None
    """For each start point, the largest rms error at which a nearby prediction explains its output."""

    def predict(self, inputs: Floats) -> Floats:
        """Map `inputs` (rows, input columns) to (rows, output columns), both in the data's units."""
        return self.output_reducer.decode(self.regressor(self.input_reducer.encode(inputs)))

    def invert(self, outputs: Floats) -> Floats:
        """Map `outputs` (rows, output columns) to the most probable inputs, both in the data's units.

        The likelihood has the regressor's errors, and the prior the covariance of the training inputs. So an
        input that the outputs do not constrain stays near its mean.
        """
        targets = self.output_reducer.encode(outputs)
        direction_count, component_count = self.covariance_factor.shape
        row_values = _STARTS_PER_ROW * (direction_count + 1) * max(targets.shape[1], component_count, 50)
        latent = map_rows(self._invert_latent, targets, "Inverting", block_size=1 + 2_000_000 // row_values)
        return self.input_reducer.decode(latent)

    def fit_error_limits(self, inputs: Floats, errors: Floats, min_limit: float) -> Self:
        """Return a copy with limits from ordinary pairs. They are local, as a focused beam jitters more."""
        from scipy.spatial import KDTree

        latent = self.input_reducer.encode(inputs)
        tree, count = KDTree(latent), min(tuning.ERROR_NEIGHBOURS, len(latent))

        def get_local_errors(points: Floats) -> Floats:
            local_errors = errors[tree.query(points, range(1, count + 1))[1]].mean(axis=1)
            return np.asarray(np.maximum(local_errors, tuning.MIN_LOCAL_ERROR * errors.mean() + 1e-300))

        max_ratio = tuning.ERROR_MARGIN * np.max(errors / get_local_errors(latent))
        limits = np.maximum(max_ratio * get_local_errors(self.start_points), min_limit)
        return replace(self, error_limits=limits)

    def score_errors(self, inputs: Floats, errors: Floats) -> Floats:
        """Return (rows,): `errors` in units of the error limit at each input."""
        from scipy.spatial import KDTree

        if self.error_limits is None:
            return np.zeros(len(errors))
        nearest = KDTree(self.start_points).query(self.input_reducer.encode(inputs))[1]
        return np.asarray(errors / self.error_limits[nearest])

    def score_range(self, inputs: Floats) -> Floats:
        """Return (rows,): a score above 1 for an input outside the training range."""
        ordered, latent = np.sort(self.start_points, axis=0), self.input_reducer.encode(inputs)
        low, high = ordered[0], ordered[-1]
        if self.input_reducer.basis is None and len(low) <= MAX_UNCOMPRESSED_COLUMNS:
            # The spacing of the outermost values measures the uncertainty of the range.
            inner = min(tuning.RANGE_ROWS, len(ordered) // 5)
            gaps = np.maximum(ordered[inner] - low, high - ordered[-1 - inner])
            margins = np.maximum(gaps, tuning.RANGE_MARGIN * (high - low))
        else:
            margins = np.full(len(low), tuning.LATENT_MARGIN * np.max(high - low))
        half_widths = np.maximum((high - low) / 2 + margins, 1e-5)
        return np.max(np.abs(latent - (low + high) / 2) / half_widths, axis=1)

    def _invert_latent(self, latent_outputs: Floats) -> Floats:
        """Run Levenberg–Marquardt on all rows at once, in whitened input coordinates."""
        from scipy.spatial.distance import cdist

        mean, factor = self.start_points.mean(axis=0), self.covariance_factor
        output_scale = compute_rms_scale(self.regressor(self.start_points))
        min_error = max(0.1 * compute_rms_scale(self.regressor.errors), 1e-6 * output_scale)
        errors = np.maximum(self.regressor.errors, min_error)

        def predict_scaled(points: Floats) -> Floats:
            outputs = self.regressor(mean + points.reshape(-1, len(factor)) @ factor) / errors
            return outputs.reshape(*points.shape[:-1], -1)

        def compute_costs(points: Floats, targets: Floats) -> Floats:
            return np.sum((predict_scaled(points) - targets) ** 2, axis=1) + np.sum(points**2, axis=1)

        starts = (self.start_points - mean) @ np.linalg.pinv(factor)
        targets = latent_outputs / errors
        nearest = cdist(targets, predict_scaled(starts)).argsort(axis=1)[:, :_STARTS_PER_ROW]
        points, targets = starts[nearest.ravel()], np.repeat(targets, nearest.shape[1], axis=0)
        costs, damping, active = compute_costs(points, targets), np.ones(len(points)), np.arange(len(points))
        identity = np.eye(len(factor))
        for _ in range(_MAX_INVERSION_STEPS):
            current = points[active]
            outputs = predict_scaled(current)
            displaced_outputs = predict_scaled(current[:, None] + _DIFFERENCE_STEP * identity)
            jacobian = (displaced_outputs - outputs[:, None]) / _DIFFERENCE_STEP
            hessian = jacobian @ jacobian.mT + (1 + damping[active, None, None]) * identity
            gradient = jacobian @ (outputs - targets[active])[..., None] + current[..., None]
            trial = current - np.linalg.solve(hessian, gradient)[..., 0]
            gain = costs[active] - compute_costs(trial, targets[active])
            is_better = gain > 0
            points[active[is_better]] = trial[is_better]
            costs[active[is_better]] -= gain[is_better]
            damping[active] *= np.where(is_better, 0.2, 10)
            if not len(active := active[np.abs(gain) > 1e-3]):
                break
        best = costs.reshape(nearest.shape).argmin(axis=1) + nearest.shape[1] * np.arange(len(nearest))
        return np.asarray(mean + points[best] @ factor)


def fit_surrogate(
    inputs: Floats,
    outputs: Floats,
    reducers: tuple[Reducer, Reducer],
    settings: Regression | None = None,
    random_state: int = 0,
) -> tuple[Surrogate, neural.LearningCurves | None]:
    """Fit a surrogate to paired rows, and return it with the learning curves of an MLP.

    Parameters
    ----------
    inputs, outputs : (pairs, input columns) and (pairs, output columns), in the data's units
    reducers : those of the inputs and of the outputs, which may have been fitted to unpaired rows too
    settings : `Ridge`, `GaussianProcess` or `Mlp`. Default: a Gaussian process
    random_state : the seed of all random draws
    """
    settings = settings or GaussianProcess()
    check_regression(len(inputs), settings)
    latent, targets = reducers[0].encode(inputs), reducers[1].encode(outputs)
    rng, curves = np.random.default_rng(random_state), None
    match settings:
        case Ridge():
            regressor = _fit_ridge(latent, targets, settings.ridge)
        case GaussianProcess():
            regressor = _fit_gaussian_process(latent, targets, rng)
        case Mlp():
            regressor, curves = _fit_mlp(latent, targets, settings, rng)
    starts = subsample_rows(latent, _MAX_START_POINTS, np.random.default_rng(random_state))
    _, singular_values, directions = np.linalg.svd(starts - starts.mean(axis=0), full_matrices=False)
    factor = (singular_values[:, None] * directions)[singular_values >= 1e-8 * singular_values[0]]
    return Surrogate(*reducers, regressor, starts, factor / np.sqrt(len(starts))), curves


def check_regression(pair_count: int, settings: Regression) -> None:
    """Raise `InputError` if `pair_count` is too large for `settings`."""
    if isinstance(settings, GaussianProcess) and pair_count > MAX_GAUSSIAN_PROCESS_PAIRS:
        raise InputError(
            f"A Gaussian process takes at most {MAX_GAUSSIAN_PROCESS_PAIRS:,} pairs; got {pair_count:,}. "
            "Set model.kind to mlp or ridge."
        )


def _fit_ridge(inputs: Floats, outputs: Floats, penalty: float | None = None) -> Regressor:
    from sklearn.linear_model import RidgeCV

    scale = compute_rms_scale(inputs - inputs.mean(axis=0))
    if penalty is None:
        rows = slice(None, None, 1 + len(inputs) // _PENALTY_SEARCH_ROWS)
        search = RidgeCV(_RIDGE_PENALTIES * inputs[rows].size)
        penalty = search.fit(inputs[rows] / scale, outputs[rows]).alpha_
    ridge = RidgeCV([penalty], store_cv_results=True).fit(inputs / scale, outputs)
    errors = np.sqrt(ridge.cv_results_.reshape(outputs.shape).mean(axis=0))
    weights = ridge.coef_.reshape(outputs.shape[1], -1).T / scale
    return Regressor(weights, np.atleast_1d(ridge.intercept_), errors)


def _fit_mlp(
    inputs: Floats, outputs: Floats, settings: Mlp, rng: np.random.Generator
) -> tuple[Regressor, neural.LearningCurves]:
    """Fit a ridge regression, and a network to its residuals."""
    training, validation = neural.split_validation(inputs, outputs, rng)
    linear = _fit_ridge(*training)
    training, validation = ((x, y - linear(x)) for x, y in (training, validation))
    options = neural.TrainingOptions("squared", settings.epochs, settings.patience, settings.learning_rate)
    network, curves = neural.fit_perceptron(training, validation, settings.layers, options, rng)
    errors = np.sqrt(np.mean((validation[1] - network(validation[0])) ** 2, axis=0))
    return replace(linear, errors=errors, network=network), curves


def _fit_gaussian_process(inputs: Floats, outputs: Floats, rng: np.random.Generator) -> Regressor:
    """Return the posterior mean under the sum of a Gaussian, a linear and a white-noise kernel."""
    from scipy.linalg import cho_solve, cholesky, lapack

    input_mean, output_mean = inputs.mean(axis=0), outputs.mean(axis=0)
    scale = compute_rms_scale(inputs - input_mean) * np.sqrt(inputs.shape[1])
    points, targets = (inputs - input_mean) / scale, outputs - output_mean
    kernel = _fit_kernel(points, targets, rng)
    gaussian, linear = kernel.k1.k1, kernel.k1.k2
    factor = cholesky(kernel(points), lower=True, overwrite_a=True)
    dual = cho_solve((factor, True), targets)
    precisions = np.sum(lapack.dtrtri(factor, lower=True, overwrite_c=True)[0] ** 2, axis=0)
    errors = np.sqrt(np.mean((dual / precisions[:, None]) ** 2, axis=0))  # Leave-one-out, in closed form.
    weights = linear.k1.constant_value * points.T @ dual / scale
    lengths = np.array(gaussian.k2.length_scale * scale)
    expansion = KernelExpansion(inputs, lengths, gaussian.k1.constant_value * dual)
    return Regressor(weights, output_mean - input_mean @ weights, errors, kernel_expansion=expansion)


def _fit_kernel(points: Floats, targets: Floats, rng: np.random.Generator) -> Any:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, WhiteKernel

    rows = rng.permutation(len(points))[:_KERNEL_FIT_ROWS]
    points, targets = points[rows], targets[rows]
    if targets.shape[1] > _KERNEL_FIT_OUTPUTS:
        # The likelihood depends only on the outputs' inner products, which a random projection preserves.
        targets = targets @ rng.normal(size=(targets.shape[1], _KERNEL_FIT_OUTPUTS))

    def fit_process(length_scales: float | Floats) -> Any:
        gaussian = ConstantKernel(1, (1e-4, 1e3)) * RBF(length_scales, (0.03, 1e3))
        linear = ConstantKernel(0.1, (1e-6, 1e3)) * DotProduct(0, "fixed")
        # A hyperparameter at its bound is a valid result, and threads slow down matrices this small.
        with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
            kernel = gaussian + linear + WhiteKernel(0.01, (1e-7, 10))
            return GaussianProcessRegressor(kernel).fit(points, targets / compute_rms_scale(targets))

    isotropic = fit_process(1.0)
    if not 1 < points.shape[1] <= _MAX_LENGTH_SCALES:
        return isotropic.kernel_
    anisotropic = fit_process(np.ones(points.shape[1]))
    gain = anisotropic.log_marginal_likelihood_value_ - isotropic.log_marginal_likelihood_value_
    # Akaike's criterion decides whether a length scale per input is worth its extra parameters.
    return (anisotropic if gain / targets.shape[1] > points.shape[1] - 1 else isotropic).kernel_
