import numpy as np
import pandas as pd
import pytest

from dacli.tasks.aperture.plots import plot_seed_curves

TABLE = "seed,turn,da\n=1+1,100,9.123456789012345\n=1+1,300,7\nNA,100,8\nNA,200,6\n$x$,100,9\n$x$,300,8\n"


@pytest.fixture
def curve_file(tmp_path):
    (tmp_path / "da.csv").write_text(TABLE)
    return "da.csv"


def test_curves_are_sampled_only_where_they_were_tracked(cli, curve_file):
    run = cli("curves", curve_file, "--step", 100, out="run")
    written = pd.read_csv(run.directory / "curves.csv", keep_default_na=False)
    assert written.groupby("seed").da.agg(list).to_dict() == {
        "$x$": [9, 9, 8],
        "'=1+1": pytest.approx([9.123456789012345, 9.123456789012345, 7], rel=1e-15),
        "NA": [8, 6],
    }
    expected = {"seeds": 3, "until": 300, "final_da_mean": 7.5, "worst_seed": "=1+1"}
    assert expected.items() <= run.summary.items()
    assert "turn 200 for seed NA" in " ".join((run.stdout + run.stderr).split())
    assert (run.directory / "plots" / "curves.png").stat().st_size


def test_a_run_directory_and_its_config_give_the_same_curves_again(cli, curve_file):
    first = cli("curves", curve_file, "--step", 50, "--no-plots", out="first")
    from_directory = cli("curves", "first", "--no-plots", out="second")
    from_config = cli("train", "first/config.yaml", "--no-plots", out="third")
    assert (
        len({(run.directory / "curves.csv").read_text() for run in (first, from_directory, from_config)}) == 1
    )


@pytest.mark.parametrize(
    ("flags", "token"),
    [(["--until", 400], "data.until is 400"), (["--step", 500], "data.step"), (["--until", 50], "turn 50")],
)
def test_turns_outside_the_data_are_rejected(cli, curve_file, flags, token):
    assert token in " ".join(cli("curves", curve_file, *flags, out="run", status=2).stderr.split())


def test_compare_rejects_a_config_over_the_size_limit(cli, curve_file):
    run = cli("curves", curve_file, "--no-plots", out="run")
    (run.directory / "config.yaml").write_text("task: curves\n" + "#" * 10**6)
    assert "limit" in cli("compare", "run", status=2).stderr


def test_a_step_that_gives_too_many_points_is_rejected(cli, tmp_path):
    (tmp_path / "long.csv").write_text("seed,turn,da\n1,1,9\n1,1e9,8\n")
    assert "limit" in cli("curves", "long.csv", "--step", 1, out="run", status=2).stderr


def test_a_seed_that_ends_before_the_first_point_leaves_the_mean_in_the_plot():
    values = np.array([[9, 8], [np.nan, np.nan], [7, 6]])
    lines = plot_seed_curves(np.array([100, 200]), values, ["a", "b", "c"]).axes[0].lines
    assert [line.get_label() for line in lines] == ["tracked", "mean of 2 seeds", "worst, seed c"]
    assert lines[1].get_ydata().tolist() == [8, 7]
