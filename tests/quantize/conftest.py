import pytest

import calib
from calib.quantize.language.pipeline import quantize
from calib.quantize.settings import QuantizeSettings
from tests.support import checkpoints


@pytest.fixture(scope="session")
def sets(tmp_path_factory, libero):
    """Of an OpenVLA-OFT whose Llama is 256 wide, as the K-quants need."""
    folder = tmp_path_factory.mktemp("wide")
    job = [
        "model=openvla",
        f"model.checkpoint={checkpoints.openvla(folder / 'model', width=256, depth=2)}",
    ]
    job += [
        "dataset=libero_spatial",
        f"dataset.path={libero}",
        "model.num_images=1",
        "sampler.frames_per_episode=2",
    ]
    parts = {"set": "calibration", "holdout": "holdout"}
    return {
        key: str(calib.collect(*job, f"sampler.part={part}", f"output_dir={folder / part}").path)
        for key, part in parts.items()
    }


@pytest.fixture
def make(sets, llama_cpp):
    def make(**options):
        rounds = options.get("type", "Q4_0") not in (None, "export")
        usual = sets if rounds else {"set": sets["set"]}
        return quantize(QuantizeSettings(**usual | {"llama_cpp": str(llama_cpp)} | options))

    return make
