"""A set's hidden states between two layers, kept on disk so that memory holds one layer's needs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch

from calib.base.errors import CalibError
from calib.contracts.sample import Sample
from calib.policy.language_model import LanguageModel
from calib.quantize.language.names import SHARING_AN_INPUT


class Activations:
    def __init__(self, model: LanguageModel, samples: Sequence[Sample], file: IO[bytes]) -> None:
        self._model, self._samples, self._file = model, samples, file
        self.rows = 0
        for sample in samples:
            np.save(file, model.rows(sample).cpu().numpy())
            self.rows += len(sample["inputs_embeds"])

    def run(
        self,
        layer: torch.nn.Module,
        index: int,
        statistic: Callable[[torch.Tensor], torch.Tensor] | None,
        *,
        advance: bool,
    ) -> dict[tuple[str, ...], torch.Tensor]:
        """Run a layer on every sample, summing `statistic` over each input of its matrices."""
        totals: dict[tuple[str, ...], torch.Tensor] = {}
        with ExitStack() as hooks:
            for group in SHARING_AN_INPUT if statistic else ():

                def observe(
                    _: object, inputs: tuple[torch.Tensor], group: tuple[str, ...] = group
                ) -> None:
                    assert statistic is not None
                    value = statistic(inputs[0].flatten(0, -2))
                    totals[group] = totals[group].add_(value) if group in totals else value

                hooks.enter_context(
                    layer.get_submodule(group[0]).register_forward_pre_hook(observe)
                )
            self._file.seek(0)
            for position, sample in enumerate(self._samples):
                start = self._file.tell()
                hidden = torch.from_numpy(np.load(self._file)).to(self._model.device)
                output = self._model.run_layer(layer, index, hidden, sample)
                if not output.sum().isfinite():
                    raise CalibError(
                        f"Sample {position} is NaN or infinite after layer {index}. "
                        "Check the set with `calib verify`, and the checkpoint's weights."
                    )
                if advance:
                    self._file.seek(start)
                    np.save(self._file, output.to(hidden).cpu().numpy())
        return totals


@contextmanager
def activations(
    model: LanguageModel, samples: Sequence[Sample], near: Path
) -> Iterator[Activations]:
    """The file has no name, so that even a killed run leaves nothing behind.

    It lies beside `near`, as the temporary folder is often small or in memory.
    """
    with tempfile.TemporaryFile(dir=near.parent, buffering=0) as file:
        yield Activations(model, samples, file)
