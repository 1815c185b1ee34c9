from collections.abc import Sequence

import numpy as np
from PIL import Image

from calib.plugin import (
    Checkpoint,
    Dataset,
    ModelOptions,
    Normalizer,
    PolicyFeed,
    PolicyModel,
    Processor,
    Sample,
    Segment,
    Size,
    TensorIndex,
    Use,
    Vocabulary,
    named_cameras,
    runs,
    token_rows,
)


class Patchwork(PolicyModel):
    types = ("patchwork",)
    options: ModelOptions

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.checkpoint = Checkpoint(options.checkpoint, options.revision)
        self.config = self.checkpoint.config("patchwork", *self.types)
        self.vocabulary = Vocabulary(self.checkpoint)

    @property
    def width(self) -> int:
        return self.config["text_config"]["hidden_size"]

    @property
    def tensors(self) -> TensorIndex:
        parts = {"patch_proj.": "vision", "state_proj.": "connector"}
        return TensorIndex(self.checkpoint, "llama", lm_head="lm_head.weight", parts=parts)

    def processor(self, robot: str | None = None) -> "PatchworkProcessor":
        return PatchworkProcessor(self.config, self.vocabulary)

    def feed(self, dataset: Dataset) -> PolicyFeed:
        return PatchworkFeed(dataset, self.processor())

    def build(self, use: Use):
        from calib_example.network import PatchworkNetwork

        return PatchworkNetwork(self.tensors, self.config, use)


class PatchworkProcessor(Processor):
    needs_sizes = False  # `rows` does not read them, so no frame is decoded to find them.

    def __init__(self, config: dict, vocabulary: Vocabulary) -> None:
        self.config, self.vocabulary = config, vocabulary
        self.cameras, self.chunk = config["cameras"], config["chunk"]
        self.scale_state = Normalizer("MEAN_STD", config["state"])
        self.scale_action = Normalizer("MEAN_STD", config["action"])
        self.state_width, self.action_width = self.scale_state.width, self.scale_action.width
        self.statistics = "state and action by mean and deviation"

    def picture(self, frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize((self.config["image_size"],) * 2))

    def rows(self, task: str, state: np.ndarray | None, sizes: Sequence[Size]) -> Sample:
        ids = self.vocabulary.encode(task)
        patches = len(sizes) * (self.config["image_size"] // self.config["patch_size"]) ** 2
        segments = runs((Segment.IMAGE, patches), (Segment.TEXT, len(ids)), (Segment.STATE, 1))
        ids = np.pad(ids, (patches, 1))  # One for every row. Only those of text are looked up.
        return token_rows(ids, segments, "causal") | {
            "state": self.scale_state(state),
            "action_units": self.scale_action.units(self.action_width),
        }


class PatchworkFeed(PolicyFeed):
    def __init__(self, dataset: Dataset, processor: PatchworkProcessor) -> None:
        super().__init__(dataset, named_cameras(dataset, processor.cameras))
        self.processor = processor
