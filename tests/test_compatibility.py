"""What a release promises: its files open, and its names stay. Add to the lists; never remove."""

import inspect
import json

import numpy as np
import pytest

import calib
from calib.base import registry
from calib.cli.composition import compose, composing, options_of, plain
from calib.cli.main import SET_COMMANDS
from calib.files.compact import verify_compact
from calib.files.fingerprints import fingerprint
from calib.sets.calibration_set import CalibrationSet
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


def configuration_keys():
    keys = {}
    with composing():
        for app in ("config", "quantize"):
            config = plain(compose(app, []))
            keys[app] = [*config, *(f"wandb.{key}" for key in config["wandb"])]
        for group in (*registry.GROUPS, "experiment"):
            for name in options_of(group):
                keys[f"{group}={name}"] = list(
                    plain(compose("config", [f"{group}={name}"])).get(group, ())
                )
    return keys


def test_released_configuration_keys_remain():
    current = configuration_keys()
    for option, keys in json.loads((RELEASED / "keys.json").read_text()).items():
        assert set(keys.split()) <= set(current[option]), option


def test_released_commands_and_functions_remain():
    assert set(SET_COMMANDS) >= {"list", "inspect", "verify", "convert", "merge", "push", "pull"}
    for function, parameters in [
        (calib.load, ["path", "attention"]),
        (calib.open_dataset, ["path", "split", "options"]),
        (calib.collect, ["overrides"]),
        (CalibrationSet.dataloader, ["self", "dtype", "batch_size", "device", "attention"]),
    ]:
        assert list(inspect.signature(function).parameters)[: len(parameters)] == parameters
    samples = calib.load(RELEASED / "1.0.0/bin")
    assert all(hasattr(samples, name) for name in ("frames", "metadata", "name", "path", "stored"))


def test_released_dataset_names_remain(libero):
    dataset = calib.open_dataset(libero, split="train")
    assert (dataset.episodes[3].task, dataset.episodes[3].length) == ("open the drawer", 12)
    assert (dataset.signals(3).state.shape, dataset.signals(3).action.shape) == ((12, 8), (12, 7))
    assert dataset.images(3, [0, 5], dataset.cameras[0]).shape == (2, 32, 32, 3)
