import numpy as np
import pandas as pd
import pytest

SPEC = """
data: {path: da.csv}
split: {train: 8, observe: 100}
model: {kind: modular, units: 20}
search:
  grid:
    model.spectral_radius: [0.1, 0.3, 0.5]
    model.ridge: {from: 0.1, to: 100, points: 4, log: true}
"""


@pytest.fixture
def study(tmp_path):
    """Write spec.yaml and its data, twelve seeds of which the first eight train."""
    drops = np.random.default_rng(0).uniform(0, 0.1, (40, 12))
    wide = pd.DataFrame(12 - drops.cumsum(axis=0), index=np.arange(10, 401, 10), columns=range(1, 13))
    table = wide.rename_axis(index="turn", columns="seed").unstack().rename("da").reset_index()
    table.to_csv(tmp_path / "da.csv", index=False)
    (tmp_path / "spec.yaml").write_text(SPEC)
    return table


@pytest.fixture
def run_search(cli, study):
    def run_command(*assignments, out="run", flags=("--no-plots", "--jobs", 1), status=0):
        overrides = [f"--set={assignment}" for assignment in assignments]
        return cli("gridsearch", "spec.yaml", *overrides, *flags, out=out, status=status)

    return run_command
