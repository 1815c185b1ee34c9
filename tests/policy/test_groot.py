"""GR00T: embodiments, groups, histories, its two layouts, and the files that it lacks."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import calib
from calib import CalibError
from calib.base.runtime import Runtime
from calib.contracts.conventions import CONVENTIONS
from calib.contracts.observation import Observation
from calib.plugins.models.groot.pictures import resize_by_area
from calib.policy.recognition import describe_checkpoint
from tests.support import datasets, groot, policies
from tests.support.groot import ABSOLUTE, RELATIVE, describe, robot
from tests.support.observations import noise_for, observe
from tests.support.running import edit_json
from tests.support.targets import compacted, model_at

A, B, C = np.random.default_rng(0).integers(0, 256, (3, 40, 48, 3), np.uint8)
POSE = RELATIVE | {"type": "EEF", "format": "XYZ_ROT6D", "state_key": "hand"}
LIBERO = CONVENTIONS["libero"]


def answer(policy):
    return policy.act_on([observe(policy)], [noise_for(policy)])[0]


def processor_of(path, robots, **processing):
    return model_at(describe(path, {"libero_sim": robots}, **processing)).processor()


@pytest.fixture
def several(copy):
    others = {"new_embodiment": robot(), "xdof_arm": robot(state={"arm": 3})}
    return describe(copy("groot"), others | {"libero_sim": robot()})


def test_among_several_embodiments_it_asks(several, tiny, set_of):
    with pytest.raises(CalibError, match=r"new_embodiment, xdof_arm, libero_sim\. Choose one"):
        calib.load_policy(several)
    with pytest.raises(CalibError, match=r"The data fits new_embodiment, libero_sim\."):
        set_of(several)
    with pytest.raises(CalibError, match="libero_sim"):
        calib.load_policy(several, embodiment="libero")
    assert len(describe_checkpoint(str(several))["robots"]) == 3
    usual, other = (
        calib.load_policy(several, embodiment=t) for t in ("LIBERO_PANDA", "NEW_EMBODIMENT")
    )
    assert np.array_equal(answer(usual), answer(calib.load_policy(tiny("groot"))))
    assert not np.allclose(answer(usual), answer(other), atol=0.1)


def test_a_compact_policy_keeps_one_embodiment_and_needs_nothing_else(several, tmp_path):
    edit_json(several / "config.json", model_name=str(several / "backbone"))
    original, name = (
        model_at(several, embodiment="new_embodiment"),
        "action_head.action_encoder.W2.W",
    )
    expected, every = (
        answer(original.policy(Runtime())),
        load_file(several / "model.safetensors")[name].clone(),
    )
    compact = compacted(original, tmp_path / "policy", {})
    shutil.rmtree(several)
    assert torch.equal(load_file(compact.checkpoint.tensor(name).path)[name], every[10:11])
    assert np.array_equal(answer(calib.load_policy(tmp_path / "policy")), expected)
    with pytest.raises(CalibError, match="not in a compact policy, which keeps one"):
        calib.load_policy(tmp_path / "policy", embodiment="libero_sim")


def test_subfolders_here_and_on_the_hub(copy, tiny, tmp_path, hub_here):
    expected = answer(calib.load_policy(tiny("groot")))
    first = copy("groot", "suites/libero_10")
    (first / "processor").mkdir()
    for name in ("processor_config.json", "statistics.json", "embodiment_id.json"):
        (first / name).rename(first / "processor" / name)
    assert np.array_equal(answer(calib.load_policy(tmp_path / "suites")), expected)
    copy("groot", "suites/libero_goal")
    hub_here.repositories["nvidia/suites"] = tmp_path / "suites"
    for location in (tmp_path / "suites", "nvidia/suites"):
        with pytest.raises(CalibError, match=f"libero_10, libero_goal.*={location}/libero_10"):
            calib.load_policy(location)
    assert np.array_equal(answer(calib.load_policy("nvidia/suites/libero_goal")), expected)


def test_it_says_how_to_get_what_no_checkpoint_holds(copy, tmp_path):
    native, lerobot = copy("groot"), groot.for_lerobot(tmp_path / "lerobot")
    edit_json(native / "config.json", model_name="/gone")
    with pytest.raises(
        CalibError, match=r"gated.*hf download nvidia/Cosmos-Reason2-2B.*model.base="
    ):
        calib.load_policy(native)
    about = describe_checkpoint(str(native))
    assert (about["family"], about["chunk"]) == ("groot", 4) and "gated" in about["problems"][0]
    assert answer(calib.load_policy(native, base=native / "backbone")).shape == (4, 7)
    edit_json(lerobot / "config.json", base_model_path="/gone")
    with pytest.raises(CalibError, match=r"model\.base_model=nvidia/GR00T-N1\.7-3B"):
        calib.load_policy(lerobot)
    compacted(original := model_at(lerobot, base_model=str(native)), tmp_path / "policy", {})
    expected = answer(original.policy(Runtime()))
    for folder in (native, lerobot):
        shutil.rmtree(folder)
    assert np.array_equal(answer(calib.load_policy(tmp_path / "policy")), expected)


def test_lerobots_layout_is_the_same_policy_with_its_cameras_sorted(copy, tmp_path):
    whole = {"libero_sim": robot({"state": 8}, {"action": 7})}
    expected = answer(calib.load_policy(describe(copy("groot"), whole, use_percentiles=False)))
    path = groot.for_lerobot(tmp_path / "lerobot", cameras=("wrist_image", "image"))
    np.testing.assert_allclose(answer(calib.load_policy(path)), expected, atol=1e-5)
    policies.set_cameras(path, "top", "image2", "image")
    policies.set_step(path, groot.PACK, video_modality_keys=["wrist_image", "absent", "image"])
    assert model_at(path).processor().cameras == [
        f"observation.images.{c}" for c in ("image2", "image")
    ]


def test_liberos_gripper_is_converted_exactly_once(copy, tmp_path, set_of):
    modalities, statistics = robot()
    statistics["action"]["gripper"] |= {"min": [0], "q01": [0], "q99": [1], "max": [1]}
    native = describe(copy("groot"), {"libero_sim": (modalities, statistics)})
    lerobot = groot.for_lerobot(tmp_path / "lerobot", action_decode_transform="libero")
    unit = {"min": torch.tensor([-2.0] * 6 + [0]), "max": torch.tensor([2.0] * 6 + [1])}
    policies.write_statistics(lerobot, policies.statistics(8), unit)
    normalized = np.zeros((4, 20), np.float32)
    normalized[:, 6] = [-0.5, 0.5, 3, -3]
    for path, answered in ((native, [0.25, 0.75, 1, 0]), (lerobot, [1, -1, -1, 1])):
        processor = model_at(path).processor()
        actions = processor.actions(normalized, processor.scaled(np.zeros(8)))
        assert actions[:, 6].tolist() == answered
        assert processor.commands(actions, LIBERO)[:, 6].tolist() == [1, -1, -1, 1]
        samples = set_of(path, "targets_only=true")  # The data is open, at -1, and then closed.
        assert [sample["actions"][0, 6] for sample in samples] == [1, -1]
        assert not [w for w in samples.provenance["warnings"] if "statistics" in w]
    as_recorded = processor_of(native, robot())
    assert np.array_equal(as_recorded.commands(normalized[:, :7], LIBERO), normalized[:, :7])


def test_relative_groups_refer_to_the_raw_state_by_name_and_scale_by_step(copy):
    groups = {"state": {"joints": 2, "hand": 9}, "action": {"tool": 9, "joints": 2}}
    processor = processor_of(copy("groot"), robot(**groups, rules=[POSE, RELATIVE]))
    quarter_turn, upright = [0, -1, 0, 1, 0, 0], [1, 0, 0, 0, 1, 0]
    state = np.float32([50, 60, 1, 2, 3, *quarter_turn])
    actions = np.tile(np.float32([1, 3, 3, *quarter_turn, 51, 58]), (4, 1))
    relative = np.array([1, 0, 0, *upright, 1, -2])
    np.testing.assert_allclose(processor.as_learnt(actions, state), [relative] * 4, atol=1e-6)
    most = np.hstack([policies.statistics(width)["max"] for width in (9, 2)])
    normalized = processor.normalized(actions, state)
    np.testing.assert_allclose(normalized, relative / most / [[1], [2], [3], [4]], atol=1e-6)
    np.testing.assert_allclose(
        processor.actions(normalized, processor.scaled(state)), actions, atol=1e-5
    )


def test_each_rule_for_a_state(copy):
    modalities, statistics = robot(state={"angle": 1, "spread": 2, "plain": 2})
    modalities["state"] |= {
        "sin_cos_embedding_keys": ["angle"],
        "mean_std_embedding_keys": ["spread"],
    }
    statistics["state"]["spread"] |= {"mean": [1, 1], "std": [2, 0]}
    statistics["state"]["plain"] |= {"q01": [0, 5], "q99": [2, 5]}
    path, state = copy("groot"), np.float32([0, 7, 7, 3, 9])
    for processing, expected in [
        ({}, [0, 3, 7, 1, 0]),
        ({"apply_sincos_state_encoding": True, "clip_outliers": False}, [0, 1, 3, 7, 2, 0]),
        ({"exclude_state": True}, [0] * 5),
    ]:
        processor = processor_of(path, (modalities, statistics), **processing)
        assert processor.scaled(state)["state"].tolist() == expected


def test_a_history_goes_by_time_and_then_by_camera(copy, libero, set_of, caplog):
    path = describe(copy("groot"), {"libero_sim": robot(frames=(-3, 0))})
    processor = model_at(path).processor()

    def shown(main, wrist):
        seen = Observation({"wrist_image": wrist, "image": main}, np.zeros(8), "go")
        return processor.inputs(seen, np.zeros(processor.noise_shape)).pictures

    expected = [processor.picture(frame) for frame in (A, C, B, A)]
    assert np.array_equal(shown(np.stack([A, B]), np.stack([C, A])), expected) and not caplog.text
    with pytest.raises(CalibError, match=r"sees 2 frames of image, not 1.*repeat its first frame"):
        shown(A, C)
    with pytest.raises(CalibError, match="sees 2 frames of image, not 3"):
        shown(np.stack([A, B, C]), A)
    samples = set_of(path, "content=observations")
    assert [list(map(datasets.step_shown, s["images.image"])) for s in samples] == [[0, 0], [8, 11]]


def test_a_datasets_modality_file_places_the_groups_and_cameras(copy, tmp_path, set_of):
    path = describe(copy("groot"), {"libero_sim": robot({"b": 2, "a": 3}, {"a": 2})})
    columns = {"observation.state": slice(0, 5), "observation.hand": slice(5, 8)}
    data = datasets.lerobot(
        tmp_path / "data", datasets.episodes(1), image_mode="RGB", columns=columns
    )
    named = {
        "state": {
            "a": {"start": 1, "end": 4},
            "b": {"start": 1, "end": 3, "original_key": "observation.hand"},
        },
        "action": {"a": {"start": 4, "end": 6}},
        "video": {
            key: {"original_key": f"observation.images.{stored}"}
            for key, stored in zip(policies.CAMERAS, policies.CAMERAS[::-1], strict=True)
        },
    }
    (data / "meta/modality.json").write_text(json.dumps(named))
    sample, steps = set_of(path, "content=observations", data=data)[0], datasets.episode(0)
    np.testing.assert_allclose(
        sample["state"], steps["observation/state"][0, [6, 7, 1, 2, 3]], 1e-6
    )
    np.testing.assert_allclose(sample["actions"], steps["action"][:4, 4:6], 1e-6)
    assert np.array_equal(sample["images.image"], steps["observation/wrist_image"][0])
    for action, message in [
        ({"z": named["action"]["a"]}, "takes the action groups a"),
        ({"a": {"start": 6, "end": 8}}, "columns 6 to 8 of the 7"),
    ]:
        edit_json(data / "meta/modality.json", action=action)
        with pytest.raises(CalibError, match=message):
            set_of(path, data=data)


@pytest.mark.parametrize(
    ("changes", "rules", "message"),
    [
        ({"state_history_length": 2}, None, "state_history_length = 2"),
        ({"vl_self_attention_cfg": None}, None, "more than the 0 blocks"),
        ({"action_horizon": 3}, None, "at most 3 actions"),
        ({}, [POSE | {"state_key": "arm", "format": "XYZ_ROTVEC"}, ABSOLUTE], "XYZ_ROTVEC"),
        ({}, [ABSOLUTE, RELATIVE], "no such group of 1 values"),
    ],
)
def test_what_would_run_wrongly_is_refused(changes, rules, message, copy):
    path = describe(copy("groot"), {"libero_sim": robot(rules=rules)})
    edit_json(path / "config.json", **changes)
    with pytest.raises(CalibError, match=message):
        calib.load_policy(path)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((1, 2), [[30, 83]]),
        ((2, 3), [[2, 16, 196], [30, 76, 16]]),
        ((3, 5), [[0, 8, 16, 80, 255], [4, 43, 46, 59, 130], [7, 78, 76, 39, 4]]),
    ],
)
def test_resizing_gives_opencvs_values(size, expected):
    picture = np.uint8([[0, 10, 21, 255], [7, 101, 50, 4]])[..., None].repeat(3, axis=2)
    assert resize_by_area(picture, size)[..., 0].tolist() == expected


def test_lerobots_own_step_for_relative_actions_is_refused_and_not_left_out(tmp_path):
    path = groot.for_lerobot(tmp_path / "lerobot")
    policies.set_step(path, "relative_actions_processor", enabled=False)
    model_at(path)
    policies.set_step(path, "relative_actions_processor", enabled=True)
    with pytest.raises(CalibError, match="relative_actions_processor"):
        model_at(path)
