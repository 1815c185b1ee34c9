"""Where a policy's tensors lie in its checkpoint, and which part of the policy each belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from calib.files.arrays import StoredArray
from calib.files.checkpoint import Checkpoint

Part = Literal["vision", "connector", "language", "head"]
PARTS: tuple[Part, ...] = ("vision", "connector", "language", "head")

Use = Literal["embed", "act", "calibrate", "replay"]
"""What a network is built for: making a set's rows; going from pictures to the answer; the same,
but following the recorded actions where it would run the language model again on its own; or going
from a set's rows to the answer, with the whole language model."""


@dataclass(frozen=True)
class TensorIndex:
    checkpoint: Checkpoint
    language: str
    """The path of the language model, under which `layers` and `norm` lie."""
    lm_head: str
    """The name of its output matrix, whether or not that was saved."""
    parts: Mapping[str, Part]
    """By the start of a name; the longest start counts. What matches none is in the head."""
    head_is_table: bool = False
    """Whether upstream copies the output matrix onto the token table when it loads."""

    @property
    def embed_tokens(self) -> str:
        return f"{self.language}.embed_tokens.weight"

    @property
    def table(self) -> str:
        """The name under which the token table was saved. Of a tied pair, either may be."""
        names = (self.embed_tokens, self.lm_head)
        return self.checkpoint.first_of(*(names[::-1] if self.head_is_table else names))

    def stored_name(self, name: str) -> str:
        """A tensor's own name, unless it is the token table's tied twin."""
        is_twin = self.head_is_table or name not in self.checkpoint.weight_map
        return self.table if is_twin and name in (self.embed_tokens, self.lm_head) else name

    def stored(self, name: str) -> StoredArray:
        """As the network reads it. A subclass may derive it from what the checkpoint holds."""
        return self.checkpoint.tensor(self.stored_name(name))

    def saved_as(self, name: str) -> tuple[str, ...]:
        """The checkpoint's name for a matrix, then those of any tensors that add to it, and that
        must be zero for upstream to compute with that matrix alone."""
        return (self.stored_name(name),)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored(name).shape

    def count(self, stack: str) -> int:
        """How many layers the checkpoint has under this path."""
        below = (name.removeprefix(f"{stack}.") for name in self.checkpoint.names_under(stack))
        return 1 + max((int(name.split(".")[0]) for name in below), default=0)

    def part(self, name: str) -> Part | Literal["table"]:
        if name == self.table:
            return "table"
        starts = {f"{self.language}.": "language", **self.parts}
        start = max((start for start in starts if name.startswith(start)), key=len, default="")
        return starts.get(start, "head")
