import gzip
import json
import struct

import numpy as np
import pandas as pd
import pytest

from dacli.errors import InputError
from dacli.readers.archivers import sources
from dacli.readers.archivers.sources import read_signals

TIMES = pd.date_range("2026-03-02 08:00:00.250", periods=20, freq="10s")
NAMES = ["SR:A1:X", "SR:B2:X", "SR:C3:X"]
VALUES = np.random.default_rng(0).normal(size=(3, 20)).round(5)
SEVERITIES = np.zeros((3, 20), int)
SEVERITIES[1, 4:7] = 1, 2, 3
EXPECTED = np.where(SEVERITIES < 3, VALUES, np.nan)
NANOSECONDS = TIMES.as_unit("ns").asi8
STAMPS = [f"{time:%Y-%m-%d %H:%M:%S.%f}"[:-3] for time in TIMES]
PHOEBUS_TITLE = "# Created by CS-Studio Data Browser\n# \n# Source     : Raw Archived Data\n\n"
SDDS_HEADER = "SDDS1\n" + "".join(
    f"&column name={name}, units={unit}, type=double, &end\n"
    for name, unit in [("Step", '""'), ("Time", "s"), *((name, "mm") for name in NAMES)]
)
SDDS_ROWS = np.vstack([np.arange(20), NANOSECONDS / 1e9, EXPECTED]).T


def make_records(row):
    return [
        {"secs": time // 10**9, "val": value, "severity": severity, "status": 0, "nanos": time % 10**9}
        for time, value, severity in zip(
            NANOSECONDS.tolist(), VALUES[row], SEVERITIES[row].tolist(), strict=True
        )
    ]


def encode_json(records_by_name):
    pvs = [{"meta": {"name": name, "EGU": "mm"}, "data": data} for name, data in records_by_name.items()]
    return json.dumps(pvs)


def format_phoebus_cells(row, sample):
    severity = ["NONE", "MINOR", "MAJOR", "INVALID"][SEVERITIES[row, sample]]
    return f"\t{VALUES[row, sample]}\t0.1\t0.2\t{severity}\tNO_ALARM"


def encode_phoebus(rows, label):
    """Return one table, with columns of errors and severities."""
    text = "".join(f"# Channel: {NAMES[row]}\n# Archives:\n# 1) xnds\n# \n" for row in rows) + "\n# Time"
    text += "".join(
        f"\t{label.format(NAMES[row])}\tNegative Error\tPositive Error\tSeverity\tStatus" for row in rows
    )
    lines = (
        STAMPS[sample] + "".join(format_phoebus_cells(row, sample) for row in rows) for sample in range(20)
    )
    return "\n".join([text, *lines, ""])


def encode_timber(label, stamps):
    blocks = (
        f"VARIABLE: {name}\n\nTimestamp ({label}),Value\n"
        + "".join(f"{stamp},{value}\n" for stamp, value in zip(stamps, values, strict=True))
        for name, values in zip(NAMES, EXPECTED, strict=True)
    )
    return "\n\n".join(blocks)


LONG = pd.concat(pd.DataFrame(make_records(row)).assign(pv=name) for row, name in enumerate(NAMES))
NXCALS = pd.DataFrame(
    {
        "nxcals_value": EXPECTED.ravel(),
        "nxcals_entity_id": 7,
        "nxcals_timestamp": np.tile(NANOSECONDS, 3),
        "nxcals_variable_name": np.repeat(NAMES, 20),
    }
).sample(frac=1, random_state=0)
EXPORTS = {
    "EPICS CSV": {
        f"{name.replace(':', '%3A')}.csv": pd.DataFrame(make_records(row)).to_csv(index=False, header=False)
        + "\n"
        for row, name in enumerate(NAMES)
    },
    "a table per PV": {
        f"{name}.csv": pd.DataFrame(make_records(row)).to_csv(index=False) for row, name in enumerate(NAMES)
    },
    "EPICS JSON": {"a.json": encode_json({name: make_records(row) for row, name in enumerate(NAMES)})},
    "EPICS JSON in overlapping periods": {
        f"{row}_{index}.json": encode_json({name: make_records(row)[period]})
        for row, name in enumerate(NAMES)
        for index, period in enumerate([slice(9, None), slice(10)])
    },
    "Phoebus table": {"a.txt": PHOEBUS_TITLE + encode_phoebus(range(3), "{} Value")},
    "Phoebus blocks": {
        "a.txt": PHOEBUS_TITLE + "\n".join(encode_phoebus([row], "Value") for row in range(3))
    },
    "Timber": {"a.csv": encode_timber("UTC_TIME", STAMPS)},
    "Timber in Unix time": {"a.csv": encode_timber("UNIX Format", NANOSECONDS // 10**6)},
    "NXCALS": {"a.csv": NXCALS.to_csv(index=False)},
    "long table": {"a.csv": LONG.to_csv(index=False)},
    "ASCII SDDS in two pages": {
        "a.sdds": f"{SDDS_HEADER}&data mode=ascii, &end\n"
        + "".join(
            f"10\n{pd.DataFrame(page).to_string(header=False, index=False, float_format=str)}\n"
            for page in np.split(SDDS_ROWS, 2)
        )
    },
    "SDDS of a running logger": {
        "a.sdds": f"{SDDS_HEADER}!# fixed-rowcount\n&data mode=binary, &end\n".encode()
        + struct.pack("<i", 500)
        + SDDS_ROWS.astype("<f8").tobytes()
    },
}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


@pytest.mark.parametrize("layout", EXPORTS)
def test_formats_give_equal_signals(tmp_path, layout):
    signals = read_signals(write_files(tmp_path, EXPORTS[layout] | {"settings.json": "{}"}))
    assert sorted(signals.names) == NAMES
    assert list(signals.times.tz_localize(None)) == list(TIMES)
    np.testing.assert_array_equal(signals.values[np.argsort(signals.names)], EXPECTED)
    assert not signals.is_held.any()
    assert set(signals.units) == {"mm" if "JSON" in layout or "SDDS" in layout else ""}


@pytest.mark.parametrize("layout", ["EPICS JSON", "Phoebus blocks", "Timber"])
def test_exports_accept_windows_text_and_gzip(tmp_path, layout):
    (text,) = EXPORTS[layout].values()
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    np.testing.assert_array_equal(read_signals(tmp_path).values, EXPECTED)


@pytest.mark.parametrize(("lost_sample", "first_missing"), [(7, 7), (None, 5)])
def test_nothing_is_held_across_a_disconnect(tmp_path, lost_sample, first_missing):
    records = make_records(0)
    records[12]["fields"] = {"cnxlostepsecs": str(records[lost_sample]["secs"] if lost_sample else 0)}
    text = encode_json({"a": records[:5] + records[12:], "b": make_records(2)})
    signals = read_signals(write_files(tmp_path, {"a.json": text}))
    assert np.flatnonzero(np.isnan(signals.values[0])).tolist() == list(range(first_missing, 12))
    assert np.flatnonzero(signals.is_held[0]).tolist() == list(range(5, first_missing))


def test_phoebus_staircase_has_one_sample_per_period(tmp_path):
    columns = {
        f"{name} Value": pd.Series(values, TIMES + pd.Timedelta(milliseconds=30 * row))
        for row, (name, values) in enumerate(zip(NAMES, EXPECTED, strict=True))
    }
    staircase = pd.DataFrame({label: column.fillna(9) for label, column in columns.items()}).ffill()
    text = staircase.replace(9, np.nan).to_csv(sep="\t", index_label="# Time", na_rep="#N/A")
    signals = read_signals(write_files(tmp_path, {"a.txt": text}))
    np.testing.assert_array_equal(signals.values, EXPECTED)
    assert not signals.is_held.any()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"a.json": EXPORTS["EPICS JSON"]["a.json"][:-40]}, "truncated"),
        ({"a.json": encode_json({"a": [{"secs": 1772438400, "val": [1.0, 2.0]}]})}, "scalar"),
        ({"a.json": encode_json({"a": []})}, "no readings"),
        ({"a.json": encode_json({"a": [{"secs": 1772438400, "val": 1}, {"val": 2}]})}, "damaged"),
        ({"a.txt": EXPORTS["Phoebus table"]["a.txt"][:-30]}, "malformed row"),
        ({"a.csv": EXPORTS["Timber"]["a.csv"].replace("Value", "Array Values")}, "scalar"),
        ({"a.txt": EXPORTS["Phoebus blocks"]["a.txt"].replace("Value", "V", 1)}, "lacks the header"),
        ({"a.csv": "Title,,,,\n" + "1772438400,0.5,0,0,0\n" * 3}, "without a time"),
        ({"a.csv": "time,a\n0,1\n1,2\n", "b.csv": "time,a\n0,3\n1,4\n"}, "different histories"),
        ({"a.txt": EXPORTS["Phoebus table"]["a.txt"], "b.csv": "time,a\n0,3\n1,4\n"}, "kind of time"),
    ],
)
def test_unusable_exports_raise_with_the_cause(tmp_path, contents, cause):
    with pytest.raises(InputError, match=cause):
        read_signals(write_files(tmp_path, contents))


def test_size_limit_counts_uncompressed_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_EXPORT_BYTES", 10_000)
    with pytest.raises(InputError, match="exceeds the limit"):
        read_signals(write_files(tmp_path, {"a.csv.gz": gzip.compress(b"1772438400,1,0,0,0\n" * 1000)}))


def test_size_limit_counts_all_members_of_all_gzip_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_EXPORT_BYTES", 10_000)
    content = gzip.compress(b"1772438400,1,0,0,0\n" * 100) * 3
    assert read_signals(write_files(tmp_path, {"a.csv.gz": content})).names == ["a"]
    with pytest.raises(InputError, match="exceeds the limit"):
        read_signals(write_files(tmp_path, {"b.csv.gz": content}))


@pytest.mark.parametrize("value", [None, "Disconnected"])
def test_json_may_mix_types_and_omit_optional_fields(tmp_path, value):
    records = make_records(0)
    records[3] = {"secs": records[3]["secs"], "val": value}
    signals = read_signals(write_files(tmp_path, {"a.json": encode_json({"a": records, "empty": []})}))
    np.testing.assert_array_equal(signals.values[0], np.where(np.arange(20) == 3, np.nan, VALUES[0]))
