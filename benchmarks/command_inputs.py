"""Simulated inputs for `benchmarks.commands`, drawn with a random state that no default was chosen on."""

import json
import subprocess
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.harness import DACLI
from benchmarks.lattices import LATTICES, write_seeds
from benchmarks.signals import simulate_machine
from benchmarks.simulated_orbits import simulate_archive
from dacli.simulate.chaos import lorenz, narma10
from dacli.simulate.images import quadrupole_scan

RANDOM_STATE = 2027
SHORT_TURNS = 1000


@dataclass(frozen=True)
class CommandInputs:
    """Each input is generated on first use. `size` multiplies its rows."""

    directory: Path
    size: int

    def scale_count(self, count: int) -> int:
        return count * self.size

    @property
    def ring_flags(self) -> str:
        return f"--seeds {self.scale_count(60)} --angles 11 --set simulation.amplitudes.step=0.3"

    @property
    def kick_flags(self) -> str:
        return f"--monitors 500 --turns {self.scale_count(660)} --set format=sdds"

    @property
    def profile_flags(self) -> str:
        return f"--frames {self.scale_count(2000)} --set simulation.unpaired={self.scale_count(300)}"

    @property
    def leaks(self) -> int:
        return self.scale_count(2)

    @property
    def tracked_turns(self) -> int:
        return self.scale_count(1000)

    @property
    def error_seeds(self) -> int:
        return self.scale_count(2)

    @property
    def map_angles(self) -> int:
        return self.scale_count(5)

    @cached_property
    def survival(self) -> Path:
        return self._run_simulation("da", self.ring_flags) / "survival.csv"

    @cached_property
    def kick(self) -> Path:
        return self._run_simulation("bpm", self.kick_flags) / "bpm.sdds"

    @cached_property
    def profiles(self) -> Path:
        return self._run_simulation("profiles", self.profile_flags) / "profiles.csv"

    @property
    def images(self) -> Path:
        return self.profiles.with_name("images.npz")

    @cached_property
    def half_done(self) -> Path:
        """Five seeds tracked to the end, and the others for a tenth of the turns."""
        table = pd.read_csv(self.survival)
        return self._write_table("half_done.csv", _truncate_turns(table, table["seed"] > 5))

    @cached_property
    def first_pass(self) -> Path:
        table = pd.read_csv(self.survival)
        return self._write_table(
            "first_pass.csv", _truncate_turns(table, table["seed"] > 0, SHORT_TURNS // 10)
        )

    @cached_property
    def tune_scan(self) -> Path:
        """The seeds serve as working points. Every seventh is tracked to the end."""
        table = pd.read_csv(self.survival)
        point = table.pop("seed") - 1
        table = table.assign(
            qx=(62.3 + 0.001 * (point // 10)).round(3), qy=(60.3 + 0.001 * (point % 10)).round(3)
        )
        return self._write_table("tune_scan.csv", _truncate_turns(table, point % 7 > 0))

    @cached_property
    def sixtrack_tree(self) -> Path:
        """A fort.10.gz for each ray and quarter of the amplitudes, of a tenth of the seeds."""
        table = pd.read_csv(self.survival).query(f"seed <= {self.scale_count(6)}")
        for ((seed, angle), ray), quarter in product(table.groupby(["seed", "angle"]), range(4)):
            pairs = ray.iloc[15 * quarter :][:16]
            rows = np.zeros((len(pairs), 60))
            rows[:, 0], rows[:, 4], rows[:, 21], rows[:, 22] = 10_000, 100, pairs["turns"], pairs["turns"]
            span = f"{pairs['amplitude'].min():g}_{pairs['amplitude'].max():g}"
            job = self.directory / f"track/ring/{seed}/simul/62.31_60.32/{span}/e4/{angle:g}"
            job.mkdir(parents=True)
            np.savetxt(job / "fort.10.gz", rows)
        return self.directory / "track"

    @cached_property
    def lines(self) -> Path:
        with redirect_stdout(None):  # Xsuite prints its matching.
            write_seeds(
                LATTICES["octupoles"], range(RANDOM_STATE, RANDOM_STATE + 2), self.directory / "lines"
            )
        return self.directory / "lines"

    @property
    def line(self) -> Path:
        return self.lines / "seed_1.json"

    @cached_property
    def knob_spec(self) -> Path:
        scan = {"until": 1000, "angles": 3, "amplitudes": "4:40:1", "emittance": 2.5e-6}
        space = {"knobs.koct": {"from": -30, "to": 30}, "knobs.qx": {"from": 2.6, "to": 2.64}}
        search = {"space": space, "trials": self.scale_count(4)}
        spec = {"task": "track", "data": {"path": str(self.line)}, **scan, "search": search}
        return self._write_spec("knobs.yaml", spec)

    @cached_property
    def network_spec(self) -> Path:
        """A search on the first 20 seeds, with `size` times as many trials."""
        table = pd.read_csv(self.survival).query("seed <= 20")
        data = {"path": str(self._write_table("twenty_seeds.csv", table))}
        space = {"model.leak": {"from": 0.1, "to": 1}, "model.ridge": {"from": 0.01, "to": 100, "log": True}}
        search = {"space": space, "trials": self.scale_count(8)}
        spec = {"data": data, "model": {"kind": "modular", "units": 100}, "search": search}
        return self._write_spec("network.yaml", spec)

    @cached_property
    def archiver_export(self) -> Path:
        """The readings of `archive` as an export of Timber, in which each monitor has its own delay."""
        table, rng = (
            pd.read_csv(self.archive, index_col=0, parse_dates=True),
            np.random.default_rng(RANDOM_STATE),
        )
        with (file := self.directory / "timber.csv").open("w") as stream:
            for name, values in table.items():
                delayed = values.shift(freq=pd.Timedelta(milliseconds=rng.integers(200))).dropna()
                stream.write(f"VARIABLE: {name}\n\n")
                stream.write(delayed.to_csv(index_label="Timestamp (UTC_TIME)", header=["Value"]) + "\n")
        return file

    @cached_property
    def _machine_signals(self) -> pd.DataFrame:
        return simulate_machine(self.scale_count(10_000), RANDOM_STATE).round(3).reset_index(names="time")

    @cached_property
    def reference_signals(self) -> Path:
        return self._write_table("reference.csv", self._machine_signals[: self.scale_count(5000)])

    @cached_property
    def signals(self) -> Path:
        return self._write_table("signals.csv", self._machine_signals[self.scale_count(5000) :])

    @cached_property
    def detector_run(self) -> Path:
        return self._run_command("detector", "anomalies", self.signals, "--reference", self.reference_signals)

    @cached_property
    def archive(self) -> Path:
        archive = simulate_archive(RANDOM_STATE, monitors=100, samples=self.scale_count(1000)).archive
        table = pd.DataFrame(archive.readings.T.round(2), archive.times, archive.names)
        return self._write_table("archive.csv", table.reset_index(names="time"))

    @cached_property
    def features(self) -> Path:
        values = np.random.default_rng(RANDOM_STATE).standard_t(5, (self.scale_count(20_000), 8))
        return self._write_table("features.csv", pd.DataFrame(values.round(4)).add_prefix("feature"))

    @cached_property
    def frames(self) -> Path:
        strengths = np.linspace(-1, 1, self.scale_count(50))
        (directory := self.directory / "frames").mkdir()
        for shot, frame in enumerate(
            quadrupole_scan(strengths, (240, 320), np.random.default_rng(RANDOM_STATE))
        ):
            Image.fromarray(frame).save(directory / f"shot{shot}.png", compress_level=1)
        return directory

    @cached_property
    def series(self) -> Path:
        return self._write_table(
            "lorenz.csv", pd.DataFrame(lorenz(self.scale_count(2000), RANDOM_STATE), columns=list("xyz"))
        )

    @cached_property
    def driven_series(self) -> Path:
        table = pd.DataFrame(narma10(self.scale_count(2000), RANDOM_STATE), columns=["u", "y"])
        return self._write_table("narma.csv", table)

    def _run_simulation(self, kind: str, flags: str) -> Path:
        return self._run_command(kind, "simulate", kind, *flags.split())

    def _run_command(self, name: str, *arguments: str | Path) -> Path:
        options = [f"--set=random_state={RANDOM_STATE}", "--no-plots", "--quiet"]
        subprocess.run([*DACLI, *arguments, *options, "--out", self.directory / name], check=True)
        return self.directory / name

    def _write_spec(self, name: str, spec: dict[str, object]) -> Path:
        (self.directory / name).write_text(json.dumps(spec))
        return self.directory / name

    def _write_table(self, name: str, table: pd.DataFrame) -> Path:
        table.to_csv(self.directory / name, index=False)
        return self.directory / name


def _truncate_turns(table: pd.DataFrame, mask: pd.Series, turn: int = SHORT_TURNS) -> pd.DataFrame:
    return table.assign(turns=table["turns"].mask(mask, table["turns"].clip(upper=turn)))
