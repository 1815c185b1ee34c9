"""How a dataset feeds a policy: as observations, with the actions that were recorded."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.episodes import Signal, Signals
from calib.contracts.model import Feed, Moment
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor, Size
from calib.contracts.sample import Inputs, Sample
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.policy.needs import require_width

_QUANTILES = 21  # An episode is summarised by this many quantiles of each column, from 0 to 1.


class PolicyFeed(Feed):
    processor: Processor
    """The processor, with the statistics that apply to this dataset."""
    grippers: Sequence[int] = ()
    """The columns of the actions that are known to be grippers."""
    trained_cameras: Sequence[str] = ()
    """Those of the processor's cameras that the checkpoint shows to be in its training data."""

    @cached_property
    def has_actions(self) -> bool:
        """Whether the samples get the recorded actions as their targets."""
        return self.processor.answer == "actions" and self.dataset.example().action is not None

    def prepare(self, moment: Moment) -> Sample:
        """The processor's `rows`, with the noise and the normalised actions that were recorded."""
        sample = self.processor.rows(moment.task, self.state(moment), self.sizes(moment))
        if (noise := self.noise(moment)) is not None:
            sample["noise"] = noise
        if self.has_actions:
            chunk, is_pad = self.recorded(moment)
            sample |= {"actions": self.normalized(chunk, moment, sample), "action_is_pad": is_pad}
        return sample

    def sizes(self, moment: Moment) -> list[Size]:
        """The size of each view. It takes decoding to find one, so that is done only if needed."""
        episode, views = moment.pick.episode, self.views(moment)
        if not self.processor.needs_sizes:
            return [(0, 0)] * len(views)
        return [self.dataset.frame_size(episode, step, camera) for camera, step in views]

    def state(self, moment: Moment) -> Array | None:
        """The raw state, with its columns in the policy's order."""
        if (width := self.processor.state_width) is None:
            return None
        state: Array = require_width(self.dataset, "state", moment.signals.state, width)[moment.row]
        return state

    def recorded(self, moment: Moment) -> tuple[Array, Array]:
        """The actions that followed, as the policy would give them, and which are padding."""
        if self.processor.answer != "actions":
            raise CalibError("This model gives no actions, so there are none to compare.")
        width, chunk = self.processor.action_width, self.processor.chunk
        actions = require_width(self.dataset, "action", moment.signals.action, width)
        return chunk_from(actions, moment.row, chunk)

    def normalized(self, actions: Array, moment: Moment, sample: Sample) -> Array:
        """Recorded actions as the network would answer them, by the sample's `action_units`."""
        scale, offset = sample["action_units"]
        return np.asarray((actions - offset) / np.where(scale == 0, np.inf, scale), np.float32)

    def names(self, signal: Signal) -> list[str]:
        """A name for each column of a signal, in the order in which the policy gets them."""
        names = self.dataset.names(signal)
        return [names[n] for n in self.choices.get(f"{signal}_columns", range(len(names)))]

    def noise(self, moment: Moment) -> Array | None:
        """The noise, if the policy takes any. It depends on the seed and the pick alone."""
        shape = self.processor.noise_shape
        return moment.random("noise").standard_normal(shape, np.float32) if shape else None

    def scaled_by_checkpoint(self, signals: Signals) -> Mapping[Signal, Array]:
        """Those of an episode's signals that the checkpoint's statistics must fit."""
        return {}

    def observation(self, moment: Moment) -> Observation:
        views, images = self.views(moment), {}
        for key, camera in self.cameras.items():
            steps = [step for name, step in views if name == camera]
            steps = steps[: len(steps) // list(self.cameras.values()).count(camera)]
            name = self.processor.aliases.get(key, key)
            images[name] = self.dataset.upright_images(moment.pick.episode, steps, camera)
        return Observation(images, self.state(moment), moment.task)

    def picture(self, frame: Array) -> Array:
        return self.processor.picture(frame)

    def pixels(self, inputs: Inputs) -> Sample:
        return self.processor.pixels(inputs)

    def review(self, picks: Sequence[Pick]) -> None:
        super().review(picks)
        self.check_fit(picks)

    def check_fit(self, picks: Sequence[Pick]) -> None:
        """Warn if the picked episodes' signals do not fit the checkpoint's statistics."""
        quantiles: dict[Signal, list[Array]] = defaultdict(list)
        for episode in sorted({pick.episode for pick in picks}):
            with self.dataset.tolerating([]):
                scaled = self.scaled_by_checkpoint(self.dataset.trajectory(episode))
                for signal, values in scaled.items():
                    ranks = np.linspace(0, len(values) - 1, _QUANTILES).astype(int)
                    quantiles[signal].append(np.sort(values, axis=0)[ranks])
        for signal, rows in quantiles.items():
            if doubt := self.processor.misfit(signal, np.concatenate(rows)):
                warn(f"The {signal} of {self.dataset.name} {doubt}")


def chunk_from(actions: Array, row: int, count: int) -> tuple[Array, Array]:
    """The next `count` actions, with the last one repeated past the end, and which are repeats."""
    rows = row + np.arange(count)
    return actions[np.minimum(rows, len(actions) - 1)].astype(np.float32), rows >= len(actions)
