"""Hands over the inputs of a network's linear layers, one at a time, while the network runs."""

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError, shortlist, suggest
from calib.base.exhaustion import explaining_a_full_memory
from calib.contracts.engine import answers
from calib.contracts.sample import Inputs
from calib.nn.engine import TorchEngine
from calib.nn.network import Network, Stage
from calib.nn.packed import PackedLinear
from calib.nn.tensors import Tensors


def linear_layers(network: Network, pattern: str) -> list[str]:
    every = [n for n, m in network.named_modules() if isinstance(m, nn.Linear | PackedLinear)]
    if found := [name for name in every if fnmatchcase(name, pattern)]:
        return found
    ending = [name for name in every if fnmatchcase(name, f"*{pattern}*")]
    hint = f"Did you mean '*{pattern}*'?" if ending else suggest(pattern, every)
    raise CalibError(f"layers='{pattern}' matches the whole name of no linear layer. {hint}")


class Watcher(TorchEngine):
    """An engine that shows what goes into the layers which some patterns match."""

    _stage: Stage
    _segments: Tensor | None

    def __init__(self, network: Network, patterns: Sequence[str], threads: int | None) -> None:
        super().__init__(network, threads)
        self._matches = {p: linear_layers(self.ordinary_network(), p) for p in patterns}
        self._layers = {name for names in self._matches.values() for name in names}

    def embed(self, inputs: Tensors) -> dict[str, Tensor]:
        self._stage, self._segments = "embed", inputs.get("segments")
        return super().embed(inputs)

    def prefill(self, inputs: Tensors) -> dict[str, Tensor]:
        self._stage, self._segments = "prefill", inputs.get("segments")
        return super().prefill(inputs)

    def step(self, context: Tensors) -> dict[str, Tensor]:
        self._stage = "step"
        return super().step(context)

    def watch(self, batches: Iterable[Sequence[Inputs]], segments: bool) -> Iterator[Any]:
        """For each call of a layer, its name and its input, and perhaps each token's kind."""
        called = set()
        for batch in batches:
            with closing(_handed_over(partial(self._run, batch))) as calls:
                for name, x in calls:
                    called.add(name)
                    # A copy takes gradients, and changing it does not reach the network.
                    tokens = x.reshape(-1, x.shape[-1]).clone()
                    yield (name, tokens, self._kinds(name, x)) if segments else (name, tokens)
            if idle := [p for p, names in self._matches.items() if called.isdisjoint(names)]:
                raise CalibError(
                    f"No layer of {shortlist(idle)} ran. A set of embeddings enters the network at "
                    "its language model. For the layers before that, add content=observations."
                )

    def _run(self, batch: Sequence[Inputs], give: Callable[[tuple[str, Tensor]], None]) -> None:
        own_thread = threading.get_ident()

        def note(name: str, layer: nn.Module, arguments: tuple[Tensor]) -> None:
            if threading.get_ident() == own_thread:  # The caller may use the layer meanwhile.
                give((name, arguments[0]))

        smaller = [f"batch_size={len(batch) // 2}"] if batch[1:] else []
        with ExitStack() as hooks, self.acting(), explaining_a_full_memory(*smaller):
            for name in self._layers:
                layer = self.network.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
            answers(self, batch, ())

    def _kinds(self, name: str, x: Tensor) -> Tensor:
        if self._segments is None:
            raise CalibError("This set does not record its tokens' kinds. Leave out segments=True.")
        kinds = self.network.segments_of(name, x, self._stage, self._segments)
        if kinds is None:
            raise CalibError(
                f"{type(self.network).__name__} does not say which kind of tokens {name} takes. "
                "Leave that layer out, or extend the network's `segments_of`."
            )
        found = torch.as_tensor(kinds, dtype=torch.uint8, device=x.device)
        return found.expand(x.shape[:-1]).flatten().clone()


class _UnwantedError(BaseException):
    """Ends the work whose items are no longer wanted."""


def _handed_over(work: Callable[[Callable[[Any], None]], None]) -> Generator[Any, None, None]:
    """Yield each item that `work` gives to its callback.

    A hook cannot yield, and a large model's activations do not fit in memory together. So the work
    runs in a thread of its own, which stands still whenever the caller has an item.
    """
    items: SimpleQueue[Any] = SimpleQueue()
    is_wanted: SimpleQueue[bool] = SimpleQueue()
    ending: Future[None] = Future()

    def give(item: object) -> None:
        items.put(item)
        if not is_wanted.get():
            raise _UnwantedError

    def run() -> None:
        try:
            work(give)
            ending.set_result(None)
        except BaseException as error:
            ending.set_exception(error)
        items.put(ending)

    thread = threading.Thread(target=run, name="calib-activations", daemon=True)
    thread.start()
    try:
        while (item := items.get()) is not ending:
            yield item
            is_wanted.put(True)
        ending.result()
    finally:
        if not sys.is_finalizing():  # By then the thread can no longer run.
            is_wanted.put(False)
            thread.join()
