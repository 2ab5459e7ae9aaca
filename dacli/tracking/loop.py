"""The loop that plans and tracks until the goal is met or the budget is spent, and its warnings."""

from collections.abc import Iterator, Mapping

import numpy as np

from dacli.aperture.planning.model import LossModel
from dacli.aperture.planning.rounds import get_first_pass_turns, plan_round_from_model
from dacli.aperture.planning.settings import PlanSettings
from dacli.aperture.planning.tuning import MIN_MODELLED_TURNS
from dacli.arrays import Bools
from dacli.errors import InputError
from dacli.progress import show_message
from dacli.tracking.runners import Runner, format_fallback_note
from dacli.tracking.state import PlannedRound, TrackingState

_CHEAP_WORK = 1e10
"""Without a budget, a scan that needs at most this work, in about nanoseconds of one core, is run in full."""


def track_rounds(runner: Runner, until: int, settings: PlanSettings, random_state: int) -> None:
    """Continue from any state. A round is recorded before it starts, so a resumed run finishes it."""
    state = runner.state
    if state.round_count < 0:
        state.apply_event(PlannedRound(None, get_first_pass_turns(until, settings)))
    if state.round_count == 0:
        runner.track_pending("Full scan" if settings.budget == 1 else "First pass")
        if _is_outside_aperture(state).all():
            raise InputError(" ".join([*_list_range_warnings(state), *list_failure_notes(state)]))
        if until >= MIN_MODELLED_TURNS:  # A first pass of a few turns says nothing about the range.
            for note in _list_range_warnings(state):
                show_message(note)
    while len(state.pending) or _plan_round(state, until, settings, random_state):
        runner.track_pending(f"Round {state.round_count}")
        if not len(state.configurations):
            raise InputError(" ".join(list_failure_notes(state)))


def _plan_round(state: TrackingState, until: int, settings: PlanSettings, random_state: int) -> bool:
    """Plan the next round, and return whether it has particles."""
    settles_acceptance = "delta" in state.grid.labels and settings.budget is None
    model = LossModel(state.to_study(), until, random_state)
    work = model.rays.find_undecided(until).sum() * float(until) * state.work_per_turn
    if settings.budget is None and work <= _CHEAP_WORK:
        settings = settings.model_copy(update={"budget": 1})
    plan = plan_round_from_model(model, settings, state.size_multiple)
    state.full_cost = plan.full_cost
    particles, turn_max, stops_early = state.particles, plan.turn_max.ravel(), settings.budget != 1
    is_finished = state.lost | (state.stopped & stops_early)
    is_new = (turn_max > state.turn_max[particles]) & ~is_finished[particles]
    if settles_acceptance and not is_new.any():  # Each ray's first particle decides it.
        is_innermost = particles % len(state.grid.amplitudes) == 0
        is_new = is_innermost & (~state.lost & (state.turn_max < until))[particles]
        turn_max, stops_early = np.full_like(turn_max, until), True
    if is_new.any():
        state.apply_event(PlannedRound(particles[is_new], turn_max[is_new], plan.full_cost, stops_early))
    return bool(is_new.any())


def list_failure_notes(state: TrackingState) -> list[str]:
    """Return one note for each reason why configurations cannot be tracked."""
    return [f"Cannot track {names}: {cause}" for names, cause in _group_by_cause(state, state.failures)]


def list_fallback_notes(state: TrackingState) -> list[str]:
    """Return one note for each reason why `engine: auto` chose Xsuite."""
    reasons = {index: setup.fallback_reason for index, setup in state.setups.items() if setup.fallback_reason}
    return [format_fallback_note(names, reason) for names, reason in _group_by_cause(state, reasons)]


def _list_range_warnings(state: TrackingState) -> list[str]:
    """Return what to say after the first pass, while `--amplitudes` can still be corrected cheaply."""
    configurations, grid, notes = state.configurations, state.grid, []
    fix = ", and check that the emittance is in metres." if grid.unit == "σ" else "."
    is_outside = _is_outside_aperture(state)
    if is_outside.any() and (is_outside.all() or "delta" not in grid.labels):
        names = grid.format_configurations(configurations[is_outside])
        notes.append(
            f"The scan lies wholly outside the aperture of {names}: "
            f"every angle loses its first particle, so the DA is below {grid.amplitudes[0]:g} {grid.unit}. "
            f"Start --amplitudes lower{fix}"
        )
    if (is_inside := ~state.lost.reshape(grid.shape)[configurations].any(axis=(1, 2))).any():
        turns = state.turn_max.reshape(grid.shape)[configurations[is_inside]].min()
        names = grid.format_configurations(configurations[is_inside])
        notes.append(
            f"Up to turn {turns:,}, the scan lies wholly inside the aperture of {names}: "
            f"no particle is lost out to {grid.amplitudes[-1]:g} {grid.unit}. End --amplitudes higher{fix}"
        )
    return notes


def _is_outside_aperture(state: TrackingState) -> Bools:
    """Return, for each of `state.configurations`, whether every angle has lost its innermost particle."""
    return np.asarray(state.lost.reshape(state.grid.shape)[state.configurations, :, 0].all(axis=1))


def _group_by_cause(state: TrackingState, causes: Mapping[int, str]) -> Iterator[tuple[str, str]]:
    """Yield each cause, after the names of its configurations."""
    for cause in dict.fromkeys(causes[index] for index in sorted(causes)):
        yield state.grid.format_configurations(index for index in causes if causes[index] == cause), cause
