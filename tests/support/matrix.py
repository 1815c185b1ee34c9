"""One model against every dataset format, sampler and output format."""

from itertools import product

from calib import CalibError
from calib.cli.composition import compose_request
from calib.cli.request import read_settings
from calib.job.runner import run
from calib.sets.verify import find_damage
from tests.support import datasets

ONE = {"episodes": 1, "frames_per_episode": 1}
SAMPLERS = {
    "stratified": ONE,
    "uniform": {"frames": 1},
    "keyframe": ONE,
    "window": ONE | {"length": 2},
    "replay": {},
}


def check_every_combination(job, folder):
    """Each gives a set that verifies, or is refused before anything is written. Counts the sets."""
    base = read_settings(compose_request("config", job))
    written = 0
    for kind, write in datasets.WRITERS.items():
        dataset = {
            "plugin": kind,
            "path": str(write(folder / kind, datasets.episodes(2))),
            "fps": 10,
        }
        dataset |= {"convention": "libero"} if kind in ("rlds", "lerobot") else {}
        source = None
        for sampler, format_name in product(SAMPLERS, ("bin", "safetensors", "actquant")):
            output = folder / f"{kind}-{sampler}-{format_name}"
            options = SAMPLERS[sampler] or {"source": source}
            changes = {
                "parts": [base.parts[0].model_copy(update={"dataset": dataset})],
                "sampler": {"plugin": sampler, **options},
                "format": {"plugin": format_name},
                "output_dir": str(output),
            }
            try:
                samples = run(base.model_copy(update=changes)).samples
            except CalibError as error:
                assert not output.exists() and "damaged" not in str(error), error
                continue
            assert find_damage(samples.metadata_path) == [] and samples[0]
            source, written = str(output), written + 1
    return written
