"""A config field is a spec key, a flag and a keyword argument."""

import inspect
import json

import numpy as np
import pandas as pd
import pytest

import dacli
from dacli.config.fields import find_fields, flatten_values, iter_dotted_fields
from dacli.config.options import RunOptions, map_option_keys, resolve_keywords
from dacli.examples import data_path
from dacli.registry import COMMANDS, TASKS, get_config_class


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if command.tasks])
def test_each_flag_is_a_documented_keyword(cli, name):
    command, function = COMMANDS[name], getattr(dacli, name.replace(" ", "_"))
    config_class, help_text = get_config_class(command.tasks[0]), cli(*name.split(), "--help").stdout
    assert config_class.flags
    for key in config_class.flags:
        keyword = key.rpartition(".")[2]
        assert map_option_keys(config_class)[keyword] == key
        assert keyword in inspect.signature(function).parameters
        assert f"\n{keyword} : " in function.__doc__
        assert f"--{keyword.replace('_', '-')} " in help_text


@pytest.mark.parametrize("task", TASKS)
def test_every_key_can_be_given_in_python(task):
    config_class = get_config_class(task)
    keys = {
        key
        for key, _, _ in iter_dotted_fields(config_class)
        if not key.startswith(("search.grid.", "search.space."))
    }
    assert resolve_keywords(config_class, dict.fromkeys(keys, 1)).keys() == keys
    assert all(find_fields(config_class, key) for key in map_option_keys(config_class).values())
    assert RunOptions.model_fields.keys().isdisjoint(map_option_keys(config_class))


def test_flags_keywords_and_assignments_give_the_same_config(cli):
    data, values = data_path("images"), {"array": "outputs", "roi": "2:18,0:20", "components": 3}
    keys = map_option_keys(get_config_class("reduce"))
    flags = [f"--{name}={value}" for name, value in values.items()]
    assignments = [f"--set={keys[name]}={value}" for name, value in values.items()]
    from_flags, from_assignments = (
        json.loads(cli("reduce", data, *arguments, "--dry-run", "--json").stdout)["spec"]
        for arguments in (flags, assignments)
    )
    assert (
        from_flags
        == from_assignments
        == dacli.reduce(data, dry_run=True, **values).spec.model_dump(mode="json")
    )
    assert flatten_values(from_flags)["data.clean.roi"] == [2, 18, 0, 20]


def test_an_integer_flag_takes_scientific_notation_but_no_fraction(cli):
    command = ("curves", data_path("ring-10k"), "--dry-run", "--json")
    assert json.loads(cli(*command, "--until", "1e3").stdout)["spec"]["data"]["until"] == 1000
    for text in "2.5", "soon", "nan":
        assert "data.until" in cli(*command, "--until", text, status=2).stderr


def test_a_keyword_applies_over_the_section_that_holds_it():
    data, model = data_path("ring-partial"), {"kind": "modular", "units": 5}
    config = dacli.predict(data, ridge=2, model=model, dry_run=True).spec
    assert (config.model.units, config.model.ridge) == (5, 2)
    with pytest.raises(dacli.InputError, match=r"model\.kind"):
        dacli.predict(data, kind="scaling-law", model="last-value")


def test_a_grid_may_hold_numpy_values():
    grid = {"model.units": np.array([2, 4]), "model.ridge": [np.float32(1), np.int64(2)]}
    assert dacli.gridsearch(kind="modular", grid=grid, dry_run=True).metrics == {"trials": 4}


@pytest.mark.parametrize(
    ("call", "token"),
    [
        (lambda frame: dacli.train(frame), "`spec`"),
        (lambda frame: dacli.train({"data": frame}), "data.path"),
        (lambda frame: dacli.curves(frame, resume=True), "resume"),
        (lambda frame: dacli.read_study(frame, until=10), "until"),
        (lambda frame: dacli.read_curves(frame, out="run"), "out"),
    ],
)
def test_a_misplaced_argument_is_named(call, token):
    with pytest.raises(dacli.InputError, match=token):
        call(pd.DataFrame({"seed": 1, "turn": [10, 20], "da": [9.0, 8.0]}))


def test_a_switch_that_is_off_equals_the_default():
    assert dacli.reduce(data_path("profiles"), hot_pixels=False, dry_run=True).spec.data.clean is None


@pytest.mark.parametrize(
    ("options", "token"),
    [({"untl": 5}, "'until'"), ({"jobs": 0}, "jobs"), ({"plot_format": "gif"}, "png"), ({"band": 2}, "band")],
)
def test_an_invalid_option_is_named(options, token):
    with pytest.raises(dacli.InputError, match=token):
        dacli.curves(data_path("ring-10k"), **options)
