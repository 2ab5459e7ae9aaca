"""Forecast and plan dynamic aperture studies, find faulty beam position monitors, and compress beam data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dacli.errors import InputError as InputError

if TYPE_CHECKING:
    from dacli.aperture.study import Study as Study
    from dacli.config.starter import init as init
    from dacli.runs.result import RunResult as RunResult
    from dacli.tasks.aperture.api import *  # noqa: F403
    from dacli.tasks.api import *  # noqa: F403
    from dacli.tasks.bpm.api import *  # noqa: F403
    from dacli.tasks.samples.api import *  # noqa: F403
    from dacli.tasks.simulate.api import *  # noqa: F403
    from dacli.tasks.tracking.api import *  # noqa: F403

__version__ = "0.2.0"

# Imported on first use, so that the command line starts without the numerics.
_NAMES_BY_MODULE = {
    "aperture.study": ("Study",),
    "config.starter": ("init",),
    "runs.result": ("RunResult",),
    "tasks.api": ("compare", "gridsearch", "optimize", "run", "train"),
    "tasks.aperture.api": ("Prediction", "curves", "plan", "predict", "read_curves", "read_study"),
    "tasks.bpm.api": ("anomalies",),
    "tasks.samples.api": ("cluster", "reduce"),
    "tasks.simulate.api": ("simulate_bpm", "simulate_da", "simulate_profiles"),
    "tasks.tracking.api": ("track",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    __all__ = ["InputError", *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dacli' has no attribute '{name}'")
    return getattr(import_module(f"dacli.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return ["InputError", *_MODULE_BY_NAME, "__version__"]
