"""What vla.cpp needs to know of one kind of policy, and the tensor names that kinds share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.files.arrays import Array
from calib.nn.blocks import KEPT, BlockType
from calib.plugins.targets.weights import Weights
from calib.policy.model import PolicyModel

Key = int | float | np.float32 | str
"""A value is written as u32, f64, f32 or text. The runtime may read one of the wrong type as 0."""
TABLE, POSITIONS = "token_embd.weight", "vit.pos_embd"

_DECODER_MATRICES = {
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkvo"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_DECODER_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_SIGLIP_LAYER = {
    **{f"layer_norm{number}": f"ln{number}" for number in (1, 2)},
    **{f"self_attn.{name}_proj": f"attn_{name[0]}" for name in ("q", "k", "v", "out")},
    **{f"mlp.fc{number}": f"fc{number}" for number in (1, 2)},
}


class Architecture(ABC):
    """Sizes come from the network that calib runs, so the file describes the policy measured.

    Building one refuses a policy that the runtime would compute otherwise.
    """

    name: ClassVar[str]
    packs_table: ClassVar[bool] = False
    towers_mlps: ClassVar[tuple[str, ...]] = ()
    """The starts of the names of towers whose MLPs may be wider than the keys say."""

    def __init__(self, model: PolicyModel) -> None:
        # These are typed Any, since each family has its own fields and a target imports no model.
        self.model: Any = model
        self.processor: Any = model.deployed_processor()
        self.processor.require_complete()
        self.network: Any = model.network()
        self.check()
        self.names = {model.tensors.table: TABLE} | self.tensor_names()
        """The file's name for each of the checkpoint's tensors that it holds."""
        read = (name for name, _ in self.network.named_parameters())
        if placeless := [name for name in read if name not in self.names]:
            self.refuse(f"it has no place for {shortlist(placeless, 3)}")
        for name in self.names:
            model.tensors.stored(name)

    @abstractmethod
    def check(self) -> None: ...

    @abstractmethod
    def tensor_names(self) -> dict[str, str]: ...

    @abstractmethod
    def keys(self) -> dict[str, Key]:
        """The file's keys, without the architecture's prefix."""

    @abstractmethod
    def call(self) -> str:
        """What the caller has to pass, and what it gets."""

    def computed(self, weights: Weights) -> dict[str, Array]:
        """Tensors that no checkpoint holds in this form, by their names in the file."""
        return {}

    def files(self) -> dict[str, str]:
        """Texts that the caller needs beside the file, by their names."""
        return {}

    def pictures(self) -> int:
        """How many images one call takes."""
        return len(self.processor.present_cameras)

    def version(self, is_quantized: bool) -> str:
        """The oldest release that runs the file."""
        return "0.3.0"

    def can_run(self, name: str, width: int, kind: BlockType) -> bool:
        own = self.names.get(name)
        if own is None:
            return True  # The file leaves it out.
        if own == TABLE and not self.packs_table:
            return False
        if kind.name in KEPT:
            return kind.name != "F16"
        fits = width % kind.block_size == 0 or self.can_widen(own)
        return fits and own.endswith(".weight") and "patch" not in own

    def can_widen(self, own_name: str) -> bool:
        """Whether a matrix may be padded, which takes rows of zeros in the matrix before it."""
        return own_name.startswith(self.towers_mlps) and own_name.endswith(".fc2.weight")

    def require(self, what: str, found: object, fixed: object) -> None:
        if found != fixed:
            self.refuse(f"its {what} is always {fixed}, and this policy's is {found}")

    def refuse(self, reason: str) -> NoReturn:
        refuse(self.model, reason)


def refuse(model: PolicyModel, reason: str) -> NoReturn:
    raise CalibError(
        f"vla.cpp cannot run {model.checkpoint.label} as it was trained: {reason}. Leave out "
        "target=vla_cpp: the compact policy runs with calib serve, and target=checkpoint with "
        "upstream's own code."
    )


def with_biases(modules: Mapping[str, str], path: str = "", stem: str = "") -> dict[str, str]:
    return {
        f"{path}{theirs}.{kind}": f"{stem}{ours}.{kind}"
        for theirs, ours in modules.items()
        for kind in ("weight", "bias")
    }


def decoder_names(path: str, stem: str, layers: int, *, timed: bool = False) -> dict[str, str]:
    """A `timed` decoder's norms are linear layers, which read the flow's time."""
    matrices, norms = (
        {
            f"{path}.layers.{layer}.{theirs}": f"{stem}.blk.{layer}.{ours}"
            for layer in range(layers)
            for theirs, ours in modules.items()
        }
        for modules in (_DECODER_MATRICES, _DECODER_NORMS)
    )
    norms[f"{path}.norm"] = f"{stem}.output_norm"
    plain = matrices if timed else matrices | norms
    dense = {f"{theirs}.dense": ours for theirs, ours in norms.items() if timed}
    names = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in plain.items()}
    return names | with_biases(dense)


def siglip_names(path: str, layers: int) -> dict[str, str]:
    ends = {"embeddings.patch_embedding": "patch_embd", "post_layernorm": "post_ln"}
    names = with_biases(ends, f"{path}.", "vit.")
    for layer in range(layers):
        names |= with_biases(_SIGLIP_LAYER, f"{path}.encoder.layers.{layer}.", f"vit.blk.{layer}.")
    return names | {f"{path}.embeddings.position_embedding.weight": POSITIONS}
