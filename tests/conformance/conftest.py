import pytest

from tests.conformance.reference import OPENVLA, POLICY, REFERENCE
from tests.support.running import succeed


@pytest.fixture(scope="session", autouse=True)
def needs_reference():
    if not REFERENCE.is_dir():
        pytest.skip("the reference data (../shared/reference) is not here")


@pytest.fixture(scope="session")
def full_checkpoint(tmp_path_factory, needs_reference):
    """OpenVLA's real towers and projector with random weights: 1.5 GB."""
    folder = tmp_path_factory.mktemp("full") / "checkpoint"
    script = REFERENCE / "openvla/make_checkpoint.py"
    succeed(script, OPENVLA / "manifest", folder)
    yield folder
    for shard in folder.glob("*.safetensors"):
        shard.unlink()


@pytest.fixture(scope="session")
def trained_policy(tmp_path_factory, needs_reference):
    """The small trained SmolVLA, joined with SmolVLM2's published weights: 0.5 GB."""
    folder = tmp_path_factory.mktemp("trained") / "checkpoint"
    succeed(POLICY / "make_checkpoint.py", folder)
    yield folder
    (folder / "model.safetensors").unlink()
