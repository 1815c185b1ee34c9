import shutil

import pytest

import calib
from tests.support import checkpoints, groot, policies

BUILDERS = {
    "openvla_oft": checkpoints.openvla,
    "openvla_autoregressive": checkpoints.plain_openvla,
    "smolvlm": checkpoints.smolvlm,
    "smolvla": policies.smolvla,
    "pi0": policies.pi0,
    "pi05": policies.pi05,
    "groot": groot.native,
    "eo1": policies.eo1,
    "rynnvalue": policies.rynnvalue,
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny checkpoint. Never change it."""
    root = tmp_path_factory.mktemp("policies")
    builders = BUILDERS | {"eo1_for_lerobot": policies.eo1_for_lerobot}
    builders["openvla_oft_film"] = lambda path: checkpoints.add_film(checkpoints.openvla(path))
    builders["openvla_oft_diffusion"] = lambda p: checkpoints.add_diffusion(checkpoints.openvla(p))
    return lambda name: root / name if (root / name).exists() else builders[name](root / name)


@pytest.fixture
def copy(tiny, tmp_path):
    """A family's tiny checkpoint, to be changed."""
    return lambda name, to="copy": shutil.copytree(tiny(name), tmp_path / to)


@pytest.fixture
def set_of(libero):
    """A float32 set of the first and last step of an episode."""

    def collect(checkpoint, *overrides, data=libero):
        quick = ["sampler.episodes=1", "sampler.frames_per_episode=2", "dtype=float32"]
        where = [f"model.checkpoint={checkpoint}", f"dataset.path={data}"]
        where.append("dataset.convention=libero")
        return calib.collect("model=auto", "dataset=auto", *where, *quick, *overrides)

    return collect


@pytest.fixture(params=BUILDERS)
def family(request):
    return request.param
