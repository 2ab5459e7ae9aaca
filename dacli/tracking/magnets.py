"""The physical magnets of an Xsuite line, whether thick, thin or sliced, with their trims and errors."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from scipy.special import factorial, ndtr, ndtri

from dacli.arrays import Floats
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.tracking.settings import FamilyErrors, MagnetFamily, TrimFamily

type ErrorTable = Mapping[str, Floats]
"""By lower-case element name: integrated errors, of shape (occurrences, normal and skew, orders)."""

_COPY_SUFFIX = "_dacli_copy"
_MADX_SLICE_SUFFIX = re.compile(r"\.\.\d+$")
_ERROR_UNIT = 1e-4


class FieldErrors(NamedTuple):
    """The multipole errors of one seed, in MAD-X's conventions."""

    families: Sequence[FamilyErrors] = ()
    table_orders: Mapping[str, int] = {}
    """The highest order of each element in the tables of all seeds."""
    tables: Sequence[ErrorTable] = ()
    entropy: Sequence[int] = ()
    """The random state and the seed's number, which select the draws."""


class Magnet(NamedTuple):
    name: str
    fractions: dict[str, float]
    """The elements that hold its strengths, with their fractions of its length.
    Each of MAD-X's slices is such an element, while Xsuite's slices read their parent."""


def prepare_magnets(line: Any, errors: FieldErrors, trims: Mapping[str, TrimFamily]) -> list[Magnet]:
    """Add the knobs `trims`, and return the magnets that they or `errors` change.

    The magnets get the orders of all seeds, so that no seed depends on those prepared before it.
    """
    families, table_orders = [*errors.families, *trims.values()], errors.table_orders
    if not (families or table_orders):
        return []
    line.discard_tracker()
    magnets = _separate_magnets(
        line, lambda name: name.lower() in table_orders or any(family.includes(name) for family in families)
    )
    occurrences = _index_by_table_name(magnets)
    if unknown := [name for name in table_orders if name not in occurrences]:
        raise InputError(
            f"`errors.tables` has errors for {format_list(unknown, max_count=3)}, but the line has no such "
            "magnet. Use tables of this line, with the same slices or none."
        )
    for name, order in table_orders.items():
        _extend_order(line, occurrences[name], order)
    for family in errors.families:
        _extend_order(line, _select_family(magnets, family), family.max_order)
    for knob, trim in trims.items():
        if knob in line.vars:
            raise InputError(f"`trims` cannot add '{knob}', which is a knob of the line. Use another name.")
        line.vars[knob] = 0.0
        _extend_order(line, selected := _select_family(magnets, trim), trim.order)
        for name, fraction in (item for magnet in selected for item in magnet.fractions.items()):
            line.element_refs[name].knl[trim.order - 1] += fraction * line.vars[knob]
    return magnets


def compute_errors(line: Any, magnets: list[Magnet], errors: FieldErrors) -> Iterator[tuple[str, Floats]]:
    """Yield elements with the integrated strengths to add to them, of shape (normal and skew, orders)."""
    for index, family in enumerate(errors.families):
        selected = _select_family(magnets, family)
        draws = draw_coefficients(family, len(selected), (*errors.entropy, index))
        field_per_strength = _compute_field_per_strength(family.radius, family.max_order)
        for magnet, coefficients in zip(selected, draws, strict=True):
            for name in magnet.fractions:
                main_field = _compute_main_field(line.get(name), name, family)
                yield name, _ERROR_UNIT * coefficients * main_field / field_per_strength
    occurrences = _index_by_table_name(magnets)
    for name, rows in (item for table in errors.tables for item in table.items()):
        if len(rows) != len(occurrences[name]):
            raise InputError(
                f"`errors.tables` needs one row for each of the {len(occurrences[name])} magnets named "
                f"'{name}'; got {len(rows)}. Save the errors of all of them."
            )
        for magnet, strengths in zip(occurrences[name], rows, strict=True):
            yield from ((element, fraction * strengths) for element, fraction in magnet.fractions.items())


def draw_coefficients(family: FamilyErrors, magnet_count: int, entropy: Sequence[int]) -> Floats:
    """Return b_n and a_n, of shape (magnets, 2, orders). Each has its own random stream."""
    coefficients, tail = np.zeros((magnet_count, 2, family.max_order)), ndtr(-(family.truncate or np.inf))
    for row, distributions in enumerate((family.normal, family.skew)):
        for order, distribution in distributions.items():
            quantiles = np.random.default_rng([*entropy, row, order]).uniform(tail, 1 - tail, magnet_count)
            coefficients[:, row, order - 1] = distribution.mean + distribution.std * ndtri(quantiles)
    return coefficients


def add_strengths(line: Any, name: str, strengths: Floats, undo: ExitStack) -> None:
    """Add the rows of `strengths` to an element's `knl` and `ksl`, until `undo` closes."""
    element = line.get(name)
    for attribute, row in zip(("knl", "ksl"), strengths, strict=True):
        indices = np.flatnonzero(row)
        values, references = getattr(element, attribute), getattr(line.element_refs[name], attribute)
        undo.callback(setattr, element, attribute, np.array(values))
        values[indices] += row[indices]
        for index in indices.tolist():
            # A knob would overwrite a plain value.
            if (expression := references[index]._expr) is not None:
                undo.callback(references.__setitem__, index, expression)
                references[index] = expression + float(row[index])


def _separate_magnets(line: Any, is_selected: Callable[[str], bool]) -> list[Magnet]:
    """Return the selected magnets in order, after giving each occurrence of one its own elements."""
    line.replace_all_replicas()
    occurrences, slice_weights = Counter[str](), defaultdict[str, float](float)
    lengths = defaultdict[tuple[str, int], dict[str, float]](dict)
    for index, name in enumerate(line.element_names):
        element = line.get(name)
        owner = getattr(element, "parent_name", name)
        magnet_name = _MADX_SLICE_SUFFIX.sub("", owner)
        if not (hasattr(line.get(owner), "knl_rel") and (is_selected(magnet_name) or is_selected(owner))):
            continue
        occurrence = occurrences[name]
        occurrences[name] += 1
        if owner != name:
            slice_weights[owner] += 0 if type(element).__name__.startswith("Drift") else element.weight
            if round(slice_weights[owner], 6) > 1:
                raise InputError(
                    f"The slices of several magnets share the element '{owner}', so they cannot differ. "
                    "Give the thick line, with `slices`."
                )
        elif occurrence:
            owner = line.env.new(f"{name}{_COPY_SUFFIX}{occurrence}", name, mode="clone")
            line.element_names[index] = owner
        lengths[magnet_name, occurrence][owner] = line.get(owner).length or 1.0
    return [
        Magnet(name, {element: length / sum(parts.values()) for element, length in parts.items()})
        for (name, _), parts in lengths.items()
    ]


def _select_family(magnets: Iterable[Magnet], family: MagnetFamily) -> list[Magnet]:
    if selected := [magnet for magnet in magnets if family.includes(magnet.name)]:
        return selected
    raise InputError(
        f"`elements: {family.elements}` matches no magnet of the line. It is a regular expression for the "
        r"whole name, without a slice's suffix, such as 'mb\..*' for mb.a8r3.b1..1."
    )


def _extend_order(line: Any, magnets: Iterable[Magnet], order: int) -> None:
    """Make room in `knl` and `ksl` for `order`, where 1 is the dipole."""
    names = (name for magnet in magnets for name in magnet.fractions)
    if too_short := [name for name in names if line.get(name).order < order - 1]:
        line.env.extend_knl_ksl(order - 1, too_short)


def _index_by_table_name(magnets: Iterable[Magnet]) -> dict[str, list[Magnet]]:
    """Return the occurrences of each name. A table's row can name a magnet or a slice."""
    occurrences = defaultdict(list)
    for magnet in magnets:
        occurrences[magnet.name.lower()].append(magnet)
        for element in magnet.fractions:
            if (slice_name := element.partition(_COPY_SUFFIX)[0]) != magnet.name:
                occurrences[slice_name.lower()].append(Magnet(slice_name, {element: 1.0}))
    return occurrences


def _compute_field_per_strength(radius: float, order_count: int) -> Floats:
    exponents = np.arange(order_count)
    return np.asarray(radius**exponents / factorial(exponents))


def _compute_main_field(element: Any, name: str, family: FamilyErrors) -> float:
    """Return the signed main field at the reference radius, integrated and divided by the rigidity."""
    strengths = np.array(element.get_total_knl_ksl())
    fields = strengths * _compute_field_per_strength(family.radius, strengths.shape[1])
    is_curved = getattr(element, "hxl", 0) or getattr(element, "h", 0)
    if order := family.main or (1 if is_curved else None):
        fields = fields[:, order - 1 : order]
    if not fields.any():
        raise InputError(
            f"'{name}' has no main field, so relative errors are undefined. "
            f"Exclude it from `elements: {family.elements}`, or set `main` to an order that it has."
        )
    return float(fields.flat[abs(fields).argmax()])
