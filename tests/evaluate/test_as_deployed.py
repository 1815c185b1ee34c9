"""What is evaluated, and what it is compared with, are the policies that a robot would get."""

import json
import shutil
from pathlib import Path

import pytest

import calib
from calib.evaluate.pipeline import choose_loop
from calib.evaluate.settings import EvaluateSettings
from calib.files.compact import MANIFEST, read_manifest, write_manifest
from tests.support.targets import compacted, model_at


def policies(checkpoint, data, **keys):
    model = {"plugin": "auto", "checkpoint": str(checkpoint)}
    dataset = {"plugin": "auto", "path": str(data), "convention": "libero"}
    return choose_loop(EvaluateSettings(model=model, dataset=dataset, **keys))[0].policies


@pytest.fixture
def for_bridge(tiny_openvla):
    """Its only statistics are not named after the data, and imply a chunk of 5."""
    path = shutil.copytree(tiny_openvla, Path("original"))
    file = path / "dataset_statistics.json"
    file.write_text(json.dumps({"bridge_orig": json.loads(file.read_text()).popitem()[1]}))
    return path


def test_a_dataset_changes_neither_the_statistics_nor_the_chunk(for_bridge, libero):
    deployed = model_at(for_bridge).processor()
    for evaluated in policies(for_bridge, libero, baseline=str(for_bridge)):
        assert evaluated.processor.action.recorded() == deployed.action.recorded()
        assert evaluated.processor.chunk == deployed.chunk == 5


def test_the_chunk_of_a_set_and_so_of_a_compact_policy_is_the_heads(for_bridge, libero):
    feed = model_at(for_bridge, unnorm_key="bridge_orig").feed(
        calib.open_dataset(libero, convention="libero")
    )
    assert feed.choices["chunk"] == 5


def test_an_original_that_moved_gets_the_compact_policys_options(for_bridge, libero):
    original = model_at(for_bridge, center_crop=False, num_images=1)
    manifest = compacted(original, Path("policy").resolve(), {}).checkpoint.path(MANIFEST)
    made_from = {"provenance": {"checkpoint": original.checkpoint.describe()}}
    write_manifest(manifest, read_manifest(manifest).model_copy(update=made_from))
    moved = for_bridge.rename("moved")
    policy, baseline = policies("policy", libero, baseline=str(moved))
    assert baseline.describe()["checkpoint"] == str(moved.resolve())
    assert baseline.identity["options"] == policy.identity["options"]
