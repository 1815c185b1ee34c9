"""The original script's flags, as the overrides that mean the same."""

import argparse
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path

import yaml

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.cli.overrides import as_text


def translate_flags(arguments: Sequence[str]) -> list[str]:
    """Replace any flags of the original script by overrides, and say which those are."""
    flags, rest = _parser().parse_known_args(arguments)
    if all(value is None for value in vars(flags).values()):
        return list(arguments)
    overrides = _overrides(flags)
    # A key that is also given as an override takes that value.
    given = {argument.split("=")[0] for argument in rest}
    overrides = [item for item in overrides if item.split("=")[0] not in given] + rest
    log.info("Equivalent: python -m calib %s", shlex.join(overrides))
    return overrides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("calib", add_help=False, allow_abbrev=False)
    for flag in ("vla_path", "data_root_dir", "dataset_name", "output_path"):
        parser.add_argument(f"--{flag}")
    for flag in ("num_episodes", "num_images_in_input", "batch_size", "seed"):
        parser.add_argument(f"--{flag}", type=int)
    parser.add_argument("--num_diffusion_steps_train", "--num_diffusion_steps", type=int)
    parser.add_argument("--num_diffusion_steps_inference", type=int)
    for flag in ("use_proprio", "use_film", "use_diffusion", "use_l1_regression", "targets_only"):
        parser.add_argument(f"--{flag}", type=_boolean, nargs="?", const=True)
    return parser


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"write True or False, not '{text}'")
    return text.lower() == "true"


def _overrides(flags: argparse.Namespace) -> list[str]:
    known = yaml.safe_load(files("calib.conf").joinpath("original_script.yaml").read_bytes())
    name = flags.dataset_name or known["dataset_name"]
    if flags.output_path and (flags.output_path.endswith("/") or Path(flags.output_path).is_dir()):
        raise CalibError(
            f"--output_path names a file, such as {Path(flags.output_path, 'calib.bin')}."
        )
    output = Path(flags.output_path) if flags.output_path else None
    texts = {
        "model": known["model"],
        "dataset": next(
            v for pattern, v in known["datasets"].items() if fnmatchcase(name, pattern)
        ),
        "dataset.name": name,
        "dataset.path": flags.data_root_dir,
        "model.checkpoint": flags.vla_path,
        "model.statistics": "dataset",
        "output_dir": output and str(output.parent),
        "name": output and output.stem,
    }
    is_l1 = flags.use_l1_regression and not flags.use_diffusion  # The script had L1 on by default.
    values = {
        "model.num_images": flags.num_images_in_input,
        "model.proprio": {True: "auto", False: False, None: None}[flags.use_proprio],
        "model.film": flags.use_film,
        "model.diffusion": False if is_l1 else flags.use_diffusion,
        "model.diffusion_training_steps": flags.num_diffusion_steps_train,
        "model.diffusion_steps": flags.num_diffusion_steps_inference,
        "sampler.episodes": -1 if flags.num_episodes is None else flags.num_episodes,
        "sampler.frames_per_episode": -1,
        "batch_size": flags.batch_size,
        "seed": flags.seed,
        "targets_only": flags.targets_only,
    }
    return [
        *(f"{key}={as_text(text)}" for key, text in texts.items() if text is not None),
        *(f"{key}={str(value).lower()}" for key, value in values.items() if value is not None),
    ]
