"""A model that is a whole policy. Its sets, its replay and its acting share one forward pass."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from calib.base.errors import CalibError
from calib.base.runtime import DType, Runtime, resolve_runtime
from calib.contracts.dataset import Dataset
from calib.contracts.engine import Flow, Loop
from calib.contracts.model import Embedder, Model
from calib.contracts.processor import Processor
from calib.contracts.sample import Sample, in_real_units
from calib.contracts.tensor_index import TensorIndex, Use
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.policy.feed import PolicyFeed
from calib.policy.policy import Policy
from calib.processing.text import Vocabulary

if TYPE_CHECKING:
    from calib.nn.network import Network
    from calib.policy.language_model import LanguageModel


class PolicyModel(Model):
    """A subclass reads the small files, and implements the abstract methods. Only `build` and the
    methods that load weights import torch."""

    types: ClassVar[Sequence[str]]
    """What the `model_type` or `type` of its `config.json` may be."""
    answer_tokens: ClassVar[int] = 0
    """For a model that answers in text: how many tokens of that are calibrated on."""
    robot_option: ClassVar[str | None] = None
    """The option that chooses among its `robots`."""
    step_options: ClassVar[Sequence[str]] = ("num_steps",)
    """The options that change its number of steps. A quantized policy's original gets none."""
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    variant: str | None = None
    """What sets this checkpoint apart within its family, in words."""
    robots: Sequence[str] = ()
    """The names of its statistics, if it has them for each robot or training set."""
    usual_steps: int | None = None
    """How many steps of a flow or of diffusion the checkpoint takes, if it takes any."""

    @classmethod
    def defaults_for(cls, checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
        """Under `model=auto`, the options that follow from the files."""
        return {}

    @property
    def family(self) -> str:
        """The option of `model=` that would open this checkpoint in the same way."""
        return type(self).__name__.lower()

    @property
    def original(self) -> str | None:
        """For a compact policy, where the checkpoint lay that it was made from."""
        compact = self.checkpoint.compact
        return None if compact is None else str(compact.provenance["checkpoint"]["location"])

    @property
    def only_robot(self) -> str | None:
        return self.robots[0] if len(self.robots) == 1 else None

    @property
    def implied_options(self) -> dict[str, str]:
        """The option that chooses the checkpoint's only robot. A policy acts with those statistics,
        whether or not the dataset has that robot's name."""
        option, only = self.robot_option, self.only_robot
        return {option: only} if option and only and not getattr(self.options, option) else {}

    @property
    def actions_per_chunk(self) -> int | None:
        """How many of a chunk's actions its own runtime executes, if the checkpoint says."""
        config = self.checkpoint.json("config.json") if self.checkpoint.has("config.json") else {}
        stated = config.get("n_action_steps")
        return stated if isinstance(stated, int) and stated > 0 else None

    @property
    def num_steps(self) -> int | None:
        """The steps that the policy is run with: `model.num_steps`, or else the checkpoint's."""
        asked: int | None = getattr(self.options, "num_steps", None)
        if asked and not self.usual_steps:
            raise CalibError(
                f"{self.checkpoint.label} has no flow or diffusion head, so it takes no steps. "
                "Leave out model.num_steps."
            )
        return asked or self.usual_steps

    def loop(self, use: Use, sample: Sample) -> Loop:
        """How the network's steps are run. By default a policy that takes steps follows the usual
        flow, and any other runs its head once."""
        return Flow.falling(steps) if (steps := self.num_steps) else Loop()

    @property
    @abstractmethod
    def tensors(self) -> TensorIndex: ...

    @abstractmethod
    def processor(self, robot: str | None = None) -> Processor:
        """A processor with the checkpoint's own statistics. `robot` outranks the options."""

    def deployed_processor(self, robot: str | None = None) -> Processor:
        """The processor to act with: it runs without the cameras that the user named as absent."""
        processor = self.processor(robot)
        processor.leave_out(getattr(self.options, "absent_cameras", None))
        return processor

    @abstractmethod
    def feed(self, dataset: Dataset) -> PolicyFeed: ...

    @abstractmethod
    def build(self, use: Use) -> "Network": ...

    def in_real_units(self, normalized: Array, sample: Sample) -> Array:
        """A replayed sample's actions. Override it where `Processor.actions` is overridden."""
        return in_real_units(normalized, sample)

    def network(self, use: Use = "act") -> "Network":
        """The network for this use, with no weights loaded yet."""
        from huggingface_hub.errors import StrictDataclassError

        from calib.nn.building import without_weights
        from calib.nn.network import OUTDATED

        _ = self.num_steps  # A number that cannot apply is refused before any weight is read.
        try:
            with without_weights():
                network = self.build(use)
        except StrictDataclassError as error:  # How transformers refuses a configuration.
            raise CalibError(
                f"The configuration of {self.checkpoint.label} is not valid: "
                f"{' '.join(str(error).split())} Restore its config.json."
            ) from None
        except ImportError as error:
            if error.name not in ("calib.nn.decoder", "calib.nn.network"):
                raise
            raise CalibError(f"The network of {type(self).__name__} {OUTDATED}") from error
        network.loop = partial(self.loop, use)
        return network

    def runtime(
        self,
        device: str,
        dtype: DType | Literal["auto"],
        batch_size: int | Literal["auto"],
        threads: int | None,
    ) -> Runtime:
        """Where this policy will run. For an ONNX policy, that is settled without torch."""
        if not self.checkpoint.is_onnx:
            return resolve_runtime(device, dtype, batch_size, threads)

        from calib.policy.onnx_engine import onnx_runtime

        return onnx_runtime(device, dtype, threads)

    def policy(
        self,
        runtime: Runtime,
        processor: Processor | None = None,
        *,
        fast: bool = True,
        unpack: bool = False,
    ) -> Policy:
        """Load the weights. With `fast=False` the network gives gradients. `unpack` expands a
        compact policy's matrices once, which takes the original's memory and gives its speed."""
        processor = processor or self.deployed_processor()
        processor.require_complete()  # Before any download.
        if self.checkpoint.is_onnx:
            from calib.policy.onnx_engine import OnnxEngine

            _ = self.num_steps
            engine = OnnxEngine.open(self.checkpoint, partial(self.loop, "act"), runtime.threads)
            return Policy(processor, engine)

        from calib.nn.engine import TorchEngine
        from calib.policy.memory import loading
        from calib.policy.weights import check_weights, load

        network = self.network("act")
        check_weights(network)
        with loading(network, runtime, unpack):
            load(network, runtime, fast=fast, unpack=unpack)
        return Policy(processor, TorchEngine(network, runtime.threads))

    def fetch_weights(self) -> None:
        from calib.policy.weights import check_weights

        check_weights(self.network("embed"))

    def embedder(self, runtime: Runtime) -> Embedder:
        from calib.nn.engine import TorchEngine
        from calib.policy.memory import loading
        from calib.policy.weights import leave_table_in_file, load

        network = self.network("embed")
        leave_table_in_file(network)
        with loading(network, runtime):
            load(network, runtime)
        return TorchEngine(network).embeddings

    def language_model(self, device: str = "cpu") -> "LanguageModel":
        from calib.policy.language_model import LanguageModel

        build, tokenizer = partial(self.network, "replay"), self.vocabulary.path
        return LanguageModel(build, tokenizer, self.in_real_units, self.answer_tokens, device)
