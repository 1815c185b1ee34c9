"""Work is sized by the device, and a GPU keeps the weights that it has room for."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import calib
from calib.base.runtime import Runtime
from calib.nn.blocks import decode
from calib.nn.packed import PackedLinear
from calib.policy import memory, weights
from calib.quantize.ggml import InputStatistics, gram_matrix
from calib.quantize.ggml.rounding import round_matrix
from tests.compact import test_command
from tests.policy.test_networks import model_at
from tests.support.devices import PretendMps
from tests.support.observations import noise_for, observe, outputs

GIB = 2**30


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def on_the_gpu(work, *tensors):
    """The result, and how many operations it took."""
    with PretendMps() as device:
        return work(*(tensor.to("mps") for tensor in tensors)).cpu(), device.operations


def held(network):
    names = (name for name, value in network.named_parameters() if not value.is_meta)
    return set(map(network.block_of, names)) - {None}


@pytest.mark.parametrize(("type", "rows"), [("Q4_0", 4200), ("Q4_K", 300), ("W8A8", 4200)])
def test_a_gpu_rounds_many_rows_in_as_few_operations_as_two(type, rows):
    weight, work = drawn(rows, 1024), partial(round_matrix, type=type)
    packed, operations = on_the_gpu(work, weight)
    assert operations == on_the_gpu(work, weight[:2])[1]
    assert torch.equal(packed, work(weight))


def test_a_gpu_expands_many_rows_in_as_few_operations_as_two():
    def act(blocks, x):
        return PackedLinear(blocks, "Q4_0", 1024)(x)

    packed, x = round_matrix(drawn(2100, 1024), "Q4_0"), drawn(1, 1024)
    answer, operations = on_the_gpu(act, packed, x)
    assert operations == on_the_gpu(act, packed[:2], x)[1]
    torch.testing.assert_close(answer, x @ decode(packed, "Q4_0").T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("weights_at_once", [2**26, 600 * 280])
def test_a_gpu_factors_a_hessian_in_wider_panels(weights_at_once, monkeypatch):
    def factored(x):
        order, lower = InputStatistics(gram_matrix(x)).factor()
        return (lower @ lower.T)[order.argsort()][:, order.argsort()]

    monkeypatch.setattr("calib.nn.pieces._GPU_WEIGHTS", weights_at_once)
    x = drawn(700, 600) / 700**0.5
    damped = x.T @ x + 0.02 * x.square().sum(0).mean() * torch.eye(600)
    torch.testing.assert_close(on_the_gpu(factored, x)[0], damped)


@pytest.mark.parametrize(
    ("free", "total", "has_room"), [(41, 80, True), (39, 80, False), (7, 8, False)]
)
def test_half_of_a_gpu_and_8_gib_stay_free(free, total, has_room, monkeypatch):
    shared = SimpleNamespace(available=free * GIB, total=total * GIB)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: shared)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((free - 3) * GIB, total * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 4 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: GIB)
    assert memory.has_room_to_spare("cuda:1") is memory.has_room_to_spare("mps") is has_room
    assert not memory.has_room_to_spare("cpu")


def test_blocks_stay_while_they_fit_and_are_decoded_there(made, monkeypatch):
    model, reads, devices = model_at(made.policy), Counter(), set()
    policy = model.policy(Runtime())
    batch = [policy.processor.inputs(observe(policy), noise_for(policy))]

    def stored(name):
        reads[name] += 1
        return model.tensors.stored(name)

    @torch.no_grad()
    def run_twice(room):
        network = model.network()
        monkeypatch.setattr(weights, "has_room_to_spare", lambda _: len(held(network)) < room)
        with PretendMps():
            weights.streamed(network, Runtime("mps"), stored, rounds_inputs=False)
            reads.clear()
            answers = [outputs(network, batch)[0].cpu() for _ in range(2)]
        assert torch.equal(*answers) and len(held(network)) == min(room, len(network.blocks))
        return answers[0], reads.copy()

    monkeypatch.setattr(weights, "decode", lambda *a: devices.add(a[0].device.type) or decode(*a))
    (one, always), (some, sometimes), (every, once) = map(run_twice, (1, 3, 1000))
    assert torch.equal(one, some) and torch.equal(one, every) and devices == {"mps"}
    assert set(once.values()) == {1} and once.total() < sometimes.total() < always.total()


def test_kept_blocks_change_no_byte_of_a_policy(job, tmp_path, monkeypatch):
    """Rounding writes into the blocks that it holds, which are otherwise read from its file. It
    also keeps the outputs of the matrices that it has rounded, which are otherwise run again."""

    def quantize(has_room):
        monkeypatch.setattr(weights, "has_room_to_spare", lambda _: has_room)
        folder = tmp_path / str(has_room)
        keys = [*job, "method=action", "sampler.frames=2", "holdout_frames=1"]
        result = calib.quantize_policy(*keys, output_dir=folder, cache_dir=folder / "cache")
        return test_command.weights(result), result.quality["relative_action_error"]

    kept = quantize(True)
    monkeypatch.setattr("calib.quantize.streams.Stream.settle", lambda *_: None)
    monkeypatch.setattr("calib.quantize.policy.holding._HELD_WHOLE", 0)
    assert kept == quantize(False)


def test_activations_give_their_blocks_back(tiny, monkeypatch):
    networks, streamed = [], weights.streamed
    monkeypatch.setattr(weights, "streamed", lambda *a: networks.append(a[0]) or streamed(*a))
    monkeypatch.setattr(weights, "has_room_to_spare", lambda _: True)
    seen = [observe(calib.load_policy(tiny("openvla_oft")))]
    counts = [len(held(*networks)) for _ in calib.activations(tiny("openvla_oft"), seen)]
    assert counts[-1] > 1 and not held(*networks)
