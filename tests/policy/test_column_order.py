"""A dataset's columns reach the policy in the checkpoint's order, by their names."""

import json

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.job.merge import merge
from tests.support import datasets, groot, policies
from tests.support.running import edit_json

JOINTS = [f"{side}_{part}.pos" for side in ("left", "right") for part in ("a", "b", "c", "grip")]
SAME, ROLLED = list(range(8)), [3, 4, 5, 6, 7, 0, 1, 2]


def recording(root, action=SAME, state=None, names=JOINTS):
    """One recording, with its columns stored in the given orders."""
    steps = datasets.episode(0)
    orders = {"observation.state": state or action, "action": action}
    steps["action"] = np.hstack([steps["action"], steps["action"][:, :1] / 2])[:, action]
    steps["observation/state"] = steps["observation/state"][:, state or action]
    datasets.lerobot(root, [steps], image_mode="RGB")
    features = json.loads((root / "meta/info.json").read_text())["features"]
    for key, order in orders.items():
        features[key]["names"] = [names[column] for column in order]
    edit_json(root / "meta/info.json", features=features)
    return root


def collect(checkpoint, data, *overrides):
    where = [f"dataset.path={data}"] if data else ["dataset=mixture"]
    job = [f"model.checkpoint={checkpoint}", "content=observations", "sampler.frames=2"]
    return calib.collect(*job, *where, *overrides)


def values(samples, index=0):
    return np.vstack([samples.observation(index).state, samples[index]["actions"]])


def doubts(samples):
    return [warning for warning in samples.provenance["warnings"] if "order" in warning]


@pytest.fixture(scope="module")
def nameless(tmp_path_factory):
    return policies.smolvla(tmp_path_factory.mktemp("nameless"), action=8)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    return policies.pi05(tmp_path_factory.mktemp("named"), action=8, action_feature_names=JOINTS)


@pytest.fixture(params=["pi05", "groot", "eo1"])
def with_names(request, named, tmp_path):
    if request.param == "pi05":
        return named
    if request.param == "groot":
        path = groot.for_lerobot(tmp_path / "groot", action_feature_names=JOINTS)
        policies.write_statistics(path, policies.statistics(8), policies.statistics(8))
        return path
    path = policies.eo1(tmp_path / "eo1", action=policies.statistics(8))
    stated = json.loads((path / "processor_config.json").read_text())
    for feature in stated["robot_config"]["features"]["lab.arm"].values():
        feature["names"] = {"motors": JOINTS}
    policies.write(path, {"processor_config.json": stated})
    return path


def test_columns_are_put_into_the_checkpoints_order(with_names, tmp_path):
    expected = collect(with_names, recording(tmp_path / "same"))
    rolled = collect(with_names, recording(tmp_path / "rolled", ROLLED))
    assert np.array_equal(values(rolled), values(expected))
    assert not doubts(rolled) and not doubts(expected)
    assert rolled.record.provenance.datasets[0].fed_names("action") == JOINTS


def test_older_names_count_and_the_stored_order_can_be_kept(named, tmp_path):
    expected = values(collect(named, recording(tmp_path / "same")))
    older = [f"main_{name.removesuffix('.pos')}" for name in JOINTS]
    data = recording(tmp_path / "older", ROLLED, names=older)
    assert np.array_equal(values(collect(named, data)), expected)
    as_stored = collect(named, data, "dataset.column_order=stored")
    assert np.array_equal(values(as_stored), expected[:, ROLLED])


def test_a_state_in_another_order_than_its_actions_is_doubted(named, tmp_path):
    samples = collect(named, recording(tmp_path / "state", state=ROLLED))
    assert np.array_equal(values(samples), values(collect(named, recording(tmp_path / "same"))))
    assert "dataset.column_order=stored" in doubts(samples)[0]


def test_names_that_half_agree_are_refused_only_if_out_of_place(named, tmp_path):
    names = [*JOINTS[:7], "claw"]
    expected = collect(named, recording(tmp_path / "same", names=names))
    assert not doubts(expected)
    data = recording(tmp_path / "rolled", ROLLED, names=names)
    with pytest.raises(CalibError, match=r"left_a\.pos in another column"):
        collect(named, data)
    told = collect(named, data, f"dataset.column_order=[{','.join(names)}]")
    assert np.array_equal(values(told), values(expected))
    with pytest.raises(CalibError, match="must list every column"):
        collect(named, data, "dataset.column_order=[claw]")


def test_datasets_in_two_orders_never_share_a_set_unordered(named, nameless, tmp_path):
    roots = recording(tmp_path / "same"), recording(tmp_path / "rolled", ROLLED)
    parts = f"dataset.parts=[{roots[0]},{roots[1]}]"
    with pytest.raises(CalibError, match=r"same and rolled have .* different columns"):
        collect(nameless, None, parts)
    with pytest.raises(CalibError, match="different columns"):
        merge([collect(nameless, root) for root in roots], tmp_path / "merged")
    order = f"dataset.column_order=[{','.join(JOINTS)}]"
    for checkpoint, keys in ((named, []), (nameless, [order])):
        mixed = collect(checkpoint, None, parts, "sampler.frames=24", *keys)
        assert np.array_equal(values(mixed, 3), values(mixed, 15))


def test_a_convention_is_refused_where_the_gripper_is_named_elsewhere(tiny, tmp_path):
    root = datasets.lerobot(tmp_path / "arm", datasets.episodes(1), image_mode="RGB")
    features = json.loads((root / "meta/info.json").read_text())["features"]
    features["action"]["names"] = ["gripper", *"xyzabc"]
    edit_json(root / "meta/info.json", features=features)
    with pytest.raises(CalibError, match="has gripper in column 0"):
        collect(tiny("openvla_oft"), root, "dataset.convention=libero")
