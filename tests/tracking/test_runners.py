import json
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.errors import InputError
from dacli.examples import data_path
from dacli.parallel.threads import ThreadWorkers
from dacli.tracking.loading import LineSource
from dacli.tracking.runners import LineRunner, pack_rays, split_into_batches
from dacli.tracking.settings import LineSettings
from dacli.tracking.state import Journal, ParticleGrid, PlannedRound, TrackingState
from dacli.tracking.trackers import validate_turns

RING_GRID = ParticleGrid(pd.DataFrame({"seed": [1]}), np.array([20.0, 45, 70]), np.linspace(10, 20, 200))
"""A ray has more particles than a block, so the kernel starts them at different times."""


def make_planned_state(particles, turn_max):
    """Return a state with three configurations of 100 particles."""
    state = TrackingState(ParticleGrid(pd.DataFrame({"seed": [1, 2, 3]}), np.arange(2.0), np.arange(50.0)))
    state.apply_event(PlannedRound(particles, turn_max))
    return state


@given(
    st.dictionaries(st.integers(0, 299), st.sampled_from([10, 10**6]), min_size=1),
    st.integers(1, 8),
    st.sampled_from([1, 16, 1024]),
    st.sampled_from([1, 8]),
)
def test_batches_contain_every_particle_once_with_one_configuration_and_turn_max(
    plan, worker_count, size, multiple
):
    particles, turn_max = np.array(sorted(plan.items())).T
    batches = list(
        split_into_batches(make_planned_state(particles, turn_max), particles, worker_count, size, multiple)
    )
    assert sorted(np.concatenate(batches)) == sorted(plan)
    assert all(len({(particle // 100, plan[particle]) for particle in batch}) == 1 for batch in batches)
    remainders = [(batch[0] // 100, plan[batch[0]]) for batch in batches if len(batch) % multiple]
    assert len(remainders) == len(set(remainders))


@given(st.dictionaries(st.integers(0, 299), st.sampled_from([10, 10**6]), min_size=1), st.integers(1, 8))
def test_a_ray_is_never_split_if_its_particles_stop_early(plan, worker_count):
    particles, turn_max = np.array(sorted(plan.items())).T
    state = make_planned_state(particles, turn_max)
    batches = pack_rays(state, particles, worker_count, 16)
    assert sorted(np.concatenate(batches)) == sorted(plan)
    assert sum(len(set(batch // 50)) for batch in batches) == len(set(particles // 50))
    assert all(len(set(batch // 100)) == 1 for batch in batches)


@pytest.mark.parametrize(("worker_count", "expected_sizes"), [(1, [16] * 3), (3, [16] * 3), (6, [8] * 6)])
def test_rays_share_a_batch_unless_workers_would_idle(worker_count, expected_sizes):
    particles = np.flatnonzero(np.arange(300) % 50 < 8)
    batches = pack_rays(make_planned_state(particles, 10**5), particles, worker_count, 128)
    assert list(map(len, batches)) == expected_sizes


@pytest.fixture(scope="module")
def ring_runners():
    """A runner with one worker, and one with three workers and small batches."""
    beam = LineSettings(emittance=2.5e-6, delta=3e-4)
    packed_text = (data_path("lattice") / "seed_1.json.gz").read_bytes()
    sources = {1: LineSource(packed_text, None, beam, RING_GRID.angles, RING_GRID.amplitudes)}
    return [
        LineRunner(TrackingState(RING_GRID), ThreadWorkers(worker_count), sources, batch_size)
        for worker_count, batch_size in [(1, None), (3, 8)]
    ]


def run_round(runner, state, planned_round):
    """Track a round, and check that the journal's entries give the same state."""
    entries, replayed = [], deepcopy(state)
    state.restore_journal(Journal([], entries.append))
    state.apply_event(planned_round)
    runner.state = state
    runner.track_pending()
    replayed.restore_journal(Journal(json.loads(json.dumps(entries)), entries.append))
    assert not len(state.pending)
    for name in "turns", "turn_max", "stopped", "costs":
        np.testing.assert_array_equal(getattr(replayed, name), getattr(state, name))


@pytest.mark.parametrize("runner_index", [0, 1])
def test_a_particle_stops_at_the_earliest_loss_inside_it(ring_runners, runner_index):
    runner, full, state = ring_runners[runner_index], TrackingState(RING_GRID), TrackingState(RING_GRID)
    run_round(runner, full, PlannedRound(None, 2000))
    run_round(runner, state, PlannedRound(None, 30))
    assert state.size_multiple == 8
    assert 10 < state.work_per_turn < 1000

    planned = np.random.default_rng(0).choice([0, 300, 2000], len(state.turns), p=[0.05, 0.15, 0.8])
    planned[state.lost] = 0
    expected_turns, expected_lost, expected_cost = state.turns.copy(), state.lost, state.costs[0]
    for ray in np.arange(len(planned)).reshape(3, -1):
        inner_loss = np.inf
        for particle in ray:
            if (stop_turn := min(planned[particle], inner_loss)) > 30:
                expected_turns[particle] = min(full.turns[particle], stop_turn)
                expected_lost[particle] = full.turns[particle] < stop_turn
                expected_cost += expected_turns[particle]
            if expected_lost[particle]:
                inner_loss = min(inner_loss, full.turns[particle])
    run_round(runner, state, PlannedRound(np.flatnonzero(planned), planned[planned > 0], stops_early=True))
    assert state.turns.tolist() == expected_turns.tolist()
    assert state.lost.tolist() == expected_lost.tolist()
    assert state.costs[0] == expected_cost
    assert len(set(state.turns[state.stopped])) > 10

    run_round(runner, state, PlannedRound(np.flatnonzero(~state.lost & (state.turns < 2000)), 2000))
    assert state.turns.tolist() == full.turns.tolist()


def test_a_small_round_of_one_seed_still_reaches_every_worker():
    assert len(list(split_into_batches(make_planned_state(np.arange(40), 1000), np.arange(40), 4, 1024))) >= 4


def test_turns_past_the_end_count_as_survival():
    assert validate_turns([0, 7.0, 11, np.inf], 4, 10).tolist() == [0, 7, 10, 10]


def test_a_series_is_aligned_on_its_index():
    assert validate_turns(pd.Series([7, 5, 6], index=[2, 0, 1]), 3, 10).tolist() == [5, 6, 7]


@pytest.mark.parametrize("index", [[1, 2], [0, 0], ["a", "b"], [[0, 1], [0, 1]]])
def test_a_series_with_another_index_is_rejected(index):
    with pytest.raises(InputError, match="index lacks row"):
        validate_turns(pd.Series([1, 2], index=index), 2, 10)


@pytest.mark.parametrize(
    "output", [None, 5, [1], [[1, 2]], [1, np.nan], [1, -1], [1, 0.5], [True, False], "ab"]
)
def test_an_output_that_is_not_turns_is_rejected(output):
    with pytest.raises(InputError, match="tracking function"):
        validate_turns(output, 2, 10)
