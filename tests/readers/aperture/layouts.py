"""Synthetic studies, and a writer for each supported format that follows the format's own definition."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd

from dacli.aperture.curves import compute_angle_weights, sample_curves

SIXDESK = [
    *("seed", "tunex", "tuney", "turn_max", "dawtrap", "dastrap", "dawsimp", "dassimp"),
    *("dawtraperr", "dastraperr", "dastraperrep", "dastraperrepang", "dastraperrepamp"),
    *("dawsimperr", "dassimperr", "nturn", "tlossmin"),
]
STEP = 100


def make_curves(random_state=0, seeds=3, points=6):
    """Return a tidy frame whose DA falls in steps of 0.25 σ, so that a survival scan can represent it too."""
    drops = np.random.default_rng(random_state).integers(0, 3, (seeds, points))
    seed, turn = np.meshgrid(np.arange(1, seeds + 1), STEP * np.arange(1, points + 1), indexing="ij")
    da = 0.75 + points / 2 - 0.25 * drops.cumsum(axis=1)
    return pd.DataFrame({"seed": seed.ravel(), "turn": turn.ravel(), "da": da.ravel() + 0.125})


def make_sixdesk_rows(tidy, tunes=(62.31, 60.32)):
    rows = pd.DataFrame(0.03, tidy.index, SIXDESK).assign(seed=tidy.seed, tunex=tunes[0], tuney=tunes[1])
    end = tidy.groupby("seed").turn.transform("max")
    rows = rows.assign(turn_max=end, dastrap=tidy.da, dawtrap=tidy.da + 1, dawsimp=0.0, dassimp=0.0)
    rows = rows.assign(nturn=tidy.turn - STEP, tlossmin=tidy.turn)
    return rows[(tidy.groupby("seed").da.diff() != 0) | (tidy.turn == end)]


def make_particles(tidy):
    """Return a scan of three identical rays whose DA is `tidy`."""
    amplitudes = np.arange(0.125, tidy.da.max() + 0.6, 0.25)
    rows = [
        (seed, angle, amplitude, curve.turn[curve.da >= amplitude].to_numpy().max(initial=5))
        for seed, curve in tidy.groupby("seed")
        for angle in (22.5, 45.0, 67.5)
        for amplitude in amplitudes
    ]
    return pd.DataFrame(rows, columns=["seed", "angle", "amplitude", "turns"])


def make_survival(seeds=2, until=100_000, random_state=0):
    """Return 5 angles × 90 amplitudes per seed, with survival a noisy power law of the amplitude."""
    grids = np.meshgrid(
        np.arange(1, seeds + 1), 15.0 * np.arange(1, 6), np.arange(60, 150) / 10, indexing="ij"
    )
    table = pd.DataFrame(dict(zip(("seed", "angle", "amplitude"), map(np.ravel, grids), strict=True)))
    scatter = np.exp(np.random.default_rng(random_state).normal(size=len(table)) / 2)
    return table.assign(turns=np.minimum(1e5 * (10 / table.amplitude) ** 16 * scatter, until).astype(int))


def compute_borders(table, turn):
    """Return the border r(turn) of each ray, computed from its definition."""
    table = table.sort_values("amplitude")
    rays = [table.seed, table.angle]
    is_inside = (table.turns >= turn).groupby(rays).cummin()
    return table.amplitude.where(is_inside, 0).groupby(rays).max().to_numpy()


def compute_lower_bounds(study, turns):
    """Return the lower bound of the mean DA, of shape (configurations, turns). NaN past the last turn."""
    if study.curves:
        return sample_curves(study.curves, np.asarray(turns))
    return np.array(
        [
            [compute_angle_weights(s.angle) @ s.bounds(n)[0] if n <= s.max_turn else np.nan for n in turns]
            for s in study.scans
        ]
    )


def assert_same_particles(study, other):
    pd.testing.assert_frame_equal(study.particles(), other.particles(), atol=1e-4)


def make_parents(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_headerless(rows, path):
    rows.to_csv(make_parents(path), sep=" ", header=False, index=False)


def write_tidy_csv(tidy, directory):
    tidy.sample(frac=1, random_state=0).to_csv(directory / "da.csv", index=False)


def write_tidy_workbook(tidy, directory):
    tidy.rename(columns={"seed": "Seed", "turn": "Turns", "da": "DA [σ]"}).to_excel(directory / "da.xlsx")


def write_file_per_seed(tidy, directory):
    for seed, rows in tidy.groupby("seed"):
        rows[["turn", "da"]].to_csv(directory / f"da_{seed:02}_b1.csv", index=False)


def write_wide_table(tidy, directory):
    table = tidy.pivot(index="turn", columns="seed", values="da")
    table.assign(Mean=table.mean(axis=1), remark="checked").to_csv(
        directory / "wide.csv", sep=";", decimal=","
    )


def write_sixdesk_text(tidy, directory):
    for seed, rows in make_sixdesk_rows(tidy).groupby("seed"):
        write_headerless(rows, directory / f"DA.6.seed{seed}.out")


def write_sixdesk_export(tidy, directory):
    make_sixdesk_rows(tidy).assign(nturnavg=0.5, mtime=1.4e9).to_csv(directory / "export.csv", index=False)


def write_sixdesk_database(tidy, directory):
    with closing(sqlite3.connect(directory / "study #1.db")) as database:
        make_sixdesk_rows(tidy).iloc[::-1, ::-1].to_sql("da_vst", database, index=False)


def write_old_sixdesk_text(tidy, directory):
    old = ["dawtrap", "dastrap", "dastraperrep", "dastraperrepang", "dastraperrepamp", "nturn", "tlossmin"]
    for seed, rows in make_sixdesk_rows(tidy).groupby("seed"):
        write_headerless(rows[old], directory / f"{seed}/62.31_60.32/DA.out")


def write_survival_table(tidy, directory):
    make_particles(tidy).to_csv(directory / "survival.csv.gz", index=False)


def write_sixdesk_survival(tidy, directory):
    for seed, rows in make_particles(tidy).groupby("seed"):
        rows.loc[rows.turns < STEP, ["amplitude", "turns"]] = 0
        write_headerless(rows.drop(columns="seed"), directory / f"{seed}/62.31_60.32/DAsurv.out")


def write_xdyna(tidy, directory):
    names = {"angle": "ang_xy", "amplitude": "r_xy", "turns": "nturns"}
    make_particles(tidy).rename(columns=names).to_parquet(directory / "ring.surv.parquet", index=True)


def write_xsuite(tidy, directory, qx=62.31):
    names = {"angle": "angle in xy-plane [deg]", "amplitude": "normalized amplitude in xy-plane"}
    for seed, rows in make_particles(tidy).groupby("seed"):
        end = int(rows.turns.max())
        table = rows.assign(at_turn=rows.turns, state=np.where(rows.turns == end, 1, -1))
        table = table.drop(columns=["seed", "turns"]).rename(columns=names)
        for job, part in enumerate((table[:7], table[7:])):
            part.attrs["configuration"] = {
                "config_mad": {"enable_imperfections": True, "pars_for_imperfections": {"par_myseed": seed}},
                "config_collider": {"qx": {"lhcb1": qx}, "qy": {"lhcb1": 60.32}},
                "config_simulation": {"n_turns": end, "distribution_file": f"{job:02}.parquet"},
            }
            part.to_parquet(make_parents(directory / f"ID_{qx}_{seed + 7}_{job}/output_particles.parquet"))


WRITERS = [
    *(write_tidy_csv, write_tidy_workbook, write_file_per_seed, write_wide_table),
    *(write_sixdesk_text, write_sixdesk_export, write_sixdesk_database, write_old_sixdesk_text),
    *(write_survival_table, write_sixdesk_survival, write_xdyna, write_xsuite),
]
