"""Scans over delta, millimetres and ranges of angles, against plain Xsuite scripts and known borders."""

import numpy as np
import pandas as pd
import xtrack as xt

import dacli
from benchmarks.plain_xsuite import track_offsets
from dacli.examples import data_path
from dacli.tracking import machines
from dacli.tracking.trackers import UntrackableError

FILE = data_path("lattice") / "seed_1.json.gz"
SCAN = {"until": 100, "angles": "0:180:45", "amplitudes": (1, 15, 1), "unit": "mm", "jobs": 1}


def track_circle(particles):
    """The border is a circle of 10 mm at delta = 0. It vanishes at +2% and at -4%."""
    delta = particles["delta"]
    radius = 10 - np.maximum(500 * delta, -250 * delta) + particles.get("shift", 0)
    return np.where(particles["amplitude"] <= radius + 1e-9, particles["turn_max"], 0)


def test_a_matched_delta_scan_in_mm_equals_a_plain_script_and_reads_back(cli, monkeypatch):
    matches, match_optics = [], machines.match_optics
    monkeypatch.setattr(machines, "match_optics", lambda *args: matches.append(1) or match_optics(*args))
    run = cli(
        *("track", FILE, "--until", 100, "--unit", "mm", "--angles", "0:180:90", "--amplitudes", "2:40:2"),
        *("--delta", "-0.5,-0.0005,0,0.0005", "--engine", "xsuite", "--jobs", 1, "--save-lines"),
        *("--set", "dimensions=4", "--set", "match={qx: 2.27, vary: [kqf]}"),
        out="run",
    )
    assert len(matches) == 1
    line, survival = xt.load("run/lines/seed_1.json.gz"), pd.read_parquet("run/survival.parquet")
    line["vrf"] = 0
    for delta, particles in survival.groupby("delta"):
        assert particles["turns"].tolist() == track_offsets(line, particles, delta, 100).tolist()
    assert survival["turns"].nunique() > 10
    assert run.summary["momentum_acceptance"] == {"negative": -0.0005, "positive": 0.0005}
    assert run.summary["momentum_acceptance_status"] == {"negative": "settled", "positive": "bound"}
    assert not [word for word in ("σ", "best", "seed 1") if word in run.stdout]

    scan, curves = pd.read_csv("run/scan.csv"), dacli.curves("run/survival.parquet")
    assert (scan["status"] == "ok").tolist() == [False, True, True, True]
    assert curves.metrics["unit"] == "mm"
    columns = ["delta", "mean", "minimum", "area"]
    np.testing.assert_allclose(curves.scan[columns], scan.loc[1:, columns])


def test_with_rf_each_delta_starts_as_in_a_plain_script_with_a_geometric_emittance():
    scan = SCAN | {"unit": "sigma", "angles": (-90, 180, 135), "amplitudes": (6, 24, 1), "engine": "xsuite"}
    result = dacli.track(FILE, **scan, geometric_emittance=(2e-8, 3e-8), delta="-3e-4:3e-4:6e-4")
    assert any("RF bucket" in note for note in result.notes)
    survival = result.survival
    line, start = xt.load(FILE), survival["amplitude"] * np.exp(1j * np.radians(survival["angle"]))
    particles = line.build_particles(
        x_norm=np.real(start),
        y_norm=np.imag(start),
        delta=survival["delta"].to_numpy(),
        gemitt_x=2e-8,
        gemitt_y=3e-8,
    )
    line.track(particles, num_turns=100)
    particles.sort(interleave_lost_particles=True)
    assert survival["turns"].tolist() == particles.at_turn.tolist()
    assert survival["turns"].nunique() > 10


def test_the_acceptance_and_the_area_are_those_of_a_known_border():
    result = dacli.track(track_circle, **SCAN, delta="-0.03:0.03:0.01")
    assert result.metrics["momentum_acceptance"] == {"negative": -0.03, "positive": 0.01}
    assert "-3% or beyond (a bound), and +1% (lost at +2%)" in result.verdict
    radii = np.array([2, 5, 7, 10, 5, 0, 0])
    np.testing.assert_allclose(result.scan["area"], 4 * radii**2 * np.sin(np.pi / 4) / 2)
    assert result.metrics["area"]["value"] == result.seeds["area"][3] == result.scan["area"][3]
    assert (result.metrics["area"]["unit"], result.metrics["area"]["angles"]) == ("mm²", [0, 180])
    assert result.plot("momentum").axes[0].get_ylabel() == "DA [mm]"

    table = dacli.curves(result.scan[["delta", "mean"]].rename(columns={"mean": "da"}).assign(turn=100))
    assert table.metrics["momentum_acceptance"] == result.metrics["momentum_acceptance"]
    assert "best_points" not in table.metrics | result.metrics


def test_other_keys_are_ranked_on_their_lowest_da_and_a_delta_without_an_orbit_ends_the_acceptance():
    def track_with_failure(particles):
        if particles.loc[0, ["shift", "delta", "seed"]].tolist() == [4, 0.01, 2]:
            raise UntrackableError("it has no orbit.")
        return track_circle(particles)

    deltas, knobs = [0.012, 0, 0.01], {"shift": [0, 4, 2]}
    result = dacli.track(track_with_failure, **SCAN, seeds=2, delta=deltas, knobs=knobs)
    keys = "shift", "minimum", "acceptance_positive", "acceptance_positive_status"
    ranking = [tuple(map(point.get, keys)) for point in result.metrics["best_points"]]
    assert ranking == [(2, 6, 0.012, "bound"), (0, 4, 0.012, "bound"), (4, 0, 0, "settled")]
    assert len(result.scan) == 9


def test_a_planned_scan_settles_its_acceptance_and_its_command_narrows_the_intervals(tmp_path, monkeypatch):
    def track_with_late_losses(particles):
        noise = np.sin(1e3 * particles["amplitude"] + 7 * particles["angle"])
        return np.floor(1e4 * np.exp(8 - 1e3 * abs(particles["delta"]) - particles["amplitude"] + noise))

    monkeypatch.setattr("dacli.tracking.loop._CHEAP_WORK", 0)
    scan = SCAN | {"until": 10_000, "amplitudes": (1, 15, 0.1), "delta": [0, 0.002, 0.02]}
    planned = dacli.track(track_with_late_losses, **scan, out=tmp_path / "run")
    assert planned.metrics["momentum_acceptance_status"]["positive"] == "settled"
    budget = float(planned.notes[-1].rpartition("budget=")[2].strip(")`"))
    resumed = dacli.track(track_with_late_losses, resume=tmp_path / "run", budget=budget, jobs=1)
    assert resumed.metrics["particle_turns"] > planned.metrics["particle_turns"]
    area, full = planned.metrics["area"], dacli.track(track_with_late_losses, **scan, budget=1)
    assert area["lower"] <= full.metrics["area"]["value"] <= area["upper"]


def test_a_first_pass_takes_a_range_of_angles():
    plan = dacli.plan(until=1000, angles="-90:90:45", amplitudes=(1, 2, 1))
    assert plan.plan["angle"].unique().tolist() == [-90, -45, 0, 45, 90]
