"""A policy, and perhaps a baseline, in a simulator. Finished episodes are kept."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import astuple
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.simulator import Simulator
from calib.evaluate.evaluated_policy import (
    EvaluatedPolicy,
    LoadedPolicy,
    Results,
    check_before_running,
)
from calib.evaluate.opening import about_the_baseline
from calib.evaluate.playing import play
from calib.evaluate.results import ClosedEvaluation, Evaluation, FilmedEpisode, Measured, Progress
from calib.evaluate.rollout import EpisodeStart, Protocol, Rollout, list_starts
from calib.evaluate.success import Outcome, Success, compare_success, count_success
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy

_MOST_FILMS = 8


class ClosedLoop:
    """Building one refuses whatever does not fit, before any weight is loaded."""

    def __init__(
        self,
        simulator: Simulator,
        model: PolicyModel,
        baseline: PolicyModel | None,
        runtime: Runtime,
        seed: int = 0,
        unpack: bool = False,
        loaded: Policy | None = None,
    ) -> None:
        """`loaded` is played in place of the policy that `model` would load."""

        def player(model: PolicyModel, loaded: Policy | None = None) -> _Player:
            if loaded:
                return _Player(simulator, LoadedPolicy(loaded, model, runtime, unpack), seed)
            processor = model.deployed_processor()
            return _Player(simulator, EvaluatedPolicy(model, processor, runtime, unpack), seed)

        self._starts = list_starts(simulator)
        self._players = [player(model, loaded)]
        if baseline:
            with about_the_baseline(baseline.checkpoint.label):
                self._players.append(player(baseline))
        self.policies = [player.evaluated for player in self._players]
        ours, theirs = self._players[0].protocol, self._players[-1].protocol
        if ours.actions_per_chunk != theirs.actions_per_chunk:
            fewer = min(ours.actions_per_chunk, theirs.actions_per_chunk)
            raise CalibError(
                f"The policy executes {ours.actions_per_chunk} actions of a chunk and the baseline "
                f"{theirs.actions_per_chunk}, which can outweigh any other difference. "
                f"Set simulator.actions_per_chunk={fewer}."
            )
        if ours.processor.noise_shape != theirs.processor.noise_shape:
            log.info("The baseline's noise has another shape, so the two share only their seeds.")
        self.protocol: dict[str, Any] = {
            "instructions": {start.task: start.instruction for start in self._starts},
            "episodes": simulator.options.episodes,
            "first_seed": simulator.options.first_seed,
            **ours.describe(),
        }

    def run(
        self, margin: float = 0.05, reuse: bool = True, report: Progress = lambda figures: None
    ) -> ClosedEvaluation:
        """The baseline plays first, and only one of the two is in memory at a time."""
        check_before_running(self.policies)
        ours, *others = self._players
        theirs = others[0].measure("baseline", self._starts, reuse, report) if others else None
        measured = ours.measure("policy", self._starts, reuse, report)
        change = compare_success(measured.score, theirs.score, margin) if theirs else None
        filmed_episodes = self._filmed_episodes([m.score for m in (measured, theirs) if m])
        return Evaluation(self.protocol, measured, theirs, change, filmed_episodes)

    def _filmed_episodes(self, scores: Sequence[Success]) -> list[FilmedEpisode]:
        """Choose the episodes that the page shows.

        Lost episodes come first, then other failures, gained episodes and other successes. Within
        each kind, the tasks take turns.
        """
        seen: Counter[tuple[object, ...]] = Counter()
        ranks = []
        for index, start in enumerate(self._starts):
            ours, theirs = scores[0].outcomes[index].success, scores[-1].outcomes[index].success
            kind = (ours, ours == theirs)
            ranks.append((kind, seen[kind, start.task], index))
            seen[kind, start.task] += 1
        ranks.sort()
        successes = [rank for rank in ranks if rank[0][0]]
        failures = ranks[: len(ranks) - len(successes)]
        failures = failures[: _MOST_FILMS - min(2, len(successes))]  # Leave room for a contrast.
        filmed_episodes = []
        for *_, index in [*failures, *successes][:_MOST_FILMS]:
            start = self._starts[index]
            films = [
                (score.outcomes[index], film)
                for player, score in zip(self._players, scores, strict=True)
                if (film := player.film(start))
            ]
            if len(films) == len(scores):
                filmed_episodes.append(FilmedEpisode(start.instruction, films))
        return filmed_episodes


class _Player:
    """Plays one policy's episodes, or finds them in the cache."""

    _cache: Results

    def __init__(self, simulator: Simulator, evaluated: EvaluatedPolicy, seed: int) -> None:
        self.evaluated, stated = evaluated, evaluated.model.actions_per_chunk
        self.protocol = Protocol(simulator, evaluated.processor, seed, stated)

    def film(self, start: EpisodeStart) -> str | None:
        return self._cache.get("films", astuple(start), str)

    def measure(
        self, role: str, starts: Sequence[EpisodeStart], reuse: bool, report: Progress
    ) -> Measured[Success]:
        protocol, evaluated = self.protocol, self.evaluated
        with evaluated.loaded() as policy:
            with closing(protocol.simulator.open(starts[0].task)) as environment:
                first = Rollout(protocol, starts[0], environment)
                example = first.observe()
            cost = evaluated.cost(policy, example, first.noise())
            self._cache = evaluated.cache(policy, protocol.describe(), example)
            cached = {s: self._cache.get("episodes", astuple(s), Outcome) for s in starts if reuse}
            if outcomes := {start: outcome for start, outcome in cached.items() if outcome}:
                log.info(
                    "%d of the %s's %d episodes were played before (reuse=false plays them again).",
                    *(len(outcomes), role, len(starts)),
                )
            self._play_the_rest(policy, role, starts, outcomes, report)
        score = count_success([outcomes[start] for start in starts])
        return Measured(evaluated.describe(), cost, score)

    def _play_the_rest(
        self,
        policy: Policy,
        role: str,
        starts: Sequence[EpisodeStart],
        outcomes: dict[EpisodeStart, Outcome],
        report: Progress,
    ) -> None:
        left = [start for start in starts if start not in outcomes]
        successes = sum(outcome.success for outcome in outcomes.values())
        at_once = self.evaluated.runtime.batch_size
        at_once = min(at_once, 2 * (policy.engine.most_together or at_once))
        with (
            self.evaluated.acting_thread() as thread,
            progress(role.capitalize(), len(starts), "episode", len(outcomes)) as bar,
            closing(play(policy, self.protocol, left, at_once, thread)) as ended,
        ):
            for rollout, outcome in ended:
                self._cache.put("episodes", astuple(rollout.start), outcome)
                self._cache.put("films", astuple(rollout.start), rollout.film.encoded())
                outcomes[rollout.start] = outcome
                successes += outcome.success
                bar.set_postfix_str(f"{successes} succeeded", refresh=False)
                bar.update()
                report(
                    {
                        f"progress/{role}_episodes": len(outcomes),
                        f"progress/{role}_successes": successes,
                    }
                )
