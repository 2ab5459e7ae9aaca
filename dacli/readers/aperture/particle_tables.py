"""Tables with a row per particle: plain, Xsuite's or xdyna's, and the lowest losses of a finished scan."""

from dataclasses import replace

import numpy as np

from dacli.arrays import Arrays, Floats
from dacli.errors import InputError
from dacli.readers.aperture import xsuite
from dacli.readers.aperture.records import LOWEST_LOSS, SCAN_KEY, UNKNOWN_TURN, Format, InputTable, Records
from dacli.readers.cells import normalize_label

_XSUITE_AMPLITUDE = "normalized amplitude in xy-plane"
_ANGLE_LABELS = "angle", "angle in xy-plane", "theta"
_TURNS_LABELS = "turns", "at_turn", "turn", "nturns", "sturn", "survived turns"
_XDYNA_OFFSETS = "px_norm_in", "py_norm_in", "zeta_in", "delta_in"
"""The initial coordinates other than x and y. They are scan keys if they separate repeated particles."""
_DEGREES_PER_UNIT = {"deg": 1.0, "rad": 180 / np.pi, "mrad": 0.18 / np.pi}
_BOOLEANS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}


def find_coordinate_columns(table: InputTable) -> tuple[str, ...]:
    """Return the columns of the initial conditions: angle and amplitude, else x and y, else none."""
    angle = table.find_column(*_ANGLE_LABELS)
    amplitude = table.find_column("amplitude", _XSUITE_AMPLITUDE, "sigma", "r", "radius", "amp")
    x, y = (table.find_column(f"{axis}_norm", f"{axis}_normalized", f"{axis}0_norm") for axis in "xy")
    if not (x and y) and _has_initial_positions(table):
        x, y = table.find_column("x"), table.find_column("y")
    return (angle, amplitude) if angle and amplitude else (x, y) if x and y else ()


def _has_initial_positions(table: InputTable) -> bool:
    """Return whether `x, y` are initial: in Xsuite's particles they are final, and beside `turn` an orbit."""
    if table.has_columns("at_turn") or table.has_columns("particle_id", "state"):
        return False
    return bool(
        table.find_column("turns", "nturns", "sturn", "survived turns") or table.find_column("lost", "islost")
    )


def _is_survival(table: InputTable) -> bool:
    return bool(find_coordinate_columns(table) and table.find_column(*_TURNS_LABELS))


def _read_survival(table: InputTable) -> Records:
    columns = find_coordinate_columns(table)
    turns = table.find_column(*_TURNS_LABELS)
    state, lost = table.find_column("state"), table.find_column("lost", "islost")
    values = {"turns": table.read_turns(turns, signed=bool(state))} | table.read_turn_max()
    is_polar, first_unit = columns[0] == table.find_column(*_ANGLE_LABELS), table.get_unit(columns[0]) or ""
    first, second = table.read_numbers(columns[0], signed=True), table.read_numbers(columns[1], not is_polar)
    notes = []
    if state and (rows := xsuite.match_initial_rows(table, first, second, is_polar)) is not None:
        first, second = first[rows], second[rows]
        notes.append("Tracking reordered the particles, so initial conditions were matched by particle_id.")
    if is_polar:
        factor = _DEGREES_PER_UNIT.get(first_unit, 1)
        values |= {"angle": first if factor == 1 else (first * factor).round(9), "amplitude": second}
    else:
        if first_unit and (second_unit := table.get_unit(columns[1])) not in (None, first_unit):
            raise InputError(f"{table.path} has x in {first_unit} and y in {second_unit}. Use one unit.")
        values |= _convert_to_polar(first, second)
    if lost and not state:
        flags = table.frame[lost].astype("category")
        values["lost"] = flags.map(lambda flag: _BOOLEANS.get(str(flag).lower(), np.nan)).to_numpy(float)
        table.reject_rows(lost, np.isnan(values["lost"]) & table.frame[lost].notna(), "is not true or false")
        if normalize_label(lost) == "islost":
            values["turns"] = _fill_survivor_turns(table, values)
    # Outside Xsuite's tables, `delta` is a momentum offset, which may be a scan key.
    fields = [name for name in xsuite.PARTICLE_FIELDS if state or name != "delta"]
    labels = table.read_labels(*columns, turns, state, lost, table.find_column("turn_max"), "elem", *fields)
    in_degrees = not is_polar or first_unit in _DEGREES_PER_UNIT
    records = Records(table.path, values, labels, table.get_unit(columns[1]), in_degrees, notes=tuple(notes))
    if state:
        records = xsuite.apply_states(table, records)
    # The origin has no angle.
    return records if is_polar else records.select_rows(records.values["amplitude"] != 0)


def _convert_to_polar(x: Floats, y: Floats) -> Arrays:
    return {"angle": np.degrees(np.arctan2(y, x)).round(9), "amplitude": np.hypot(x, y).round(9)}


def _fill_survivor_turns(table: InputTable, values: Arrays) -> Floats:
    """Return the turns of pyAT's loss map, which leaves a survivor's `turn` at 0."""
    is_unset = (values["lost"] == 0) & (values["turns"] == 0)
    turns = np.where(is_unset, values.get("turn_max", table.options.tracked_turns or np.nan), values["turns"])
    if np.isnan(turns[is_unset]).any():
        raise InputError(
            f"{table.path} is pyAT's loss map, which does not state how many turns its survivors were "
            "tracked. Add a column `turn_max` with that number, or give it to `dacli curves` as --until."
        )
    return turns


def _has_xdyna_coordinates(table: InputTable) -> bool:
    return table.has_columns("ang_xy", "r_xy") or table.has_columns("x_norm_in", "y_norm_in")


def _read_xdyna(table: InputTable) -> Records:
    def read_column(name: str, signed: bool = True) -> Floats:
        return table.read_numbers(table.find_column(name), signed)

    # xdyna saves no polar columns for random coordinates, or for those of `set_coordinates`.
    if is_polar := table.has_columns("ang_xy", "r_xy"):
        values = {"angle": read_column("ang_xy"), "amplitude": read_column("r_xy", signed=False)}
    else:
        values = _convert_to_polar(read_column("x_norm_in"), read_column("y_norm_in"))
    turns = table.read_turns(table.find_column("nturns"), signed=True)
    values["turns"] = np.where(turns < 0, np.nan, turns)  # -1 until the particle is tracked.
    labels = table.read_labels(*table.list_other_columns(*_XDYNA_OFFSETS))
    records = Records(table.path, values, labels, in_degrees=True)
    has_angle = is_polar | (values["amplitude"] != 0)
    if not (pair_column := table.find_column("paired_to")):
        return records.select_rows(has_angle)
    # A twin starts at a small offset from its original. The pair's first loss counts, at the original.
    paired_to = table.read_numbers(pair_column)
    table.reject_rows(pair_column, ~(paired_to < len(paired_to)), "is not a row index")
    original = paired_to.astype(int)
    np.fmin.at(records.values["turns"], original, records.values["turns"].copy())
    return records.select_rows(has_angle & (original == np.arange(len(original))))


def _is_finished_scan(table: InputTable) -> bool:
    """Return whether `table` has one lost particle, or only its amplitude, per working point."""
    if not table.find_column("amplitude", _XSUITE_AMPLITUDE):
        return False
    turns, state = table.find_column(*_TURNS_LABELS), table.find_column("state")
    if turns and not (state and (table.read_numbers(state, signed=True) <= 0).all()):
        return False
    if not (table.find_column(_XSUITE_AMPLITUDE) or "amplitude" in table.options.columns):
        return False
    if not any(map(table.find_column, ("angle", "angle in xy-plane", "particle_id"))):
        return True
    normalized = {name: normalize_label(name) for name in table.list_other_columns()}
    keys = [name for name, key in normalized.items() if SCAN_KEY.fullmatch(key) or key.startswith("name")]
    seed = table.find_column("seed")
    return bool(keys) and not table.frame.duplicated([*keys, seed] if seed else keys).any()


def _read_finished_scan(table: InputTable) -> Records:
    if table.options.average == "phase-space":
        raise InputError(f"data.average cannot be phase-space: {table.path} has only the {LOWEST_LOSS}.")
    da, turn_max = table.find_column("amplitude", _XSUITE_AMPLITUDE), table.find_column("turn_max", "n_turns")
    planned_turns = xsuite.read_settings(table).get("n_turns")
    default_turn = planned_turns if isinstance(planned_turns, int) else UNKNOWN_TURN
    turn = table.read_turns(turn_max) if turn_max else np.full(len(table.frame), default_turn)
    labels = table.read_labels(da, turn_max, *find_coordinate_columns(table), *xsuite.PARTICLE_FIELDS)
    values = {"turn": turn, "da": table.read_numbers(da)}
    return Records(table.path, values, labels, table.get_unit(da), definition=LOWEST_LOSS)


SURVIVAL = Format("survival", "a survival table", _read_survival, _is_survival, has_particles=True)
XSUITE = replace(SURVIVAL, name="xsuite", title="Xsuite particles", columns=("at_turn", "state"))
XDYNA = Format(
    "xdyna", "xdyna's survival data", _read_xdyna, _has_xdyna_coordinates, ("nturns",), has_particles=True
)
FINISHED_SCAN = Format("scan", "a finished scan", _read_finished_scan, _is_finished_scan)
FORMATS = FINISHED_SCAN, XSUITE, XDYNA, SURVIVAL
