"""`calib model=X dataset=libero_spatial`, with the hub's checkpoints in their released layouts."""

import json
import re

import numpy as np
import pytest
from safetensors.torch import save_file
from tokenizers import Tokenizer

import calib
from calib import CalibError
from calib.contracts.sample import Segment
from calib.policy.recognition import open_model
from tests.support import checkpoints, datasets, policies
from tests.support.running import edit_json

SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
PALIGEMMA = "google/paligemma-3b-pt-224"


@pytest.fixture
def publish(hub_here, copy, tmp_path):
    """Puts a family's tiny checkpoint on the hub, beside the dataset, and returns its folder."""
    suite = datasets.rlds(tmp_path / "rlds", datasets.episodes(3))
    hub_here.repositories["openvla/modified_libero_rlds"] = suite

    def published(family, name):
        folder = hub_here.repositories[name] = copy(family, name)
        if family == "smolvla":
            hub_here.repositories[SMOLVLM] = folder / "backbone"
            edit_json(folder / "config.json", vlm_model_name=SMOLVLM)
            policies.set_cameras(folder, "camera1", "camera2", "camera3", state=6)
        return folder

    return published


def contact(model, *overrides):
    """The set, the cameras that it shows, and its warnings but for those about so few episodes."""
    samples = calib.collect(f"model={model}", "dataset=libero_spatial", *overrides)
    (dataset,) = samples.provenance["datasets"]
    warnings = [w for w in samples.provenance["warnings"] if "episodes" not in w]
    return samples, tuple(dataset["cameras"].values()), warnings


def test_smolvla(publish):
    policies.rename_cameras(
        publish("smolvla", "lerobot/smolvla_libero"), image="camera1", image2="camera2"
    )
    samples, cameras, warnings = contact("smolvla")
    assert (cameras, warnings, samples[0]["state"].shape) == (datasets.CAMERAS, [], (8,))
    assert np.count_nonzero(samples[0]["segments"] == Segment.IMAGE) == 2 * 4


def test_smolvlas_base_makes_a_set_with_a_warning_and_does_not_act(publish):
    folder = publish("smolvla", "lerobot/smolvla_base")
    for file in ("pre", "post"):
        stated = {f"so100.buffer.action.{k}": v for k, v in policies.statistics(6).items()}
        save_file(stated, folder / f"{file}.safetensors")
    samples, _, warnings = contact("smolvla", "model.checkpoint=lerobot/smolvla_base")
    assert samples[0]["actions"].shape == (4, 7) and "unscaled values" in warnings[0]
    with pytest.raises(CalibError, match="no MEAN_STD statistics"):
        calib.load_policy("lerobot/smolvla_base")


def test_pi05_gets_the_prompt_that_it_was_trained_on(publish, hub_here, tiny, monkeypatch):
    monkeypatch.setattr("calib.plugins.models.pi0._WIDTHS", {"gemma_2b": 64})
    name = "lerobot/pi05_libero_finetuned_v044"
    folder = publish("pi05", name)
    policies.set_cameras(folder, "image", "image2", "empty_camera_0")
    policies.set_step(folder, "tokenizer_processor", tokenizer_name=PALIGEMMA, max_length=200)
    policies.write(folder, {"train_config.json": policies.TRAINED_BY_0_4})
    (folder / "tokenizer.json").unlink()
    hub_here.repositories[PALIGEMMA] = tiny("pi05")
    samples, cameras, warnings = contact("pi05")
    assert (cameras, warnings) == (datasets.CAMERAS, [])

    def numbers_in(ids):
        text = Tokenizer.from_file(str(tiny("pi05") / "tokenizer.json")).decode(ids.tolist())
        return len(re.findall(r"\d+", text))

    assert numbers_in(samples[0]["input_ids"]) == 32
    for style, count in (("auto", 32), ("current", 8)):
        model = open_model({"plugin": "auto", "checkpoint": name, "prompt_style": style})
        assert numbers_in(model.processor().rows("go", np.zeros(8), [(8, 8)])["input_ids"]) == count


def test_openvla_oft(publish):
    publish("openvla_oft", "moojink/openvla-7b-oft-finetuned-libero-spatial")
    samples, cameras, warnings = contact("openvla_oft")
    assert (cameras, warnings, samples[0]["proprio"].shape) == (datasets.CAMERAS, [], (8,))


def test_plain_openvla_and_its_fine_tune(publish):
    tuned = "openvla/openvla-7b-finetuned-libero-spatial"
    base, folder = (publish("openvla_autoregressive", n) for n in ("openvla/openvla-7b", tuned))
    (stated,) = json.loads((base / "dataset_statistics.json").read_text()).values()
    (base / "dataset_statistics.json").unlink()
    policies.write(folder, {"dataset_statistics.json": {"libero_spatial": stated}})
    for checkpoint in (base, folder):
        edit_json(checkpoint / "config.json", norm_stats={"bridge_orig": stated})
    assert contact("openvla_autoregressive")[1:] == (datasets.CAMERAS[:1], [])
    (warning,) = contact("openvla")[2]
    assert "model=openvla_oft" in warning
    samples, _, warnings = contact("openvla_autoregressive", f"model.checkpoint={tuned}")
    assert samples[0]["action_units"][0] == pytest.approx([1.5] * 6 + [1]) and warnings == []


def test_rynnvalue_is_told_what_it_sees(publish):
    folder = publish("rynnvalue", "Alibaba-DAMO-Academy/RynnValue-4B")
    edit_json(folder / "processor_config.json", use_meta=True)
    samples, cameras, warnings = contact("rynnvalue")
    told = ("robot_description=a Franka single-arm robot", "camera_description=the main camera")
    expected = contact("rynnvalue", *(f"model.{text}" for text in told), "output_dir=told")[0]
    assert np.array_equal(samples[0]["input_ids"], expected[0]["input_ids"])
    assert (cameras, warnings) == (datasets.CAMERAS[:1], [])


@pytest.mark.parametrize("robots", [(), ("bridge", "libero_spatial_no_noops_1.0.0_lerobot")])
def test_eo1_with_no_robot_or_with_the_datasets_namesake(robots, publish, hub_here, tmp_path):
    hub_here.repositories["IPEC-COMMUNITY/EO-1-3B"] = policies.eo1(tmp_path / "eo1", robots)
    _, cameras, warnings = contact("eo1")
    assert cameras == datasets.CAMERAS and len(warnings) == (0 if robots else 2)


def test_eo1_with_other_robots_gives_the_command(publish, hub_here, tmp_path):
    folder = policies.eo1(tmp_path / "eo1", ("lab.arm", "lab.other"))
    hub_here.repositories["IPEC-COMMUNITY/EO-1-3B"] = folder
    with pytest.raises(CalibError) as refusal:
        contact("eo1")
    assert contact("eo1", str(refusal.value).split()[-1])[1] == datasets.CAMERAS


def test_smolvlm(publish):
    publish("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct")
    assert contact("smolvlm")[1:] == (datasets.CAMERAS, [])


def test_video_clip_gives_the_command(publish, hub_here, tmp_path):
    suite = datasets.rlds(tmp_path / "long", [datasets.episode(0, 30)])
    hub_here.repositories["openvla/modified_libero_rlds"] = suite
    with pytest.raises(CalibError) as refusal:
        contact("video_clip")
    clip = contact("video_clip", str(refusal.value).split()[-1])[0][0]
    assert clip["video"].shape[2:] == (256, 320) and clip["fps"] == 20


def test_bc_lang_gives_the_command(publish, hub_here, tmp_path):
    checkpoints.clip(tmp_path / "clip")
    hub_here.repositories["timm/resnet50_clip.openai"] = tmp_path / "clip/open_clip"
    with pytest.raises(CalibError, match=r"dataset=rlbench dataset\.path=FOLDER"):
        contact("bc_lang")
    demos = datasets.rlbench(tmp_path / "demos", [datasets.episode(0, task="go left " * 60)])
    samples = calib.collect("model=bc_lang", "dataset=rlbench", f"dataset.path={demos}")
    assert len(samples[0]["lang_goal_ids"]) == 77
    assert any("truncated" in warning for warning in samples.provenance["warnings"])


def test_a_hub_datasets_own_statistics_spare_its_other_tables(hub_here, tiny, set_of, tmp_path):
    episodes = datasets.episodes(4)
    folder = datasets.lerobot(tmp_path / "data", episodes, image_mode="RGB")
    lines = [{"episode_index": number, "stats": {}} for number in range(4)]
    for line, steps in zip(lines, episodes, strict=True):
        for key in ("observation.state", "action"):
            values = steps[key.replace(".", "/")]
            stated = {s: getattr(values, s)(axis=0).tolist() for s in ("mean", "std", "min", "max")}
            line["stats"][key] = stated | {"count": [12]}
    datasets.write(folder / "meta/episodes_stats.jsonl", lines)
    hub_here.repositories["lab/data"] = folder
    samples = set_of(tiny("smolvla"), "model.statistics=dataset", data="lab/data")
    actions = np.concatenate([steps["action"] for steps in episodes])
    expected = [actions.std(axis=0), actions.mean(axis=0)]
    np.testing.assert_allclose(samples[0]["action_units"], expected, atol=1e-6)
    assert sum(name.endswith(".parquet") for _, name in hub_here.downloads) <= 2
