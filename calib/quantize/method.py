"""The method contract: a matrix, its type and some statistics go in, and its codes come out."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from torch import Tensor

from calib.base.errors import CalibError
from calib.base.options import Options, Plugin
from calib.quantize.ggml.hessian import InputStatistics

Statistic = Literal["energy", "hessian", "tokens", "gradients", "shortfall"]


class Statistics:
    """What the frames showed of one matrix W. X [tokens, width] is its input, as the matrices that
    were rounded before it give it. Each tensor is the method's own, and may be changed in place."""

    def __init__(
        self, name: str, found: Mapping[str, Any], sections: Sequence[int] | None = None
    ) -> None:
        """`found` may have a function in place of a tensor. It is called if that is wanted."""
        self.name = name
        """The matrix's name in the checkpoint."""
        self.sections = sections
        """For a method that `takes_stacks`: the number of rows of each matrix in the stack."""
        self._found = found

    @cached_property
    def energy(self) -> Tensor:
        """[width]: Σ x² for each input channel."""
        return self._copy("energy")

    @cached_property
    def hessian(self) -> Tensor:
        """[width, width]: XᵀX, without damping."""
        return self.inputs.hessian.clone()

    @property
    def inputs(self) -> InputStatistics:
        """The Hessian with its damping, as `round_matrix` takes it. Matrices with the same input
        share this, and so its factorisation."""
        inputs: InputStatistics = self._asked("hessian")
        return inputs

    @cached_property
    def tokens(self) -> Tensor:
        """[about 4,096, width]: rows of X, drawn at random."""
        return self._copy("tokens")

    @cached_property
    def gradients(self) -> Tensor:
        """[sums, rows]: a sketch G of the action's gradients at the outputs. GᵀG tells which errors
        of the rows cancel in the action."""
        return self._copy("gradients")

    @cached_property
    def shortfall(self) -> Tensor:
        """[width, rows]: Xᵀ (X₀ - X) Wᵀ, where X₀ is the input in the original policy."""
        return self._copy("shortfall")

    @cached_property
    def correction(self) -> Tensor:
        """[rows, width]: the change of W that makes up for the shortfall, by least squares. It
        needs the `hessian` too."""
        if "correction" in self._found:
            return self._copy("correction")
        return self.inputs.correction(self._copy("shortfall"))

    def _copy(self, statistic: str) -> Tensor:
        found = self._asked(statistic)
        tensor: Tensor = found() if callable(found) else found.clone()
        return tensor

    def _asked(self, statistic: str) -> Any:
        if statistic not in self._found:
            raise CalibError(f"The method did not ask for '{statistic}'. Add that to its `needs`.")
        return self._found[statistic]


class Method(Plugin, ABC):
    """calib walks the blocks, gathers the statistics, chooses the types and writes the files."""

    options: Options = Options()
    needs: ClassVar[Collection[str]] = ()
    """Each `Statistic` that `round` reads. With none, the frames are not run for rounding."""
    weighs_tokens: ClassVar[bool] = False
    """Whether each row of X is scaled by the root of its token's effect on the action."""
    takes_any_type: ClassVar[bool] = False
    """Whether it also rounds to the types that have no `Grid`. Otherwise calib casts to the
    floating-point types itself, and refuses IQ1, IQ2 and IQ3."""
    takes_stacks: ClassVar[bool] = False
    """Whether matrices with the same input and type may come as one, to save operations."""

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options or self.options_class().parse({}, "method"))

    @abstractmethod
    def round(self, weight: Tensor, type: str, statistics: Statistics) -> Tensor:
        """The codes of float32 [rows, width], as `round_matrix` and `Grid.pack` give them."""
