"""Optics models: MAD-X twiss files, or any table with the same columns."""

import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from dacli.arrays import Floats
from dacli.bpm.kick import PLANES
from dacli.bpm.optics import Optics
from dacli.errors import InputError
from dacli.readers.bpm.columns import parse_floats
from dacli.readers.cells import normalize_label
from dacli.readers.table import find_column, load_table
from dacli.readers.units import METRES_PER_UNIT, TURNS_PER_UNIT, split_unit

_REQUIRED_COLUMNS = (("NAME", "bpm"), ("S",), ("MUX", "mu1"), ("MUY", "mu2"))
_BETA_COLUMNS = (("BETX", "beta11", "beta_x"), ("BETY", "beta22", "beta_y"))
_UNIT_SUFFIX = re.compile(rf"(?i)(?:[ _]in)?[ _/]+({'|'.join(METRES_PER_UNIT | TURNS_PER_UNIT)})$")


def read_optics(source: Path | str | pd.DataFrame) -> Optics:
    """Return the optics model in `source`, sorted by S.

    Args:
        source: A TFS file, any other table file, or a data frame, with the columns NAME, S (metres), and
            MUX and MUY (units of 2π). The optional BETX and BETY (metres) enable the gain measurement.
            A column may state another unit, as in `mux [rad]` or `s_cm`.
    """
    table = load_table(source)
    table = table.rename(columns=partial(_move_unit_to_brackets, units=table.attrs.get("units", {})))
    file = "The optics table" if isinstance(source, pd.DataFrame) else str(source)
    labels = [find_column(table, *aliases) for aliases in _REQUIRED_COLUMNS]
    if None in labels:
        missing = _REQUIRED_COLUMNS[labels.index(None)][0]
        raise InputError(f"{file} has no column {missing}. An optics model needs NAME, S, MUX and MUY.")
    values = _parse_columns(table, labels[1:], [METRES_PER_UNIT, TURNS_PER_UNIT, TURNS_PER_UNIT], file)
    if not (np.abs(values) < 1e15).all():
        raise InputError(f"{file} has an empty or infinite S, MUX or MUY. Run the twiss again.")
    order = np.argsort(values[:, 0], kind="stable")
    positions, *phases = values[order].T
    # MAD-X appends an occurrence number to each element name, as in BPM1:1.
    names = [str(name).removesuffix(":1") for name in table[labels[0]].iloc[order]]
    betas, beta_labels = None, [find_column(table, *aliases) for aliases in _BETA_COLUMNS]
    if None not in beta_labels:
        values = _parse_columns(table, beta_labels, [METRES_PER_UNIT] * 2, file)[order]
        if not ((values > 0) & (values < 1e15)).all():
            raise InputError(f"{file} has a BETX or BETY that is not a positive number. Run the twiss again.")
        betas = dict(zip(PLANES, values.T, strict=True))
    return Optics(names, positions, dict(zip(PLANES, phases, strict=True)), betas)


def _move_unit_to_brackets(label: object, units: Mapping[object, str]) -> str:
    """Return `label` as `name [unit]` if it has a unit as a suffix, or in the table's row of `units`."""
    text = _UNIT_SUFFIX.sub(r" [\1]", str(label))
    return f"{text} [{units[label].strip('[]()')}]" if label in units and not split_unit(text)[1] else text


def _parse_columns(
    table: pd.DataFrame, labels: Sequence[str | None], factors: Sequence[Mapping[str, float]], file: str
) -> Floats:
    """Return the columns `labels`, each multiplied by the factor of its stated unit."""
    scales = []
    for label, factor_by_unit in zip(labels, factors, strict=True):
        unit = re.sub(r"^unitsof|[*·]", "", normalize_label(split_unit(label)[1]))
        if unit not in ("", "1", *factor_by_unit):
            raise InputError(f"{file}: '{label}' has an unknown unit. Use {', '.join(factor_by_unit)}.")
        scales.append(factor_by_unit.get(unit, 1))
    return np.multiply(parse_floats(table[labels], file), scales)


def format_twiss(optics: Optics) -> str:
    """Return `optics` as the text of a TFS file."""
    import tfs

    table = pd.DataFrame({"NAME": optics.names, "S": optics.positions})
    for prefix, by_plane in (("MU", optics.phases), ("BET", optics.betas or {})):
        table = table.assign(**{prefix + plane: values.round(5) for plane, values in by_plane.items()})
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        tfs.write(path := Path(directory, "twiss.tfs"), table, {"TYPE": "TWISS"})
        return path.read_text("utf-8")
