import pytest
from filelock import FileLock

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
def trained_policy(tmp_path_factory, worker_id, needs_reference):
    """The small trained SmolVLA, joined with SmolVLM2's published weights: 0.5 GB."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if worker_id != "master" else own) / "trained"
    with FileLock(folder.with_suffix(".lock")):  # One for all of xdist's workers.
        if not folder.exists():
            succeed(POLICY / "make_checkpoint.py", own / "unfinished")
            (own / "unfinished").rename(folder)
    return folder
