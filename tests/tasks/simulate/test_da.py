import numpy as np
import pandas as pd
import pytest

from dacli import examples

SMALL_SIMULATION = ("simulate", "da", "--seeds", 3, "--turns", 1000, "--angles", 5)


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_other_commands_read_the_simulated_study(cli, file_format):
    simulation = cli(*SMALL_SIMULATION, "--set", f"format={file_format}", "--no-plots", out="ring")
    curves = cli(
        "curves", simulation.directory / f"survival.{file_format}", "--step", 100, "--no-plots", out="curves"
    )
    da = pd.read_csv(curves.directory / "curves.csv").pivot(index="turn", columns="seed", values="da")
    assert da.shape == (10, 3)
    assert da.loc[1000].mean() == pytest.approx(simulation.summary["final_mean_da"])
    assert (da.loc[100] - da.loc[1000] > 0.5).all()


def test_a_scan_that_misses_the_border_gets_a_note(cli):
    inside = cli(*SMALL_SIMULATION, "--set", "simulation.amplitudes.last=9", out="inside")
    outside = cli(*SMALL_SIMULATION, "--set", "simulation.amplitudes.first=16", "--no-plots", out="outside")
    assert "Raise --set simulation.amplitudes.last" in inside.summary["notes"][0]
    assert "Lower --set simulation.amplitudes.first" in outside.summary["notes"][0]
    assert (inside.directory / "plots" / "curves.png").exists()


@pytest.mark.parametrize(("name", "random_state"), [("ring-10k", 0), ("ring-100k", 1)])
def test_the_shipped_examples_match_the_default_simulation(cli, name, random_state):
    # Only the first turns: chaos amplifies a machine's own rounding of sines.
    flags = ("--seeds", 1, "--turns", 10, "--set", f"random_state={random_state}", "--no-plots")
    tracked = pd.read_csv(cli("simulate", "da", *flags, out="ring").directory / "survival.csv")
    shipped = pd.read_parquet(examples.data_path(name))
    assert "Simulated" in shipped.attrs["origin"]
    np.testing.assert_allclose(shipped.assign(turns=shipped["turns"].clip(upper=10))[: len(tracked)], tracked)
