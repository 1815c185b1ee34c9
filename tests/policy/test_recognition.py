"""Which model a checkpoint gets, and what is said of one that gets none."""

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.base import registry
from calib.plugins.models.smolvla import SmolVLA
from calib.policy.recognition import open_model, resolve_model
from tests.support import policies
from tests.support.observations import noise_for, observe
from tests.support.running import edit_json


def answer(checkpoint, **options):
    policy = calib.load_policy(checkpoint, **options)
    seen = observe(policy)
    return policy.act(seen.images, seen.state, seen.task, noise_for(policy))


def opened(checkpoint, **options):
    return open_model({"plugin": "auto", "checkpoint": str(checkpoint), **options})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"type": "act"}}, "ACT is not supported"),
        ({"config.json": {"type": "diffusion"}}, "Diffusion Policy is not supported"),
        ({"config.json": {"type": "pi0_fast"}}, "'pi0_fast'.*That family is not supported"),
        ({"config.json": {"hidden_size": 3}}, "no type or model_type"),
        ({"params/_METADATA": {}, "assets/droid/norm_stats.json": {}}, "JAX.*convert_jax_model"),
    ],
)
def test_what_is_not_supported_is_named(files, message, tmp_path):
    policies.write(tmp_path / "other", files)
    with pytest.raises(CalibError, match=message):
        calib.load_policy(tmp_path / "other")


def test_a_plugin_that_extends_a_family_is_used_only_when_it_is_named(tiny, monkeypatch):
    class Changed(SmolVLA):
        pass

    names, find = registry.names, registry.find
    monkeypatch.setattr(registry, "names", lambda group: ["changed", *names(group)])
    monkeypatch.setattr(registry, "find", lambda g, n: Changed if n == "changed" else find(g, n))
    config = {"plugin": "auto", "checkpoint": str(tiny("smolvla"))}
    assert resolve_model(config)["plugin"] == "smolvla"
    assert type(opened(tiny("smolvla"), plugin="changed")) is Changed


def test_the_files_choose_the_prompt_and_the_path_does_not(tiny, copy):
    checkpoint, current = copy("pi05", "runs_v042/pi05_v044"), answer(tiny("pi05"))
    np.testing.assert_array_equal(answer(checkpoint), current)
    policies.write(checkpoint, {"train_config.json": policies.TRAINED_BY_0_4})
    old = answer(tiny("pi05"), prompt_style="lerobot_0_4")
    np.testing.assert_array_equal(answer(checkpoint), old)
    assert not np.allclose(old, current)
    edit_json(checkpoint / "train_config.json", cudnn_deterministic=False)
    np.testing.assert_array_equal(answer(checkpoint), current)


@pytest.mark.parametrize("name", ["smolvla", "pi05", "eo1_for_lerobot"])
def test_what_lerobot_passes_over_changes_no_action(name, tiny, copy):
    checkpoint, part = copy(name), {"type": "ACTION", "shape": [7]}
    outputs = {"action.gripper_position": part | {"shape": [1]}, "action": part}
    edit_json(checkpoint / "config.json", output_features=outputs, rtc_training_max_delay=2)
    edit_json(checkpoint / "config.json", action_feature_names=[list("abcdefg")])
    for kind in ("runtime", "training"):
        policies.set_step(checkpoint, f"render_{kind}_messages_processor", recipe={"messages": []})
    np.testing.assert_array_equal(answer(checkpoint), answer(tiny(name)))


def test_eo1_trains_on_its_task_twice_under_a_recipe(copy):
    checkpoint = copy("eo1_for_lerobot")
    policies.set_step(checkpoint, "render_training_messages_processor", recipe={"messages": []})
    model = opened(checkpoint, layout="training")
    ids = model.processor().rows("go", np.zeros(8), [])["input_ids"]
    expected = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\n<|state_start|><|state_pad|><|state_end|>go<|im_end|>\n"
        "<|im_start|>user\ngo<|vla|><|im_end|>\n"
        f"<|im_start|>assistant\n<|action_start|>{'<|action_pad|>' * 4}<|action_end|><|im_end|>\n"
    )
    np.testing.assert_array_equal(ids, model.vocabulary.encode(expected))


def test_the_steps_own_settings_say_how_the_state_is_given(copy):
    checkpoint, state = copy("pi05"), np.linspace(-1, 1, 8)
    step = "pi05_prepare_state_tokenizer_processor_step"
    policies.set_step(checkpoint, step, include_state_in_prompt=False)
    policies.set_step(checkpoint, "normalizer_processor", normalize_observation_keys=[])
    model = opened(checkpoint)
    sample = model.processor().rows("go", state, [])
    assert list(sample["input_ids"][1:]) == list(model.vocabulary.encode("Task: go;\nAction: "))
    np.testing.assert_array_equal(sample["state"], state.astype(np.float32))
