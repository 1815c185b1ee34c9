"""Keywords of `calib.collect` and its like reach the configuration as they were given."""

from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import model_validator

import calib
from calib.base.options import Options
from calib.cli.composition import compose_request
from calib.cli.overrides import as_overrides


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


@pytest.mark.parametrize("key", ["model.base_model", "simulator.instructions_file"])
def test_every_location_needs_no_inner_quotes(key):
    assert as_overrides([f"{key}=~/lr=1,b"], {}) == [f"{key}='~/lr=1,b'"]


def test_a_rule_about_several_keys_is_explained():
    class Span(Options):
        low: int
        high: int

        @model_validator(mode="after")
        def _ordered(self):
            raise ValueError("low must not exceed high")

    with pytest.raises(calib.CalibError, match=r"keys of sampler .*: low must not exceed high"):
        Span.parse({"low": 2, "high": 1}, "sampler")
