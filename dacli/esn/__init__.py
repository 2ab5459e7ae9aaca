"""Echo state networks on NumPy arrays."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dacli.esn.regressor import ESNRegressor as ESNRegressor


def __getattr__(name: str) -> Any:
    """Import the regressor on first use, so that `dacli.esn.settings` loads no numerics."""
    if name != "ESNRegressor":
        raise AttributeError(f"module 'dacli.esn' has no attribute '{name}'")
    from dacli.esn.regressor import ESNRegressor

    return ESNRegressor
