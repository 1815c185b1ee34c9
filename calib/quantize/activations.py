"""A set's hidden states between two layers, kept on disk so that memory holds one layer's needs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

from calib.base.errors import CalibError
from calib.contracts.language_model import LanguageModel
from calib.contracts.sample import Sample
from calib.quantize.names import SHARING_AN_INPUT

Group = tuple[str, ...]
"""The matrices of a layer that share one input."""
Statistic = Callable[[torch.Tensor], torch.Tensor]


class Activations:
    def __init__(self, model: LanguageModel, samples: Sequence[Sample], folder: Path) -> None:
        self._model, self._samples, self._folder = model, samples, folder
        self.rows = 0
        for position, sample in enumerate(samples):
            self._store(position, model.rows(sample))
            self.rows += len(sample["inputs_embeds"])

    def run(
        self, layer: torch.nn.Module, index: int, statistic: Statistic | None, *, advance: bool
    ) -> dict[Group, torch.Tensor]:
        """Run a layer on every sample, summing `statistic` over the inputs of its matrices."""
        totals: dict[Group, torch.Tensor] = {}
        with ExitStack() as hooks:
            for group in SHARING_AN_INPUT if statistic else ():

                def observe(_: object, inputs: tuple[torch.Tensor], group: Group = group) -> None:
                    assert statistic is not None
                    value = statistic(inputs[0].flatten(0, -2))
                    totals[group] = totals[group].add_(value) if group in totals else value

                hooks.enter_context(
                    layer.get_submodule(group[0]).register_forward_pre_hook(observe)
                )
            for position, sample in enumerate(self._samples):
                hidden = torch.from_numpy(np.load(self._file(position))).to(self._model.device)
                output = self._model.run_layer(layer, index, hidden, sample)
                if not output.sum().isfinite():
                    raise CalibError(
                        f"Sample {position} is NaN or infinite after layer {index}. "
                        "Check the set with `calib verify`, and the checkpoint's weights."
                    )
                if advance:
                    self._store(position, output)
        return totals

    def _file(self, position: int) -> Path:
        return self._folder / f"{position}.npy"

    def _store(self, position: int, hidden: torch.Tensor) -> None:
        np.save(self._file(position), hidden.cpu().numpy())


@contextmanager
def activations(
    model: LanguageModel, samples: Sequence[Sample], near: Path
) -> Iterator[Activations]:
    """The scratch files go beside `near`, as the temporary folder is often small or in memory."""
    near.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".activations-", dir=near.parent) as folder:
        yield Activations(model, samples, Path(folder))
