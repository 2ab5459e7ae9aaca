"""All tasks and commands, by import path, so that listing them imports neither configs nor numerics."""

from collections.abc import Set
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from dacli.config.base import TaskConfig
    from dacli.runs.task import Task

DEFAULT_TASK = "forecast"

TASKS = {
    "forecast": "aperture.forecast",
    "predict": "aperture.predict",
    "track": "tracking.task",
    "plan": "aperture.plan",
    "curves": "aperture.curves",
    "series": "series.run",
    "anomalies": "bpm.anomalies",
    "signals": "signals.run",
    "reduce": "samples.reduce",
    "cluster": "samples.cluster",
    "surrogate": "samples.surrogate",
    "apply": "samples.apply",
    "simulate-da": "simulate.da",
    "simulate-bpm": "simulate.bpm",
    "simulate-profiles": "simulate.profiles",
}
"""The module under dacli.tasks that defines the `TASK` of each name."""

MODEL_RESTORERS = {
    "forecast": "dacli.aperture.forecasters.base:Model.from_saved",
    "series": "dacli.tasks.series.inputs:restore_model",
    "signals": "dacli.tasks.signals.run:restore_model",
    "reduce": "dacli.tasks.samples.pipeline:EncoderModel.from_saved_model",
    "cluster": "dacli.tasks.samples.pipeline:EncoderModel.from_saved_model",
    "surrogate": "dacli.tasks.samples.pipeline:SurrogateModel.from_saved_model",
}
"""The function that builds the fitted object from a `SavedModel`, by the task that saved it."""


def select_task(task: str, keys: Set[str]) -> str:
    """Return the task that runs a spec with these top-level `keys`: a reference turns to `signals`."""
    return "signals" if task == "anomalies" and keys & {"reference", "reference_rows"} else task


def get_config_class(task: str) -> type[TaskConfig]:
    """Return the class that is named after `task` in the `config` module of its package."""
    package, class_name = TASKS[task].partition(".")[0], f"{task.title().replace('-', '')}Config"
    return cast("type[TaskConfig]", resolve_name(f"dacli.tasks.{package}.config:{class_name}"))


def get_task(task: str) -> Task[Any, Any, Any]:
    return cast("Task[Any, Any, Any]", resolve_name(f"dacli.tasks.{TASKS[task]}:TASK"))


@dataclass(frozen=True)
class Command:
    """A command that starts a run. It calls the function of the same name in `dacli`."""

    summary: str
    argument: tuple[str, str] | None = None
    """The metavar and the help text of the positional argument."""
    tasks: tuple[str, ...] = ()
    """The tasks whose `flags` the command takes. With none, its argument is a spec file."""
    example: str | None = None
    """The starter spec that runs if there is no argument. Without one, the argument is required."""
    input_keys: tuple[str, ...] = ()
    """Keys that replace the argument, so that the example does not run."""
    is_distributed: bool = False
    """Whether the command takes --resume, --scheduler and --worker-timeout."""


_SPEC = ("SPEC", "A YAML spec. Default: a shipped example.")
_STUDY = ("DATA", "Files, directories or globs.")
_SAMPLES = ("DATA", "A table, a stack (npy, npz, TIFF, HDF5, MATLAB) or a directory of frames.")

COMMANDS = {
    "train": Command("Run the experiment that a YAML spec describes.", _SPEC, example=DEFAULT_TASK),
    "gridsearch": Command(
        "Run a spec over a grid, or over pairs, of its keys.",
        _SPEC,
        example="gridsearch",
        is_distributed=True,
    ),
    "optimize": Command(
        "Find the best values of a spec's keys: a model's settings, or the knobs that maximise the DA.",
        _SPEC,
        example="optimize",
        is_distributed=True,
    ),
    "predict": Command(
        "Complete a partly tracked study, or apply a saved model.", _STUDY, ("predict", "apply")
    ),
    "track": Command(
        "Find the DA of Xsuite or MAD-X lattices, for a fraction of the tracking.",
        ("LINE", "Xsuite lines or MAD-X sequences, one for each seed. Default: a shipped example."),
        tasks=("track",),
        example="track",
        is_distributed=True,
    ),
    "plan": Command(
        "Say which particles to track next, to get every DA for a fraction of the tracking.\n\n"
        "For the first pass of a scan, add its keys, as in --set 'scan={qx: [62.31, 62.32]}'.",
        ("DATA", "All results so far. Without any, plan the first pass."),
        tasks=("plan",),
        example="plan",
        input_keys=("until", "seeds", "angles", "amplitudes"),
    ),
    "curves": Command(
        "Give the DA of what was tracked: by turn, by angle and over a scan.", _STUDY, ("curves",)
    ),
    "anomalies": Command(
        "Find faulty beam position monitors, or with --reference, departures in any signals.",
        ("FILE", "Kicks, orbit archives or signals. Default: a shipped example."),
        tasks=("anomalies", "signals"),
        input_keys=("reference", "reference_rows"),
        example="anomalies",
    ),
    "reduce": Command("Compress rows, profiles or camera frames.", _SAMPLES, ("reduce",)),
    "cluster": Command("Group rows, profiles or camera frames.", _SAMPLES, ("cluster",)),
    "simulate da": Command("Track particles through a ring with random errors.", tasks=("simulate-da",)),
    "simulate bpm": Command("Make turn-by-turn signals with known faults.", tasks=("simulate-bpm",)),
    "simulate profiles": Command(
        "Make bunch profiles of four regimes, and beam images.", tasks=("simulate-profiles",)
    ),
}
