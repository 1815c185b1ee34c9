"""GR00T N1.7: a Qwen3-VL reads images and the task, and a flow-matching transformer reads that."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from calib.base.errors import CalibError, shortlist, suggest
from calib.base.options import Options
from calib.contracts.dataset import Dataset
from calib.contracts.engine import Flow
from calib.contracts.model import ModelOptions
from calib.contracts.sample import Sample
from calib.contracts.tensor_index import TensorIndex, Use
from calib.files.arrays import Array, ComputedArray, StoredArray, widened
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.groot.embodiments import Embodiment, LeRobotEmbodiments, NativeEmbodiments
from calib.plugins.models.groot.feed import GrootFeed
from calib.plugins.models.groot.processor import GrootProcessor
from calib.plugins.models.groot.settings import BACKBONE, Sizes
from calib.policy.model import PolicyModel
from calib.processing.qwen_images import CHAT_TEMPLATE, ImageSettings
from calib.processing.text import Vocabulary, read_chat_template

if TYPE_CHECKING:
    from calib.nn.network import Network

_NATIVE, _RELEASED = "Gr00tN1d7", "nvidia/GR00T-N1.7-3B"
_OTHER_NAMES = {"libero_panda": "libero_sim"}
_LIBERO_ACTIONS = 8


class GrootOptions(ModelOptions):
    locations = ModelOptions.locations | {"base_model"}

    embodiment: str | None = None
    base: str | None = None
    base_model: str | None = None
    sizes: Sizes | None = None
    """A LeRobot checkpoint's sizes, once read. A set or a compact policy then needs no
    `base_model`."""


@dataclass(frozen=True)
class Backbone:
    """The backbone's small files, which no GR00T checkpoint holds."""

    checkpoint: Checkpoint
    config: dict[str, Any]
    vocabulary: Vocabulary
    template: str
    images: ImageSettings


@dataclass(frozen=True, kw_only=True)
class EmbodiedTensors(TensorIndex):
    """Gives one row of the weights that exist for each embodiment, as a compact policy has them."""

    row: Callable[[], int]

    def stored(self, name: str) -> StoredArray:
        every = super().stored(name)
        if not name.endswith((".W", ".b")) or self.checkpoint.compact:
            return every
        if (row := self.row()) >= every.shape[0]:
            raise CalibError(
                f"The embodiment has the id {row}, and {self.checkpoint.label} has weights for "
                f"{every.shape[0]}. Use the files of one training run."
            )
        one = replace(every, shape=(1, *every.shape[1:]))
        if isinstance(one, ComputedArray):
            return replace(one, compute=lambda: every.map()[row : row + 1])
        return replace(one, offset=every.offset + row * one.nbytes)

    def as_saved(self, name: str, values: StoredArray) -> StoredArray:
        if not name.endswith((".W", ".b")):
            return values
        every = super().stored(name)

        def joined() -> Array:
            rows = widened(every.read()).astype(np.float32)
            rows[self.row()] = widened(values.read())[0]
            return rows

        return ComputedArray(every.path, 0, np.dtype(np.float32), every.shape, joined)


class Groot(PolicyModel):
    types = (_NATIVE, "groot")
    robot_option = "embodiment"
    options: GrootOptions

    def __init__(self, options: GrootOptions) -> None:
        super().__init__(options)
        checkpoint = self.checkpoint = options.open_checkpoint(options.checkpoint)
        self.config = checkpoint.config("groot", *self.types)
        self.is_native = checkpoint.type == _NATIVE
        self.root = "" if self.is_native else "_groot_model."
        self.embodiments = (
            NativeEmbodiments(checkpoint)
            if self.is_native
            else LeRobotEmbodiments(checkpoint, self.config)
        )
        compact = checkpoint.compact
        self.robots = [compact.model["embodiment"]] if compact else self.embodiments.tags
        settled: dict[str, Any] = {"sizes": None}
        if options.embodiment or len(self.robots) == 1:
            settled["embodiment"] = self._tag(options.embodiment or self.robots[0])
        if not self.is_native:
            with suppress(CalibError):  # It is raised when the sizes are needed.
                settled["sizes"] = self.sizes
        self.options = options.model_copy(update=settled)

    @classmethod
    def for_datasets(cls, options: Options, datasets: Sequence[Dataset]) -> Self:
        assert isinstance(options, GrootOptions)
        model = cls(options)
        if model.options.embodiment is None:
            raise model._undecided([tag for tag in model.robots if model._fits(tag, datasets[0])])
        return model

    @cached_property
    def sizes(self) -> Sizes:
        if not isinstance(self.embodiments, LeRobotEmbodiments):
            return Sizes.read(self.config, f"config.json of {self.checkpoint.label}")
        own, sizes = self.embodiments.config, self.options.sizes
        if sizes is None:
            try:
                location = self.options.base_model or own.base_model_path or _RELEASED
                base = Checkpoint(location, key="model.base_model")
                sizes = Sizes.read(base.config("groot", _NATIVE), f"config.json of {base.label}")
            except CalibError as error:
                raise CalibError(
                    f"{error}\nLeRobot takes the sizes of {self.checkpoint.label} from the model "
                    f"that it was fine-tuned from. Give that, as in model.base_model={_RELEASED}. "
                    "Only its config.json is read."
                ) from None
        steps = own.num_inference_timesteps or sizes.num_inference_timesteps
        return sizes.model_copy(
            update={
                "num_inference_timesteps": steps,
                "model_name": self.embodiments.encoding.model_name,
            }
        )

    @cached_property
    def backbone(self) -> Backbone:
        named = self.sizes.model_name
        try:
            base = self.checkpoint.base(self.options.base, named)
            return Backbone(
                base,
                base.config("groot's model.base", "qwen3_vl"),
                Vocabulary(base),
                read_chat_template(base, CHAT_TEMPLATE),
                ImageSettings.read(base.json("preprocessor_config.json")),
            )
        except CalibError as error:
            raise CalibError(
                f"{error}\nGR00T's tokenizer and backbone settings are those of {BACKBONE}, which "
                "is gated. Accept its terms on Hugging Face, and run `hf auth login`. Or copy its "
                f"small files with `hf download {BACKBONE} --exclude '*.safetensors' --local-dir "
                "backbone`, and give model.base=backbone."
            ) from None

    @cached_property
    def base(self) -> Checkpoint:  # type: ignore[override]
        return self.backbone.checkpoint

    @cached_property
    def vocabulary(self) -> Vocabulary:  # type: ignore[override]
        return self.backbone.vocabulary

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.sizes.backbone_embedding_dim

    @property
    def actions_per_chunk(self) -> int | None:
        """LeRobot executes at most 8 for a fine-tune of NVIDIA's LIBERO checkpoint, which is what
        a decoding step with that embodiment shows."""
        stated, embodiments = super().actions_per_chunk, self.embodiments
        decodes = isinstance(embodiments, LeRobotEmbodiments) and embodiments.decodes
        if decodes and "libero_sim" in self.robots:
            return min(stated or _LIBERO_ACTIONS, _LIBERO_ACTIONS)
        return stated

    @property
    def visual(self) -> str:
        return f"{self.root}backbone.model.model.visual"

    @property
    def usual_steps(self) -> int:  # type: ignore[override]
        return self.sizes.num_inference_timesteps

    @property
    def tensors(self) -> TensorIndex:
        vlm, visual = f"{self.root}backbone.model", self.visual
        return EmbodiedTensors(
            self.checkpoint,
            language=f"{vlm}.model.language_model",
            lm_head=f"{vlm}.lm_head.weight",
            parts={
                f"{visual}.": "vision",
                f"{visual}.merger.": "connector",
                f"{visual}.deepstack_merger_list.": "connector",
                f"{vlm}.lm_head.": "language",
            },
            unread=[f"{vlm}.lm_head.*", f"{vlm}.model.language_model.norm.*"],
            row=lambda: self.embodiment.row,
        )

    @cached_property
    def embodiment(self) -> Embodiment:
        if self.options.embodiment is None:
            raise self._undecided()
        return self.embodiments.embodiment(self.options.embodiment, self.sizes.action_horizon)

    def processor(self, robot: str | None = None) -> GrootProcessor:
        if robot is None:
            return GrootProcessor(self.embodiment, self)
        return GrootProcessor(self.embodiments.embodiment(robot, self.sizes.action_horizon), self)

    def feed(self, dataset: Dataset) -> GrootFeed:
        processor = self.processor()
        processor.require_complete()
        return GrootFeed(dataset, processor, self.is_native)

    def loop(self, use: Use, sample: Sample) -> Flow:
        """Its time rises from the noise to the actions, and is given as the number of a bucket."""
        steps, buckets = self.num_steps or self.usual_steps, self.sizes.num_timestep_buckets
        return Flow([int(step / steps * buckets) for step in range(steps)], direction=1)

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.groot.network import GrootNetwork

        return GrootNetwork(self, use)

    def in_real_units(self, normalized: Array, sample: Sample) -> Array:
        return self.processor().actions(normalized, sample)

    def _tag(self, asked: str) -> str:
        """The checkpoint's own spelling of an embodiment. NVIDIA's commands write it in
        capitals."""
        by_name = {tag.lower(): tag for tag in self.robots}
        if tag := by_name.get(asked.lower()) or by_name.get(_OTHER_NAMES.get(asked.lower(), "")):
            return tag
        owner = "a compact policy, which keeps one" if self.checkpoint.compact else "the checkpoint"
        raise CalibError(
            f"model.embodiment={asked} is not in {owner}. {suggest(asked, self.robots)}"
        )

    def _fits(self, tag: str, dataset: Dataset) -> bool:
        with suppress(CalibError):
            return bool(GrootFeed(dataset, self.processor(tag), self.is_native))
        return False

    def _undecided(self, fitting: Sequence[str] = ()) -> CalibError:
        fits = f" The data fits {shortlist(fitting, 30)}." if fitting else ""
        return CalibError(
            f"{self.checkpoint.label} knows several embodiments, and does not say which it was "
            f"trained for: {shortlist(self.robots, 30)}.{fits} Choose one, as in "
            f"model.embodiment={(fitting or self.robots)[0]}"
        )
