"""The export of `--write-clean`: kicks with faults repaired or set to NaN, and omc3 commands for them."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dacli.bpm.diagnosis import Diagnosis, repair_kicks
from dacli.bpm.kick import PLANES, Kick, replace_whitespace
from dacli.bpm.optics import Optics
from dacli.bpm.preprocessing import group_by_bunch
from dacli.errors import InputError
from dacli.readers.bpm.acquisitions import format_lhc_text
from dacli.readers.bpm.kicks import rewrite_recording
from dacli.readers.bpm.lists import build_file_stems, flatten_file_names
from dacli.readers.bpm.twiss import format_twiss
from dacli.tasks.bpm.config import AnomaliesConfig
from dacli.tasks.bpm.inputs import BpmData

_OMC3_COMMAND = "python -m omc3.hole_in_one --harpy --clean"
_METRES_PER_UNIT = {"m": 1, "mm": 1e-3, "µm": 1e-6}
_OMC3_UNITS = {"m": "m", "cm": "cm", "mm": "mm", "µm": "um", "nm": "um"}
"""omc3 has no nanometres, so those readings are converted to micrometres."""
_MAX_OMC3_READING = 0.02
"""In metres. omc3 drops a BPM with a larger reading."""
_MAX_LISTED_FILE_COUNT = 3


class CleanExport(NamedTuple):
    files: dict[str, bytes | str]
    """By path in the run directory: clean/ has the original formats, for-omc3/ the LHC's text format."""
    commands: list[str]
    notes: list[str]


def export_clean_kicks(
    config: AnomaliesConfig, data: BpmData, diagnoses: Sequence[Diagnosis], output_directory: Path | None
) -> CleanExport:
    """Encode the clean kicks. The commands' paths are relative if `output_directory` is None."""
    names = flatten_file_names([recording.name for recording in data.recordings])
    stems = build_file_stems([diagnosis.kick for diagnosis in diagnoses])
    unit = _infer_unit(diagnoses)
    files: dict[str, bytes | str] = {}
    paths_by_type, notes = defaultdict(list), []
    for recording in data.recordings:
        file_diagnoses = [diagnosis for diagnosis in diagnoses if diagnosis.kick.file == recording.name]
        path = f"clean/{names[recording.name]}"
        if not isinstance(recording.source, Path):
            path += ".csv" if isinstance(recording.source, pd.DataFrame | list) else ".npz"
        try:
            files[path] = rewrite_recording(recording, partial(repair_kicks, diagnoses=file_diagnoses))
        except InputError as error:
            notes.append(f"No clean file was written in its own format: {error}")
        has_correct_planes = all(d.kick.stored_plane in (None, d.kick.plane) for d in file_diagnoses)
        if path in files and recording.omc3_type and has_correct_planes and unit != "nm":
            paths_by_type[recording.omc3_type].append(path)
            continue
        for planes in _convert_for_omc3(file_diagnoses, unit):
            path = f"for-omc3/{stems[planes[0].file, planes[0].bunch]}.sdds"
            files[path] = format_lhc_text(planes)
            paths_by_type["ascii"].append(path)
    root, commands = output_directory.absolute() if output_directory else Path(), []
    for omc3_type, paths in paths_by_type.items():
        options = ["--tbt_datatype", omc3_type, "--unit", _OMC3_UNITS[unit], "--autotunes", "transverse"]
        # Converted files hold only the range `data.turns`.
        options += _build_turn_options(diagnoses, has_all_turns=paths[0].startswith("clean/"))
        if data.optics:
            model_path = f"omc3-{config.optics.stem if config.optics else 'twiss'}.tfs"
            files[model_path] = _format_model(data.optics, data.kicks)
            options += ["--model", str(root / model_path)]
        options += ["--outputdir", str(root / f"omc3-{omc3_type}")]
        operands = _format_file_operands(paths, list(files), root)
        commands.append(f"{_OMC3_COMMAND} --files {operands} {shlex.join(options)}")
    if any(path.startswith("for-omc3/") for path in files):
        note = "omc3 cannot read this format, so for-omc3/ has the same kicks in the LHC's text format."
        notes.append(f"{note} The readings there are in µm, not nm." if unit == "nm" else note)
    if commands:
        files["omc3.sh"] = "".join(f"{command}\n" for command in commands)
    else:
        notes.append("omc3 needs both planes of a kick in one file, so there is no command for it.")
    location = "" if output_directory else ", in the saved directory"
    notes += [f"To analyse the clean kicks{location} (also in omc3.sh): {command}" for command in commands]
    return CleanExport(files, commands, notes)


def _format_model(optics: Optics, kicks: Sequence[Kick]) -> str:
    """Return the BPMs of `optics` as a TFS table, spelled as in `kicks`: omc3 matches names exactly."""
    names = list(dict.fromkeys(name for kick in kicks for name in kick.names))
    indices = pd.Series(optics.find_indices(names), map(replace_whitespace, names)).sort_values(kind="stable")
    indices = indices[indices >= 0]
    phases = {plane: values[indices] for plane, values in optics.phases.items()}
    return format_twiss(Optics(list(indices.index), optics.positions[indices], phases))


def _convert_for_omc3(diagnoses: Sequence[Diagnosis], unit: str) -> list[list[Kick]]:
    """Return the clean kicks by bunch, in their resolved planes. omc3 needs both planes of a bunch."""
    kicks = [replace(diagnosis.kick, stored_plane=None) for diagnosis in diagnoses]
    kicks = repair_kicks(kicks, [replace(old, kick=kick) for old, kick in zip(diagnoses, kicks, strict=True)])
    if unit == "nm":
        kicks = [replace(kick, readings=kick.readings / 1e3) for kick in kicks]
    return [planes for planes in group_by_bunch(kicks) if len(planes) == len(PLANES)]


def _format_file_operands(paths: list[str], all_paths: list[str], root: Path) -> str:
    """Return `paths` quoted for a shell, or a glob if they are many and make up a whole directory."""
    directory = Path(paths[0]).parent
    if len(paths) > _MAX_LISTED_FILE_COUNT and paths == [p for p in all_paths if Path(p).parent == directory]:
        return f"{shlex.quote(str(root / directory))}/*"
    return shlex.join(str(root / path) for path in paths)


def _infer_unit(diagnoses: Sequence[Diagnosis]) -> str:
    """Return the stated unit, or else the largest in which the median peak is within omc3's limit."""
    if (stated_unit := diagnoses[0].kick.unit) in _OMC3_UNITS:
        return stated_unit
    peaks = np.concatenate([np.fmax(d.amplitudes, d.noise) + np.abs(d.offsets) for d in diagnoses])
    peak = pd.Series(peaks).median()
    units = (unit for unit, metres in _METRES_PER_UNIT.items() if metres * peak < _MAX_OMC3_READING)
    return next(units, "nm")


def _build_turn_options(diagnoses: Sequence[Diagnosis], has_all_turns: bool) -> list[str]:
    """Return `--turns` for the range in which all kicks have beam and no repair is extrapolated."""
    starts, stops, is_partial = [], [], False
    for diagnosis in diagnoses:
        kick, beam_turns = diagnosis.kick, diagnosis.beam_turns
        origin = kick.first_turn if has_all_turns else 0
        delays = [0, *(repair.delay for repair in diagnosis.repairs.values())]
        starts.append(origin + max(int(beam_turns[0]), -min(delays)))
        stops.append(origin + min(int(beam_turns[-1]) + 1, kick.turn_count - max(delays)))
        is_partial |= origin > 0 or stops[-1] - starts[-1] < kick.turn_count
    return ["--turns", str(max(starts)), str(min(stops))] if is_partial and max(starts) < min(stops) else []
