import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli import examples
from dacli.config.fields import dump_values
from dacli.config.raw import RawConfig
from dacli.config.yaml_io import format_commented_yaml, format_yaml, parse_yaml
from dacli.errors import InputError

SPEC = "data:\n  path: curves.csv\n  until: 1e5\nmodel:\n  kind: modular\n  ridge: 1e-3\n"


@pytest.fixture
def load_config(tmp_path):
    def load_text(text, *assignments, encoding="utf-8"):
        (tmp_path / "spec.yaml").write_bytes(text.encode(encoding))
        return RawConfig.from_spec(tmp_path / "spec.yaml").apply_overrides(assignments).validate()

    return load_text


@pytest.mark.parametrize(
    "name", ["run #3", "*.csv", "2024", "a: b", "[old] run", "1e5", "it's", "@x", "{a}.csv"]
)
def test_an_assigned_path_or_name_is_verbatim(load_config, name):
    data = load_config(SPEC, f"data.path={name}", f"data.column={name}").data
    assert (data.path.name, data.column) == (name, name)


def test_an_assigned_path_may_be_a_list_or_quoted(load_config):
    assert [path.name for path in load_config(SPEC, "data.path=[a, b]").data.paths] == ["a", "b"]
    assert load_config(SPEC, "data.path='a #1'").data.path.name == "a #1"


def test_scientific_notation_gives_numbers(load_config):
    config = load_config(SPEC)
    assert (config.data.until, config.model.ridge) == (100_000, 0.001)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("010", 10),
        ("10:50", "10:50"),
        ("no", "no"),
        ("1_000", 1000),
        ("2024-03-08", "2024-03-08"),
        ("5.", 5.0),
    ],
)
def test_scalars_do_not_follow_yaml_1_1(text, value):
    assert parse_yaml(text, "x")[0] == value


@given(st.lists(st.text("01e.:-# no~σ\n") | st.integers() | st.floats(-1e9, 1e9) | st.booleans() | st.none()))
def test_formatted_yaml_parses_back(value):
    value = [value, "1e5", "010"]
    assert parse_yaml(format_yaml(value), "x")[0] == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_files_give_the_same_spec(load_config, encoding):
    text = SPEC + "# Hénon, 3 µm\n"
    assert load_config(text.replace("\n", "\r\n"), encoding=encoding) == load_config(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPEC + "  unitz: 3\n", r"spec.yaml, line 7: unknown key 'model.unitz'. Did you mean 'units'\?"),
        (SPEC + "  ridge: 2\n", r"line 7: the key 'ridge' is repeated; it is also on line 6"),
        (SPEC + "\tunits: 3\n", r"line 7: YAML does not allow a tab"),
        (SPEC + "observe: 3\n", r"line 7: .*Did you mean 'split.observe'"),
        (SPEC + "  units: 130000\n", r"line 7: model.units is 130000, past the limit of 5,000"),
        (SPEC + "  scaler: min-max\n", r"line 7: .*Did you mean 'minmax'"),
        (SPEC + "  leak: 0,25\n", r"line 7: model.leak is '0,25'"),
        (SPEC + "  memory: 3\n", r"'model.memory' applies only to: long-short"),
        (SPEC + "split:\n  train: 0\n", r"line 8: split.train is 0, but it should be greater"),
        (SPEC + "task: forcast\n", r"line 7: .*Did you mean 'forecast'"),
        (SPEC.replace("modular", "modulr"), r"line 5: .*Did you mean 'modular'"),
        (SPEC.replace("data", "dta"), r"^[^\n]*line 1: .*Did you mean 'data'\?$"),
        ("model: {kind: modular}", r"the key 'data' is missing"),
        ('data: {path: "C:\\Users\\x"}', r"Windows path"),
        ("seed,turn,da\n1,1,1\n", r"is not a spec"),
        ("data: !!python/object/apply:os.getcwd []", r"not valid YAML"),
        ("data: &a [*a]", r"nested too deeply"),
        ("#" * 1_000_001, r"larger than the limit"),
    ],
    ids=range(18),
)
def test_errors_name_the_key_and_its_line(load_config, text, message):
    with pytest.raises(InputError, match=message):
        load_config(text)


def test_an_alias_bomb_is_refused(load_config):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(InputError, match="expands to more than the limit"):
        load_config("\n".join(["a0: &a0 [x]", *levels]))


def test_paths_are_relative_to_the_spec_unless_overridden(load_config, tmp_path):
    assert load_config(SPEC).data.path == tmp_path / "curves.csv"
    assert load_config(SPEC, "data.path=other.csv").data.path == Path.cwd() / "other.csv"
    searched = load_config(SPEC + "search: {grid: {data.path: [a.csv]}}")
    assert searched.search.grid["data.path"] == [str(tmp_path / "a.csv")]


def test_an_assigned_example_replaces_the_path(load_config):
    assert load_config(SPEC, "data.example=ring-10k").data.paths == (examples.data_path("ring-10k"),)


def test_an_assigned_kind_drops_the_files_keys_but_not_assigned_ones(load_config):
    assert load_config(SPEC, "model.kind=minimal").model.ridge == 0.001
    assert load_config(SPEC, "model.kind=mean-drop").model.kind == "mean-drop"
    with pytest.raises(InputError, match="applies only to"):
        load_config(SPEC, "model.units=5", "model.kind=mean-drop")


def test_data_in_memory_is_kept_out_of_the_config():
    frame = pd.DataFrame({"a": [1.0]})
    spec = {"task": "anomalies", "data": {"path": frame}, "known_bad": ["BPM1"], "optics": "twiss.tfs"}
    raw = RawConfig.from_spec(spec)
    config = raw.validate()
    assert list(raw.in_memory) == ["data.path", "known_bad"]
    assert config.data.get_input(raw.in_memory) is frame
    assert (config.data.path, config.known_bad, config.optics) == (None, None, Path.cwd() / "twiss.tfs")


def test_a_later_source_replaces_an_earlier_one():
    raw = RawConfig.from_spec({"data": {"example": "ring-10k"}}).apply_overrides(
        {"data.path": pd.DataFrame()}
    )
    assert raw.validate().data.example is None
    raw = raw.apply_overrides(["data.example=ring-100k"])
    assert raw.validate().data.get_input(raw.in_memory) == (examples.data_path("ring-100k"),)


@pytest.mark.parametrize("section", ["{step: 5}", "{path: a.csv, example: ring-10k}"])
def test_data_needs_exactly_one_source(load_config, section):
    with pytest.raises(InputError, match=r"line 1: data: .*`path`, `example`"):
        load_config(f"data: {section}")


def test_blank_sections_take_their_defaults(load_config):
    assert load_config("data: {path: x}\nsplit:\nmodel:\n  # kind: modular\n") == load_config(
        "data: {path: x}"
    )


@pytest.mark.parametrize("name", examples.list_spec_names())
def test_written_specs_load_again(load_config, name):
    config = RawConfig.from_spec(examples.get_spec_path(name)).validate()
    assert load_config(format_yaml(dump_values(config))) == config
    assert load_config(format_commented_yaml(config)) == config


@given(st.data())
def test_a_mutated_spec_gives_a_spec_or_an_input_error(tmp_path_factory, data):
    text = examples.get_spec_path("gridsearch").read_text()
    for _ in range(4):
        start = data.draw(st.integers(0, len(text)))
        insertion = data.draw(
            st.sampled_from(["", *":-[{&*!\t\n\0'", "!!int ", "null", "1e999", "? ", "<<: ", "[]"])
        )
        text = text[:start] + insertion + text[start + data.draw(st.integers(0, 8)) :]
    file = tmp_path_factory.mktemp("mutated") / "spec.yaml"
    file.write_text(text)
    try:
        outcome = RawConfig.from_spec(file).validate().task
    except InputError as error:
        outcome = str(error)
    assert outcome == "forecast" or "spec.yaml" in outcome


def test_init_writes_a_spec_that_runs_and_never_overwrites(cli):
    cli("init")
    assert "kind: ensemble" in cli("train", "config.yaml", "--dry-run").stdout
    assert not Path("runs").exists()
    assert "exists" in cli("init", "config", status=2).stderr


def test_the_schema_describes_every_key(cli):
    definitions = json.loads(cli("init", "--schema").stdout)["$defs"]
    keys = [
        (name, *item) for name, model in definitions.items() for item in model.get("properties", {}).items()
    ]
    undocumented_keys = [
        (name, key) for name, key, schema in keys if not {"description", "const", "$ref"} & set(schema)
    ]
    assert keys
    assert not undocumented_keys
