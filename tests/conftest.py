import gc
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import calib
from tests.support import forking
from tests.support.composing import remember_own_files
from tests.support.hub import Hub, serving
from tests.support.running import ROOT

LONGEST = ("tests/conformance/", "tests/quantize/", "tests/job/", "tests/tracking/")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep every test, and every process that it starts, off the network and out of the home."""
    home = Path(tempfile.mkdtemp(prefix="calib"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray probes cloud metadata addresses.
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
        del os.environ[name]
    os.environ.update(
        HOME=str(home),
        CALIB_CACHE=str(home / "cache"),
        HF_HUB_DISABLE_TELEMETRY="1",
        ORT_DISABLE_TELEMETRY="1",
        SVT_LOG="0",
        THP_MEM_ALLOC_ENABLE="1",
        WANDB_MODE="disabled",
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_ERROR_REPORTING="false",
        WANDB_X_DISABLE_STATS="true",
        WANDB_X_DISABLE_META="true",
        WANDB_X_DISABLE_MACHINE_INFO="true",
        WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ADDRESS="local",
        RAY_TMPDIR=str(home),
    )
    forking.keep_environment()
    remember_own_files()
    gc.set_threshold(50_000)  # By default, a tenth of the time goes to searching torch for garbage.


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no process is left to finish one alone."""
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


@pytest.fixture(autouse=True)
def environment_restored():
    """A variable that a library left behind would make every later program start afresh."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def in_empty_folder(environment_restored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_openvla(tmp_path_factory):
    from tests.support import checkpoints  # Here, so that xdist's controller does not need torch.

    return checkpoints.openvla(tmp_path_factory.mktemp("models") / "openvla", depth=2)


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    from tests.support import checkpoints

    return checkpoints.smolvlm(tmp_path_factory.mktemp("models") / "smolvlm")


@pytest.fixture(scope="session")
def libero(tmp_path_factory):
    """A root with one suite: 3 tasks × 2 episodes × 12 steps."""
    from tests.support import datasets

    return datasets.rlds(tmp_path_factory.mktemp("rlds"))


@pytest.fixture
def openvla_job(tiny_openvla, libero):
    """The overrides of a quick job with 30 frames."""
    paths = [f"model.checkpoint={tiny_openvla}", f"dataset.path={libero}"]
    return ["model=openvla", "dataset=libero_spatial", *paths]


@pytest.fixture
def collect(openvla_job):
    return lambda *overrides: calib.collect(*openvla_job, *overrides)


@pytest.fixture
def collect_smolvlm(tiny_smolvlm):
    def collect(path, *overrides):
        model = f"model.checkpoint={tiny_smolvlm}"
        return calib.collect(model, "dataset=auto", f"dataset.path={path}", *overrides)

    return collect


@pytest.fixture
def hub(tmp_path):
    with serving(Hub, repositories={}, downloads=[], failures={}) as server:
        server.env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")}
        server.env["CALIB_CACHE"] = str(tmp_path / "cache")
        yield server


@pytest.fixture
def hub_here(hub, monkeypatch):
    """The stand-in hub for the test's own process, whose client has read the environment."""
    from huggingface_hub import constants

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", f"{hub.env['HF_HOME']}/hub")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("CALIB_CACHE", hub.env["CALIB_CACHE"])
    return hub


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs."""
    found = shutil.which(
        "llama-quantize", path=f"{ROOT}/.llama/bin{os.pathsep}{os.environ['PATH']}"
    )
    if found is None:
        assert not os.environ.get("CI"), "CI must install llama.cpp"
        pytest.skip("llama.cpp is not installed; `make llama` installs it")
    return Path(found).parent
