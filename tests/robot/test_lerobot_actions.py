"""The plugin against LeRobot's own classes. `make test-robot` runs it."""

import copy
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest

pytest.importorskip("lerobot_policy_calib", reason="LeRobot and its plugin are not installed")

import torch
from lerobot.configs import PreTrainedConfig, RTCAttentionSchedule
from lerobot.inference import ExecutionMode, FeatureSpec, ObservationSnapshot, PolicyRunner
from lerobot.policies import RTCConfig, get_policy_class, make_pre_post_processors
from lerobot.processor import bind_relative_anchor

from tests.robot.originals import MOTORS, RENAMES, fine_tune, shrink
from tests.support.targets import show_difference, write
from tests.upstream.cases import read_expected
from tests.upstream.in_lerobot import LOADERS, lerobots_actions


def load(location, *flags):
    config = PreTrainedConfig.from_pretrained(location, cli_overrides=list(flags))
    policy = get_policy_class(config.type).from_pretrained(location, config=config)
    return policy, *make_pre_post_processors(config, location)


@pytest.fixture(scope="module", params=["smolvla", "pi0", "pi05"])
def pair(request, tmp_path_factory):
    """LeRobot's policy with its processors, and the folder of its unrounded ONNX policy."""
    root = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        theirs = fine_tune(request.param, root)
    return theirs, write("onnx", root / "original", root, "F32", "F32").folder


def frame(seed, count=1):
    random = torch.Generator().manual_seed(seed)
    shape = (count, 3, 48, 64)
    images = {key: torch.randint(256, shape, generator=random) / 255 for key in RENAMES}
    state = torch.rand(count, 6, generator=random) * 2 - 1
    return images | {"observation.state": state, "task": ["open the drawer"] * count}


def assert_close(what, found, expected):
    show_difference(what, found.numpy(), expected.numpy())
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def play(policy, before, after):
    """Two robots for 11 steps, each with a new observation, which takes three chunks."""
    torch.manual_seed(1)
    policy.reset()
    bind_relative_anchor(policy, before)
    with torch.no_grad():
        return torch.stack([after(policy.select_action(before(frame(n, 2)))) for n in range(11)])


def test_the_same_seed_gives_the_same_actions(pair):
    theirs, folder = pair
    ours = load(folder)
    assert_close("Plain", play(*ours), play(*theirs))
    names = getattr(theirs[0].config, "action_feature_names", None)
    assert ours[0].config.action_feature_names == names


def test_a_new_episode_plays_nothing_of_the_last_ones_chunk(pair):
    ours = load(pair[1])
    assert torch.equal(play(*ours), play(*ours))


def go_on(parts, rtc):
    """Two chunks as LeRobot's rollout and server make them. The second goes on from the first."""
    policy, before, after = copy.copy(parts[0]), *copy.deepcopy(parts[1:])
    policy.config.rtc_config, before.steps[0].rename_map = rtc, {}
    getattr(policy, "init_rtc_processor", lambda: None)()
    state, action = (
        FeatureSpec(name, (6,), "float32", names=MOTORS, semantics="any")
        for name in ("observation.state", "action")
    )
    images = [FeatureSpec(key, (48, 64, 3), "uint8", "rgb", (), "any") for key in RENAMES.values()]
    mode = ExecutionMode.RTC_GUIDED
    about = {"features": (*images, state), "action_feature": action, "modes": (mode,)}
    runner = PolicyRunner(policy, before, after, action_interval=0.1, **about)

    def predict(seed, **left_over):
        seen = frame(seed)
        given = {new: (seen[old][0] * 255).round().byte() for old, new in RENAMES.items()}
        given = {key: image.permute(1, 2, 0).numpy() for key, image in given.items()}
        given["observation.state"] = seen["observation.state"][0].numpy()
        torch.manual_seed(seed)
        return runner.predict(ObservationSnapshot(given, 0, "go"), mode=mode, **left_over)

    first = predict(0)
    guided = predict(
        1,
        inference_delay=2,
        model_continuation=first.model_actions[5:],
        canonical_continuation=first.canonical_actions[5:],
    )
    assert (guided.canonical_actions - predict(1).canonical_actions).abs().max() > 0.1
    return guided.canonical_actions


@pytest.mark.parametrize("schedule", RTCAttentionSchedule)
@pytest.mark.parametrize("weight", [10, 3])
def test_so_does_real_time_chunking(schedule, weight, pair):
    rtc = RTCConfig(prefix_attention_schedule=schedule, max_guidance_weight=weight)
    assert_close("Guided", go_on(load(pair[1]), rtc), go_on(pair[0], rtc))


@pytest.mark.parametrize("horizon", [None, 3])
def test_only_the_horizon_of_a_longer_left_over_counts(horizon, pair):
    """LeRobot's own commands cut it first, but its classes do not rely on that."""
    policy, before, _ = load(pair[1])
    policy.config.rtc_config = RTCConfig(execution_horizon=4)
    seen, noise, left_over = before(frame(0)), torch.randn(1, 12, 32), torch.rand(9, 6)
    predict = partial(policy.predict_action_chunk, seen, noise, execution_horizon=horizon)
    whole, cut = (predict(prev_chunk_left_over=left_over[:end]) for end in (None, horizon or 4))
    assert torch.equal(whole, cut)


def test_it_loads_from_the_hub(pair, hub_here):
    hub_here.repositories["lab/small"] = pair[1]
    assert torch.equal(play(*load("lab/small")), play(*load(pair[1])))


def test_its_flags(pair):
    policy, before, _ = load(pair[1], "--num_steps=1", "--threads=1", '--absent_cameras=["top"]')
    seen = frame(0)
    del seen["observation.images.top"]
    assert policy.predict_action_chunk(before(seen)).shape == (1, 12, 6)
    assert len(policy.adapter.policy.engine.loop({}).times) == 1
    with pytest.raises(ValueError, match="n_action_steps=13 is not valid"):
        load(pair[1], "--n_action_steps=13")


@pytest.mark.parametrize("name", LOADERS)
def test_the_stored_answers_of_tests_upstream_are_lerobots(name, tmp_path):
    found = torch.tensor(lerobots_actions(name, tmp_path / name))
    torch.testing.assert_close(found, torch.tensor(read_expected(name)), rtol=0, atol=1e-4)


def test_without_calib_it_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "lerobot_policy_calib.modeling_calib", raising=False)
    monkeypatch.setitem(sys.modules, "calib", None)
    with pytest.raises(ImportError, match=r"pip install \./packages/robot"):
        get_policy_class("calib")


def test_installing_calib_changed_none_of_lerobots_packages():
    lines = Path(sys.prefix, "before-calib.txt").read_text().split()
    before = dict(line.split("==") for line in lines)
    assert {"lerobot", "torch", "transformers"} <= before.keys()
    assert {name: version(name) for name in before} == before
