"""SmolVLM with one tile per camera: not a policy, but real weights that run anywhere."""

from typing import TYPE_CHECKING

from calib.contracts.dataset import Dataset
from calib.contracts.engine import Loop
from calib.contracts.model import ModelOptions
from calib.contracts.sample import Sample
from calib.contracts.tensor_index import TensorIndex, Use, ties_embeddings
from calib.plugins.models.smolvlm.processor import SmolVLMProcessor
from calib.policy.feed import PolicyFeed
from calib.policy.model import PolicyModel
from calib.policy.needs import any_cameras
from calib.processing.text import Vocabulary, read_chat_template

if TYPE_CHECKING:
    from calib.nn.network import Network

_SLOTS = ("image", "wrist_image", "second_wrist_image")


class SmolVLM(PolicyModel):
    types = ("idefics3", "smolvlm")
    answer_tokens = 7
    options: ModelOptions

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.checkpoint = options.open_checkpoint(options.checkpoint)
        self.config = self.checkpoint.config("smolvlm", *self.types)
        self.images = self.checkpoint.json("preprocessor_config.json")
        self.vocabulary = Vocabulary(self.checkpoint)
        self.template = read_chat_template(self.checkpoint)

    @property
    def width(self) -> int:
        return int(self.config["text_config"]["hidden_size"])

    @property
    def tensors(self) -> TensorIndex:
        return TensorIndex(
            self.checkpoint,
            language="model.text_model",
            lm_head="lm_head.weight",
            parts={"model.vision_model.": "vision", "model.connector.": "connector"},
            unread=(),
            is_tied=ties_embeddings(self.config),
        )

    def processor(self, robot: str | None = None) -> SmolVLMProcessor:
        processor = SmolVLMProcessor(self, _SLOTS)
        processor.spare_cameras = processor.cameras
        return processor

    def feed(self, dataset: Dataset) -> PolicyFeed:
        feed = PolicyFeed(dataset, any_cameras(dataset))
        # Its observations must suit the loaded policy, which knows no dataset's names.
        slots = [*_SLOTS, *list(feed.cameras)[len(_SLOTS) :]][: len(feed.cameras)]
        feed.processor = SmolVLMProcessor(self, slots)
        feed.processor.aliases = dict(zip(feed.cameras, slots, strict=True))
        return feed

    def loop(self, use: Use, sample: Sample) -> Loop:
        """The next token's logits come from `prefill`. Steps only decode a longer answer."""
        return Loop(())

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.smolvlm.network import SmolVLMNetwork

        return SmolVLMNetwork(self, use)
