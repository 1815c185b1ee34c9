"""Turns datasets and a sampler into the ordered picks, and records what was left out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from calib.base.errors import CalibError
from calib.base.notices import recording, warn
from calib.base.terminal import progress
from calib.contracts.episodes import Signals
from calib.contracts.model import Feed, Moment
from calib.contracts.sampler import Pick, Pool, Sampler
from calib.sets.frames import count_tasks
from calib.sets.metadata import EpisodeRecord

_NO_INSTRUCTION = "have no instruction"
_TOO_SHORT = "are too short for the model"
_DAMAGED = "are damaged"
_FIXES = {
    _NO_INSTRUCTION: "To use them, give a text with dataset.instruction=TEXT.",
    _TOO_SHORT: "To use them, lower model.chunk or set model.pad_tail=true.",
    _DAMAGED: "The set's metadata says how.",
}


@dataclass(frozen=True)
class PlannedPick:
    """A pick, the position of its dataset in the job, and its instruction."""

    part: int
    pick: Pick
    task: str


@dataclass
class UsableEpisodes:
    """Which episodes of one dataset the model can use, and why the others are left out."""

    feed: Feed
    quota: int | None
    left_out: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    damage: list[str] = field(default_factory=list)
    records: dict[int, EpisodeRecord] = field(default_factory=dict)
    """What the set records of each episode that was read."""
    decoded: set[Pick] = field(default_factory=set)
    """Picks whose frames are known to decode."""

    def pool(self) -> Pool:
        dataset, usable = self.feed.dataset, []
        damaged = set(self.left_out[_DAMAGED])
        self.left_out[_NO_INSTRUCTION], self.left_out[_TOO_SHORT] = [], []
        for position, episode in enumerate(dataset.episodes):
            steps = self.feed.usable(episode.steps)
            if position in damaged:
                steps = ()
            elif self.feed.needs_instruction and not episode.task:
                self.left_out[_NO_INSTRUCTION].append(position)
                steps = ()
            elif not steps:
                self.left_out[_TOO_SHORT].append(position)
            usable.append(steps)
        if not any(usable):
            raise CalibError(
                f"No episode can be used. {' '.join([*self.warnings(), *self.damage[:1]])}"
            )
        return Pool(
            dataset.name,
            dataset.episodes,
            usable,
            self._trajectory,
            dataset.index.fingerprint,
            self.quota,
            self.feed.uses_targets,
            needs_instruction=self.feed.needs_instruction,
        )

    def warnings(self) -> list[str]:
        dataset = self.feed.dataset
        return [
            f"{len(episodes)} of {len(dataset.episodes)} episodes of {dataset.name} {reason} "
            f"and are left out. {_FIXES[reason]}"
            for reason, episodes in self.left_out.items()
            if episodes
        ]

    def _trajectory(self, episode: int) -> Signals:
        with self.feed.dataset.tolerating(self.damage):
            return self.feed.dataset.trajectory(episode)
        self.left_out[_DAMAGED].append(episode)
        raise _PlanAgainError

    def read(self, episode: int, picks: Sequence[Pick], seed: int) -> list[tuple[Pick, str]] | None:
        """Each pick with its instruction, or None if the episode is damaged and is dropped."""
        dataset = self.feed.dataset
        with dataset.tolerating(self.damage):
            signals = dataset.trajectory(episode)
            moments = [Moment(pick, signals, seed) for pick in picks]
            if dataset.options.on_error == "skip":  # Damage must be found before the plan is fixed.
                self._try_decoding(episode, [m for m in moments if m.pick not in self.decoded])
            listed = dataset.episodes[episode]
            self.records[episode] = EpisodeRecord(
                origin=listed.origin,
                length=listed.length,
                idle_steps=list(listed.idle),
                fingerprint=dataset.episode_fingerprint(episode),
            )
            return [(moment.pick, moment.task) for moment in moments]
        self.left_out[_DAMAGED].append(episode)
        return None

    def _try_decoding(self, episode: int, moments: Sequence[Moment]) -> None:
        for camera, step in sorted({view for m in moments for view in self.feed.views(m)}):
            self.feed.dataset.images(episode, [step], camera)
        for moment in moments:
            self.feed.prepare(moment)
            self.decoded.add(moment.pick)


class _PlanAgainError(Exception):
    """An episode was found damaged and left out, so planning starts again without it."""


class Plan(list[PlannedPick]):
    """The ordered picks that a sampler makes from some datasets for one model."""

    def __init__(
        self,
        feeds: Sequence[Feed],
        sampler: Sampler,
        seed: int,
        quotas: Sequence[int | None] | None = None,
    ) -> None:
        """`quotas` says how many episodes each dataset contributes to a mixture."""
        self.feeds, self.seed = list(feeds), seed
        pairs = zip(feeds, quotas or [None] * len(feeds), strict=True)
        self.usable = [UsableEpisodes(feed, quota) for feed, quota in pairs]
        super().__init__(_make_plan(self.usable, sampler, seed))

    def moment(self, item: PlannedPick) -> Moment:
        signals = self.feeds[item.part].dataset.trajectory(item.pick.episode)
        return Moment(item.pick, signals, self.seed)

    def origin(self, index: int) -> str:
        """Where a sample comes from, for a message."""
        item = self[index]
        name = self.feeds[item.part].dataset.name
        return f"{name}, episode {item.pick.episode}, step {item.pick.step}"

    def tasks(self) -> list[tuple[str, str, int, int]]:
        """For each dataset and task, the numbers of episodes and of frames in the plan."""
        names = [feed.dataset.name for feed in self.feeds]
        return count_tasks((names[item.part], item.task, item.pick.episode) for item in self)


def _make_plan(parts: Sequence[UsableEpisodes], sampler: Sampler, seed: int) -> list[PlannedPick]:
    while True:
        try:
            with recording(quiet=True) as given:  # Only the last attempt's warnings hold.
                plan = _try_plan(parts, sampler, seed)
        except _PlanAgainError:
            continue
        for message in (*given, *(text for usable in parts for text in usable.warnings())):
            warn(message)
        return _without_blank_steps(plan, parts)


def _try_plan(parts: Sequence[UsableEpisodes], sampler: Sampler, seed: int) -> list[PlannedPick]:
    chosen = sampler.choose([usable.pool() for usable in parts], seed)
    plan, complete = [], True
    with progress("Planning", sum(map(len, chosen)), "frame") as bar:
        for part, (usable, picks) in enumerate(zip(parts, chosen, strict=True)):
            usable.feed.review(picks)
            ordered = sorted(picks, key=lambda pick: pick.episode)
            for episode, group in groupby(ordered, key=lambda pick: pick.episode):
                read = usable.read(episode, list(group), seed)
                complete &= read is not None
                plan += [PlannedPick(part, pick, task) for pick, task in read or ()]
                bar.update(len(read or ()))
    if not complete:
        raise _PlanAgainError
    return plan


def _without_blank_steps(
    plan: list[PlannedPick], parts: Sequence[UsableEpisodes]
) -> list[PlannedPick]:
    """Drop the picks that lack an instruction, which can happen although their episode has one."""
    kept = [item for item in plan if item.task or not parts[item.part].feed.needs_instruction]
    if len(kept) < len(plan):
        warn(
            f"{len(plan) - len(kept)} picked steps {_NO_INSTRUCTION} and are left out. "
            + _FIXES[_NO_INSTRUCTION]
        )
    if not kept:
        raise CalibError("The sampler's settings leave no frame to use. Ask for more, or all.")
    return kept
