"""A policy, and perhaps a baseline, in a simulator. Finished episodes are kept."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import astuple
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import log, warn
from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.simulator import Simulator
from calib.evaluate.contender import Contender
from calib.evaluate.protocol import Protocol, Start, list_starts
from calib.evaluate.results import ClosedEvaluation, Evaluation, Measured, Progress, Screening
from calib.evaluate.rollout import Rollout, play
from calib.evaluate.success import Outcome, Success, compare_success, count_success
from calib.files.cache import recall, remember
from calib.files.fingerprints import fingerprint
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
        models = filter(None, (model, baseline))
        self.contenders = [Contender(m, m.processor(), runtime, unpack) for m in models]
        self._players = [_Player(simulator, contender, seed) for contender in self.contenders]
        ours, theirs = self._players[0].protocol, self._players[-1].protocol
        if ours.actions_per_chunk != theirs.actions_per_chunk:
            fewer = min(ours.actions_per_chunk, theirs.actions_per_chunk)
            raise CalibError(
                f"The policy predicts {ours.processor.chunk} actions at a time and the baseline "
                f"{theirs.processor.chunk}, and how many are executed can outweigh any other "
                f"difference. Set simulator.actions_per_chunk={fewer}."
            )
        if ours.processor.noise_shape != theirs.processor.noise_shape:
            warn("The baseline takes noise of another shape, so the two share only their seeds.")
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
    """One policy's episodes, each kept in the cache under everything that decided it."""

    def __init__(self, simulator: Simulator, contender: Contender, seed: int) -> None:
        self.contender = contender
        self.protocol = Protocol(simulator, self.contender.processor, seed)
        self._conditions = fingerprint(self.contender.identity, self.protocol.describe())

    def _key(self, start: Start) -> tuple[object, ...]:
        return self._conditions, *astuple(start)

    def film(self, start: Start) -> str | None:
        return recall("films", self._key(start), str)

    def measure(
        self, role: str, starts: Sequence[Start], reuse: bool, report: Progress
    ) -> Measured[Success]:
        kept = ((start, recall("episodes", self._key(start), Outcome)) for start in starts if reuse)
        outcomes = {start: outcome for start, outcome in kept if outcome}
        if outcomes:
            log.info(
                "%d of the %s's %d episodes were played before (reuse=false plays them again).",
                *(len(outcomes), role, len(starts)),
            )
        protocol = self.protocol
        with self.contender.loaded() as policy:
            with closing(protocol.simulator.open(starts[0].task)) as environment:
                first = Rollout(protocol, starts[0], environment)
                cost = self.contender.cost(policy, first.observe(), first.noise())
            self._play_the_rest(policy, role, starts, outcomes, report)
        score = count_success([outcomes[start] for start in starts])
        return Measured(self.contender.describe(), cost, score)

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
                remember("films", self._key(rollout.start), rollout.film.encoded())
                remember("episodes", self._key(rollout.start), outcome)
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
