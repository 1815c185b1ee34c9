"""The walk through a policy's blocks: what each matrix is shown, and what a kill costs."""

import signal
from collections import Counter

import numpy as np
import pytest
import torch

import calib
from calib.base.runtime import Runtime
from calib.contracts.tensor_index import PARTS
from calib.files.compact import MANIFEST, read_manifest
from calib.nn.blocks import TYPES
from calib.policy.recognition import open_model
from calib.policy.weights import load, streamed
from calib.quantize.inputs import Embeddings, Frames
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.recipe import Matrices, matrix_blocks
from calib.quantize.policy.rounding import scratch_bytes
from calib.quantize.policy.sensitivity import _projection, measure_sensitivity
from calib.quantize.stacks import find_stacks
from calib.quantize.streams import Stream
from calib.quantize.target import Target
from tests.support.observations import outputs as outputs_of
from tests.support.running import python


@pytest.fixture
def calibration(tiny, libero):
    def make(family):
        model = open_model({"plugin": "auto", "checkpoint": str(tiny(family))})
        where = [f"model.checkpoint={tiny(family)}", f"dataset.path={libero}"]
        job = ["model=auto", "dataset=libero_spatial", "content=observations", "sampler.frames=5"]
        samples = calib.collect(*job, *where)
        frames = Frames(samples, {samples.metadata["dataset"]: model.processor()})
        frames.size = 4
        return model, frames

    return make


def test_batches_have_equal_shapes_and_end_with_the_sets_last_quarter():
    lengths = [3, 5, 4, 3] * 4
    batches = Embeddings([{"inputs_embeds": np.zeros((length, 2))} for length in lengths])
    assert all(len({lengths[index] for index in span}) == 1 for span in batches.spans)
    order = [index for span in batches.spans for index in span]
    assert sorted(order[:12]) == list(range(12)) and sorted(order[12:]) == [12, 13, 14, 15]


@torch.no_grad()
def test_each_block_is_called_as_in_a_whole_pass(family, calibration, tmp_path):
    model, frames = calibration(family)
    whole, network = (streamed(model.network("calibrate"), Runtime()) for _ in range(2))
    expected = {block: [] for block in whole.blocks}
    for block, outputs in expected.items():
        whole.get_submodule(block).register_forward_hook(lambda _, __, y, to=outputs: to.append(y))
    for span in frames.spans:
        outputs_of(whole, [frames.inputs(index) for index in span])
    stream, stacks = (
        Stream(network, frames, tmp_path / "rows"),
        find_stacks(network, frames.inputs(0)),
    )
    assert sorted(block for stack in stacks for block in stack.blocks) == sorted(expected)
    assert max(len(stack.blocks) for stack in stacks) == 2
    for stack in stacks:
        stream.enter(stack)
        for block in stack.blocks:
            found = [
                call()
                for number in range(len(frames.spans))
                for call in stream.calls(block, number)
            ]
            torch.testing.assert_close(found, expected[block], rtol=0, atol=0)
            stream.advance(block)


def test_effects_taken_a_block_at_a_time_are_the_whole_networks_gradients(
    family, calibration, tmp_path, monkeypatch
):
    model, frames = calibration(family)
    network = load(model.network("calibrate"), Runtime(), fast=False)
    names = list(matrix_blocks(network, ["vision", "connector", "language", "head"]))
    found = measure_sensitivity(model, frames, names, Runtime(), 3, tmp_path / "gradients")
    monkeypatch.setattr("calib.quantize.policy.holding._HELD_WHOLE", 0)
    run_twice = measure_sensitivity(model, frames, names, Runtime(), 3, tmp_path / "twice")
    assert all(torch.equal(found.gradients(name), run_twice.gradients(name)) for name in names)
    outputs = {name: [] for name in names}
    for name, seen in outputs.items():
        layer = network.get_submodule(name.removesuffix(".weight"))
        layer.register_forward_hook(lambda _, __, y, to=seen: to.append(y) or y.retain_grad())
    batch = [frames.inputs(index) for index in frames.spans[0]]
    terms = _projection(network.float().requires_grad_(), batch, np.random.default_rng([3, 0]))
    terms.sum().backward()
    for name, seen in outputs.items():
        rows = [
            (torch.zeros_like(y) if y.grad is None else y.grad).square().sum(-1).flatten()
            for y in seen
        ]
        effects = found.token_effects(name)[0]
        torch.testing.assert_close(effects, torch.cat(rows), rtol=1e-3, atol=1e-10)
        assert effects.any(), name


@torch.no_grad()
def test_the_estimate_of_scratch_space_counts_the_kv_cache(calibration, tmp_path):
    model, frames = calibration("smolvla")
    network = streamed(model.network("calibrate"), Runtime())
    stacks = find_stacks(network, frames.inputs(0))
    stream = Stream(network, frames, tmp_path / "stream")
    for stack in stacks:
        stream.enter(stack)
        for block in stack.blocks:
            stream.advance(block)
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "stream").iterdir()}
    saved = map(torch.load, (tmp_path / "stream").glob("*text_model*.rest.*"))
    cache = sum(tensor.untyped_storage().nbytes() for rest in saved for tensor in rest)
    (language,) = (stack for stack in stacks if "text_model" in stack.blocks[0])
    hidden = 4 * model.width * frames.tokens[0]
    assert (language.nbytes - hidden) * sum(frames.tokens) == cache * frames.tokens[0]
    estimate = scratch_bytes(stacks, Matrices(model, model.network(), PARTS, {}), frames, 1)
    assert 0.5 * sum(sizes.values()) < estimate < sum(sizes.values())


@torch.no_grad()
def test_the_estimate_of_scratch_space_counts_a_tower_s_inner_tensors(calibration, monkeypatch):
    model, frames = calibration("smolvla")
    network = streamed(model.network("calibrate"), Runtime())
    stacks = find_stacks(network, frames.inputs(0))
    matrices = Matrices(model, model.network(), ["vision"], {})
    seen = Counter()
    for name in matrices.names:
        network.get_submodule(name.removesuffix(".weight")).register_forward_hook(
            lambda _, given, y, block=matrices.blocks[name]: seen.update(
                {block: given[0].nbytes + y.nbytes}
            )
        )
    find_stacks(network, frames.inputs(0))
    in_memory = scratch_bytes(stacks, matrices, frames, 2)
    monkeypatch.setattr("calib.quantize.policy.rounding.IN_MEMORY", 0)
    on_disk = scratch_bytes(stacks, matrices, frames, 2)
    assert on_disk - in_memory == len(frames) * max(seen.values())


def test_a_matrix_that_prefill_calls_apart_is_listed_under_its_layer(tiny):
    model = open_model({"plugin": "auto", "checkpoint": str(tiny("smolvla"))})
    matrices = Matrices(model, model.network(), ["head"], {})
    listed = matrices.listed(matrices.nearest_to("Q8_0", "Q8_0"))
    layer = [item for item in listed if ".layers.1." in item["tensor"]]
    assert [item["tensor"].split(".")[-2] for item in layer[:3]] == ["q_proj", "k_proj", "v_proj"]
    assert len({item["block"] for item in layer}) == 1 and layer[0]["block"].endswith(".layers.1")
    assert matrices.blocks[layer[1]["tensor"]].endswith(".k_proj")


class Unpadded(Target):
    def can_run(self, model, name, shape, kind):
        return shape[1] % kind.block_size == 0 and "connector" not in name

    def write(self, compact, original, folder):
        return []


def test_a_matrix_that_a_type_does_not_fit_is_padded_changed_or_kept_and_listed(tiny):
    model = open_model({"plugin": "auto", "checkpoint": str(tiny("smolvla"))})
    network, parts = model.network(), ["connector", "language", "head"]
    free, bound = (
        Matrices(model, network, parts, t).nearest_to("Q4_K", "Q8_0")
        for t in ({}, {"t": Unpadded(None)})
    )
    named = {name.split("model.")[-1]: name for name in matrix_blocks(network, parts)}
    down, up = (named[f"layers.0.mlp.{name}_proj.weight"] for name in ("down", "up"))
    connector = named["connector.modality_projection.proj.weight"]
    assert (free.types[connector], connector in free.exceptions) == ("Q4_K", False)
    assert (free.types[down], free.exceptions[down]) == ("Q4_K", "padded from 128 to 256 columns")
    assert TYPES[free.types[up]].row_bytes(64) == 36 and free.exceptions[up].endswith("too narrow")
    assert (
        TYPES[bound.types[down]].row_bytes(128) == 72
        and "t cannot run it" in bound.exceptions[down]
    )
    assert connector not in bound.types and bound.exceptions[connector].startswith("kept")


KILLED_AT_A_BLOCK = """
import os, sys
from calib.cli.main import main
from calib.quantize.policy.compact import CompactWriter
add, left = CompactWriter.add, [None] * 5
def dying(self, tensors):
    left.pop() if left else os.kill(os.getpid(), 9)
    add(self, tensors)
CompactWriter.add = dying
main(sys.argv[1:])
"""


@pytest.mark.parametrize(("damaged", "asked"), [(False, "bits=3"), (True, "type=Q4_0")])
def test_a_killed_run_continues_at_its_block_with_the_same_bytes(
    damaged, asked, tiny, libero, tmp_path, monkeypatch
):
    job = [
        f"model.checkpoint={tiny('smolvla')}",
        "dataset=libero_spatial",
        f"dataset.path={libero}",
    ]
    job += ["sampler.frames=6", "holdout_frames=0", asked]
    (tmp_path / "dying.py").write_text(KILLED_AT_A_BLOCK)
    assert python("dying.py", "quantize", *job, "output_dir=out").returncode == -signal.SIGKILL
    assert not (tmp_path / "out/policy").exists()
    if damaged:
        (file,) = tmp_path.glob("out/.policy.unfinished/*/weights-003.safetensors")
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    added, add = [], CompactWriter.add
    monkeypatch.setattr(CompactWriter, "add", lambda self, new: added.append(new) or add(self, new))
    resumed = read_manifest(calib.quantize_policy(*job, "output_dir=out").policy / MANIFEST)
    redone = len(added)
    whole = read_manifest(calib.quantize_policy(*job, "output_dir=whole").policy / MANIFEST)
    assert resumed.files == whole.files and len(added) - 2 * redone == (3 if damaged else 5)
    assert not list(tmp_path.glob("out/.*"))


def test_a_run_stopped_inside_a_flows_loop_gives_the_same_bytes(tiny, libero, monkeypatch):
    job = [f"model.checkpoint={tiny('groot')}", "dataset=libero_spatial", f"dataset.path={libero}"]
    job += ["sampler.frames=2", "holdout_frames=0", "parts=[head]", "method=compensated"]
    whole = read_manifest(calib.quantize_policy(*job, "output_dir=whole").policy / MANIFEST)
    add = CompactWriter.add

    def stopping(self, tensors):
        add(self, tensors)
        if any(".model.transformer_blocks.0." in name for name in tensors):
            raise KeyboardInterrupt

    monkeypatch.setattr(CompactWriter, "add", stopping)
    with pytest.raises(KeyboardInterrupt):
        calib.quantize_policy(*job, "output_dir=out")
    monkeypatch.setattr(CompactWriter, "add", add)
    resumed = read_manifest(calib.quantize_policy(*job, "output_dir=out").policy / MANIFEST)
    assert resumed.files == whole.files


@pytest.mark.parametrize("type", ["Q5_1", "Q2_K", "IQ4_NL", "IQ3_S"])
def test_each_method_improves_on_the_simpler_one(type, tiny, libero, llama_cpp, monkeypatch):
    monkeypatch.setenv("CALIB_LIBGGML", str(next(llama_cpp.parent.glob("lib*/libggml-base.so"))))
    job = [
        f"model.checkpoint={tiny('smolvlm')}",
        "dataset=libero_spatial",
        f"dataset.path={libero}",
    ]
    job += ["sampler.frames=16", "holdout_frames=8", f"type={type}"]
    methods = ["imatrix", "compensated", "action"] if type == "Q5_1" else ["action"]
    found = [calib.quantize_policy(*job, f"method={method}") for method in methods]
    errors = [
        found[0].quality["yardsticks"]["plain"],
        *(r.quality["relative_action_error"] for r in found),
    ]
    assert errors == sorted(set(errors), reverse=True)
    assert type in {
        record.type for record in read_manifest(found[0].policy / MANIFEST).tensors.values()
    }
