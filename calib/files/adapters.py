"""A PEFT adapter's files: whether a folder's adapter counts, its settings, and its base."""

import math
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.files.arrays import index_safetensors
from calib.files.documents import read_json
from calib.files.lora import is_factor
from calib.files.model_folders import ADAPTER_WEIGHTS
from calib.files.sealed import validated
from calib.files.source import Source

CONFIG = "adapter_config.json"
FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")
_MERGE = "Merge it with peft's merge_and_unload, and save the whole model."
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other ways to initialise LoRA, such as PiSSA and LoftQ, change the base's weights too."""
_APPLIED = ("use_rslora", "use_dora", "eva_config", "runtime_config")
_VARIANTS = re.compile(
    r"use_.*|.*_config|layer_replication|target_parameters|trainable_token_indices"
    r"|alora_invocation_tokens|ensure_weight_tying"
)
"""The settings that make an adapter more than LoRA. peft names each new one in these ways."""
_STEP = re.compile(r"checkpoint-\d+/")  # A trainer keeps an earlier step there.
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?$")


class LoraSettings(BaseModel):
    """What `adapter_config.json` says, with peft's defaults."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None

    def scale(self, layer: str, rank: int) -> float:
        if rank != (stated := _for_layer(self.rank_pattern, layer, self.r)):
            raise CalibError(
                f"The LoRA of {layer} has rank {rank}, and {CONFIG} says {stated}. "
                "Use the files of one training run."
            )
        alpha = _for_layer(self.alpha_pattern, layer, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def base(self) -> str | None:
        """OFT names the hub's cache on the machine that trained, which tells the repository."""
        named = self.base_model_name_or_path
        if named and (cached := _IN_HUB_CACHE.search(named)) and not Path(named).exists():
            return "{}/{}@{}".format(*cached.groups())
        return named


def read_lora_settings(path: Path) -> LoraSettings:
    stated = read_json(path)
    beyond = [key for key, value in stated.items() if value and _VARIANTS.fullmatch(key)]
    beyond += ["init_lora_weights"] * (stated.get("init_lora_weights", True) not in _PLAIN_STARTS)
    beyond += ["peft_type"] * (stated.get("peft_type") != "LORA")
    if refused := [f"{key}={stated.get(key)!s:.40}" for key in beyond if key not in _APPLIED]:
        raise CalibError(f"{path} has {shortlist(refused)}, which calib does not apply. {_MERGE}")
    return validated(LoraSettings, stated, path, "Restore the file.")


def _for_layer(patterns: Mapping[re.Pattern[str], float] | None, layer: str, usual: float) -> float:
    """The value of the first pattern that matches the layer's name from one of its dots on."""
    parts = layer.split(".")
    ends = [".".join(parts[start:]) for start in range(len(parts))]
    return next((v for key, v in (patterns or {}).items() if any(map(key.fullmatch, ends))), usual)


class Adapter(NamedTuple):
    """The names of an adapter's two files."""

    config: str
    weights: str

    @classmethod
    def in_folder(cls, source: Source, folder: str) -> "Adapter":
        config, *files = (posixpath.join(folder, name) for name in (CONFIG, *FILES))
        weights = next(filter(source.has, files), files[0])
        for name in (config, weights):
            if not source.has(name):
                raise CalibError(
                    f"{source.label} holds a PEFT adapter without its {name}. Restore that file."
                )
        return cls(config, weights)


def find_adapter(source: Source, is_ignored: Callable[[str], bool]) -> Adapter | None:
    """The adapter of a folder that has no whole weights. OFT keeps it in a subfolder."""
    names = (posixpath.split(name) for name in source.walk(depth=2) if not is_ignored(name))
    return _only_adapter(source, {folder for folder, name in names if name in (CONFIG, *FILES)})


def adapter_beside_weights(
    source: Source, config: Mapping[str, Any], is_ignored: Callable[[str], bool], has_base: bool
) -> Adapter | None:
    """The adapter of a folder that has whole weights too, if it is to be applied.

    `has_base` says that the user has named the weights to apply it to.
    """
    if config.get("use_peft") and source.has(CONFIG) and not any(map(is_ignored, FILES)):
        return Adapter.in_folder(source, "")  # This is LeRobot's own rule.
    names = (name for name in source.walk(depth=2) if posixpath.basename(name) in FILES)
    files = {posixpath.dirname(n): n for n in names if not (is_ignored(n) or _STEP.match(n))}
    if has_base:
        return _only_adapter(source, files)
    if config.get("model_type") == "openvla":
        files.pop("lora_adapter", None)  # OFT has merged it into the whole weights.
    if "use_peft" in config and (file := files.pop("", None)) and config["use_peft"]:
        warn(f"{source.label} has {file} without its {CONFIG}. As in LeRobot, it is not applied.")
    if files:
        raise _undecided(source, min(files.values()), f"add model.adapter_base={source.label}")
    return None


def require_no_stray_lora(source: Source, unread: Iterable[str]) -> None:
    """Refuse LoRA that lies beside the weights in a file of another name than peft's."""
    for name in unread:
        if name.endswith(".safetensors") and name not in FILES and _holds_lora(source, name):
            raise _undecided(source, name, f"name it {ADAPTER_WEIGHTS}, beside its {CONFIG}.")


def _holds_lora(source: Source, name: str) -> bool:
    if source.commit:  # On the hub, reading the header would take a download of the whole file.
        return "lora" in name.lower()
    with suppress(CalibError):
        return any(map(is_factor, index_safetensors(source.path(name))))
    return False


def _only_adapter(source: Source, folders: Iterable[str]) -> Adapter | None:
    """An adapter at the top comes before any in subfolders."""
    if len(found := sorted(folders)) > 1 and found[0]:
        raise CalibError(
            f"{source.label} holds several adapters: {shortlist(found)}. "
            f"Leave out all but one, as in 'model.ignore=[{found[0]}]'."
        )
    return Adapter.in_folder(source, found[0]) if found else None


def _undecided(source: Source, file: str, fix: str) -> CalibError:
    return CalibError(
        f"{source.label} holds both whole weights and an adapter, {file}, and does not say "
        f"whether it is merged into them. If it is, add 'model.ignore=[{file}]'. If not, {fix}"
    )
