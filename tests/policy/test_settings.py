"""A checkpoint's JSON with values of the wrong kind."""

import json
from contextlib import suppress
from functools import reduce
from itertools import cycle
from operator import getitem
from types import SimpleNamespace

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.policy.recognition import open_model
from tests.policy.conftest import BUILDERS
from tests.support.observations import observe
from tests.support.running import edit_json

WRONG = (None, "8", [[]], {"a": 1}, -1.5)


def places(value, keys=()):
    """The keys that lead to each value. Of a list, and of a long object, the first few."""
    items = list(enumerate(value))[:2] if isinstance(value, list) else []
    for key, item in list(value.items())[:16] if isinstance(value, dict) else items:
        yield (*keys, key)
        yield from places(item, (*keys, key))


def prepare(checkpoint):
    model = open_model({"plugin": "auto", "checkpoint": str(checkpoint)})
    processor = model.processor()
    processor.require_complete()
    seen = observe(SimpleNamespace(processor=processor, cameras=processor.cameras))
    processor.inputs(seen, processor.noise_shape and np.zeros(processor.noise_shape))
    assert model.width > 0 and model.tensors.table


@pytest.mark.parametrize("name", [*BUILDERS, "eo1_for_lerobot"])
def test_no_value_ends_in_a_traceback(name, copy):
    checkpoint, wrong = copy(name), cycle(WRONG)
    for file in sorted(set(checkpoint.glob("*.json")) - {checkpoint / "tokenizer.json"}):
        sound = file.read_text()
        for *keys, last in places(json.loads(sound)):
            document = json.loads(sound)
            reduce(getitem, keys, document)[last] = next(wrong)
            file.write_text(json.dumps(document))
            with suppress(CalibError):
                prepare(checkpoint)
        file.write_text(sound)
    prepare(checkpoint)


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("pi05", "config.json", {"chunk_size": "4"}, 'chunk_size = "4", which should be a whole'),
        ("pi05", "config.json", {"input_features": []}, r"input_features = \[\], .* an object"),
        ("pi05", "config.json", {"image_resolution": [28]}, "should be a list of 2"),
        ("smolvla", "config.json", {"num_steps": None}, "num_steps = null"),
        ("smolvla", "config.json", {"add_image_special_tokens": "false"}, "true or false"),
        ("smolvla", "policy_preprocessor.json", {"steps": ["a"]}, r"steps\.0 = "),
        ("eo1", "preprocessor_config.json", {"image_std": [1, 0, 1]}, "a positive number"),
        ("openvla_oft", "preprocessor_config.json", {"tvf_normalize_params": [{}, {}]}, "'mean'"),
        ("rynnvalue", "config.json", {"text_config": {"hidden_size": 64, "hidden_act": 1}}, "_act"),
    ],
)
def test_the_file_and_the_value_are_named(name, file, change, message, copy):
    checkpoint = copy(name)
    edit_json(checkpoint / file, **change)
    with pytest.raises(CalibError, match=message) as refusal:
        calib.load_policy(checkpoint)
    assert file in str(refusal.value)
