"""Keywords of `calib.collect` and its like reach the configuration as they were given."""

from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import calib
from calib.cli.composition import compose_request


def configured(*overrides, **keys):
    return compose_request("config", overrides, keys).config


def test_keywords_choose_options_and_set_their_keys():
    config = configured(
        "seed=1",
        model="smolvla",
        dataset={"plugin": "lerobot", "path": Path("/a b/c=1,2"), "cameras": {"a.b c": "007"}},
        name=None,
        overwrite=True,
        **{"dataset.fps": 1e-05, "dataset.state": ["x,y", "null"]},
    )
    dataset = config["dataset"]
    assert (config["model"]["plugin"], dataset["plugin"]) == ("smolvla", "lerobot")
    assert (config["seed"], config["name"], config["overwrite"]) == (1, None, True)
    assert (dataset["path"], dataset["cameras"]) == ("/a b/c=1,2", {"a.b c": "007"})
    assert (dataset["fps"], dataset["state"]) == (1e-05, ["x,y", "null"])


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([*"\\'\"${}[],=: \n~é1", "${", "null"])).map("".join)))
@example(["\\${seed}", "${seed}\\", "", "true", "1e3"])
def test_any_text_stays_text(texts):
    assert configured(dataset={"state": texts})["dataset"]["state"] == texts


def test_a_value_of_another_type_is_refused():
    with pytest.raises(calib.CalibError, match="seed cannot be a set"):
        calib.collect(seed={1})
