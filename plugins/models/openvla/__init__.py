"""OpenVLA and OpenVLA-OFT, read straight from the checkpoint's files."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from calib.base import limits
from calib.base.errors import CalibError, shortlist, suggest
from calib.base.notices import log, warn
from calib.base.options import Options
from calib.contracts.dataset import Dataset
from calib.contracts.model import ModelOptions
from calib.contracts.tensor_index import TensorIndex, Use
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.openvla.feed import OpenVLAFeed
from calib.plugins.models.openvla.processor import OpenVLAProcessor
from calib.policy.model import PolicyModel
from calib.processing.text import Vocabulary

if TYPE_CHECKING:
    from calib.nn.network import Network

_RELEASED = "moojink/openvla-7b-oft-finetuned-libero-"
_SUITES = {"spatial", "object", "goal", "10"}
_ALL_SUITES = "spatial-object-goal-10"
_STATISTICS = "dataset_statistics.json"
_SUPPORTED = {
    "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
    "use_fused_vision_backbone": True,
    "image_sizes": [224, 224],
    "image_resize_strategy": "resize-naive",
    "n_action_bins": 256,
}
_REFUSED = {
    "vision_backbone": "FiLM checkpoint: its towers depend on the instruction",
    "noisy_action_projector": "diffusion checkpoint: its action rows hold noise",
}
_OFT_MODULES = ("action_head", "proprio_projector")


class OpenVLAOptions(Options):
    locations = ModelOptions.locations

    checkpoint: str | None = "openvla/openvla-7b"
    revision: str | None = None
    layout: Literal["oft", "autoregressive"] = "oft"
    num_images: Annotated[int, Field(ge=1, le=3)] = 2
    chunk: Annotated[int, Field(ge=1, le=limits.CHUNK)] | None = None
    center_crop: bool = False
    pad_tail: bool = False
    proprio: bool | Literal["auto"] = "auto"
    statistics: Literal["auto", "checkpoint", "dataset"] = "auto"
    unnorm_key: str | None = None


class OpenVLA(PolicyModel):
    types = ("openvla",)
    robot_option = "unnorm_key"
    options: OpenVLAOptions

    def __init__(self, options: OpenVLAOptions) -> None:
        super().__init__(options)
        if options.checkpoint is None:
            raise CalibError(
                "OpenVLA-OFT has released checkpoints only for the LIBERO suites. "
                "Give yours with model.checkpoint=FOLDER."
            )
        checkpoint = self.checkpoint = Checkpoint(options.checkpoint, options.revision)
        self.config = checkpoint.config("openvla", *self.types)
        _refuse_variants(checkpoint, self.config)
        self._modules = _attach_modules(checkpoint)
        self.is_oft, self.has_head = options.layout == "oft", "action_head" in self._modules
        self.uses_proprio = self._choose_proprio()
        self.vocabulary = Vocabulary(checkpoint)
        # The `means` and `stds` beside these differ in the third digit, and are not what runs.
        towers = checkpoint.json("preprocessor_config.json")["tvf_normalize_params"]
        self.pixel_mean, self.pixel_std = (
            np.array([tower[key] for tower in towers], np.float32) for key in ("mean", "std")
        )
        self.is_fine_tune = checkpoint.has(_STATISTICS)
        # A fine-tune's own statistics replace those that it inherited.
        self.statistics: Mapping[str, Any] = (
            checkpoint.json(_STATISTICS)
            if self.is_fine_tune
            else self.config.get("norm_stats") or {}
        )
        self.state_width: int | None = None
        """Of the latest processor, which the network's projector must take."""

    @classmethod
    def defaults_for(cls, checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
        layout = given.get("layout") or ("oft" if _attach_modules(checkpoint) else "autoregressive")
        as_deployed = {"center_crop": True} if layout == "oft" else {"num_images": 1}
        return {"layout": layout, **as_deployed}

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
        return model

    @property
    def family(self) -> str:
        return f"openvla_{self.options.layout}"

    @property
    def width(self) -> int:
        return int(self.config["text_config"].get("hidden_size", 4096))

    @property
    def robots(self) -> Sequence[str]:
        return list(self.statistics)

    @property
    def tensors(self) -> TensorIndex:
        return TensorIndex(
            self.checkpoint,
            language="language_model.model",
            lm_head="language_model.lm_head.weight",
            parts={"vision_backbone.": "vision", "projector.": "connector"},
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
        key = robot or self.statistics_key("") or (known[0] if len(known) == 1 else None)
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

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.openvla.network import OpenVLANetwork

        return OpenVLANetwork(self, use)

    def _choose_proprio(self) -> bool:
        possible = "proprio_projector" in self._modules and self.is_oft
        if self.options.proprio is True and not possible:
            raise CalibError(
                f"model.proprio=true needs the OFT layout and a proprio_projector--*_checkpoint.pt "
                f"in {self.options.checkpoint}. Use model.proprio=auto."
            )
        return possible and self.options.proprio is not False


def _refuse_variants(checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    for key, value in _SUPPORTED.items():
        if config.get(key, value) != value:
            raise CalibError(
                f"{checkpoint.label} has {key}={config[key]}, and only {value} is supported. "
                "Use a checkpoint derived from openvla-7b."
            )
    for module, what in _REFUSED.items():
        if found := _files_of(checkpoint, module):
            raise CalibError(
                f"{checkpoint.label} is a {what} ({found[0]}). That is not supported, and running "
                "it as a plain one would be wrong. Use an L1-regression checkpoint without FiLM."
            )


def _attach_modules(checkpoint: Checkpoint) -> set[str]:
    """OFT keeps its extra modules in files of their own. Gives the names of those present."""
    for module in _OFT_MODULES:
        found = _files_of(checkpoint, module)
        if len(found) > 1:
            raise CalibError(
                f"{checkpoint.label} has several of one module ({', '.join(found)}). "
                "Keep only the one that belongs to its weights."
            )
        checkpoint.attached.update(zip([module], found, strict=False))
    return set(checkpoint.attached)


def _files_of(checkpoint: Checkpoint, module: str) -> list[str]:
    return [n for n in checkpoint.source.walk(depth=1) if fnmatch(n, f"{module}--*checkpoint.pt")]
