"""Where a policy's tensors lie in its checkpoint, and which part of the policy each belongs to."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from calib.files.arrays import StoredArray
from calib.files.checkpoint import Checkpoint

Part = Literal["vision", "connector", "language", "head"]
PARTS: tuple[Part, ...] = ("vision", "connector", "language", "head")

Use = Literal["embed", "act", "calibrate", "replay"]
"""What a network is built for.

`embed` stops at the language model's input, which a set stores. `act` goes from the pictures to the
answer. `calibrate` does the same, but reads the recorded actions where acting would run the
language model again on its own. `replay` goes from a set's embeddings to the answer.
"""


_NEVER_WEIGHTS = ("*.inv_freq", "*.position_ids", "normalize_*.buffer_*", "unnormalize_*.buffer_*")
"""Buffers that older releases of transformers and of LeRobot saved."""
_AFTER_KEYS = ("self_attn.q_proj", "self_attn.o_proj", "post_attention_layernorm", "mlp")


@dataclass(frozen=True)
class TensorIndex:
    checkpoint: Checkpoint
    language: str
    """The path of the language model, under which `layers` and `norm` lie."""
    lm_head: str
    """The name of the output matrix, whether or not that was saved."""
    parts: Mapping[str, Part]
    """The part for each prefix of a tensor's name. The longest prefix counts, and a tensor that
    matches none is in the head."""
    unread: Sequence[str] | None = None
    """Patterns, as for `fnmatch`, of the tensors that upstream saves and that acting never reads.
    Once they are given, any other tensor inside a module of the network is refused."""
    keys_only: bool = False
    """Whether an expert reads the last layer's keys and values, and nothing after those."""
    is_tied: bool = True
    """Whether the token table and the output matrix are one tensor, saved under either name."""

    def __post_init__(self) -> None:
        if self.is_tied:
            self.checkpoint.tie(self.embed_tokens, self.lm_head)

    @property
    def embed_tokens(self) -> str:
        return f"{self.language}.embed_tokens.weight"

    @property
    def table(self) -> str:
        """The name under which the token table was saved. Of a tied pair, either may be."""
        compact = self.checkpoint.compact
        held = compact.tensors if compact else self.checkpoint.weight_map
        is_head = self.embed_tokens not in held and self.lm_head in held
        return self.lm_head if is_head and (self.is_tied or compact) else self.embed_tokens

    def stored_name(self, name: str) -> str:
        """The name to read a tensor by. The token table stands in for a missing output matrix if
        they are tied, or if acting never reads that matrix."""
        if name == self.lm_head and name not in self.checkpoint.weight_map:
            is_replaceable = self.is_tied or self.checkpoint.compact or self.is_unread(name)
            return self.table if is_replaceable else name
        return self.table if name == self.embed_tokens else name

    def stored(self, name: str) -> StoredArray:
        """A tensor as the network reads it. A subclass may derive it from what the checkpoint
        holds."""
        if self.unread is not None:  # Codes have other names and shapes, which would fail first.
            self.checkpoint.require_unquantized()
        return self.checkpoint.tensor(self.stored_name(name))

    def is_unread(self, name: str) -> bool:
        """Whether acting is known to do without a tensor."""
        is_listed = self._unread.match(name) or self.checkpoint.is_ignored(name)
        return bool(is_listed) and name != self.table

    def saved_as(self, name: str) -> tuple[str, ...]:
        """The checkpoint's name for a matrix, then those of any tensors that add to it, and that
        must be zero for upstream to compute with that matrix alone."""
        return (self.stored_name(name),)

    def as_saved(self, name: str, values: StoredArray) -> StoredArray:
        """The inverse of `stored`: what the checkpoint holds if the network reads these values."""
        return values

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored(name).shape

    def count(self, stack: str) -> int:
        """How many layers the checkpoint has under this path."""
        return count_layers(self.checkpoint, stack)

    def part(self, name: str) -> Part | Literal["table"]:
        if name == self.table:
            return "table"
        starts = {f"{self.language}.": "language", **self.parts}
        start = max((start for start in starts if name.startswith(start)), key=len, default="")
        return starts.get(start, "head")

    @cached_property
    def _unread(self) -> re.Pattern[str]:
        patterns = [*_NEVER_WEIGHTS, *(self.unread or ())]
        if self.keys_only:
            last = f"{self.language}.layers.{self.count(f'{self.language}.layers') - 1}"
            patterns += [f"{last}.{module}.*" for module in _AFTER_KEYS]
            patterns += [f"{self.language}.norm.*"]
        return re.compile("|".join(map(fnmatch.translate, patterns)))


def ties_embeddings(config: Mapping[str, Any]) -> bool:
    """Whether a transformers configuration allows a tie. Releases state it at different levels."""
    stated = {own.get("tie_word_embeddings") for own in (config, config.get("text_config") or {})}
    return True in stated or False not in stated


def count_layers(checkpoint: Checkpoint, stack: str) -> int:
    below = (name.removeprefix(f"{stack}.") for name in checkpoint.names_under(stack))
    return 1 + max(map(int, filter(str.isdecimal, (n.split(".")[0] for n in below))), default=0)
