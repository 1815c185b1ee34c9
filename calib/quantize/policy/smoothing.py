"""Calibrates the inputs of W8A8 layers, on the original's activations.

One pass over the set gives each channel's shift and smoothing factor. A second pass predicts what
rounding each layer's input would do to the action, with and without the rotation. The layers that
would hurt it most are then rotated or kept in floats, as far as that is worth its time.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.engine import answers
from calib.files.compact import ROTATED, W8A8
from calib.nn.engine import TorchEngine
from calib.nn.input_forms import InputForm
from calib.nn.kernels import times_transposed
from calib.policy.model import PolicyModel
from calib.policy.weights import read_tensor, release, streamed
from calib.quantize.inputs import Frames
from calib.quantize.policy.holding import is_small
from calib.quantize.policy.recipe import Recipe, Types
from calib.quantize.policy.sensitivity import Sensitivity

# SmoothQuant's exponent (Xiao et al., 2023). It is above a half, which moves more of the unevenness
# into the weights, because GPTQ makes up for most of their errors and nothing does for the inputs'.
_MIGRATION = 0.6
# A share of the mean, added to each channel's size. A channel that the set left quiet would
# otherwise be magnified, and swamp the others in the first scene that wakes it.
_FLOOR = 0.3
_WORTH_SHIFTING = 0.2  # The least share of an input's energy that its shift must remove.
_SMALL_ENOUGH = 0.005  # The predicted relative action error at which no more time is spent.
_EXTRA_TIME = 0.15  # The most that is spent, as a share of the time of the integer products.
# Times in ONNX Runtime, in integer multiplications. They are means of CPUs with and without VNNI.
FLOAT_PRODUCT, _ROTATED_CHANNEL = 3, 120
_GRADIENT_SUMS = 256
_IN_FLOATS = "kept, since rounded inputs would move the action most"

Group = tuple[str, ...]
"""Matrices that take the same input, and so share its form."""


@dataclass
class _Moments:
    """Each channel's extremes, and its sums about the first token, where they do not cancel."""

    origin: Tensor
    least: Tensor
    most: Tensor
    sums: Tensor
    tokens: int = 0

    @classmethod
    def about(cls, token: Tensor) -> "_Moments":
        return cls(token.clone(), token.clone(), token.clone(), token.new_zeros(2, len(token)))

    def add(self, x: Tensor) -> None:
        self.least, self.most = self.least.minimum(x.amin(0)), self.most.maximum(x.amax(0))
        self.sums += torch.stack([(x := x - self.origin).sum(0), x.square_().sum(0)])
        self.tokens += len(x)

    def shift_and_factors(self, column_norms: Tensor) -> Tensor:
        offset, square = (self.sums / self.tokens).cpu()
        mean, variance = self.origin.cpu() + offset, (square - offset**2).clamp(min=0)
        # A channel that mostly rests at zero has a mean that is small beside its spread. Shifting
        # it would move zero off its level, and give all its tokens the same error, which adds up.
        shift = mean.where(4 * mean**2 > variance, 0)
        if shift.square().sum() < _WORTH_SHIFTING * (variance + mean**2).sum():
            shift = torch.zeros_like(shift)
        usual = (variance + (mean - shift) ** 2).sqrt()
        reach = torch.maximum(self.most.cpu() - shift, shift - self.least.cpu()).clamp(min=0)
        sizes = _floored((usual * reach).sqrt())
        return torch.stack([shift, _floored(column_norms) ** (1 - _MIGRATION) / sizes**_MIGRATION])


def _floored(sizes: Tensor) -> Tensor:
    return sizes / (float(sizes.mean()) or 1.0) + _FLOOR


class Smoothing:
    def __init__(
        self, model: PolicyModel, frames: Frames, names: Sequence[str], device: str
    ) -> None:
        """Measure the inputs of these matrices."""
        self._model, self._frames, self._device = model, frames, device
        moments: dict[str, _Moments] = {}
        first_of: dict[str, str] = {}
        latest: tuple[str, Tensor | None] = "", None

        def see(name: str, x: Tensor) -> None:
            nonlocal latest
            if first_of.setdefault(name, latest[0] if x is latest[1] else name) == name:
                latest, tokens = (name, x), x.reshape(-1, x.shape[-1])
                moments.setdefault(name, _Moments.about(tokens[0])).add(tokens)

        self._watch("Ranges of the inputs", names, see)
        groups = defaultdict(list)
        for name, first in first_of.items():
            groups[first].append(name)
        self._tokens = {first: one.tokens for first, one in moments.items()}
        self._groups = {
            tuple(own): moments[first].shift_and_factors(self._weight(own).norm(dim=0))
            for first, own in groups.items()
        }

    def forms(self, types: Types) -> dict[str, InputForm]:
        """The form of each W8A8 matrix's input. Equal forms are the same object."""
        forms = {
            name: InputForm.unchanged(self._model.tensors.shape(name)[1], kind)
            for name, kind in types.items()
            if kind in (W8A8, ROTATED)
        }
        for group, stored in self._groups.items():
            own = {W8A8: InputForm(stored, False), ROTATED: InputForm(stored, True)}
            forms |= {name: own[types[name]] for name in group if types.get(name) in own}
        return forms

    def refined(self, recipe: Recipe, sensitivity: Sensitivity) -> Recipe:
        """The recipe, with the matrices that need it rotated or kept."""
        costs = self._costs(sensitivity)
        chosen = worth_their_time(costs, {group: self._times(group) for group in costs})
        total = sum(costs[group][kind] for group, kind in chosen.items()) or 1
        kinds = {name: kind for group, kind in chosen.items() for name in group}
        shares = {n: costs[g][kind] / total / len(g) for g, kind in chosen.items() for n in g}
        types = {name: kind for name, kind in {**recipe.types, **kinds}.items() if kind}
        kept = {name: _IN_FLOATS for name, kind in kinds.items() if kind is None}
        return Recipe(types, {**recipe.exceptions, **kept}, shares)

    def _costs(self, sensitivity: Sensitivity) -> dict[Group, dict[str | None, float]]:
        """The relative squared action error of rounding each group's input, in each type.

        Rounding with the step s adds noise of variance s² / 12 to each channel of a token. That
        moves the action by s² |g W'|² / 12, where g is the gradient at the layer's output.
        """
        groups = {group[0]: group for group in self._groups}
        steps: dict[tuple[Group, str], list[Tensor]] = defaultdict(list)

        def see(first: str, x: Tensor) -> None:
            for kind in (W8A8, ROTATED):
                form = InputForm(self._groups[groups[first]].to(x), kind == ROTATED)
                step = form.scale(form.formed(x - form.shift)).expand(*x.shape[:-1], 1)
                steps[groups[first], kind].append(step.flatten().cpu())

        self._watch("Noise of the inputs", list(groups), see)
        size = sensitivity.answer_energy() or 1.0
        costs: dict[Group, dict[str | None, float]] = {}
        for group in self._groups:
            each = [self._effects(name, group, sensitivity) for name in group]
            effects = torch.stack(each).sum(0)
            costs[group] = {None: 0.0}
            for kind in (W8A8, ROTATED):
                variances = torch.cat(steps[group, kind]).square() / 12
                costs[group][kind] = float(effects @ variances) / size
        return costs

    def _effects(self, name: str, group: Group, sensitivity: Sensitivity) -> Tensor:
        """|g W'|² for each token, if its gradient g points where gradients usually do."""
        sums = sensitivity.gradients(name)
        sums = sums[:: 1 + len(sums) // _GRADIENT_SUMS]
        through = times_transposed(sums, (self._weight([name]) / self._groups[group][1]).T)
        gain = float(through.square().sum() / sums.square().sum()) if sums.any() else 0.0
        return gain * torch.cat(sensitivity.token_effects(name))

    def _times(self, group: Group) -> dict[str | None, float]:
        shapes = [self._model.tensors.shape(name) for name in group]
        outputs, inputs = sum(shape[0] for shape in shapes), shapes[0][1]
        product, tokens = outputs * inputs, self._tokens[group[0]]
        rotated = product + _ROTATED_CHANNEL * (inputs + outputs)
        each = {W8A8: product, ROTATED: rotated, None: FLOAT_PRODUCT * product}
        return {kind: tokens * time for kind, time in each.items()}

    def _weight(self, names: Sequence[str]) -> Tensor:
        return torch.cat([read_tensor(self._model.tensors.stored(name)).float() for name in names])

    @torch.no_grad()
    def _watch(self, title: str, names: Sequence[str], see: Callable[[str, Tensor], None]) -> None:
        """Run the original on the set, and show `see` each input of these matrices."""
        network, runtime = self._model.network("calibrate"), Runtime(self._device)
        streamed(network, runtime, keep=is_small(network, runtime))

        def hook(name: str, layer: object, arguments: tuple[Tensor]) -> None:
            if arguments[0].numel():
                see(name, arguments[0])

        with ExitStack() as stack:
            for name in names:
                layer = network.get_submodule(name.removesuffix(".weight"))
                stack.enter_context(layer.register_forward_pre_hook(partial(hook, name)))
            bar = stack.enter_context(progress(title, len(self._frames), "frame"))
            for span in self._frames.spans:
                answers(TorchEngine(network), [self._frames.inputs(index) for index in span], ())
                bar.update(len(span))
        release(network)


def worth_their_time(
    costs: Mapping[Group, Mapping[str | None, float]],
    times: Mapping[Group, Mapping[str | None, float]],
) -> dict[Group, str | None]:
    """Start with W8A8 everywhere. Then keep taking the change that removes the most error for its
    time, until the error is small enough or no change fits into the time that is left."""
    chosen: dict[Group, str | None] = dict.fromkeys(costs, W8A8)
    left = _EXTRA_TIME * sum(own[W8A8] for own in times.values())
    while sum(costs[group][kind] for group, kind in chosen.items()) > _SMALL_ENOUGH**2:
        gains = {
            (group, kind): (costs[group][now] - cost) / max(extra, 1)
            for group, now in chosen.items()
            for kind, cost in costs[group].items()
            if cost < costs[group][now]
            and (extra := times[group][kind] - times[group][now]) <= left
        }
        if not gains:
            break
        group, kind = max(gains, key=gains.__getitem__)
        left -= times[group][kind] - times[group][chosen[group]]
        chosen[group] = kind
    return chosen
