"""OpenVLA and OpenVLA-OFT, read straight from the checkpoint's files."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from calib.base import limits
from calib.base.errors import CalibError, shortlist, suggest
from calib.base.notices import log, warn
from calib.base.options import Options
from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.engine import Loop
from calib.contracts.model import PolicyOptions
from calib.contracts.processor import Processor
from calib.contracts.sample import Sample
from calib.contracts.tensor_index import TensorIndex, Use, count_layers
from calib.files.checkpoint import Checkpoint
from calib.files.weight_files import SUFFIXES
from calib.plugins.models.openvla.feed import OpenVLAFeed
from calib.plugins.models.openvla.processor import (
    ALOHA_JOINTS,
    OpenVLAProcessor,
    action_width,
    chunk_shape,
    has_state_statistics,
)
from calib.plugins.models.openvla.variants import (
    FILM,
    NOISE_PREDICTOR,
    FilmTensors,
    Schedule,
    film_scale,
)
from calib.policy.model import PolicyModel
from calib.policy.statistics import StatisticsSource
from calib.processing.text import Vocabulary

if TYPE_CHECKING:
    from calib.nn.network import Network
    from calib.policy.policy import Policy

_RELEASED = "moojink/openvla-7b-oft-finetuned-libero-"
_SUITES = {"spatial", "object", "goal", "10"}
_ALL_SUITES = "spatial-object-goal-10"
_STATISTICS, _OFT_ADAPTER = "dataset_statistics.json", "lora_adapter"
_SUPPORTED = {
    "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
    "use_fused_vision_backbone": True,
    "image_sizes": [224, 224],
    "image_resize_strategy": "resize-naive",
    "n_action_bins": 256,
}
_OFT_MODULES = {
    "action_head": "action_head",
    "proprio_projector": "proprio_projector",
    "noisy_action_projector": "noisy_action_projector",
    FILM: "vision_backbone",
}
"""The start of each module's file name, by the prefix of its tensors."""
_HEAD_UNUSED = (
    "has an OFT action head, so it was not trained to decode action tokens. Use model=openvla_oft, "
    "and leave out model.layout."
)
_Count = Annotated[int, Field(ge=1, le=limits.CHUNK)]


class OpenVLAOptions(PolicyOptions):
    checkpoint: str | None = "openvla/openvla-7b"
    layout: Literal["oft", "autoregressive"] = "oft"
    num_images: Annotated[int, Field(ge=1, le=3)] = 2
    chunk: _Count | None = None
    center_crop: bool | Literal["auto"] = "auto"
    jpeg: bool | Literal["auto"] = "auto"
    pad_tail: bool = False
    head: Literal["auto", "tokens"] = "auto"
    proprio: bool | Literal["auto"] = "auto"
    statistics: StatisticsSource = "auto"
    unnorm_key: str | None = None
    film: bool | Literal["auto"] = "auto"
    diffusion: bool | Literal["auto"] = "auto"
    diffusion_steps: _Count | None = None
    diffusion_training_steps: _Count | None = None


class OpenVLA(PolicyModel):
    types = ("openvla",)
    robot_option = "unnorm_key"
    step_options = ("num_steps", "diffusion_steps")
    options: OpenVLAOptions

    def __init__(self, options: OpenVLAOptions) -> None:
        super().__init__(options)
        if options.checkpoint is None:
            raise CalibError(
                "OpenVLA-OFT has released checkpoints only for the LIBERO suites. "
                "Give yours with model.checkpoint=FOLDER."
            )
        checkpoint = self.checkpoint = options.open_checkpoint(options.checkpoint)
        self.config = checkpoint.config("openvla", *self.types)
        _require_supported(checkpoint, self.config)
        self._modules = _attach_modules(checkpoint)
        self.is_oft, self.has_head = options.layout == "oft", "action_head" in self._modules
        self.uses_proprio = self._choose_proprio()
        self.uses_film = self._is_variant("FiLM", FILM)
        self.schedule: Schedule | None = None
        """The sampling schedule, if the head is a diffusion head."""
        if options.head == "tokens" and self.has_head and self.is_oft:
            raise CalibError(
                f"{checkpoint.label} has an action head, so it was not trained on action tokens. "
                "Leave out model.head=tokens."
            )
        settled: dict[str, Any] = {}
        if self._is_variant("diffusion", "noisy_action_projector"):
            steps = options.num_steps or options.diffusion_steps
            self.schedule = Schedule.of(options.diffusion_training_steps, steps)
            # A compact policy records the weaker key, so that either can override it later.
            settled |= {"num_steps": None, "diffusion_steps": steps}
            self.usual_steps = len(self.schedule.times)
        kinds = {"FiLM": self.uses_film, "diffusion": self.schedule}
        self.variant = " and ".join(kind for kind, is_used in kinds.items() if is_used) or None
        self.uses_jpeg = bool(self.variant) if options.jpeg == "auto" else options.jpeg
        self.width = self.config["text_config"].get("hidden_size", 4096)
        self.vocabulary = Vocabulary(checkpoint)
        # The `means` and `stds` beside these differ in the third digit, and are not what runs.
        towers = checkpoint.json("preprocessor_config.json")["tvf_normalize_params"]
        self.pixel_mean, self.pixel_std = (
            np.array([tower[key] for tower in towers], np.float32) for key in ("mean", "std")
        )
        self.is_fine_tune = checkpoint.has(_STATISTICS)
        self.statistics = _statistics(checkpoint)
        self.robots = list(self.statistics)
        if options.center_crop == "auto":
            settled["center_crop"] = self._was_trained_on_crops
        self.options = options.model_copy(update=settled)

    @classmethod
    def defaults_for(cls, checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
        layout = given.get("layout") or ("oft" if _attach_modules(checkpoint) else "autoregressive")
        if layout != "oft":
            return {"layout": layout, "num_images": 1}
        stated = _statistics(checkpoint)
        keys = [key for key in stated if key == given.get("unnorm_key")] or list(stated)
        is_aloha = keys and all(action_width(stated[key]) == ALOHA_JOINTS for key in keys)
        return {"layout": layout, "center_crop": True} | ({"num_images": 3} if is_aloha else {})

    @classmethod
    def for_datasets(cls, options: Options, datasets: Sequence[Dataset]) -> Self:
        assert isinstance(options, OpenVLAOptions)
        suites = {d.name.removeprefix("libero_").removesuffix("_no_noops") for d in datasets}
        if options.checkpoint is None and suites <= _SUITES | {"4_task_suites"}:
            released = _RELEASED + (
                min(suites) if len(suites & _SUITES) == len(suites) == 1 else _ALL_SUITES
            )
            log.info("Using the checkpoint %s.", released)
            options = options.model_copy(update={"checkpoint": released})
        model = cls(options)
        if model.is_oft and not model.has_head:
            warn(
                f"{options.checkpoint} has no OFT action head, so no deployed policy sees this "
                "layout. Use model=openvla_oft for an OpenVLA-OFT policy, or "
                "model=openvla_autoregressive for plain OpenVLA."
            )
        elif model.has_head and not model.is_oft:
            warn(f"{options.checkpoint} {_HEAD_UNUSED}")
        return model

    @property
    def family(self) -> str:
        return f"openvla_{self.options.layout}"

    @property
    def tensors(self) -> TensorIndex:
        return FilmTensors(
            self.checkpoint,
            language="language_model.model",
            lm_head="language_model.lm_head.weight",
            parts={"vision_backbone.": "vision", f"{FILM}.": "vision", "projector.": "connector"},
            unread=self._unread(),
            is_tied=False,
        )

    def statistics_key(self, dataset: str) -> str | None:
        """The key that was asked for, or the dataset's, under any of the names that it goes by."""
        by_name = {key.lower(): key for key in self.statistics}
        name = (self.options.unnorm_key or dataset).lower()
        stem = {"bridge_dataset": "bridge_orig"}.get(name, name).removesuffix("_no_noops")
        found = next((by_name[n] for n in (name, stem, f"{stem}_no_noops") if n in by_name), None)
        if found is None and (asked := self.options.unnorm_key):
            hint = suggest(asked, self.statistics)
            raise CalibError(f"model.unnorm_key={asked} is not in the checkpoint. {hint}")
        return found

    def processor(self, robot: str | None = None) -> OpenVLAProcessor:
        known = self.robots
        key = robot or self.statistics_key("") or self.only_robot
        if key is None:
            raise CalibError(
                f"{self.checkpoint.label} has statistics for {shortlist(known, 30)}. "
                f"Say which robot this is, as in model.unnorm_key={known[0]}"
                if known
                else f"{self.checkpoint.label} has no statistics, so its actions would mean "
                f"nothing. Put the {_STATISTICS} of its training beside it."
            )
        return OpenVLAProcessor.from_statistics(self, key)

    def feed(self, dataset: Dataset) -> OpenVLAFeed:
        return OpenVLAFeed(dataset, self)

    def loop(self, use: Use, sample: Sample) -> Loop:
        if use == "calibrate":
            return Loop()
        if not self.is_oft:  # `prefill` gives the first of the action tokens.
            return Loop(range(math.prod(chunk_shape(sample)) - 1))
        return self.schedule or Loop()

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.openvla import network

        self._require_matching_head()
        if not self.is_oft and use != "calibrate":
            return network.AutoregressiveNetwork(self, use)
        return (network.DiffusionNetwork if self.schedule else network.OpenVLANetwork)(self, use)

    def policy(self, runtime: Runtime, processor: Processor | None = None, **how: bool) -> "Policy":
        processor = processor or self.deployed_processor()
        if processor.state_width:
            self.require_state_width(processor.state_width)
        return super().policy(runtime, processor, **how)

    def require_modules(self) -> None:
        """No file says whether an OFT run had an action head or read the state. Nearly all do both,
        so a policy that lacks either module acts only if a key says that this is meant."""
        checkpoint, file = self.checkpoint, "action_head--*_checkpoint.pt"
        if checkpoint.compact:
            return
        if self.has_head and not self.is_oft:
            raise CalibError(f"{checkpoint.label} {_HEAD_UNUSED}")
        if self.has_head:
            is_unsaid = self.options.proprio == "auto" and not self.uses_proprio
            if is_unsaid and any(map(has_state_statistics, self.statistics.values())):
                raise CalibError(
                    f"{checkpoint.label} has statistics for a state, and no proprio_projector--*_"
                    "checkpoint.pt. Restore that file, or add model.proprio=false if it was "
                    "trained without the state."
                )
            return
        if self.is_oft and self.options.head != "tokens":
            raise CalibError(
                f"{checkpoint.label} has no action head ({file}), which OFT saves unless it was "
                "trained on action tokens. Restore that file, or add model.head=tokens for such a "
                "run."
            )
        is_of_oft = checkpoint.source.walk(_OFT_ADAPTER) and not checkpoint.is_ignored(_OFT_ADAPTER)
        if is_of_oft and not self.is_oft:
            warn(
                f"{checkpoint.label} has OFT's {_OFT_ADAPTER} folder and no action head ({file}), "
                "so it runs as plain OpenVLA. If OFT trained it, restore that file, or add "
                "model.layout=oft model.head=tokens for a run on action tokens."
            )

    @cached_property
    def _projected_width(self) -> int:
        return self.checkpoint.tensor("proprio_projector.fc1.weight").shape[1]

    def require_state_width(self, given: int) -> None:
        if given != (takes := self._projected_width):
            raise CalibError(
                f"The state has {given} values, and the checkpoint's proprio_projector takes "
                f"{takes}. Name the right keys with dataset.state=[KEY,…], or leave it out "
                "with model.proprio=false."
            )

    def _unread(self) -> list[str]:
        """The towers end at their last block but one, and FiLM's replace those of the shards."""
        unread = ["language_model.lm_head.*"] if self.is_oft and self.has_head else []
        unread += ["vision_backbone.*"] if self.uses_film else []
        unread += [] if self.uses_proprio else ["proprio_projector.*"]
        for tower in ("vision_backbone.featurizer", "vision_backbone.fused_featurizer"):
            last = count_layers(self.checkpoint, f"{tower}.blocks") - 1
            unread += [f"*{tower}.{end}.*" for end in (f"blocks.{last}", "norm", "attn_pool")]
        return unread

    @property
    def _was_trained_on_crops(self) -> bool:
        """Upstream fine-tunes plain OpenVLA for LIBERO on random crops, and plays it on the
        central one. For other robots its scripts do not crop, and no file records the choice."""
        is_for_libero = bool(self.robots) and all("libero" in key.lower() for key in self.robots)
        return is_for_libero and not self.is_oft and not self._modules

    def _is_variant(self, name: str, module: str) -> bool:
        """Whether the checkpoint has this module. An option can only insist on what the files
        say."""
        option, label = name.lower(), self.checkpoint.label
        asked, is_present = getattr(self.options, option), module in self._modules
        file = f"{_OFT_MODULES[module]}--*_checkpoint.pt"
        if asked is True and not is_present:
            raise CalibError(
                f"model.{option}=true, and {label} has no {file}, so it is not a {name} "
                f"checkpoint. Restore that file, or use model.{option}=auto."
            )
        if is_present and (asked is False or not self.is_oft):
            cause = f"model.{option}=false" if self.is_oft else "model.layout=autoregressive"
            raise CalibError(
                f"{label} is a {name} checkpoint (it has {file}), and running it as a plain one "
                f"would be wrong. Leave out {cause}."
            )
        return is_present

    def _require_matching_head(self) -> None:
        """A set's embeddings depend on the kind of head, although they are made without it."""
        checkpoint = self.checkpoint
        file = checkpoint.attached.get("action_head")
        if file and not checkpoint.source.is_on_disk(file):
            return
        if bool(checkpoint.names_under(NOISE_PREDICTOR) if file else ()) != bool(self.schedule):
            raise CalibError(
                f"{checkpoint.label} has only one of the two files of a diffusion checkpoint: its "
                "action_head and its noisy_action_projector. Use the files of one training run."
            )

    def _choose_proprio(self) -> bool:
        possible = "proprio_projector" in self._modules and self.is_oft
        if self.options.proprio is True and not possible:
            raise CalibError(
                f"model.proprio=true needs the OFT layout and a proprio_projector--*_checkpoint.pt "
                f"in {self.options.checkpoint}. Use model.proprio=auto."
            )
        return possible and self.options.proprio is not False


def _require_supported(checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    for key, value in _SUPPORTED.items():
        if config.get(key, value) != value:
            raise CalibError(
                f"{checkpoint.label} has {key}={config[key]}, and only {value} is supported. "
                "Use a checkpoint derived from openvla-7b."
            )


def _attach_modules(checkpoint: Checkpoint) -> set[str]:
    """OFT keeps its extra modules in files of their own. Gives the names of those present."""
    files = [name for name in checkpoint.source.walk(depth=1) if not checkpoint.is_ignored(name)]
    for module, start in _OFT_MODULES.items():
        found = [name for name in files if start in name and name.endswith(SUFFIXES)]
        if len(found) > 1:
            raise CalibError(
                f"{checkpoint.label} has several of one module ({', '.join(found)}). "
                "Keep only the one that belongs to its weights, or name the others in model.ignore."
            )
        if found and not fnmatch(found[0], f"*{start}*checkpoint*.pt"):
            raise CalibError(
                f"{checkpoint.label} has {found[0]}, and OFT reads that module only from "
                f"{start}--STEP_checkpoint.pt. Restore that file, or if this one is left over, add "
                f"'model.ignore=[{found[0]}]'."
            )
        checkpoint.attached.update(zip([module], found, strict=False))
    checkpoint.lora_scales[FILM] = film_scale
    return set(checkpoint.attached)


def _statistics(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """A fine-tune's own replace those that it inherited. Upstream scales every column of the
    actions unless a mask says otherwise."""
    if checkpoint.has(_STATISTICS):
        stated = checkpoint.json(_STATISTICS)
    else:
        stated = checkpoint.json("config.json").get("norm_stats") or {}
    for robot in stated.values():
        if "action" in robot:
            robot["action"].setdefault("mask", [True] * action_width(robot))
    return stated
