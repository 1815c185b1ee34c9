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
from calib.evaluate.contender import Contender, check_contest
from calib.evaluate.kept import Kept
from calib.evaluate.opening import about_the_baseline
from calib.evaluate.protocol import Protocol, Start, list_starts
from calib.evaluate.results import ClosedEvaluation, Evaluation, Measured, Progress, Screening
from calib.evaluate.rollout import Rollout, play
from calib.evaluate.success import Outcome, Success, compare_success, count_success
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy

_SCREENINGS = 8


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
    ) -> None:
        self._starts = list_starts(simulator)
        self._players = [_Player(simulator, model, runtime, seed, unpack)]
        if baseline:
            with about_the_baseline(baseline.checkpoint.label):
                self._players.append(_Player(simulator, baseline, runtime, seed, unpack))
        self.contenders = [player.contender for player in self._players]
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
        check_contest(self.contenders)
        ours, *others = self._players
        theirs = others[0].measure("baseline", self._starts, reuse, report) if others else None
        measured = ours.measure("policy", self._starts, reuse, report)
        change = compare_success(measured.score, theirs.score, margin) if theirs else None
        screenings = self._screenings([m.score for m in (measured, theirs) if m])
        return Evaluation(self.protocol, measured, theirs, change, screenings)

    def _screenings(self, scores: Sequence[Success]) -> list[Screening]:
        """Lost episodes, other failures, gained ones, the rest; in each kind, the tasks in turn."""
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
        failures = failures[: _SCREENINGS - min(2, len(successes))]  # Leave room for a contrast.
        screenings = []
        for *_, index in [*failures, *successes][:_SCREENINGS]:
            start = self._starts[index]
            films = [
                (score.outcomes[index], film)
                for player, score in zip(self._players, scores, strict=True)
                if (film := player.film(start))
            ]
            if len(films) == len(scores):
                screenings.append(Screening(start.instruction, films))
        return screenings


class _Player:
    """One policy's episodes."""

    _kept: Kept

    def __init__(
        self, simulator: Simulator, model: PolicyModel, runtime: Runtime, seed: int, unpack: bool
    ) -> None:
        self.contender = Contender(model, model.deployed_processor(), runtime, unpack)
        self.protocol = Protocol(simulator, self.contender.processor, seed, model.actions_per_chunk)

    def film(self, start: Start) -> str | None:
        return self._kept.get("films", astuple(start), str)

    def measure(
        self, role: str, starts: Sequence[Start], reuse: bool, report: Progress
    ) -> Measured[Success]:
        protocol, contender = self.protocol, self.contender
        with contender.loaded() as policy:
            with closing(protocol.simulator.open(starts[0].task)) as environment:
                first = Rollout(protocol, starts[0], environment)
                example = first.observe()
            cost = contender.cost(policy, example, first.noise())
            self._kept = Kept(policy, (contender.identity, protocol.describe()), example)
            outcomes = self._played_before(role, starts) if reuse else {}
            self._play_the_rest(policy, role, starts, outcomes, report)
        score = count_success([outcomes[start] for start in starts])
        return Measured(contender.describe(), cost, score)

    def _played_before(self, role: str, starts: Sequence[Start]) -> dict[Start, Outcome]:
        kept = ((start, self._kept.get("episodes", astuple(start), Outcome)) for start in starts)
        outcomes = {start: outcome for start, outcome in kept if outcome}
        if outcomes:
            log.info(
                "%d of the %s's %d episodes were played before (reuse=false plays them again).",
                *(len(outcomes), role, len(starts)),
            )
        return outcomes

    def _play_the_rest(
        self,
        policy: Policy,
        role: str,
        starts: Sequence[Start],
        outcomes: dict[Start, Outcome],
        report: Progress,
    ) -> None:
        left = [start for start in starts if start not in outcomes]
        successes = sum(outcome.success for outcome in outcomes.values())
        with (
            progress(role.capitalize(), len(starts), "episode", len(outcomes)) as bar,
            closing(play(policy, self.protocol, left, self.contender.runtime.batch_size)) as ended,
        ):
            for rollout, outcome in ended:
                self._kept.put("episodes", astuple(rollout.start), outcome)
                self._kept.put("films", astuple(rollout.start), rollout.film.encoded())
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
