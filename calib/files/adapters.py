"""PEFT's LoRA adapters: which one counts, its settings, and merging it as each matrix is read."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.files.arrays import Array, ComputedArray, StoredArray, index_safetensors, widened
from calib.files.documents import read_json
from calib.files.model_folders import ADAPTER_WEIGHTS
from calib.files.sealed import validated
from calib.files.source import Source
from calib.files.weight_files import Entry, require_float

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
Scale = Callable[[str, int], float]
"""The factor of B A, from a layer's name and its rank."""

_FACTOR = re.compile(
    r"(?P<layer>.+)\.lora_(?P<role>(?:embedding_)?[AB]|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<kind>weight|bias))?"
)
_PEFT_MODEL = re.compile(r"(?<![^.])base_model\.model\.")
_WRAPPED = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
_RESPELT = re.compile(r"(?<![^.])((model|vision_model|language_model)\.|action_(?=time_mlp))")
"""The parts of a name that upstream's loaders add or drop between a file and its model."""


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


def is_factor(name: str) -> bool:
    return "lora_" in name and bool(_FACTOR.fullmatch(name))


def with_lora(
    base: Mapping[str, Entry], saved: Mapping[str, Entry], scale: Scale, label: str
) -> dict[str, Entry]:
    """The tensors of the plain model, given those that peft `saved`.

    Those are an adapter for `base`, or else a whole state dict. Factors that have no matrix keep
    their names, so that they are missed later.
    """
    saved = {_PEFT_MODEL.sub("", name, 1): entry for name, entry in saved.items()}
    factors = {name: found for name in saved if (found := _FACTOR.fullmatch(name))}
    if len(adapters := {found["adapter"] for found in factors.values()}) > 1:
        raise CalibError(
            f"{label} holds several adapters ({shortlist(sorted(map(str, adapters)))}), and does "
            "not say which were active. Merge those with peft, and save the model again."
        )
    plain, spelling = dict(base), _spelling_in(base)
    # An adapter has each retrained module under its plain name, and may repeat its biases.
    copies = (".original_module.", ".modules_to_save.") if base else (".original_module.",)
    for name, entry in saved.items():
        if name not in factors and not any(mark in name for mark in copies):
            plain[spelling(_WRAPPED.sub("", name))] = entry
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, found in factors.items():
        layers[found["layer"]]["bias" if found["kind"] == "bias" else found["role"]] = name
    for layer, names in layers.items():
        weight, bias = spelling(f"{layer}.weight"), spelling(f"{layer}.bias")
        if weight not in plain or ("bias" in names and bias not in plain):
            plain |= {spelling(name): saved[name] for name in names.values()}
            continue
        update = _Update(layer, {role: saved[name] for role, name in names.items()}, scale, label)
        plain[weight] = Entry(plain[weight].file, partial(update.weight, plain[weight]))
        if "bias" in names:
            plain[bias] = Entry(plain[bias].file, partial(update.bias, plain[bias]))
    return plain


def untied(
    base: Mapping[str, Entry], tied: Sequence[str], saved: Mapping[str, Entry]
) -> Mapping[str, Entry]:
    """Give a `tied` tensor both of its names if an adapter changes one, so the other is kept."""
    layers = tuple(_RESPELT.sub("", name).removesuffix("weight") for name in tied)
    names = (_RESPELT.sub("", _PEFT_MODEL.sub("", name, 1)) for name in saved)
    held = [base[name] for name in tied if name in base]
    if held and any(name.startswith(layers) for name in names):
        return {**dict.fromkeys(tied, held[0]), **base}
    return base


def _spelling_in(base: Mapping[str, Entry]) -> Callable[[str], str]:
    """An adapter has the names of the loaded model, which the base's file may spell otherwise."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in base:
        alike[_RESPELT.sub("", name)].append(name)
    lacks_root = bool(base) and not any(name.startswith("model.") for name in base)

    def spelling(name: str) -> str:
        found = alike.get(_RESPELT.sub("", name), [])
        return found[0] if len(found) == 1 else name.removeprefix("model." * lacks_root)

    return spelling


@dataclass(frozen=True)
class _Update:
    """What LoRA adds to one linear layer, convolution or token table."""

    layer: str
    factors: Mapping[str, Entry]
    scale: Scale
    label: str

    def weight(self, entry: Entry) -> StoredArray:
        """W + scale × B A. DoRA then gives each output's weights the length that it learnt."""
        base, (down, up) = entry.array(), self._pair()
        require_float(self.label, f"{self.layer}.weight", base)
        # A table is stored with its inputs first. A linear layer never is, so peft disregards
        # fan_in_fan_out for it.
        is_table, rank = "embedding_A" in self.factors, down.shape[0]
        outputs, *inputs = base.shape[::-1] if is_table else base.shape
        lengths = self.factors["magnitude_vector"].array() if self._is_dora else None
        fits = down.shape[1:] == tuple(inputs) and _sizes(up) == _without_ones(outputs, rank)
        if not fits or (lengths and _sizes(lengths) != _without_ones(outputs)):
            raise self._misfit()
        scale = np.float32(self.scale(self.layer, rank))

        def merged() -> Array:
            rows = (scale * _values(up).reshape(outputs, rank)) @ _values(down).reshape(rank, -1)
            rows += _values(base).T if is_table else _values(base).reshape(rows.shape)
            if lengths:
                rows *= (_values(lengths).ravel() / np.linalg.norm(rows, axis=1))[:, None]
            return np.ascontiguousarray(rows.T) if is_table else rows.reshape(base.shape)

        return ComputedArray(base.path, base.offset, np.dtype(np.float32), base.shape, merged)

    def bias(self, entry: Entry) -> StoredArray:
        """With `lora_bias`, B has a bias of its own."""
        base, added = entry.array(), self.factors["bias"].array()
        if added.shape != base.shape or self._is_dora:
            raise self._misfit()
        scale = np.float32(self.scale(self.layer, self._pair()[0].shape[0]))

        def merged() -> Array:
            return np.asarray(_values(base) + scale * _values(added))

        return ComputedArray(base.path, base.offset, np.dtype(np.float32), base.shape, merged)

    @property
    def _is_dora(self) -> bool:
        return "magnitude_vector" in self.factors

    def _pair(self) -> tuple[StoredArray, StoredArray]:
        for roles in (("A", "B"), ("embedding_A", "embedding_B")):
            if self.factors.keys() - {"bias", "magnitude_vector"} == set(roles):
                down, up = (self.factors[role].array() for role in roles)
                for factor in (down, up):
                    require_float(self.label, f"the LoRA of {self.layer}", factor)
                if len(down.shape) > 1 and down.shape[0]:
                    return down, up
        raise self._misfit()

    def _misfit(self) -> CalibError:
        return CalibError(
            f"The LoRA of {self.layer} in {self.label} is incomplete, or does not fit its matrix. "
            "Use an adapter with the model that it was trained on."
        )


def _values(stored: StoredArray) -> Array:
    return widened(stored.map()).astype(np.float32, copy=False)


def _sizes(stored: StoredArray) -> list[int]:
    return _without_ones(*stored.shape)


def _without_ones(*shape: int) -> list[int]:
    """For a convolution, peft pads the shapes of B and of DoRA's lengths with ones."""
    return [size for size in shape if size != 1]
