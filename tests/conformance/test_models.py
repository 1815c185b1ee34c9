"""EO-1, RynnValue, SmolVLA, pi0 and pi0.5 against upstream, through a set in each format."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch

import calib
from calib.base import registry
from calib.base.runtime import Runtime
from calib.contracts.model import Inputs
from calib.contracts.sample import Segment
from calib.plugins.models.rynnvalue import RELATIVE_VALUE, Verdict, time_targets
from calib.plugins.models.rynnvalue.network import ValueHead
from calib.policy.weights import fill, read_tensor
from calib.processing.resizing import letterbox
from calib.quantize.language.export import export_gguf
from tests.conformance.reference import (
    MODELS,
    POLICY,
    assert_close,
    read,
    relative_error,
    writable_copy,
)
from tests.support.llama import llama_from_gguf
from tests.support.policies import set_step
from tests.support.running import edit_json
from tests.support.sets import write_set

EMBEDDINGS = HIDDEN = 1e-5
PREDICTIONS = 1e-4


@pytest.fixture(params=["bin", "safetensors"])
def format_name(request):
    return request.param


def load_case(model, name):
    folder = MODELS / model / name
    case = read(folder / "input.json")
    files = case["frames"] if "frames" in case else case["images"].values()
    case["pictures"] = [np.asarray(Image.open(folder / file).convert("RGB")) for file in files]
    case["sizes"] = [picture.shape[:2] for picture in case["pictures"]]
    if "noise" in case:
        case["noise"] = np.load(folder / case["noise"])
        for key in ("state", "action"):
            case[key] = np.concatenate(
                [np.array(part, np.float32) for part in case[key].values()], axis=-1
            )
    return case, folder


def prepared_for(processor, case):
    """What a feed would prepare, were the case a step of a dataset."""
    actions = processor.normalized(case["action"], case["state"])
    rows = processor.rows(case["task"], case["state"], case["sizes"])
    return rows | {"actions": actions, "noise": case["noise"]}


def acted(policy, case):
    """The cameras are given backwards, since only their names may count."""
    images = dict(reversed(list(zip(case["images"], case["pictures"], strict=True))))
    return policy.act(images=images, state=case["state"], task=case["task"], noise=case["noise"])


def stored(model, prepared, case, format_name, tmp_path):
    """The sample as a set gives it back, and what the language model makes of that alone."""
    inputs = Inputs(prepared, case["pictures"], pixels=model.processor().pixels)
    with torch.inference_mode():
        (added,) = model.embedder(Runtime())([inputs])
    samples = write_set(tmp_path / "set", [prepared | added], format_name)
    (prediction,) = model.language_model().predict(samples)
    return samples[0], prediction


@torch.no_grad()
def upstreams_image_rows(case, golden):
    """From the transformers classes that LeRobot calls, on this machine.

    SmolVLA scales these rows up to 47, where 1e-5 is under three steps of float32. The recorded
    ones hold one CPU's order of adding, and even float64 lies 2.7e-5 from them.
    """
    from transformers import SmolVLMConfig, SmolVLMModel

    model = SmolVLMModel(SmolVLMConfig.from_pretrained(MODELS / "smolvla/backbone")).float().eval()
    stored = load_torch(MODELS / "smolvla/checkpoint/model.safetensors")
    for part in ("vision_model", "connector"):
        module, prefix = model.get_submodule(part), f"model.vlm_with_expert.vlm.model.{part}."
        module.load_state_dict({name: stored[prefix + name] for name in module.state_dict()})
    padded = [letterbox(picture, (512, 512), centred=False) for picture in case["pictures"]]
    pixels = torch.tensor(np.stack(padded))
    assert_close(pixels[..., ::8, ::8], golden["pixels_stride8"][: len(pixels)], 1e-6)
    rows = model.connector(model.vision_model(pixels).last_hidden_state).flatten(0, 1)
    return (rows * rows.shape[1] ** 0.5).numpy()


@pytest.mark.parametrize(
    ("plugin", "name"),
    [
        *[("smolvla", "basic"), ("smolvla", "options"), ("pi0", "basic"), ("pi0", "relative")],
        *[("pi05", "basic"), ("pi05", "out_of_range")],
    ],
)
def test_prefix_policies(plugin, name, format_name, tmp_path):
    case, folder = load_case(plugin, name)
    golden = np.load(folder / "golden.npz")
    checkpoint = writable_copy(MODELS / plugin / "checkpoint", tmp_path / "checkpoint")
    edit_json(checkpoint / "config.json", **case["config_overrides"])
    if case["config_overrides"].get("use_relative_actions"):
        set_step(checkpoint, "relative_actions_processor", enabled=True)
    paths = {"checkpoint": str(checkpoint), "base": str(MODELS / plugin / "backbone")}
    model = registry.build("model", {"plugin": plugin, **paths})
    absent = [camera for camera in model.processor().cameras if camera not in case["images"]]
    policy = calib.load_policy(**paths, absent_cameras=absent)
    assert_close(acted(policy, case), golden["actions"], EMBEDDINGS)
    prepared = prepared_for(model.processor(), case)
    sample, prediction = stored(model, prepared, case, format_name, tmp_path)
    real = golden["pad_mask"].astype(bool)
    assert np.array_equal(
        sample["input_ids"], golden["token_ids"][golden["token_mask"].astype(bool)]
    )
    assert np.array_equal(sample["position_ids"], golden["position_ids"][real])
    assert np.array_equal(sample["attention_allowed"], golden["attention_allowed"][real][:, real])
    assert_close(sample["actions"], golden["train_actions_normalized"][:, :7], 1e-6)
    expected = golden["inputs_embeds"][real]
    if plugin == "smolvla":
        assert relative_error(sample["inputs_embeds"], expected) < 1e-6
        expected[sample["segments"] == Segment.IMAGE] = upstreams_image_rows(case, golden)
    assert_close(sample["inputs_embeds"], expected, EMBEDDINGS)
    assert_close(prediction.hidden, golden["last_hidden_state"][real], HIDDEN)
    assert_close(prediction.actions, golden["actions"], EMBEDDINGS)
    if plugin == "smolvla":
        export_gguf(model.language_model(), tmp_path / "model.gguf")
        hidden = llama_from_gguf(
            tmp_path / "model.gguf", sample["inputs_embeds"], sample["attention_allowed"]
        )
        assert_close(hidden, golden["last_hidden_state"][real], HIDDEN)


def eo1(case, layout="inference", checkpoint=None):
    checkpoint = checkpoint or MODELS / "eo1" / (
        "checkpoint" if "repo_id" in case else "checkpoint_lerobot"
    )
    options = {"base": str(MODELS / "eo1/backbone"), "robot": case.get("repo_id"), "layout": layout}
    return registry.build("model", {"plugin": "eo1", "checkpoint": str(checkpoint), **options})


@pytest.mark.parametrize("layout", ["inference", "training"])
@pytest.mark.parametrize("name", ["exact", "resized", "lerobot"])
def test_eo1(name, layout, format_name, tmp_path):
    case, folder = load_case("eo1", name)
    training, model = layout == "training", eo1(case, layout)
    file = "golden.npz" if name == "lerobot" else f"golden_{'train' if training else 'infer'}.npz"
    golden, prefix = np.load(folder / file), "train_" if training and name == "lerobot" else ""
    assert list(model.processor().cameras) == list(case["images"])
    prepared = prepared_for(model.processor(), case)
    prepared["flow_time"] = np.array(case["t"] if training else 1, np.float32)
    sample, prediction = stored(model, prepared, case, format_name, tmp_path)
    assert np.array_equal(sample["input_ids"], golden["input_ids"][: len(sample["segments"])])
    assert np.array_equal(
        sample["position_ids"], golden[f"{prefix}position_ids"][:, : len(sample["segments"])]
    )
    assert np.array_equal(sample["image_grid_thw"], golden["image_grid_thw"])
    assert_close(sample["inputs_embeds"], golden[f"{prefix}inputs_embeds"], EMBEDDINGS)
    if not prefix:
        assert_close(prediction.hidden, golden["last_hidden_state"], HIDDEN)
    if training:
        head = model.language_model().network.action_out_proj
        velocity = head(prediction.hidden[prediction.readout_rows])
        assert_close(velocity, golden[f"{prefix}velocity"], PREDICTIONS)
        assert name == "lerobot" or np.array_equal(sample["labels"], golden["labels"])
    else:
        assert_close(prediction.actions, golden["actions"], PREDICTIONS)
        policy = calib.load_policy(
            model.checkpoint.label, base=MODELS / "eo1/backbone", robot=case.get("repo_id")
        )
        assert_close(acted(policy, case), golden["actions"], PREDICTIONS)


def test_eo1_min_max(tmp_path):
    case, folder = load_case("eo1", "exact")
    checkpoint = writable_copy(MODELS / "eo1/checkpoint", tmp_path / "checkpoint")
    robots = read(checkpoint / "processor_config.json")["robot_config"]
    edit_json(checkpoint / "processor_config.json", robot_config=robots | {"state_mode": "MIN_MAX"})
    processor, golden = eo1(case, checkpoint=checkpoint).processor(), read(folder / "golden.json")
    sample = processor.scaled(case["state"])
    assert_close(sample["state"], golden["min_max_state"][:16], 1e-6)
    normalized = np.load(folder / "golden_infer.npz")["actions_normalized"]
    assert_close(processor.actions(normalized, sample), golden["min_max_actions"], 1e-5)


def test_eo1_video(format_name, tmp_path):
    case, folder = load_case("eo1", "video")
    golden, model = np.load(folder / "golden.npz"), eo1({"repo_id": "demo/two_arm"})
    prepared = model.processor().video_sample(
        case["question"], case["sizes"][:1], len(case["sizes"]), case["fps"]
    )
    sample, prediction = stored(model, prepared, case, format_name, tmp_path)
    for key in ("input_ids", "position_ids", "video_grid_thw"):
        assert np.array_equal(sample[key], golden[key])
    assert_close(sample["inputs_embeds"], golden["inputs_embeds"], EMBEDDINGS)
    assert_close(prediction.hidden, golden["last_hidden_state"], HIDDEN)


@pytest.mark.parametrize("name", ["history", "history_mismatch", "episode", "episode_no_meta"])
def test_rynnvalue(name, format_name, tmp_path):
    case, folder = load_case("rynnvalue", name)
    golden = np.load(folder / "golden.npz")
    checkpoint = writable_copy(MODELS / "rynnvalue/checkpoint", tmp_path / "checkpoint")
    edit_json(checkpoint / "processor_config.json", **case["processor_overrides"])
    described = {key: case[key] for key in ("robot_description", "camera_description")}
    model = registry.build(
        "model", {"plugin": "rynnvalue", "checkpoint": str(checkpoint), **described}
    )
    answer, targets = None, {}
    if case["mode"] == "history":
        answer = Verdict(not case["fusion"], case["success"], case["description"])
        targets = time_targets(
            np.array(case["frame_timestamps"]), case["goal_timestamp"], answer.match
        )
    prepared = model.processor().rows(case["instruction"], None, case["sizes"], answer) | targets
    sample, prediction = stored(model, prepared, case, format_name, tmp_path)
    for key in ("input_ids", "position_ids", "attention_allowed", *(["labels"] if answer else [])):
        assert np.array_equal(sample[key], golden[key]), key
    for key in ("inputs_embeds", "deepstack", *targets):
        assert_close(sample[key], golden[key], EMBEDDINGS)
    assert_close(prediction.hidden, golden["last_hidden_state"], HIDDEN)
    assert_close(prediction.values, golden["pred_value"].mean(axis=0), PREDICTIONS)
    if len(case["sizes"]) > 1:
        head = ValueHead(model.tensors, "relative_value_head", model.config, "relative_value")
        fill(head, lambda name: read_tensor(model.tensors.stored(f"relative_value_head.{name}")))
        slots = prediction.hidden[sample["input_ids"] == model.vocabulary.id_of(RELATIVE_VALUE)]
        seconds = head.float()(slots.reshape(len(case["sizes"]) - 1, -1))
        assert_close(seconds, golden["pred_relative"], PREDICTIONS)


@pytest.mark.parametrize("name", ["episode", "episode_no_meta"])
@pytest.mark.parametrize(
    ("attention", "key"), [("auto", "pred_value"), ("causal", "pred_value_causal")]
)
def test_rynnvalue_answers_a_history_of_frames(name, attention, key, tmp_path):
    case, folder = load_case("rynnvalue", name)
    checkpoint = writable_copy(MODELS / "rynnvalue/checkpoint", tmp_path / "checkpoint")
    edit_json(checkpoint / "processor_config.json", **case["processor_overrides"])
    described = {key: case[key] for key in ("robot_description", "camera_description")}
    policy = calib.load_policy(checkpoint, attention=attention, **described)
    seconds = policy.act({policy.cameras[0]: np.stack(case["pictures"])}, task=case["instruction"])
    assert_close(seconds[:, 0], np.load(folder / "golden.npz")[key].mean(axis=0), PREDICTIONS)


def test_the_trained_policy_gives_lerobots_actions(trained_policy):
    policy, golden = (
        calib.load_policy(trained_policy),
        load_file(POLICY / "goldens/tensors.safetensors"),
    )
    for row, case in enumerate(read(POLICY / "goldens/observations.json")):
        image = np.asarray(Image.open(POLICY / "goldens" / case["image"]))
        actions = policy.act(
            {"top": image}, golden["state"][row], case["task"], golden["noise"][row]
        )
        assert_close(actions, golden["actions"][row], PREDICTIONS)
