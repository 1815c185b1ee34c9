"""How a dataset feeds a policy, with the checks that every family and command shares."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.base.notices import log, warn
from calib.contracts.cameras import short_name
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signal, Signals
from calib.contracts.model import Feed, Frames, Model, Moment, PolicyOptions
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor, Size, absence_advice, missing_cameras
from calib.contracts.sample import Inputs, Sample
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.policy.needs import require_width

_QUANTILES = 21  # An episode is summarised by this many quantiles of each column, from 0 to 1.
_BASE_MODELS_SLOT = re.compile(r"camera\d+|image[3-9]|(base|left_wrist|right_wrist)_0_rgb")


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

    def observation(self, moment: Moment, frames: Frames) -> Observation:
        views, images = self.views(moment), {}
        for key, camera in self.cameras.items():
            steps = [step for name, step in views if name == camera]
            steps = steps[: len(steps) // list(self.cameras.values()).count(camera)]
            name = self.processor.aliases.get(key, key)
            images[name] = np.stack([frames[moment.pick.episode, camera, step] for step in steps])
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


def open_feed(model: Model, dataset: Dataset, *, for_acting: bool) -> Feed:
    """Set `for_acting` if the policy will answer the observations, and not only embed them."""
    feed = model.feed(dataset)
    absent = model.options.absent_cameras if isinstance(model.options, PolicyOptions) else None
    if isinstance(feed, PolicyFeed):
        _settle_cameras(feed, absent, for_acting)
    elif absent:
        raise CalibError("This model is not a policy, so leave out model.absent_cameras.")
    if doubt := feed.dataset.colour_doubt(feed.cameras.values()):
        warn(f"{feed.dataset.name}: {doubt}")
    return feed


def _settle_cameras(feed: PolicyFeed, absent: Sequence[str] | None, for_acting: bool) -> None:
    """Drop the cameras that are named as absent, and refuse a dataset that lacks another.

    A base model lists more cameras than most robots have, and fine-tuning masks the rest. So a
    set of embeddings needs only the cameras that the files show the policy to be trained with.
    """
    processor, dataset = feed.processor, feed.dataset
    unused = [camera for camera in dataset.index.cameras if camera not in feed.cameras.values()]
    processor.leave_out(absent)
    names = {key: processor.aliases.get(key, key) for key in feed.cameras}
    names = {key: name for key, name in names.items() if name not in processor.absent_cameras}
    feed.cameras = {key: feed.cameras[key] for key in names}
    missing = missing_cameras(processor, names.values()) if processor.cameras else []
    needed = [c for c in missing if for_acting or not names or c in feed.trained_cameras]
    if needed:
        raise CalibError(
            f"The policy needs the camera {', '.join(needed)}, and {dataset.name} has none for it. "
            f"Choose among {shortlist(dataset.index.cameras, 10)} with "
            "'dataset.cameras=[FIRST,SECOND]', in the policy's order."
            + absence_advice(processor, needed)
        )
    if missing and unused and dataset.options.cameras is None and not feed.trained_cameras:
        every = [*feed.cameras.values(), *unused][: len(processor.present_cameras)]
        warn(
            f"The model has room for more cameras, and {dataset.name} has {shortlist(unused)}. If "
            "the policy uses them, list all in its order: "
            f"'dataset.cameras=[{','.join(map(short_name, every))}]'."
        )
    elif named := [c for c in missing if not _BASE_MODELS_SLOT.fullmatch(short_name(c))]:
        warn(
            f"{dataset.name} has no camera for {', '.join(named)}, so the set lacks tokens that "
            "the policy probably sees when it acts." + absence_advice(processor, named)
        )
    elif missing:
        log.info("%s has no camera for %s, which stays empty.", dataset.name, ", ".join(missing))
