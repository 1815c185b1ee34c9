"""The target contract: say which types a runtime can take, and write a result for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from calib.base.options import Plugin
from calib.nn.blocks import BlockType
from calib.policy.model import PolicyModel

InputRounding = Callable[[Tensor], Tensor]


class Target(Plugin, ABC):
    """A target limits the types before any rounding, so its files hold the codes that the report
    measured."""

    takes_own_types: ClassVar[bool] = False
    """Whether it can write calib's own types, which are none of ggml's."""
    is_policy: ClassVar[bool] = False
    """Whether calib can load its folder. The report then measures and plays that folder."""
    rounds_inputs: ClassVar[bool] = False
    """Whether its runtime rounds the inputs of matrices. The report imitates `input_rounding`."""

    def check(self, model: PolicyModel) -> None:
        """Refuse an original that the runtime cannot run, or would get wrong without a word."""
        return

    def can_run(
        self, model: PolicyModel, name: str, shape: tuple[int, ...], kind: BlockType
    ) -> bool:
        """Whether a matrix may have this type, with its rows padded to whole blocks if need be.

        The token table is not asked about: a target that cannot take its type expands it.
        """
        return True

    def input_rounding(
        self, model: PolicyModel, name: str, kind: BlockType
    ) -> InputRounding | None:
        """What the runtime makes of this matrix's input before it multiplies, if it changes it."""
        return None

    @abstractmethod
    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        """Fill an empty folder, and say how to run it. `{folder}` stands for its final place."""
