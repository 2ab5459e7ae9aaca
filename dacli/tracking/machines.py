"""A line at a seed and a working point: its matching, optics and particles. Only a worker imports Xsuite."""

import gc
import threading
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from dacli.arrays import Floats, Ints
from dacli.errors import InputError
from dacli.formatting import format_list, format_suggestion
from dacli.tracking import loading
from dacli.tracking.frequency_map import NormalForm
from dacli.tracking.loading import Knobs, LineSource, UntrackableScanError, format_xsuite_error, load_line
from dacli.tracking.magnets import add_strengths, compute_errors
from dacli.tracking.native.flatten import StepCache, flatten_line
from dacli.tracking.native.program import COORDINATES, Program
from dacli.tracking.state import OPTICS_COLUMNS, Optics
from dacli.tracking.trackers import UntrackableError, compute_normalised_coordinates

_MAX_CACHED_ELEMENTS = 30_000
"""One line of the HL-LHC, or dozens of a small ring."""
_MIN_LINE_COST = 1000
"""A line takes at least the memory of this many elements."""
_XSUITE_LOCK = threading.Lock()
_RF_PROBE_DISTANCE = 1e-3
"""The distance, in metres, between two particles whose energies only RF would change differently."""
_LOST_ON_GLOBAL_LIMIT = -1
"""Xsuite's state of a particle lost on the global limit. Lower states are errors, such as a rotated
thin slice of a bend."""
_TOLERANCES = {"qx": 1e-6, "qy": 1e-6, "dqx": 1e-3, "dqy": 1e-3}
_DIFFERENCE_STEPS = (1e-6, 1e-4, 1e-2, 1.0)
"""A knob's unit is unknown, so its Jacobian uses the first step that moves a target by its tolerance."""
_BROYDEN_ITERATIONS, _NEWTON_ITERATIONS = 4, 10
"""The first take one twiss each, and suffice for a small correction. The others take one more per knob."""


class Machine:
    """A loaded line, in the state of the latest call of `configure`."""

    def __init__(self, source: LineSource) -> None:
        self.line, self._magnets = load_line(source)
        self._undo = ExitStack()
        """Restores the line as it was loaded, so that no configuration depends on the one before it."""
        self._step_cache: StepCache = {}
        self._program: Program | None = None
        self._optics_key: object = None
        self._scan_key: object = None

    def configure(self, source: LineSource, knobs: Knobs, matched_knobs: Knobs) -> None:
        """Set the seed and the working point. All values of `delta` share the errors and the matching."""
        knobs = dict(knobs)
        delta = knobs.pop("delta", source.settings.delta)
        key = source.errors.entropy, source.targets, source.needs_optics, knobs
        if key != self._optics_key:
            self._optics_key = self._scan_key = self._program = None
            self._apply_knobs_and_errors(source, knobs)
            self._compute_optics(source, knobs, matched_knobs)
            self._optics_key = key
        if (scan_key := (delta, *source.angles)) != self._scan_key:
            self._build_particles(source, delta)
            self._scan_key = scan_key

    def get_program(self) -> Program:
        self._program = self._program or flatten_line(self.line, step_cache=self._step_cache)
        return self._program

    def track_particles(self, indices: Ints, turn_max: Ints, rays: Ints) -> tuple[Ints, Ints]:
        """Return the survived turns at the sorted `indices`, and `turn_max`, which has one value."""
        particles = self._select_particles(indices)
        self.line.track(particles, num_turns=int(turn_max[0]))
        return np.array(particles.at_turn[np.argsort(particles.particle_id)]), turn_max

    def record_turns(self, indices: Ints, turn_count: int) -> Floats:
        """Return the (turn_count, particles, 6) coordinates at the sorted `indices`, or NaN after a loss."""
        self.line.track(self._select_particles(indices), num_turns=turn_count, turn_by_turn_monitor=True)
        monitor = self.line.record_last_track
        coordinates = np.stack([getattr(monitor, name).T for name in COORDINATES], axis=-1)
        return np.where(monitor.state.T[..., None] > 0, coordinates, np.nan)

    def find_legacy_error(self) -> str | None:
        """Return how dacli before 0.3 tracked this line differently."""
        if self.line.twiss_default.get("reverse"):
            return "started the particles in the frame of the reversed twiss"
        if self._has_rf and self.line.tracker.track_flags.XS_FLAG_KILL_CAVITY_KICK:
            return "kept the RF on with `dimensions: 4`"
        if self._delta0 not in (None, self.line.twiss_default.get("delta0") or 0):
            return f"did not use the closed orbit and optics at delta = {self._delta0:g}"
        has_limit = loading.get_global_limit(self.line)
        return None if has_limit else "counted particles with NaN coordinates as survivors"

    def _select_particles(self, indices: Ints) -> Any:
        particles = self.particles.filter(np.isin(self.particles.particle_id, indices))
        particles.particle_id[:] = np.arange(len(indices))  # A monitor has a row for each id in their range.
        return particles

    def _apply_knobs_and_errors(self, source: LineSource, knobs: Knobs) -> None:
        """Set the scanned knobs, and then the errors, which follow the main fields."""
        line = self.line
        self._undo.close()
        scanned = {name: value for name, value in knobs.items() if source.targets.get(name, 0) is not None}
        for name in (*scanned, *source.varied_knobs):
            if name not in line.vars:
                suggestion = format_suggestion(name, line.vars.keys())
                raise UntrackableError(f"the line has no knob '{name}'. {suggestion} `trims` makes new ones.")
            expression = line.vars[name]._expr
            self._undo.callback(line.vars.__setitem__, name, line[name] if expression is None else expression)
        line.vars.update(scanned)
        for name, strengths in list(compute_errors(line, self._magnets, source.errors)):
            add_strengths(line, name, strengths, self._undo)

    def _compute_optics(self, source: LineSource, knobs: Knobs, matched_knobs: Knobs) -> None:
        line, settings, flags = self.line, source.settings, self.line.tracker.track_flags
        line.vars.update(matched_knobs)
        static_line = self._static_line = _make_static(line)
        flags.XS_FLAG_KILL_CAVITY_KICK = False
        self._has_rf = _detect_rf(static_line)
        flags.XS_FLAG_KILL_CAVITY_KICK = settings.dimensions == 4
        method = f"{settings.dimensions}d" if settings.dimensions else line.twiss_default.get("method")
        method = method or ("6d" if self._has_rf else "4d")
        if source.targets and not matched_knobs:
            matched_knobs, twiss = match_optics(static_line, source, knobs, method)
            line.vars.update(matched_knobs)
        else:
            twiss = _compute_twiss(static_line, method, source.needs_optics)
        self.matched_knobs, self._twiss, self.dimensions = matched_knobs, twiss, int(twiss.method[0])

        reference = line.particle_ref
        self._emittances = np.full(2, settings.emittance or settings.geometric_emittance or np.nan)
        if settings.emittance:  # Rounded as Xsuite converts it.
            self._emittances = self._emittances / reference.beta0[0] / reference.gamma0[0]
        self.optics: Optics | None = None
        if source.needs_optics:
            sigma_x, sigma_y = np.sqrt(self._emittances * [twiss.betx[0], twiss.bety[0]])
            qs = twiss.qs if twiss.method == "6d" else np.nan
            values = twiss.qx, twiss.qy, twiss.dqx, twiss.dqy, qs, reference.energy0[0], sigma_x, sigma_y
            self.optics = dict(zip(OPTICS_COLUMNS[:-1], map(float, values), strict=True))
            self.optics["radiation"] = line._radiation_model or "off"

    def _build_particles(self, source: LineSource, delta: float | None) -> None:
        """Build all particles together: a subset may be rounded differently, which chaos would amplify."""
        line, twiss = self._static_line, self._twiss
        # Particles that keep their momentum move around the orbit, and with the optics, of that momentum.
        keeps_momentum = self.dimensions == 4 and (source.settings.dimensions == 4 or not self._has_rf)
        if (delta0 := delta if keeps_momentum else None) is not None:
            twiss = _compute_twiss(line, "4d", chrom=False, delta0=delta0)
        angle, amplitude = np.meshgrid(source.angles, source.amplitudes, indexing="ij")
        start = compute_normalised_coordinates(angle.ravel(), amplitude.ravel())
        orbit = {"delta": delta, "W_matrix": twiss.W_matrix[0], "particle_on_co": twiss.particle_on_co.copy()}
        if source.settings.unit == "mm":
            self.particles = line.build_particles(x_norm=np.zeros(angle.size), **orbit)
            self.particles.x += 1e-3 * start["x_norm"]
            self.particles.y += 1e-3 * start["y_norm"]
        else:
            emittance_x, emittance_y = self._emittances
            self.particles = line.build_particles(
                **start, gemitt_x=emittance_x, gemitt_y=emittance_y, **orbit
            )
        self.normal_form, self._delta0 = NormalForm.from_twiss(twiss), delta0


class MachineCache(threading.local):
    """The machines that this thread used last. Two threads never set the knobs of one line."""

    def __init__(self) -> None:
        self.machines: dict[Hashable, Machine] = {}


CACHE = MachineCache()


def load_machine(source: LineSource, knobs: Knobs, matched_knobs: Knobs | None = None) -> Machine:
    """Return the seed at `knobs`. It is valid until this thread's next call for the same line.

    `matched_knobs` are the result of an earlier match at this working point, which then is not repeated.
    """
    machines = CACHE.machines
    with silence_xsuite():
        if (machine := machines.pop(source.key, None)) is None:
            while (
                sum(max(len(item.line), _MIN_LINE_COST) for item in machines.values()) > _MAX_CACHED_ELEMENTS
            ):
                del machines[next(iter(machines))]
                gc.collect()  # A line is full of reference cycles, and workers collect rarely.
            machine = Machine(source)
        machines[source.key] = machine
        machine.configure(source, knobs, matched_knobs or {})
    return machine


@contextmanager
def silence_xsuite() -> Iterator[None]:
    """Suppress what every worker would repeat: warnings on an older line, and on unstable optics."""
    import xtrack

    ignore_warnings = warnings.catch_warnings(action="ignore", category=FutureWarning)
    with _XSUITE_LOCK, xtrack.settings.override(print_mode="suppress"), ignore_warnings:
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def _compute_twiss(line: Any, method: str, chrom: bool, delta0: float | None = None) -> Any:
    """Return Xsuite's twiss. With `chrom`, the chromaticities take two more closed orbits."""
    from xtrack.twiss import ClosedOrbitSearchError

    orbit = f"closed orbit in {method.upper()}" + (" at that delta" if delta0 else "")
    error_type = UntrackableError if delta0 is None else UntrackableScanError
    try:
        # A reversed twiss, as for LHC beam 2, is not in the frame of the tracking.
        return line.twiss(method=method, delta0=delta0, chrom=chrom, reverse=False)
    except ClosedOrbitSearchError as error:
        raise error_type(f"the line has no {orbit}.") from error
    except (ValueError, RuntimeError, AssertionError) as error:
        raise error_type(f"the line has no stable {orbit} (Xsuite: {format_xsuite_error(error)}).") from error


def _make_static(line: Any) -> Any:
    """Return the line, or a copy that has a closed orbit: with mean radiation, and its knobs at time 0."""
    is_random = line._radiation_model not in (None, "mean")
    if not (is_random or line.enable_time_dependent_vars):
        return line
    copy = line.copy()
    if line.enable_time_dependent_vars:
        copy.enable_time_dependent_vars = False
        copy["t_turn_s"] = 0.0
    copy.build_tracker()
    if is_random:
        copy.configure_radiation(model="mean")
    return copy


def _detect_rf(line: Any) -> bool:
    """Detect RF by tracking, since many kinds of element can have it, and a cavity may be off."""
    pair = line.build_particles(zeta=[0, _RF_PROBE_DISTANCE])
    line.track(pair)
    if (state := pair.state[0]) < _LOST_ON_GLOBAL_LIMIT:
        name = line.element_names[pair.at_element[0]]
        raise UntrackableError(f"Xsuite loses the reference particle at '{name}', with state {state}.")
    return bool(pair.delta[0] != pair.delta[1])


class _TwissAction:
    """An action for Xsuite's optimiser, which evaluates most points several times."""

    def __init__(self, line: Any, knobs: Sequence[str], method: str, chrom: bool) -> None:
        self._line, self._knobs, self._method, self._chrom = line, knobs, method, chrom
        self._results: dict[tuple[str, ...], dict[str, float]] = {}
        self.latest_knobs: Knobs = {}
        self.latest_twiss: Any = None

    def read_knobs(self) -> Knobs:
        return {name: float(self._line[name]) for name in self._knobs}

    def prepare(self) -> None:
        """Do nothing. The optimiser calls it."""

    def run(self, allow_failure: bool = True) -> Any:
        knobs = self.read_knobs()
        key = tuple(f"{value:.14g}" for value in knobs.values())  # The optimiser's steps leave rounding.
        if key not in self._results:
            try:
                twiss = _compute_twiss(self._line, self._method, self._chrom)
            except UntrackableError:
                if allow_failure:
                    return "failed"
                raise
            self.latest_knobs, self.latest_twiss = knobs, twiss
            self._results[key] = {name: twiss[name] for name in _TOLERANCES if name in twiss.keys()}  # noqa: SIM118
        return self._results[key]


def match_optics(line: Any, source: LineSource, point: Knobs, method: str) -> tuple[Knobs, Any]:
    """Match at the working `point`, from the present knobs. Return their new values, and the twiss."""
    import xtrack

    targets = {name: point[name] if value is None else value for name, value in source.targets.items()}
    knobs, chrom = source.varied_knobs, source.needs_optics
    has_chromaticity = not targets.keys().isdisjoint({"dqx", "dqy"})
    action = _TwissAction(line, knobs, method, has_chromaticity)
    initial = action.run(allow_failure=False)
    vary = [xtrack.Vary(name, step=_find_difference_step(line, name, action, targets)) for name in knobs]
    conditions = [
        xtrack.Target(name, value, tol=_TOLERANCES[name], weight=1e-3 / _TOLERANCES[name], action=action)
        for name, value in targets.items()
    ]
    try:
        optimizer = line.match(vary, conditions, solve=False, show_call_counter=False)
        optimizer.step(_BROYDEN_ITERATIONS, broyden=True)
        optimizer.solve(_NEWTON_ITERATIONS)
    except (RuntimeError, ValueError, AssertionError) as error:
        # Rounded, so that the seeds share one note.
        start = format_list([f"{name} ≈ {initial[name]:z.1f}" for name in targets])
        raise UntrackableError(
            f"unmatched, as `match.vary` does not reach the targets from {start}."
        ) from error
    matched = action.read_knobs()
    is_reusable = (has_chromaticity or not chrom) and matched == action.latest_knobs
    return matched, action.latest_twiss if is_reusable else _compute_twiss(line, method, chrom)


def _find_difference_step(line: Any, knob: str, action: _TwissAction, targets: Knobs) -> float:
    value, initial = line[knob], action.run()
    for step in _DIFFERENCE_STEPS:
        line[knob] = value + step
        result = action.run()
        line[knob] = value
        if result == "failed" or any(abs(result[key] - initial[key]) > _TOLERANCES[key] for key in targets):
            return step
    raise InputError(f"'{knob}' does not change {format_list(list(targets))}. Remove it from `match.vary`.")
