"""The PyTorch engine, which makes sets, gives gradients and acts on any device."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from calib.base.errors import CalibError
from calib.base.runtime import exact_float32, using_threads
from calib.contracts.engine import Engine, Loop, in_groups
from calib.contracts.sample import Inputs, Sample, Segment
from calib.files.arrays import Array
from calib.nn.network import Network
from calib.nn.ordinary import fast_products, use_ordinary_linears
from calib.nn.tensors import Tensors, to_numpy, to_torch


class TorchEngine(Engine[Tensor]):
    def __init__(self, network: Network, threads: int | None = None) -> None:
        self.network, self._threads = network, threads
        self.label = network.tensors.checkpoint.label
        self._known_ids = network.tensors.shape(network.tensors.table)[0]
        self._is_ordinary = False

    def ordinary_network(self) -> Network:
        """The network for a user to hook and to change, with torch's own linear layers."""
        use_ordinary_linears(self.network)
        self._is_ordinary = True
        return self.network

    @property
    def nbytes(self) -> int:
        held = chain(self.network.parameters(), self.network.buffers())
        return sum(tensor.numel() * tensor.itemsize for tensor in held)

    def loop(self, sample: Sample) -> Loop:
        return self.network.loop(sample)

    def tensors(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        self._require_known_ids(arrays)
        return {  # Apple's GPU has no float64.
            name: to_torch(a.astype(np.float32) if a.dtype == float else a, self.network.device)
            for name, a in arrays.items()
        }

    def array(self, tensor: Tensor) -> Array:
        return to_numpy(tensor.float())

    @contextmanager
    def acting(self) -> Iterator[None]:
        products = fast_products(self.network.device) if self._is_ordinary else nullcontext()
        with torch.inference_mode(), exact_float32(), using_threads(self._threads), products:
            yield

    def wait(self) -> None:
        torch.zeros(1, device=self.network.device).cpu()  # The copy comes after all earlier work.

    def embed(self, inputs: Tensors) -> dict[str, Tensor]:
        return dict(self.network.embed(inputs))

    def prefill(self, inputs: Tensors) -> dict[str, Tensor]:
        return dict(self.network.prefill(inputs))

    def step(self, context: Tensors) -> dict[str, Tensor]:
        return dict(self.network.step(context))

    def embeddings(self, batch: Sequence[Inputs]) -> list[Sample]:
        """What `embed` gives for each sample, which is what a set stores."""
        embedded = in_groups(batch, lambda group: self.embed(self.batched(group)))
        return [{name: to_numpy(tensor) for name, tensor in own.items()} for own in embedded]

    def _require_known_ids(self, arrays: Mapping[str, Array]) -> None:
        if (ids := arrays.get("input_ids")) is None or (kinds := arrays.get("segments")) is None:
            return
        # Where every token has an id, those of images and states only hold their places.
        is_text = np.isin(kinds, (Segment.TEXT, Segment.VALUE))
        used = ids[is_text] if ids.shape == kinds.shape else ids
        if used.max(initial=0) >= self._known_ids:
            raise CalibError(
                f"The tokenizer gave id {used.max()}, and the token table has {self._known_ids} "
                "rows. They belong to different models; check model.checkpoint and model.base."
            )
