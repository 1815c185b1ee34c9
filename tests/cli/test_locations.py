"""A location alone is enough."""

import shlex

import pytest
from omegaconf import OmegaConf

import calib
from calib.cli.composition import with_readers
from calib.cli.main import main
from tests.support import datasets
from tests.support.running import ROOT


def test_a_model_and_a_dataset_are_told_from_their_locations(tiny_openvla, tmp_path):
    path = datasets.rlds(tmp_path / "my data, lr=1")
    keys = ["targets_only=true", "dataset.convention=libero"]
    main([f"model={tiny_openvla}", f"dataset={path}", *keys, "output_dir=typed"])
    typed = calib.load("typed")
    assert typed.provenance["model"]["plugin"] == "openvla"
    for samples in (
        calib.collect(*keys, model={"checkpoint": tiny_openvla}, dataset={"path": path}),
        calib.collect(*keys, model=tiny_openvla, dataset=path),
        calib.collect(*shlex.split(typed.provenance["command"])[3:]),
    ):
        assert samples.record.set.id == typed.record.set.id


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("dataset=a,b", "dataset=auto dataset.path=a,b"),
        ("dataset.path=a experiment=quantize", "dataset=auto dataset.path=a experiment=quantize"),
        ("dataset.path=a experiment=actquant", None),
        ("dataset.path=a dataset=rlds", None),
        ("dataset.path=null", None),
        ("dataset=demo", None),
        ("dataset=demo,a", None),
    ],
)
def test_an_option_that_was_chosen_stays(given, meant, tmp_path):
    for name in ("a", "b", "demo"):
        (tmp_path / name).mkdir()
    assert with_readers("config", given.split(), None) == (meant or given).split()


def test_a_smolvlm_checkpoint_alone_is_still_the_default_model(tiny_smolvlm):
    given = [f"model.checkpoint={tiny_smolvlm}"]
    assert with_readers("config", given, None) == given


@pytest.mark.parametrize(
    "family", ["openvla", "smolvla", "pi0", "pi05", "groot", "eo1", "rynnvalue"]
)
def test_a_familys_keys_need_not_its_name(family):
    own, auto = (OmegaConf.load(ROOT / f"conf/model/{name}.yaml") for name in (family, "auto"))
    assert set(own) - set(auto) <= {"defaults", "sizes"}  # The latter is calib's own record.


def test_a_key_without_its_group_is_pointed_to_it():
    with pytest.raises(calib.CalibError, match=r"Did you mean 'sampler\.frames'"):
        calib.collect(frames=64)
