from functools import cache

import pytest
import torch

from tests.support import datasets, policies


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CALIB_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a SmolVLA with random weights. With `always`, its statistics give only that action."""

    @cache
    def make(cameras=("top",), state=4, action=4, chunk=4, always=None):
        path = tmp_path_factory.mktemp("tiny") / "policy"
        policies.smolvla(path, cameras, state, action, chunk_size=chunk)
        if always is not None:
            fixed = {"mean": torch.zeros(action) + torch.tensor(always), "std": torch.zeros(action)}
            policies.write_statistics(path, policies.statistics(state), fixed)
        return path

    return make


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return datasets.lerobot(tmp_path_factory.mktemp("data"), datasets.episodes(), image_mode="RGB")


@pytest.fixture
def constant(tiny):
    return lambda value: tiny(always=value)


@pytest.fixture
def two_cameras(tiny):
    return tiny(cameras=("top", "wrist"))
