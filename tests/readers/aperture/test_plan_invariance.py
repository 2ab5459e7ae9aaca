"""Copying, rounding, splitting or reordering result files changes no plan."""

import numpy as np
import pandas as pd
import pytest

from dacli.aperture.planning.rounds import plan_next_round
from dacli.aperture.planning.settings import PlanSettings
from dacli.readers.aperture.study import read_study
from tests.readers.aperture.layouts import make_survival

UNTIL = 100_000
SETTINGS = PlanSettings(budget=0.5)


@pytest.fixture(scope="module", params=[[], ["turn_max"], ["seed"]], ids=["all", "no turn_max", "no seed"])
def results(request):
    """The tables of a first pass and of two rounds, on a grid of repeating decimals, and the next round."""
    full = make_survival(seeds=1 if "seed" in request.param else 2)
    full = full.assign(angle=full.angle * 8 / 7, amplitude=full.amplitude * 2 / 3, turn_max=UNTIL)
    tables = [full.assign(turns=np.minimum(full.turns, 1000), turn_max=1000).drop(columns=request.param)]
    while True:
        planned = plan_next_round(read_study(tables), UNTIL, SETTINGS)
        if len(tables) == 3:
            return tables, planned
        tables.append(full[planned.turn_max.ravel() > 0].drop(columns=request.param))


@pytest.mark.parametrize("random_state", range(6))
def test_plan_is_invariant_under_file_operations(results, tmp_path, random_state):
    (tables, expected), rng = results, np.random.default_rng(random_state)
    tables = [tables[0], *(table.round(rng.integers(2, 5)) for table in tables[1:])]
    if random_state % 2:
        tables = [pd.concat(tables[: index + 1]) for index in range(len(tables))]
    for index, table in enumerate(tables):
        shuffled, part_count = table.sample(frac=1, random_state=rng), rng.integers(1, 4)
        for part in range(part_count):
            for suffix in ("", " (copy)")[: rng.integers(1, 3)]:
                shuffled[part::part_count].to_csv(tmp_path / f"round{index}_{part}{suffix}.csv", index=False)
    planned = plan_next_round(read_study(tmp_path), UNTIL, SETTINGS)
    assert not expected.done
    pd.testing.assert_frame_equal(planned.particles, expected.particles)
    assert planned.spent_fraction == pytest.approx(expected.spent_fraction)
