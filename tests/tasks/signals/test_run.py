"""`anomalies --reference` and `predict --model`, as users call them."""

import numpy as np
import pandas as pd
import pytest

import dacli


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 3)), columns=["flow [l/s]", "pressure", "voltage"])
    table.insert(0, "time", pd.date_range("2026-03-01", periods=600, freq="s"))
    table.loc[500:549, "pressure"] += 20
    table.loc[[400, 450], ["flow [l/s]", "pressure", "voltage"]] = np.nan
    return table.assign(anomaly=table.index.isin(range(420, 440)).astype(int))


@pytest.fixture(scope="module")
def result(table):
    return dacli.anomalies(table[400:], reference=table[:400])


def test_the_result_names_the_signal_and_its_times_and_ignores_labels(table, result):
    assert list(result.rows) == ["time", "score", "anomalous", "signal"]
    assert result.rows["time"].tolist() == table["time"][400:].tolist()
    assert result.rows.query("anomalous")["signal"].to_dict() == dict.fromkeys(range(100, 150), "pressure")
    assert result.events.iloc[:, :3].to_numpy().tolist() == [[*table["time"][[500, 549]], "pressure"]]
    assert result.verdict == "1 departure, in 50 of 200 rows: pressure at 2026-03-01 00:08:20."
    assert result.notes == [
        "Not learned, as they are labels: anomaly.",
        "The reference has under 1,200 rows, so small, slow changes can be missed.",
    ]


def test_a_saved_model_matches_signals_by_name(cli, table, result, tmp_path):
    table[:400].to_csv(tmp_path / "good.csv", index=False)
    table[400:].to_csv(tmp_path / "today.csv", index=False)
    table.iloc[400:, ::-1].assign(extra=1).to_csv(tmp_path / "reordered.csv", index=False)
    cli("anomalies", "today.csv", "--reference", "good.csv", "--no-plots", out="learned")
    cli("predict", "reordered.csv", "--model", "learned", "--no-plots", out="applied")
    for name in "learned", "applied":
        np.testing.assert_allclose(pd.read_csv(tmp_path / name / "rows.csv")["score"], result.rows["score"])


def test_a_spec_of_anomalies_takes_a_reference(table, result):
    spec = {"task": "anomalies", "data": {"path": table[400:]}, "reference": table[:400]}
    pd.testing.assert_frame_equal(dacli.train(spec).rows, result.rows)


def test_a_missing_signal_does_not_pass_for_healthy(table, result):
    lines = dacli.predict(table.drop(columns="pressure"), model=result).verdict.splitlines()
    assert lines[0].startswith("No departure")
    assert lines[1].endswith("being missing: pressure.")


def test_data_with_another_step_is_called_unreliable(table, result):
    verdict = dacli.predict(table[::5], model=result).verdict
    assert "Unreliable: the data has a step of 5 s, and the reference one of 1 s." in verdict


def test_a_note_names_two_signals_that_follow_only_each_other(table):
    pair = table[["pressure", "voltage"]].assign(
        gauge=table["pressure"].clip(-5, 5) + table["flow [l/s]"] / 10
    )
    notes = dacli.anomalies(pair, reference_rows=400).notes
    assert "These follow only each other, so a departure may be either's: pressure with gauge." in notes


def test_a_signal_with_units_in_its_cells_is_not_dropped_silently(table, result):
    notes = dacli.predict(table.assign(voltage="230 V"), model=result).notes
    assert notes[0].endswith("omitted, as they hold text and no numbers: voltage.")


def test_signals_are_selected_by_name_and_pattern(table):
    result = dacli.anomalies(table, reference_rows=400, signals="*e,anomaly", exclude=["pressure"])
    assert list(result.details.inputs.units) == ["voltage", "anomaly"]
    assert result.events["signal"].tolist() == ["anomaly"]
    assert result.plot().axes[1].get_title() == "anomaly"


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"reference_rows": 199}, "has 199 rows; at least 200"),
        ({}, {"exclude": "presure"}, "Did you mean 'pressure'"),
        ({"flow [l/s]": "flow [l/h]"}, {}, "'flow' is in l/h, but was learned in l/s"),
        ({"voltage": "current"}, {"signals": "voltage"}, "has no learned signal"),
        ({}, {"reference": np.zeros((50, 2))}, "paths or a data frame; got a ndarray"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(table, columns, options, message):
    with pytest.raises(dacli.InputError, match=message):
        dacli.anomalies(table.rename(columns=columns), **{"reference": table[:400], **options})
