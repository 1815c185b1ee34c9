"""One model against every pair of dataset format, sampler and output format."""

from itertools import combinations, product

import pytest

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
FORMATS = ("bin", "safetensors", "actquant")


def check_combinations(job, folder, refused):
    """Every pair of choices gives a set that verifies, but for those that `refused` names.

    Its keys are choices, such as "irasim" or "rlbench actquant". Each must be refused before
    anything is written, with a message that matches its value.
    """
    base = read_settings(compose_request("config", job))
    paths = {
        kind: str(write(folder / kind, datasets.episodes(2)))
        for kind, write in datasets.WRITERS.items()
    }
    sources = {}

    def build(kind, sampler, format_name):
        dataset = {"plugin": kind, "path": paths[kind], "fps": 10}
        dataset |= {"convention": "libero"} if kind in ("rlds", "lerobot") else {}
        changes = {
            "parts": [base.parts[0].model_copy(update={"dataset": dataset})],
            "sampler": {"plugin": sampler, **(SAMPLERS[sampler] or {"source": sources[kind]})},
            "format": {"plugin": format_name},
            "output_dir": str(folder / f"{kind}-{sampler}-{format_name}"),
        }
        return run(base.model_copy(update=changes)).samples

    causes = {
        choices: [key for key in refused if set(key.split()) <= set(choices)]
        for choices in product(paths, SAMPLERS, FORMATS)
    }
    for choices in _pairwise([choices for choices, keys in causes.items() if not keys]):
        samples = build(*choices)
        assert find_damage(samples.metadata_path) == [] and samples[0], choices
        sources[choices[0]] = str(samples.path)
    for key, message in refused.items():
        choices = next(choices for choices, keys in causes.items() if keys == [key])
        with pytest.raises(CalibError, match=message):
            build(*choices)
        assert not (folder / "-".join(choices)).exists()


def _pairwise(every):
    """Few of the combinations, in their order, that still hold every pair of choices."""
    pairs = {choices: set(combinations(choices, 2)) for choices in every}
    missing, kept = set().union(*pairs.values()), []
    while missing:
        kept.append(max(every, key=lambda choices: len(pairs[choices] & missing)))
        missing -= pairs[kept[-1]]
    return sorted(kept, key=every.index)
