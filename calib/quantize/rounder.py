"""The method that a run uses: found, given its statistics, and held to its contract."""

import re
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, get_args

import torch
from torch import Tensor

from calib.base import registry
from calib.base.errors import CalibError, suggest
from calib.files.code import fingerprint_code
from calib.nn.blocks import INTEGER_LEVELS, INTEGER_TYPES, KEPT, TYPES, unpack_integers
from calib.nn.layouts import LAYOUTS, read_levels
from calib.quantize.ggml.grid import GRID_TYPES
from calib.quantize.ggml.hessian import WIDEST
from calib.quantize.ggml.rounding import decodes_finitely, naming, round_matrix
from calib.quantize.method import Method, Statistic, Statistics


class Rounder:
    def __init__(self, name: str, method: Method, code: str, seed: int = 0) -> None:
        """`code` stands for what the method does, in the hashes of its results."""
        if not isinstance(method, Method):
            raise CalibError(f"The method {name} must be a subclass of calib.plugin.Method.")
        self.name, self.method, self._seed = name, method, seed
        self.options = method.options.identity()
        self.identity = [name, code, self.options]
        needs: Any = [method.needs] if isinstance(method.needs, str) else method.needs
        self.needs: frozenset[Statistic] = frozenset(needs)
        for unknown in sorted(self.needs - set(known := get_args(Statistic))):
            raise CalibError(
                f"The method {name} needs '{unknown}', which is no statistic. "
                + suggest(unknown, known)
            )
        self.weighs_tokens = method.weighs_tokens and bool(self.needs)
        self.needs_gradients = self.weighs_tokens or "gradients" in self.needs

    @classmethod
    def registered(cls, config: Mapping[str, Any], seed: int = 0) -> Self:
        plugin, options = registry.parse("method", config)
        return cls(config["plugin"], plugin(options), fingerprint_code(plugin), seed)

    @classmethod
    def given(cls, method: Any, seed: int = 0) -> Self:
        """For a `Method`, its class or a function. No hash can tell what such an object holds, so
        it never gets an earlier result."""
        name = name_of(method)
        if isinstance(method, type) and issubclass(method, Method):
            method = method()
        elif callable(method) and not isinstance(method, Method | type):
            method = _Function(method)
        return cls(name, method, uuid.uuid4().hex, seed)

    def needs_for(self, width: int) -> frozenset[Statistic]:
        """A matrix that is too wide for a Hessian is rounded by its inputs' energy instead."""
        return frozenset(["energy"]) if self._is_too_wide(width) else self.needs

    def require_types(self, types: Iterable[str]) -> None:
        if others := sorted(kind for kind in set(types) - KEPT.keys() if not self.takes(kind)):
            raise CalibError(
                f"method={self.name} cannot round to {others[0]}, whose codes each stand for "
                "several weights. Choose another type, such as Q2_K or Q3_K."
            )

    def takes(self, type: str) -> bool:
        return self.method.takes_any_type or type in GRID_TYPES

    def round(self, weight: Tensor, type: str, statistics: Statistics) -> Tensor:
        with naming(statistics.name):
            if self._is_too_wide(weight.shape[1]):
                return round_matrix(weight, type, importance=statistics.energy)
            if not self.takes(type):
                return round_matrix(weight, type)
            # A method may draw random numbers, and a resumed run must still give the same bytes.
            with _seeded(f"{self._seed} {statistics.name}", weight.device), torch.enable_grad():
                packed = self.method.round(weight.detach().float(), type, statistics)
            self._require_codes(packed, type, weight.shape)
        return packed.contiguous()

    def _is_too_wide(self, width: int) -> bool:
        return width > WIDEST and not self.needs.isdisjoint(("hessian", "shortfall"))

    def _require_codes(self, packed: object, type: str, shape: Sequence[int]) -> None:
        wanted = f"torch.uint8 {[shape[0], TYPES[type].row_bytes(shape[1])]}"
        got = f"{packed.dtype} {list(packed.shape)}" if isinstance(packed, Tensor) else repr(packed)
        if not isinstance(packed, Tensor) or got != wanted:
            raise CalibError(
                f"method={self.name} gave {got:.60}, and {type} codes are {wanted}. Return what "
                "round_matrix or Grid.pack gives."
            )
        if not decodes_finitely(packed := packed.contiguous(), type):
            raise CalibError(f"method={self.name} gave NaN or infinite scales. Correct it.")
        for levels, allowed in _levels(packed, type):
            if int(levels.min()) < allowed[0] or int(levels.max()) > allowed[-1]:
                raise CalibError(
                    f"method={self.name} gave a level outside {allowed[0]} to {allowed[-1]}, "
                    f"which runtimes of {type} would get wrong. Clamp the levels."
                )


def name_of(method: object) -> str:
    """A word for a method that is given as an object. It is never that of a plugin."""
    own = getattr(method, "__name__", type(method).__name__)
    word = re.sub(r"\W", "", own, flags=re.ASCII).lower()[:48] or "own"
    return f"{word}_object" if word in ("auto", *registry.names("method")) else word


@contextmanager
def _seeded(text: str, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for this device, and give the caller's own state back afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[n] for n in gpus),
        ):
            generator.manual_seed(zlib.crc32(text.encode()))
        yield


def _levels(packed: Tensor, type: str) -> Iterator[tuple[Tensor, Sequence[int]]]:
    """Only a code of a whole byte can lie outside its type's levels."""
    if type in INTEGER_TYPES:
        yield unpack_integers(packed)[1], INTEGER_LEVELS
    elif type == "Q8_0":
        blocks = packed.view(-1, TYPES[type].block_bytes)
        yield read_levels(blocks, LAYOUTS[type]), LAYOUTS[type].levels


class _Function(Method):
    """A plain function cannot say what it needs, so it gets all that takes no gradients."""

    needs = ("energy", "hessian", "tokens")

    def __init__(self, function: Callable[[Tensor, str, Statistics], Tensor]) -> None:
        super().__init__()
        self._function = function

    def round(self, weight: Tensor, type: str, statistics: Statistics) -> Tensor:
        return self._function(weight, type, statistics)
