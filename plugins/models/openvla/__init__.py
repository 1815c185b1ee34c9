"""OpenVLA and OpenVLA-OFT, read straight from the checkpoint's files."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from calib.base.errors import CalibError
from calib.base.notices import log, warn
from calib.base.options import Options
from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.model import Embedder, Feed, Model
from calib.plugins.models.openvla.feed import OpenVLAFeed
from calib.plugins.models.openvla.files import TABLE, OpenVLAFiles
from calib.plugins.models.openvla.options import OpenVLAOptions

if TYPE_CHECKING:
    from calib.contracts.language_model import LanguageModel

_RELEASED = "moojink/openvla-7b-oft-finetuned-libero-"
_SUITES = {"spatial", "object", "goal", "10"}
_ALL_SUITES = "spatial-object-goal-10"


class OpenVLA(Model):
    options: OpenVLAOptions

    def __init__(self, options: OpenVLAOptions) -> None:
        super().__init__(options)
        if options.checkpoint is None:
            raise CalibError(
                "OpenVLA-OFT has released checkpoints only for the LIBERO suites. "
                "Give yours with model.checkpoint=FOLDER."
            )
        self.files = OpenVLAFiles(options.checkpoint, options.revision)
        self.checkpoint = self.files.checkpoint
        self.uses_proprio = self._choose_proprio()
        self._state_width: int | None = None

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
        if options.layout == "oft" and model.files.action_head is None:
            warn(
                f"{options.checkpoint} has no OFT action head, so no deployed policy sees this "
                "layout. Use model=openvla_oft for an OpenVLA-OFT policy, or "
                "model=openvla_autoregressive for plain OpenVLA."
            )
        return model

    @property
    def width(self) -> int:
        return int(self.files.config["text_config"].get("hidden_size", 4096))

    def feed(self, dataset: Dataset) -> Feed:
        feed = OpenVLAFeed(dataset, self.files, self.options, self.uses_proprio)
        self._state_width = feed.layout["state_width"]
        return feed

    def fetch_weights(self) -> None:
        from calib.plugins.models.openvla.modules import PickledModule

        if self.uses_proprio and (name := self.files.proprio_projector):
            takes = PickledModule(self.files.checkpoint, name, Runtime())("fc1.weight").shape[1]
            if self._state_width not in (None, takes):
                raise CalibError(
                    f"The dataset has {self._state_width} state values, and {name} takes {takes}. "
                    "Name the right keys with dataset.state=[KEY,…], or leave the row out with "
                    "model.proprio=false."
                )
        self.files.checkpoint.fetch(["vision_backbone.", "projector.", TABLE])

    def embedder(self, runtime: Runtime) -> Embedder:
        from calib.plugins.models.openvla.embedder import OpenVLAEmbedder

        return OpenVLAEmbedder(self.files, runtime, self.options.layout == "oft", self.uses_proprio)

    def language_model(self, device: str = "cpu") -> "LanguageModel":
        from calib.plugins.models.openvla.decoder import OpenVLADecoder

        return OpenVLADecoder(self.files, self.options.layout == "oft", device)

    def _choose_proprio(self) -> bool:
        possible = self.files.proprio_projector is not None and self.options.layout == "oft"
        if self.options.proprio is True and not possible:
            raise CalibError(
                f"model.proprio=true needs the OFT layout and a proprio_projector--*_checkpoint.pt "
                f"in {self.options.checkpoint}. Use model.proprio=auto."
            )
        return possible and self.options.proprio is not False
