"""`dacli optimize` on the task `track`, with tracking functions whose DA is known."""

import numpy as np
import pandas as pd
import pytest

import dacli
from dacli.examples import data_path
from dacli.tracking.trackers import UntrackableError

UNTIL, STEP = 1000, 0.25
SPACE = {"knobs.a": {"from": -1, "to": 1}, "knobs.b": {"from": -1, "to": 1}}


def compute_border(a, b, seed=1):
    """Return the amplitude that survives exactly `UNTIL` turns. It peaks at a = 0.4, b = -0.3."""
    return 12.1 - 3 * np.hypot(a - 0.4, b + 0.3) - STEP * (seed - 1)


class CountingTracker:
    def __init__(self, max_call_count=np.inf):
        self.particle_turns, self.call_count, self.max_call_count = 0, 0, max_call_count

    def __call__(self, particles):
        if self.call_count == self.max_call_count:
            raise KeyboardInterrupt
        if particles["a"].iloc[0] < -0.9:
            raise UntrackableError("the orbit is unstable.")
        border = compute_border(particles["a"], particles["b"], particles["seed"])
        turns = np.minimum(UNTIL * (border / particles["amplitude"]) ** 12, particles["turn_max"]).astype(int)
        self.particle_turns, self.call_count = self.particle_turns + turns.sum(), self.call_count + 1
        return turns


def build_spec(tracker, trials=24, space=SPACE, **keys):
    scan = {"until": UNTIL, "angles": 3, "amplitudes": f"1:20:{STEP}"}
    return {
        "task": "track",
        "data": {"path": tracker},
        **scan,
        **keys,
        "search": {"space": space, "trials": trials},
    }


def optimize_knobs(tracker, *args, out=None, **keys):
    return dacli.optimize(build_spec(tracker, *args, **keys), jobs=1, quiet=True, out=out, plot_format=None)


def round_down(amplitude):
    return amplitude // STEP * STEP


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    tracker = CountingTracker()
    return tracker, optimize_knobs(tracker, out=tmp_path_factory.mktemp("optimize") / "run")


def test_it_finds_the_peak_and_reports_its_da_beside_the_start(finished):
    metrics = finished[1].metrics
    expected = round_down(compute_border(*metrics["best"].values()))
    assert expected >= 11.5
    assert metrics["start"] == {"knobs.a": 0, "knobs.b": 0}
    for estimates in metrics, metrics["confirmation"]:
        assert estimates["best_da"]["da"] == pytest.approx(expected, abs=STEP)
        assert estimates["start_da"]["da"] == pytest.approx(round_down(compute_border(0, 0)), abs=STEP)
    assert finished[1].verdict.splitlines()[2].startswith("On 4 other angles")


def test_particle_turns_are_all_that_the_tracker_ran(finished):
    tracker, result = finished
    assert result.summary["particle_turns"] == tracker.particle_turns
    trials = result.trials.query("status == 'ok'")
    full_scan_turns = 3 * UNTIL * ((compute_border(trials["knobs.a"], trials["knobs.b"]) - 1) / STEP).sum()
    assert trials["particle_turns"].sum() < full_scan_turns / 10


def test_stopped_trials_have_estimates_for_the_last_turn(finished):
    trials = finished[1].trials
    stopped = trials.query("status == 'ok' and turns < @UNTIL")
    assert len(stopped) > len(trials) / 2
    assert np.allclose(stopped["da"], compute_border(stopped["knobs.a"], stopped["knobs.b"]), rtol=0.1)
    assert trials.query("status == 'failed'")["knobs.a"].max() < -0.9
    assert "the orbit is unstable" in " ".join(finished[1].notes)


def test_best_spec_tracks_the_winner_as_one_working_point(finished):
    _, result = finished
    rerun = dacli.train(result.directory / "best.yaml", {"data.path": CountingTracker(), "budget": 1}, jobs=1)
    assert "scan_keys" not in rerun.metrics
    assert rerun.seeds["final_da"].item() == round_down(compute_border(*result.metrics["best"].values()))
    assert [line.get_label() for line in result.plot("optimization").axes[0].lines][-1] == "starting lattice"


def test_a_resumed_search_repeats_no_tracking_and_gives_the_same_trials(finished, tmp_path):
    tracker, result = finished
    first, second = CountingTracker(tracker.call_count // 2), CountingTracker()
    with pytest.raises(KeyboardInterrupt):
        optimize_knobs(first, out=tmp_path / "run")
    resumed = dacli.optimize(
        None, {"data.path": second}, resume=tmp_path / "run", jobs=1, quiet=True, plot_format=None
    )
    pd.testing.assert_frame_equal(resumed.trials, result.trials)
    assert (
        first.particle_turns + second.particle_turns
        == resumed.summary["particle_turns"]
        == tracker.particle_turns
    )


def test_the_minimum_covers_seeds_that_join_late_and_a_winning_start_is_named():
    space = {"knobs.a": [0, 0.4, 0.8]}
    result = optimize_knobs(
        CountingTracker(), 50, space, knobs={"a": 0.4, "b": -0.3}, seeds=6, goal="minimum"
    )
    assert len(result.trials) == 3
    assert result.metrics["best_da"]["da"] == round_down(compute_border(0.4, -0.3, seed=6))
    assert result.verdict.startswith("No trial beats the starting lattice.")


def test_a_winner_below_the_start_is_reported_first():
    result = optimize_knobs(
        CountingTracker(), 2, {"knobs.a": [-0.8, -0.6]}, knobs={"a": 0.4, "b": 0}, budget=1
    )
    assert result.verdict.startswith("No gain is confirmed, so keep the starting lattice.")


@pytest.mark.parametrize(
    ("space", "keys", "message"),
    [
        ({"until": [100, 200]}, {}, "cannot vary 'until'"),
        ({"match.qx": [0.2, 0.3]}, {}, "needs `match"),
        ({"knobs.a": ["low", "high"]}, {}, "must be numbers"),
        ({"knobs.a": [0, 1]}, {"knobs": {"a": [0, 1]}}, "one starting value"),
        ({"knobs.a": [-1, -0.95]}, {"knobs": {"b": 0}}, "No trial can be tracked. The first: the orbit"),
    ],
)
def test_invalid_searches_name_the_cause(space, keys, message):
    with pytest.raises(dacli.InputError, match=message):
        optimize_knobs(CountingTracker(), 4, space, **keys)


def test_a_line_starts_from_its_own_knobs_and_tunes():
    space = {"match.qx": {"from": 2.24, "to": 2.3}, "knobs.koct": {"from": -5, "to": 5}}
    keys = {"until": 50, "amplitudes": "4:40:2", "emittance": 2.5e-6, "match": {"vary": ["kqf"]}}
    keys["budget"] = 1
    result = optimize_knobs(data_path("lattice") / "seed_1.json.gz", 3, space, **keys)
    assert result.metrics["start"] == {"match.qx": pytest.approx(2.28, abs=1e-4), "knobs.koct": 0}
    assert result.machine["qx"].item() == pytest.approx(result.metrics["best"]["match.qx"], abs=1e-5)
