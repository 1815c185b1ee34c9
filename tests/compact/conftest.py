from importlib.metadata import EntryPoint

import pytest

import calib
from calib.base import registry
from tests.policy.conftest import tiny
from tests.support import policies
from tests.support.running import ROOT

__all__ = ["tiny"]

EXAMPLE = ROOT / "examples/policy"
QUICK = ["sampler.frames=4", "holdout_frames=4", "method=plain"]


@pytest.fixture(scope="session")
def data(libero):
    return ["dataset=libero_spatial", f"dataset.path={libero}"]


@pytest.fixture(scope="session")
def job(tiny, data):
    """The overrides of a quick run on a tiny SmolVLA."""
    return [f"model.checkpoint={tiny('smolvla')}", *data, *QUICK]


@pytest.fixture(scope="session")
def made(job, tmp_path_factory):
    """The result of that job. Never change it."""
    return calib.quantize_policy(*job, output_dir=tmp_path_factory.mktemp("made"))


@pytest.fixture(scope="session")
def player(tmp_path_factory):
    """The overrides of a quick run on a policy with the example's camera, state and actions."""
    path = policies.smolvla(tmp_path_factory.mktemp("player") / "original", ("top",), 4, 4)
    return [f"model.checkpoint={path}", f"dataset.path={EXAMPLE / 'dataset'}", *QUICK]


@pytest.fixture
def course(monkeypatch):
    """The override that chooses a simulator whose every step is free."""
    entry = EntryPoint("course", "tests.evaluate.course:Course", "calib.simulators")
    entries = [*registry._entries(), entry]
    monkeypatch.setattr(registry, "_entries", lambda: entries)
    return "+simulator={plugin:course,episodes:1,max_steps:6}"
