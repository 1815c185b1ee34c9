"""What a release promises: what users stored with it opens whole in every later one."""

import json

import numpy as np
import pytest

import calib
from calib.files.compact import verify_compact
from calib.files.fingerprints import fingerprint
from calib.quantize.measures import relative_error
from calib.sets.verify import find_damage
from tests.support.running import ROOT

RELEASED = ROOT / "tests/released"
DIGESTS = json.loads((RELEASED / "digests.json").read_text())


def digest(samples):
    arrays = [{key: (a.dtype.name, a.shape, a.tobytes()) for key, a in s.items()} for s in samples]
    return fingerprint(arrays, samples.frames.to_pylist())


@pytest.mark.parametrize("name", DIGESTS)
def test_released_sets_open_whole(name):
    samples = calib.load(RELEASED / name)
    assert find_damage(samples.metadata_path) == [] and digest(samples) == DIGESTS[name]


@pytest.mark.parametrize("unpack", [False, True])
def test_a_released_compact_policy_is_whole_and_acts_the_same(unpack):
    """It is a tiny SmolVLA at bits=3, whose original no longer exists."""
    folder = RELEASED / "1.1.0"
    types = {record.type for record in verify_compact(folder / "policy").tensors.values()}
    assert types >= {"N1", "N2", "N3", "IQ4_NL", "Q8_0"}
    samples = calib.load(folder / "observations")
    seen = [samples.observation(index) for index in range(len(samples))]
    policy = calib.load_policy(folder / "policy", unpack=unpack)
    actions = policy.act_on(seen, [sample["noise"] for sample in samples])
    np.testing.assert_allclose(actions, np.load(folder / "actions.npy"), atol=1e-4)


@pytest.mark.parametrize("name", ["onnx", "policy"])
def test_a_released_onnx_policy_and_its_w8a8_weights_are_whole_and_act_the_same(name):
    """Another order of adding moves some inputs to their next level, which gives about 0.003."""
    folder = RELEASED / "1.2.0"
    assert set(verify_compact(folder / name).types.values()) == {"W8A8", "W8A8_R", "Q4_0", "Q8_0"}
    actions = calib.load_policy(folder / name).act_on(calib.load(RELEASED / "1.1.0/observations"))
    assert relative_error(actions, np.load(folder / "actions.npy")) < 0.01


def test_a_released_recording_opens_whole():
    """Each value of a step is its number, and ten more in the second episode."""
    recording = calib.open_dataset(RELEASED / "1.1.0/recording")
    assert [(episode.task, episode.length) for episode in recording.episodes] == [("wave", 3)] * 2
    for episode, levels in enumerate([[0, 1, 2], [10, 11, 12]]):
        signals = recording.signals(episode)
        assert signals.state.tolist() == [[level, 0.5] for level in levels]
        assert signals.action.tolist() == [[step] * 4 for step in range(3)]
        frames = recording.images(episode, range(3), "top")
        assert frames.shape == (3, 8, 8, 3) and (levels == frames.T).all()
