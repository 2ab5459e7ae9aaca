import numpy as np
import pandas as pd
import pytest

import dacli

GRID = ["--seeds", 4, "--angles", 3, "--amplitudes", "2:14:0.1"]


def track_plan(plan):
    """Add lifetimes that fall by a decade per σ. At 10,000 turns, the border of seed s is 9 + s / 10."""
    lifetime = 10 ** (13.05 + plan["seed"].astype(int) / 10 - plan["amplitude"])
    return plan.assign(turns=np.minimum(lifetime, plan["turn_max"]).astype(int))


def test_manual_rounds_end_with_an_empty_plan_and_the_correct_da(cli, tmp_path):
    (tmp_path / "results").mkdir()
    plan = pd.read_csv(cli("plan", "--until", "1e4", *GRID, out="first").directory / "plan.csv")
    assert list(plan) == ["seed", "angle", "amplitude", "turn_max"]
    assert (len(plan), set(plan["turn_max"]), set(plan["angle"])) == (4 * 3 * 121, {100}, {22.5, 45, 67.5})
    for number in range(7):
        track_plan(plan).to_csv(tmp_path / f"results/{number}.csv", index=False)
        run = cli("plan", "results", "--until", "1e4", "--no-plots", out=f"round-{number}")
        plan = pd.read_csv(run.directory / "plan.csv")
        assert run.summary["done"] == plan.empty
        if plan.empty:
            break
    assert (run.directory / "plan.csv").read_text() == "seed,angle,amplitude,turn_max\n"
    assert run.summary["spent"] < 0.6
    assert run.summary["minimum_seen"] == 9.1
    for directory in (run.directory, cli("predict", "results", "--no-plots", out="predicted").directory):
        assert pd.read_csv(directory / "seeds.csv")["final_da"].tolist() == pytest.approx(
            [9.1, 9.2, 9.3, 9.4], abs=0.05
        )


def test_a_scan_is_planned_in_complete_jobs():
    options = {"until": 10_000, "job_width": 1, "budget": 0.3}
    first = dacli.plan(angles=3, amplitudes=(2, 13.9, 0.1), scan={"qx": [0.31, 0.32]}, **options)
    assert list(first.jobs) == ["qx", "seed", "angle", "first", "last", "turn_max"]
    assert len(first.jobs) == 2 * 3 * 12
    second = dacli.plan(track_plan(first.plan), **options)
    assert not second.done
    assert (
        "larger --budget"
        in dacli.plan(track_plan(first.plan), until=10_000, job_width=1, budget=0.1).notes[0]
    )
    assert list(second.plan) == list(first.plan)
    assert len(second.plan) == 10 * len(second.jobs)
    assert second.plot("tracked").axes[0].get_xlabel() == "amplitude [σ]"


def test_jobs_stay_complete_with_rounded_amplitudes_and_in_a_full_scan():
    first = track_plan(dacli.plan(until=10_000, angles=2, amplitudes="2:13.9:0.1").plan)
    first["amplitude"] -= 3e-5 * (first["amplitude"] > 2)
    for budget in (0.5, 1):
        result = dacli.plan(first, until=10_000, job_width=2, budget=budget)
        assert set(result.jobs["first"].round(3)) <= {2, 4, 6, 8, 10}
        assert set((result.jobs["last"] - result.jobs["first"]).round(3)) == {1.9}


def test_a_long_first_pass_leaves_the_rest_of_the_budget_to_the_rounds():
    first = dacli.plan(until=10_000, seeds=3, angles=3, amplitudes="2:14:0.1").plan
    first = track_plan(first.assign(turn_max=2000))
    result = dacli.plan(first, until=10_000, budget=0.4)
    assert (result.done, result.metrics["round"]) == (False, 1)
    assert result.metrics["spent"] == pytest.approx(
        first["turns"].sum() / track_plan(first.assign(turn_max=10_000))["turns"].sum(), rel=0.1
    )
    assert "already past the budget" in dacli.plan(first, until=10_000, budget=0.1).verdict


def test_a_proof_reports_an_exhausted_budget():
    first = track_plan(dacli.plan(until=10_000, angles=2, amplitudes="2:14:0.1").plan)
    result = dacli.plan(first, until=10_000, goal="proof", above=9, budget=0.01)
    assert result.verdict.startswith("The budget has ended before the proof")


def test_a_scan_that_may_end_inside_the_border_is_reported_before_the_long_runs():
    first = track_plan(dacli.plan(until=10_000, angles=3, amplitudes="2:8:0.05").plan)
    result = dacli.plan(first, until=10_000, goal="proof", above=9)
    assert "3 of 3 rays have lost no particle yet" in result.notes[0]
    assert "never prove it" in result.notes[1]
    assert result.verdict.endswith("the DA cannot be estimated yet.")


@pytest.mark.parametrize(("above", "expected"), [(9.1, "is proved"), (9.15, "fails")])
def test_a_proof_ends_proved_or_failed(above, expected):
    full = track_plan(dacli.plan(until=10_000, seeds=2, angles=2, amplitudes="6:12:0.1", budget=1).plan)
    assert expected in dacli.plan(full, until=10_000, goal="proof", above=above, replay=True).verdict


def test_a_replay_compares_the_plan_with_the_full_scan_and_a_forecast():
    full = track_plan(dacli.plan(until=10_000, seeds=8, angles=3, amplitudes="2:14:0.1", budget=1).plan)
    rows = dacli.plan(full, until=10_000, budget=0.1, replay=True).replay.set_index("method")
    assert rows.loc["full scan"].tolist() == pytest.approx([1, 9.45, 9.1, 0, 1])
    assert rows.loc["plan", "cost"] <= 0.1 < rows.loc["forecast", "cost"]
    assert rows.loc["plan", "error"] < 0.02


@pytest.mark.parametrize(
    ("arguments", "token"),
    [
        (["--until", 1000], "`angles` and `amplitudes`"),
        (["short.csv"], "`until`"),
        (["short.csv", "--until", 1000, "--angles", 3], "`angles`"),
        (["short.csv", "--until", 1000, "--goal", "proof"], "`above`"),
        (["short.csv", "--until", 1000, "--budget", 10], "budget"),
        (["short.csv", "--until", 10_000, "--replay"], "turn 10,000"),
        (["curves.csv", "--until", 1000], "particles"),
        (["--until", 1000, "--seeds", 10**6, "--angles", 99, "--amplitudes", "1:20:0.1"], "limit"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(cli, tmp_path, arguments, token):
    track_plan(dacli.plan(until=10_000, angles=2, amplitudes="6:14:0.5").plan).to_csv(
        tmp_path / "short.csv", index=False
    )
    pd.DataFrame({"seed": 1, "turn": [10, 100], "da": [9.0, 8.0]}).to_csv(
        tmp_path / "curves.csv", index=False
    )
    assert token in " ".join(cli("plan", *arguments, status=2).stderr.split())
