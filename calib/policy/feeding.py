"""Opens a model's feed of a dataset, with the checks that every family and command shares."""

import re
from collections.abc import Sequence

from calib.base.errors import CalibError, shortlist
from calib.base.notices import log, warn
from calib.contracts.cameras import short_name
from calib.contracts.dataset import Dataset
from calib.contracts.model import Feed, Model, PolicyOptions
from calib.contracts.processor import absence_advice, missing_cameras
from calib.policy.feed import PolicyFeed

_BASE_MODELS_SLOT = re.compile(r"camera\d+|image[3-9]|(base|left_wrist|right_wrist)_0_rgb")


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
