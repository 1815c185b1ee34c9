"""The target contract: say which types a runtime can take, and write a result for it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from calib.base.options import Plugin
from calib.nn.blocks import BlockType
from calib.policy.model import PolicyModel


class Target(Plugin, ABC):
    """A target limits the types before any rounding, so its files hold the codes that the report
    measured."""

    takes_own_types: ClassVar[bool] = False
    """Whether it can write calib's own types, which are none of ggml's."""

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

    @abstractmethod
    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        """Fill an empty folder, and say how to run it. `{folder}` stands for its final place."""
