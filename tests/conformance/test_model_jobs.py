"""The reference checkpoints of the four smaller models, driven as a user drives them."""

import json

import numpy as np
import pytest
from gguf import MODEL_ARCH
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from calib.contracts.sample import Segment
from calib.quantize.language.pipeline import quantize
from calib.quantize.language.plan import open_language_model
from calib.quantize.settings import QuantizeSettings
from tests.conformance.reference import MODELS, read, writable_copy
from tests.support import datasets
from tests.support.llama import read_imatrix, write_gguf
from tests.support.matrix import check_combinations
from tests.support.running import edit_json, run

JOBS = {
    "eo1": ["model.robot=libero_spatial_no_noops_1.0.0_lerobot"],
    "rynnvalue": ["model.camera_description=the main camera", "model.history=2"],
    "smolvla": [f"model.base={MODELS}/smolvla/backbone"],
    "pi05": [],
}
NO_INPUTS = {"actquant": "holds the inputs of OpenVLA-OFT or pi0.5 only"}
REFUSED = {
    "eo1": NO_INPUTS | {"irasim": "needs the cameras", "rlbench": "has no action"},
    "rynnvalue": NO_INPUTS,
    "smolvla": NO_INPUTS | {"irasim": "has 7 state values"},
    "pi05": {"irasim": "has 7 state values", "rlbench actquant": "has no action"},
}
ONE = ["sampler.episodes=1", "sampler.frames_per_episode=1"]
PALIGEMMA = "model.paligemma_with_expert.paligemma.model.language_model."


def job(model, checkpoint=None):
    return [
        f"model={model}",
        f"model.checkpoint={checkpoint or MODELS / model / 'checkpoint'}",
        *JOBS[model],
    ]


def collect(model, path, *overrides, checkpoint=None):
    return calib.collect(
        *job(model, checkpoint), "dataset=auto", f"dataset.path={path}", *overrides
    )


@pytest.fixture
def copy(tmp_path):
    return lambda model: writable_copy(MODELS / model / "checkpoint", tmp_path / "copy")


@pytest.mark.parametrize("model", JOBS)
def test_runs_from_the_command_line_on_rlds_and_lerobot(model, tmp_path):
    paths = [writer(tmp_path / writer.__name__) for writer in (datasets.rlds, datasets.lerobot)]
    run(
        "-m",
        *job(model),
        "dataset=auto",
        f"dataset.path={paths[0]},{paths[1]}",
        *ONE,
        "output_dir=out",
    )
    sets = [calib.load(folder) for folder in (tmp_path / "out").iterdir()]
    assert [len(samples) for samples in sets] == [1, 1]


@pytest.mark.parametrize("model", JOBS)
def test_every_pair_of_dataset_sampler_and_format(model, tmp_path):
    check_combinations(job(model), tmp_path, REFUSED[model])


@pytest.mark.parametrize("model", JOBS)
def test_rows_follow_the_image_the_instruction_and_the_state(model, tmp_path):
    base, other = datasets.episode(0), datasets.episode(1)

    def rows(name, *keys):
        path = datasets.rlds(tmp_path / name, [base | {key: other[key] for key in keys}])
        return collect(model, path, *ONE)[0]["inputs_embeds"]

    same = rows("same")
    assert np.array_equal(same, rows("again"))
    assert not np.array_equal(same, rows("image", "observation/image"))
    assert not np.array_equal(same, rows("text", "language_instruction"))
    assert np.array_equal(same, rows("state", "observation/state")) == (model == "rynnvalue")


@pytest.mark.parametrize("model", JOBS)
def test_a_wrong_checkpoint_and_a_missing_tensor_are_refused(
    model, libero, copy, tiny_openvla, tmp_path
):
    with pytest.raises(CalibError, match="is a 'openvla' checkpoint"):
        collect(model, libero, checkpoint=tiny_openvla)
    checkpoint = copy(model)
    tensors = load_file(checkpoint / "model.safetensors")
    del tensors[next(name for name in tensors if "patch_embed" in name)]
    save_file(tensors, checkpoint / "model.safetensors")
    with pytest.raises(CalibError, match=r"lacks the tensor .*patch_embed"):
        collect(model, libero, checkpoint=checkpoint)
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("model", "option"),
    [
        ("eo1", {"action_act": "mystery"}),
        ("rynnvalue", {"value_token_repeat": 4}),
        ("smolvla", {"adapt_to_pi_aloha": True}),
        ("pi05", {"use_visual_memory": True}),
    ],
)
def test_an_unsupported_option_is_named(model, option, libero, copy):
    checkpoint = copy(model)
    edit_json(checkpoint / "config.json", **option)
    with pytest.raises(CalibError, match=next(iter(option))):
        collect(model, libero, checkpoint=checkpoint)


@pytest.mark.parametrize("model", JOBS)
def test_sharded_weights_give_the_same_rows(model, libero, copy):
    checkpoint = copy(model)
    tensors = load_file(checkpoint / "model.safetensors")
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, checkpoint / file)
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    whole, sharded = (
        collect(model, libero, *ONE, checkpoint=path)[0] for path in (None, checkpoint)
    )
    assert np.array_equal(whole["inputs_embeds"], sharded["inputs_embeds"])


@pytest.mark.parametrize("model", JOBS)
def test_an_importance_matrix_can_be_made_for_every_model(model, libero, tmp_path):
    samples = collect(model, libero, *ONE)
    matrix = read_imatrix(
        quantize(QuantizeSettings(set=str(samples.path), type=None)).files["imatrix"]
    )
    assert len(matrix) == 7 * (4 if model == "rynnvalue" else 2)
    if model != "smolvla":
        with pytest.raises(CalibError, match="gguf=PATH"):
            quantize(QuantizeSettings(set=str(samples.path), type="export"))


@pytest.mark.parametrize(
    ("model", "architecture", "prefix", "measure"),
    [
        ("eo1", MODEL_ARCH.QWEN2VL, "vlm_backbone.model.", "action_error"),
        ("rynnvalue", MODEL_ARCH.QWEN3VL, "model.language_model.", "value_error"),
        ("pi05", MODEL_ARCH.GEMMA, PALIGEMMA, "action_error"),
    ],
)
def test_other_families_are_quantized_from_the_users_gguf(
    model, architecture, prefix, measure, libero, llama_cpp
):
    sets = {
        key: str(
            collect(model, libero, "sampler.frames_per_episode=2", f"sampler.part={part}").path
        )
        for key, part in (("set", "calibration"), ("holdout", "holdout"))
    }
    stored = load_file(MODELS / model / "checkpoint/model.safetensors")
    tensors = {
        name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)
    }
    config = open_language_model(calib.load(sets["set"]), None, None, "cpu")[0].config
    write_gguf("own.gguf", architecture, config, tensors)
    options = {**sets, "gguf": "own.gguf", "llama_cpp": str(llama_cpp)}
    stock, compensated = (
        quantize(QuantizeSettings(**options, method=method)).quality
        for method in ("imatrix", "compensated")
    )
    assert compensated["bytes"] == stock["bytes"] and compensated[measure] > 0
    assert compensated["hidden_error"] < 0.8 * stock["hidden_error"]


def test_eo1_needs_a_robot_and_seeds_each_sample_alone(libero, tmp_path):
    with pytest.raises(CalibError, match=r"model\.robot: demo\.two_arm"):
        collect("eo1", datasets.lerobot(tmp_path / "mine"), "model.robot=null")
    few, many = (
        collect(
            "eo1",
            libero,
            "sampler.episodes=-1",
            f"sampler.frames_per_episode={n}",
            f"batch_size={n}",
        )
        for n in (2, 4)
    )
    assert all(
        np.array_equal(few[1][key], many[3][key]) for key in ("noise", "flow_time", "inputs_embeds")
    )
    times = {round(float(sample["flow_time"]), 4) for sample in many}
    assert len(times) > 5 and times <= {n / 10 for n in range(1, 11)}
    assert collect("eo1", libero, *ONE, "model.flow_time=0.25")[0]["flow_time"] == 0.25


def test_eo1_takes_a_window_as_a_video(libero):
    sample = collect("eo1", libero, "sampler=window", "sampler.length=3", *ONE, "dataset.fps=1")[0]
    assert (
        sample["video_grid_thw"][:, 0].tolist() == [2, 2]
        and Segment.ACTION not in sample["segments"]
    )


def test_eo1_orders_split_columns_as_its_checkpoint_does(tmp_path):
    steps = datasets.episode(0)
    steps |= {
        "observation/state": np.tile(steps["observation/state"], 2) * np.arange(16),
        "action": np.ones((12, 16)),
    }
    parts = {
        "observation.states.joint.position": slice(14),
        "observation.states.effector.position": slice(14, 16),
    }
    states = [
        collect(
            "eo1",
            datasets.lerobot(tmp_path / str(n), [steps], columns=dict(order)),
            *ONE,
            "model.robot=demo/two_arm",
        )[0]["state"]
        for n, order in enumerate([parts.items(), reversed(parts.items())])
    ]
    assert np.array_equal(*states)


def test_rynnvalue_training_targets(libero):
    training = ["model.layout=training", "model.history=3", "sampler.frames_per_episode=2"]
    with pytest.raises(CalibError, match=r"dataset\.fps"):
        collect("rynnvalue", libero, *training)
    samples = collect("rynnvalue", libero, *training, "dataset.fps=2", "model.mismatch_rate=0.5")
    assert samples[1]["frame_steps"].tolist() == [0, 5, 11]
    assert samples[1]["value"].tolist() == [5.5, 3, 0] and samples[1][
        "relative_value"
    ].tolist() == [2.5, 3]
    assert 2 <= sum(sample["value_fusion_mask"][0] for sample in samples) <= 10


@pytest.mark.parametrize("model", ["smolvla", "pi05"])
def test_missing_statistics_are_announced_or_refused(model, libero, copy):
    checkpoint = copy(model)
    (file,) = checkpoint.glob("policy_preprocessor_step*")
    save_file({f"so100.buffer.{name}": value for name, value in load_file(file).items()}, file)
    warnings = collect(model, libero, *ONE, checkpoint=checkpoint).provenance["warnings"]
    assert any("statistics for the state" in warning for warning in warnings)
    with pytest.raises(CalibError, match=r"model\.statistics=dataset"):
        collect(model, libero, "model.statistics=checkpoint", checkpoint=checkpoint)


def test_a_checkpoints_renaming_places_the_cameras(libero, copy):
    checkpoint = copy("smolvla")
    steps = read(checkpoint / "policy_preprocessor.json")["steps"]
    steps[0]["config"]["rename_map"] = {
        "observation.images.wrist_image": "observation.images.image3"
    }
    edit_json(checkpoint / "policy_preprocessor.json", steps=steps)
    cameras = collect("smolvla", libero, *ONE, checkpoint=checkpoint).provenance["datasets"][0][
        "cameras"
    ]
    assert list(cameras) == ["observation.images.image", "observation.images.image3"]


def test_statistics_among_the_weights_of_an_old_checkpoint(libero, copy):
    checkpoint = copy("smolvla")
    (file,) = checkpoint.glob("policy_preprocessor_step*")
    tensors = load_file(checkpoint / "model.safetensors")
    for name, value in load_file(file).items():
        key, _, statistic = name.rpartition(".")
        module = "unnormalize_outputs" if key == "action" else "normalize_inputs"
        tensors[f"{module}.buffer_{key.replace('.', '_')}.{statistic}"] = value
    save_file(tensors, checkpoint / "model.safetensors")
    (checkpoint / "policy_preprocessor.json").unlink()
    new, old = (collect("smolvla", libero, *ONE, checkpoint=path)[0] for path in (None, checkpoint))
    assert np.array_equal(new["state"], old["state"]) and np.array_equal(
        new["actions"], old["actions"]
    )


def test_pi05s_actquant_folder(libero):
    samples = collect("pi05", libero, "format=actquant", "sampler.frames_per_episode=2")
    pixels, state, actions = (
        np.load(samples.path / f"{n}.npy") for n in ("pixel_values", "state", "gt_actions")
    )
    assert (pixels.shape, pixels.dtype, actions.shape) == (
        (12, 3, 224, 224, 3),
        np.uint8,
        (12, 50, 7),
    )
    assert pixels[:, :2].any() and not pixels[:, 2].any()
    stored = calib.open_dataset(libero).signals(0)
    assert np.array_equal(state[1], stored.state[11]) and (actions[1] == stored.action[11]).all()
    assert read(samples.path / "prompts.json")[0] == datasets.TASKS[0]
    metadata = read(samples.path / "metadata.json")
    assert (metadata["total_frames"], metadata["suites"][0]["suite"]) == (12, "spatial")
