"""The promises of a model, and those that a whole policy adds."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calib.base.notices import recording
from calib.base.runtime import Runtime
from calib.contracts.checks import require_sound
from calib.contracts.dataset import Dataset
from calib.contracts.engine import answers
from calib.contracts.model import Feed, Inputs, Model, Moment
from calib.contracts.observation import Observation
from calib.contracts.sample import Sample, Segment, sequence_length
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.policy.feed import PolicyFeed
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy
from calib.testing.promises import PluginUnderTest, require, require_same

# The tolerance, as a share of the largest value. Another batch size sums in another order.
_ROUNDING = 1e-4


def check_model(
    plugin: type[Model] | str, dataset: Dataset, picks: Sequence[Pick] = (), **options: Any
) -> None:
    """Runs `picks`, by default two frames, in float32 on the CPU. Use a small checkpoint."""
    subject = PluginUnderTest("model", plugin, options)
    with recording(quiet=True):
        model: Model = subject.plugin.for_datasets(subject.options(), [dataset])
        feed = model.feed(dataset)
        moments = [Moment(p, feed.dataset.trajectory(p.episode), 0) for p in picks or _ends(feed)]
        if isinstance(model, PolicyModel):
            with subject.promises("`build` gives a Network with `embed`, `prefill` and `step`"):
                model.network()
        samples = _check_samples(subject, model, feed, moments)
        if isinstance(model, PolicyModel):
            _check_policy(subject, model, model.feed(dataset), moments, samples)


def _check_samples(
    subject: PluginUnderTest, model: Model, feed: Feed, moments: list[Moment]
) -> list[Sample]:
    import torch

    with subject.promises("`prepare` gives finite arrays that depend on the moment alone"):
        prepared = [feed.prepare(moment) for moment in moments]
        for moment, sample in reversed(list(zip(moments, prepared, strict=True))):
            require_same(feed.prepare(moment), sample, str(moment.pick))
            require_sound(sample, str(moment.pick))
    with subject.promises(
        "`views` names frames of the dataset, and `picture` keeps them uint8 RGB"
    ):
        batch = [_inputs(feed, *pair) for pair in zip(moments, prepared, strict=True)]
    with subject.promises("a model and its feeds can be pickled before `embedder` is called"):
        _, copy = pickle.loads(pickle.dumps((model, feed)))
        require_same(copy.prepare(moments[0]), prepared[0], "a copy's sample")
    with subject.promises("the embedder gives finite NumPy arrays for each of a batch"):
        model.fetch_weights()
        embed = torch.inference_mode()(model.embedder(Runtime()))
        added = embed(batch)
        require(len(added) == len(batch), f"it gave {len(added)} samples for {len(batch)}")
        for arrays in added:
            require(all(isinstance(a, np.ndarray) for a in arrays.values()), "one is no array")
            require_sound(arrays, "a sample")
        samples = [sample | arrays for sample, arrays in zip(prepared, added, strict=True)]
    with subject.promises("a sample does not depend on its batch"):
        for inputs, arrays in zip(batch, added, strict=True):
            require_same(embed([inputs])[0], arrays, "a sample made alone", _ROUNDING)
    if model.content == "embeddings":
        with subject.promises("`inputs_embeds` has `width` values for each token of `segments`"):
            for sample in samples:
                shape = sample["inputs_embeds"].shape
                wanted = (sequence_length(sample), model.width)
                require(shape == wanted, f"its shape is {shape}, not {wanted}")
    return samples


def _check_policy(
    subject: PluginUnderTest,
    model: PolicyModel,
    feed: PolicyFeed,
    moments: list[Moment],
    samples: list[Sample],
) -> None:
    import torch

    from calib.nn.engine import TorchEngine
    from calib.policy.weights import load

    processor, sample = feed.processor, samples[0]
    with subject.promises("a robot's observation gives the embeddings that a set holds"):
        observation, noise = (
            feed.observation(moments[0], feed.frames(moments[:1])),
            sample.get("noise"),
        )
        inputs = processor.inputs(observation, noise)
        policy = model.policy(Runtime(), processor, fast=False)
        with torch.no_grad():
            embedded = TorchEngine(policy.network).embeddings([inputs])[0]["inputs_embeds"]
        require(np.array_equal(inputs.sample["segments"], sample["segments"]), "`segments` differ")
        # In a set, action and time tokens may hold the recorded answer and its noise level.
        asked = ~np.isin(sample["segments"], (Segment.ACTION, Segment.TIME))
        live, stored = ({"inputs_embeds": e[asked]} for e in (embedded, sample["inputs_embeds"]))
        require_same(live, stored, "the observation", _ROUNDING)
    if processor.answer == "actions":
        with subject.promises("`act` and `recorded` give actions [chunk, action_width]"):
            wanted = (processor.chunk, processor.action_width)
            acted = policy.act_on([observation], [noise])[0]
            recorded, _ = feed.recorded(moments[0])
            require(acted.shape == wanted, f"`act` gave {acted.shape}, not {wanted}")
            require(recorded.shape == wanted, f"`recorded` gave {recorded.shape}, not {wanted}")
        with subject.promises("replaying a set's sample gives the actions of `act`"):
            replayed = next(model.language_model().predict([sample])).actions
            if replayed is not None:  # A model that answers in tokens gives logits.
                found = replayed.float().numpy()
                require_same({"actions": found}, {"actions": acted}, "the replay", _ROUNDING)
    with subject.promises("gradients reach every part of the network, for quantizing"):
        load(network := model.network("calibrate"), Runtime(), fast=False)
        if processor.answer == "actions":
            inputs.sample.update(processor.with_actions(inputs.sample, recorded))
        engine = TorchEngine(network.requires_grad_())
        (answer,) = answers(engine, [inputs], ["actions", "values", "logits"])
        torch.stack([tensor.square().sum() for tensor in answer.values()]).sum().backward()
        for part, blocks in network.parts.items():
            weights = [w for block in blocks for w in network.get_submodule(block).parameters()]
            require(not blocks or any(w.grad is not None for w in weights), f"{part} gets none")
    _check_export(subject, policy, observation, noise)


def _check_export(
    subject: PluginUnderTest, policy: Policy, observation: Observation, noise: Array | None
) -> None:
    from calib.testing.export import ExportingEngine

    exported = Policy(policy.processor, ExportingEngine(policy.network))
    longer = replace(observation, task=f"{observation.task} and then wait")
    for seen, promise in (
        (observation, "each stage exports with `torch.export`, and then gives the eager answer"),
        (longer, "the exported stages also take an instruction of another length"),
    ):
        with subject.promises(promise):
            batch = [policy.processor.inputs(seen, noise)]
            expected, found = (one.answer(batch)[0] for one in (policy, exported))
            require_same({"the answer": found}, {"the answer": expected}, "the export", _ROUNDING)


def _ends(feed: Feed) -> list[Pick]:
    """Picks of the dataset's first usable step and of its last."""
    usable = [(n, feed.usable(episode.steps)) for n, episode in enumerate(feed.dataset.episodes)]
    usable = [(number, steps) for number, steps in usable if steps]
    return [Pick(usable[end][0], (usable[end][1][end],)) for end in (0, -1)]


def _inputs(feed: Feed, moment: Moment, sample: Sample) -> Inputs:
    views, pictures = feed.views(moment), []
    for camera, step in views:
        picture = feed.picture(feed.dataset.upright_images(moment.pick.episode, [step], camera)[0])
        is_rgb = picture.dtype == np.uint8 and picture.shape[2:] == (3,)
        require(is_rgb, f"a picture is {picture.dtype} {list(picture.shape)}")
        pictures.append(picture)
    return Inputs(sample, pictures, [camera for camera, _ in views], feed.pixels)
