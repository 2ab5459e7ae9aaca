import numpy as np
import pandas as pd
import pytest

import dacli

TURNS = np.geomspace(100, 10**6, 60).round().astype(int)


def compute_model_2(turns, rho, kappa=0.4):
    return rho * (kappa / (2 * np.e * np.log(turns))) ** kappa


def test_every_law_is_fitted_to_the_mean_and_the_chosen_law_to_each_seed():
    laws = {rho: compute_model_2(TURNS, rho) for rho in (50, 60, 100)}
    curves = pd.concat(pd.DataFrame({"seed": rho, "turn": TURNS, "da": da}) for rho, da in laws.items())
    report = dacli.predict(curves, model="scaling-law", until=10**9, step=10**7).report
    table = report.files["laws.csv"]
    assert table.query("seed == 'mean'")["form"].tolist() == ["plain", "turn-scale", "asymptote", "lambert"]
    plain = table.query("form == 'plain'")
    assert plain["rho"].tolist() == pytest.approx([70, 50, 60, 100])
    assert plain["final_da"].to_numpy() == pytest.approx(compute_model_2(10**9, plain["rho"].to_numpy()))
    assert "ρ = 70 ±" in report.verdict
    assert [len(plot.draw().axes) for plot in report.plots if "law" in plot.name] == [2, 2]
