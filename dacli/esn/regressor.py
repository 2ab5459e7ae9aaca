"""An echo state network as a scikit-learn regressor, which maps a sequence of inputs to one of targets."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from dacli.arrays import Floats
from dacli.errors import InputError
from dacli.esn.network import fit_scaler
from dacli.esn.readout import LeastSquares
from dacli.esn.reservoir import NetworkState, build_reservoirs, compute_feature_scales, iter_feature_blocks
from dacli.esn.settings import NetworkSettings, parse_network_settings
from dacli.esn.training import accumulate_moments, iter_training_blocks, solve_readout

RIDGES = (1e-6, 1e-4, 1e-2, 1.0, 1e2, 1e4)
VALIDATION_FRACTION = 0.25
MAX_DROPPED_STATES = 100
CONNECTIONS_PER_UNIT = 8
INPUT_FEATURE_SCALE = 30
"""The readout's factor on the intercept and inputs, so that a large ridge leaves a linear regression."""
DEFAULT_SETTINGS = {
    "tanh_leak": None,
    "teacher_forcing": False,
    "bias_scaling": 0.5,
    "scaler": "standard",
    "mixed_units": True,
}


@dataclass(eq=False, repr=False)
class ESNRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """An echo state network that predicts each row of `y` from the rows of `X` up to it, in time order.

    Every call of `predict` starts from the state after the last training row, and changes nothing.

    Parameters
    ----------
    units : The number of units in the reservoir.
    ridge : The penalty on the readout's weights. None selects it on the last quarter of the rows.
    leak : The fraction of a unit's state that is replaced per row.
    spectral_radius : The largest |eigenvalue| of the recurrent weights.
    input_scaling : The factor on the weights of the standardised inputs, before a division by √inputs.
    dropped_states : The number of initial rows to exclude from the fit. None is a tenth, at most 100.
    readout : "ridge", "elastic-net" or "mlp".
    options : Any other keys of a spec's `model`, such as {"kind": "long-short"}.
    random_state : The seed of the weights.
    """

    units: int = 400
    _: KW_ONLY
    ridge: float | None = None
    leak: float = 1.0
    spectral_radius: float = 0.95
    input_scaling: float = 0.07
    dropped_states: int | None = None
    readout: str = "ridge"
    options: Mapping[str, Any] | None = None
    random_state: int | np.random.RandomState | None = 0

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the readout to inputs `X` (rows, inputs) and targets `y` (rows,) or (rows, outputs)."""
        inputs, targets = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=float)
        self._target_shape, targets = targets.shape[1:], targets.reshape(len(targets), -1).astype(float)
        settings, output_count = self._build_settings(*inputs.shape), targets.shape[1]
        seed = check_random_state(self.random_state).randint(2**31)
        self._input_scaler, self._target_scaler = (fit_scaler(settings, [part]) for part in (inputs, targets))
        # A step of the network reads one row of the series, and predicts the first columns of the next.
        series = np.zeros((len(inputs) + 1, output_count + inputs.shape[1]))
        series[1:, :output_count] = self._target_scaler.transform(targets)
        series[:-1, output_count:] = self._input_scaler.transform(inputs)
        reservoirs = build_reservoirs(settings, inputs.shape[1], seed)
        self._state = state = NetworkState(settings, reservoirs, 1)
        validation_start = len(inputs) - int(VALIDATION_FRACTION * (len(inputs) - settings.dropped_states))
        folds = (np.arange(len(inputs)) >= validation_start).astype(int)
        blocks = iter_training_blocks(state, [series], output_count, seed)
        labelled = ((rows, folds[state.step - len(rows) : state.step]) for rows, _ in blocks)
        training, total = accumulate_moments(labelled, np.tri(2, dtype=bool), settings.is_ill_conditioned)
        scales = compute_feature_scales(settings, inputs.shape[1])
        scales[: 1 + inputs.shape[1]] = INPUT_FEATURE_SCALE
        if self.ridge is None:
            solutions = map(LeastSquares(training, scales).solve_ridge, RIDGES)
            errors = [total.compute_squared_error(w) - training.compute_squared_error(w) for w in solutions]
            settings = settings.model_copy(update={"ridge": RIDGES[np.argmin(errors)]})
        self.ridge_ = settings.ridge
        self.readout_ = solve_readout(settings, LeastSquares(total, scales), reservoirs, [series], seed)
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Return the targets of `X` (rows, inputs), whose first row follows the last training row."""
        check_is_fitted(self)
        inputs = self._input_scaler.transform(validate_data(self, X, reset=False, dtype=float))
        blocks = iter_feature_blocks(self._state.select_series(np.array([0])), inputs, inputs[:, :0])
        outputs = np.vstack([self.readout_(features) for features in blocks])
        return self._target_scaler.inverse_transform(outputs).reshape(-1, *self._target_shape)

    def _build_settings(self, row_count: int, input_count: int) -> NetworkSettings:
        values = {key: value for key, value in self.get_params().items() if value is not None}
        values.pop("random_state", None)
        values |= values.pop("options", {})
        values.setdefault("dropped_states", min(row_count // 10, MAX_DROPPED_STATES))
        try:
            settings = parse_network_settings(DEFAULT_SETTINGS | values)
        except ValidationError as error:
            key, reason, value = itemgetter("loc", "msg", "input")(error.errors()[0])
            raise InputError(f"Invalid `{key[-1] if key else 'kind'}`: {reason}; got {value!r}.") from None
        if settings.decompose:
            raise InputError("`decompose` must be false for a network with inputs.")
        if (dropped_count := settings.dropped_states) >= row_count:
            raise InputError(f"`dropped_states` must be below the {row_count} rows; got {dropped_count}.")
        derived = {"input_scaling": settings.input_scaling / np.sqrt(input_count)}
        if "connectivity" not in values:
            derived["connectivity"] = min(CONNECTIONS_PER_UNIT / settings.units, 1)
        return settings.model_copy(update=derived)
