import pytest

from tests.support import authoring


@pytest.fixture
def package(tmp_path):
    """The example, installed, in a copy that the test may edit."""
    with authoring.installed(authoring.EXAMPLE, tmp_path / "site") as modules:
        yield modules


@pytest.fixture
def recording(tmp_path):
    return authoring.recording(tmp_path / "recording")


@pytest.fixture(scope="session")
def patchwork(tmp_path_factory):
    return authoring.patchwork(tmp_path_factory.mktemp("models") / "patchwork")


@pytest.fixture
def job(package, recording):
    """Overrides that use one plugin of each kind."""
    plugins = ["model=colours", "dataset=csv_png", "sampler=last", "format=npz"]
    return [*plugins, f"dataset.path={recording}", "sampler.episodes=3"]
