"""A policy, and perhaps a baseline, on a dataset's frames. Finished answers are kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.dataset import Dataset
from calib.contracts.model import Moment
from calib.contracts.observation import Observation
from calib.contracts.sampler import Sampler
from calib.evaluate.deviation import (
    Deviation,
    PredictedActions,
    compare_deviation,
    dimension_names,
    gripper_columns,
    measure_deviation,
)
from calib.evaluate.evaluated_policy import (
    EvaluatedPolicy,
    LoadedPolicy,
    Results,
    check_before_running,
)
from calib.evaluate.opening import about_the_baseline
from calib.evaluate.provenance import UnseenEpisodes
from calib.evaluate.results import Evaluation, Measured, OpenEvaluation, Progress
from calib.files.arrays import Array
from calib.files.code import fingerprint_code
from calib.files.fingerprints import fingerprint
from calib.job.planning import Plan
from calib.policy.feed import PolicyFeed, open_feed
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy

_Input = tuple[Observation, Array | None]
"""An observation, and the noise to answer it with."""


class OpenLoop:
    """Building one refuses whatever does not fit, before any weight is loaded."""

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        model: PolicyModel,
        baseline: PolicyModel | None,
        runtime: Runtime,
        seed: int = 0,
        grippers: Sequence[int] | None = None,
        unpack: bool = False,
        include_calibration: bool = False,
        loaded: Policy | None = None,
    ) -> None:
        """`loaded` answers in place of the policy that `model` would load."""
        if dataset.example().action is None:
            raise CalibError(
                f"{dataset.name} has no recorded actions to compare with. Name them with "
                "dataset.action=KEY, or use a simulator."
            )
        self._feeds: list[PolicyFeed] = []
        self.policies: list[EvaluatedPolicy] = []

        def add(model: PolicyModel, loaded: Policy | None = None) -> None:
            feed = open_feed(model, dataset, for_acting=True)
            assert isinstance(feed, PolicyFeed)
            self._feeds.append(feed)
            if loaded:
                self.policies.append(LoadedPolicy(loaded, model, runtime, unpack))
            else:
                self.policies.append(EvaluatedPolicy(model, feed.processor, runtime, unpack))

        add(model, loaded)
        if baseline:
            with about_the_baseline(baseline.checkpoint.label):
                add(baseline)
        feed = self._feeds[0]
        shapes = [(p.processor.chunk, p.processor.action_width) for p in self.policies]
        if shapes[0] != shapes[-1]:
            raise CalibError(
                "The policy predicts {} actions of {} values and the baseline {} of {}, so their "
                "errors cannot be compared. Evaluate each alone, with baseline=null.".format(
                    *shapes[0], *shapes[1]
                )
            )
        calibrated = [] if include_calibration else [p.model.checkpoint for p in self.policies]
        unseen = UnseenEpisodes(sampler, feed.dataset, calibrated)
        self._plan = Plan([feed], unseen, seed)
        self._names = dimension_names(feed.names("action"), feed.processor.action_width)
        self._grippers = _grippers(self._names, feed.grippers, grippers)
        self.protocol: dict[str, Any] = {
            "dataset": dataset.name,
            "fingerprint": dataset.index.fingerprint,
            "contents": feed.dataset.checksum_of({item.pick.episode for item in self._plan}),
            "dataset_options": dataset.options.identity(),
            "sampler": type(sampler).__name__,
            "sampler_options": sampler.options.identity(),
            "code": fingerprint([fingerprint_code(type(plugin)) for plugin in (dataset, sampler)]),
            "calibration_episodes": "included" if include_calibration else unseen.outcome,
            "cameras": feed.cameras,
            "choices": feed.choices,
            "chunk": feed.processor.chunk,
            "grippers": self._grippers,
            "seed": seed,
            "picks": fingerprint([(item.pick.episode, item.pick.steps) for item in self._plan]),
        }

    def run(
        self, margin: float = 0.05, reuse: bool = True, report: Progress = lambda figures: None
    ) -> OpenEvaluation:
        check_before_running(self.policies)
        ours, *others = zip(self.policies, self._feeds, strict=True)
        theirs = self._measure("baseline", *others[0], reuse, report) if others else None
        measured, chunks = self._measure("policy", *ours, reuse, report)
        if theirs is None:
            return Evaluation(self.protocol, measured, None, None)
        if not np.allclose(chunks.recorded, theirs[1].recorded):
            raise CalibError(
                "The policy and the baseline act in different units, so their errors cannot be "
                "compared. Evaluate each alone, with baseline=null."
            )
        change = compare_deviation(chunks, theirs[1], margin)
        return Evaluation(self.protocol, measured, theirs[0], change)

    def _measure(
        self, role: str, evaluated: EvaluatedPolicy, feed: PolicyFeed, reuse: bool, report: Progress
    ) -> tuple[Measured[Deviation], PredictedActions]:
        plan = self._plan
        predicted: list[Array] = []
        recorded: list[tuple[Array, Array]] = []
        size = evaluated.runtime.batch_size
        with (
            evaluated.loaded() as policy,
            progress(role.capitalize(), len(plan), "frame") as bar,
        ):
            [(example, noise)] = _inputs(feed, [plan.moment(plan[0])])
            cost = evaluated.cost(policy, example, noise)
            # An answer's own key has the observation, so the dataset's files need no part here.
            cache = evaluated.cache(policy, (feed.dataset.name, feed.choices), example)
            for first in range(0, len(plan), size):
                moments = [plan.moment(item) for item in plan[first : first + size]]
                predicted += _answers(policy, _inputs(feed, moments), cache, reuse)
                recorded += map(feed.recorded, moments)
                bar.update(len(moments))
                report({f"progress/{role}_frames": len(predicted)})
        actions, padding = (np.stack(arrays) for arrays in zip(*recorded, strict=True))
        frames, steps = np.nonzero(~padding)
        chunks = PredictedActions(
            predicted=np.stack(predicted)[frames, steps],
            recorded=actions[frames, steps],
            task=np.array([item.task for item in plan], object)[frames],
            episode=np.array([item.pick.episode for item in plan])[frames],
            frame=frames,
            names=self._names,
            grippers=self._grippers,
        )
        return Measured(evaluated.describe(), cost, measure_deviation(chunks)), chunks


def _inputs(feed: PolicyFeed, moments: Sequence[Moment]) -> list[_Input]:
    frames = feed.frames(moments)
    return [(feed.observation(moment, frames), feed.noise(moment)) for moment in moments]


def _answers(policy: Policy, inputs: Sequence[_Input], cache: Results, reuse: bool) -> list[Array]:
    keys = [_key(*one) for one in inputs]
    chunks = [cache.get("chunks", key, list[list[float]]) if reuse else None for key in keys]
    if new := [index for index, chunk in enumerate(chunks) if chunk is None]:
        fresh = policy.act_on([inputs[i][0] for i in new], [inputs[i][1] for i in new])
        for index, chunk in zip(new, fresh, strict=True):
            chunks[index] = chunk.tolist()
            cache.put("chunks", keys[index], chunks[index])
    return [np.array(chunk, np.float32) for chunk in chunks]


def _key(observation: Observation, noise: Array | None) -> str:
    """A hash of what the policy is given, whatever files and code that came from."""
    arrays = (*observation.images.values(), observation.state, noise)
    contents = [(array.shape, array.tobytes()) for array in arrays if array is not None]
    return fingerprint(list(observation.images), observation.task, contents)


def _grippers(
    names: Sequence[str], known: Sequence[int], chosen: Sequence[int] | None
) -> list[int]:
    columns = gripper_columns(names, known) if chosen is None else sorted(set(chosen))
    if not set(columns) < set(range(len(names))):
        raise CalibError(
            f"The actions have dimensions 0 to {len(names) - 1}, and the grippers are taken to be "
            f"{columns}. Set grippers to some of them, but not all, or to []."
        )
    if not columns and chosen is None:
        log.info("No dimension is known to be a gripper. To see one apart, add 'grippers=[N]'.")
    return columns
