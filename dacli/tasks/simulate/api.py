"""The Python functions that simulate data."""

from typing import Any

from dacli.config.options import document_options
from dacli.runs.launch import launch_task
from dacli.runs.result import RunResult
from dacli.tasks.simulate.config import SimulateBpmConfig, SimulateDaConfig, SimulateProfilesConfig


@document_options(SimulateDaConfig)
def simulate_da(**options: Any) -> RunResult[None]:
    """Track particles through a model ring, as `dacli simulate da` does. The table is `survival`."""
    return launch_task(RunResult, "simulate-da", None, options)


@document_options(SimulateBpmConfig)
def simulate_bpm(**options: Any) -> RunResult[None]:
    """Simulate a kick with known faults, as `dacli simulate bpm` does. The tables are `bpm` and `labels`."""
    return launch_task(RunResult, "simulate-bpm", None, options)


@document_options(SimulateProfilesConfig)
def simulate_profiles(**options: Any) -> RunResult[None]:
    """Simulate profiles and images, as `dacli simulate profiles` does. The table is `profiles`."""
    return launch_task(RunResult, "simulate-profiles", None, options)
