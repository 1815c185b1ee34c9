"""The model contract: say what is needed, prepare without weights, embed a batch."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, PositiveFloat

from calib.base import limits
from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.options import ONE_IS_A_LIST, Options, Plugin
from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signals
from calib.contracts.sample import Content, Sample, sequence_length, stacked_pictures
from calib.contracts.sample import Inputs as Inputs
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.files.fingerprints import fingerprint


@dataclass(frozen=True)
class Moment:
    """The steps of an episode that one sample is made from, with that episode's signals."""

    pick: Pick
    signals: Signals
    seed: int

    @property
    def row(self) -> int:
        return self.signals.row(self.pick.step)

    @property
    def task(self) -> str:
        return self.signals.task[self.row]

    @property
    def rows(self) -> list[int]:
        return [self.signals.row(step) for step in self.pick.steps]

    def random(self, purpose: str) -> np.random.Generator:
        """A generator that depends on the seed and the pick, but not on the rest of the plan."""
        key = fingerprint(self.seed, purpose, self.pick.episode, self.pick.steps)
        return np.random.default_rng(int(key, 16))


Embedder = Callable[[Sequence[Inputs]], list[Sample]]
"""Gives each sample of a batch the arrays that need weights or pictures."""

Frames = Mapping[tuple[int, str, int], Array]
"""Decoded frames, by episode, camera and step."""


class Feed(ABC):
    """Turns one dataset's steps into one model's samples. Building it checks that the two fit, and
    loads no weights."""

    needs_instruction = True
    uses_targets = False
    """Whether a pick's `target_step` goes into its sample."""

    def __init__(self, dataset: Dataset, cameras: Mapping[str, str]) -> None:
        self.dataset = dataset
        self.cameras = dict(cameras)
        """The dataset's camera for each of the model's."""
        self.layout: dict[str, Any] = {}
        """The settings that decide a sample's shape. They must be equal throughout a set."""
        self.choices: dict[str, Any] = {}
        """What was chosen for this dataset, to be logged and recorded."""

    def usable(self, steps: Sequence[int]) -> Sequence[int]:
        """Which of an episode's steps can start a pick."""
        return steps

    def review(self, picks: Sequence[Pick]) -> None:
        """Called once with this dataset's part of the plan, to refuse it or warn about it."""
        if any(len(pick.steps) > 1 for pick in picks):
            warn("This model sees one step at a time: each sample shows its pick's first step.")

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        """The camera and step of each frame that the model sees, in order."""
        return [(camera, moment.pick.step) for camera in self.cameras.values()]

    def frames(self, moments: Sequence[Moment]) -> Frames:
        """Decode the moments' views together, since a video is far cheaper to read in one pass."""
        wanted = defaultdict(set)
        for moment in moments:
            for camera, step in self.views(moment):
                wanted[moment.pick.episode, camera].add(step)
        frames = {}
        for (episode, camera), steps in wanted.items():
            images = self.dataset.upright_images(episode, sorted(steps), camera)
            for step, image in zip(sorted(steps), images, strict=True):
                frames[episode, camera, step] = image
        return frames

    def picture(self, frame: Array) -> Array:
        """A frame as the model is shown it: cropped or resized, and still uint8."""
        return frame

    def pixels(self, inputs: Inputs) -> Sample:
        """A sample's pictures as the arrays that a network takes."""
        return stacked_pictures(inputs)

    @abstractmethod
    def prepare(self, moment: Moment) -> Sample:
        """The part of a sample that needs neither weights nor pixels: ids, positions and
        targets."""

    def policy_inputs(self, moment: Moment, frames: Sequence[Array]) -> Sample:
        """The whole policy's preprocessed inputs, for formats that hold no embeddings."""
        raise CalibError(
            "This format holds the inputs of OpenVLA-OFT or pi0.5 only. Use format=safetensors."
        )

    def clipped(self, sample: Sample) -> Array | None:
        """Which action values hit the limits of the normalisation, if it has any."""
        return None


class PolicyOptions(Options):
    """The options of every policy, whether or not it has a default checkpoint."""

    locations = frozenset({"checkpoint", "revision", "base", "adapter_base"})

    revision: str | None = None
    absent_cameras: Annotated[list[str], ONE_IS_A_LIST] | None = None
    """The cameras that the policy is to run without."""
    adapter_base: str | None = None
    """The checkpoint that an adapter is applied to, if not the one that it names."""
    lora_alpha: PositiveFloat | None = None
    """The alpha of LoRA factors that lie among the weights, with no `adapter_config.json`."""
    ignore: Annotated[list[str], ONE_IS_A_LIST] | None = None
    """Tensors, modules or adapters' files that are known to take no part in the policy."""
    num_steps: Annotated[int, Field(ge=1, le=limits.CHUNK)] | None = None
    """The steps of a flow or of diffusion, if not as many as the checkpoint says."""

    def open_checkpoint(self, location: str) -> Checkpoint:
        return Checkpoint(
            location,
            self.revision,
            adapter_base=self.adapter_base,
            lora_alpha=self.lora_alpha,
            ignore=self.ignore or (),
        )


class ModelOptions(PolicyOptions):
    checkpoint: str


class Model(Plugin, ABC):
    """Building a model reads its configuration. No weights are loaded until `embedder` is
    called."""

    content: ClassVar[Content] = "embeddings"
    checkpoint: Checkpoint | None = None
    base: Checkpoint | None = None
    """A second checkpoint that supplies the backbone's configuration or tokenizer."""
    width: int = 0
    """The language model's hidden size, or 0 if there is no language model."""

    @classmethod
    def for_datasets(cls, options: Options, datasets: Sequence[Dataset]) -> Self:
        """Build the model. Override this to choose defaults that depend on the data."""
        return cls(options)

    @abstractmethod
    def feed(self, dataset: Dataset) -> Feed: ...

    def fetch_weights(self) -> None:
        """Download the files that `embedder` reads."""
        return

    @abstractmethod
    def embedder(self, runtime: Runtime) -> Embedder: ...

    def embedded_bytes(self, sample: Sample, itemsize: int) -> int:
        """How much the embedder adds to a prepared sample, for checking the free space."""
        return sequence_length(sample) * self.width * itemsize
