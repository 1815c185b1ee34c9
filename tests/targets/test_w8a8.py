"""type=W8A8: its forms and codes, the choice among them, and its products in ONNX Runtime."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import torch
from safetensors.torch import save_file

import calib
from calib.files.arrays import index_safetensors
from calib.files.compact import INPUT_FORM, TensorRecord, as_listed
from calib.nn.blocks import ROTATED, W8A8, decode, unpack_integers
from calib.nn.input_forms import InputForm
from calib.nn.packed import PackedLinear
from calib.plugins.targets.onnx.building import RUNTIME, Builder, WeightsFile
from calib.plugins.targets.onnx.integers import IntegerLayers
from calib.policy.onnx_engine import OnnxEngine
from calib.policy.onnx_kernels import why_slow
from calib.policy.weights import read_tensor
from calib.quantize.ggml import InputStatistics, gram_matrix, round_matrix
from calib.quantize.measures import relative_error
from calib.quantize.policy.report import policy_report
from calib.quantize.policy.smoothing import _Moments, worth_their_time
from tests.support import policies
from tests.support.observations import noise_for, observe

both_types = pytest.mark.parametrize("kind", [W8A8, ROTATED])


def uneven(*shape, seed=0):
    """Inputs whose channels have means, and sizes that differ a hundredfold."""
    channels = torch.Generator().manual_seed(1)
    sizes, means = torch.randn(2, shape[-1], generator=channels)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (x + 3 * means) * (1.2 * sizes).exp()


def form_for(x, weight, kind):
    moments = _Moments.about((tokens := x.flatten(0, -2))[0])
    moments.add(tokens)
    return InputForm(moments.shift_and_factors(weight.norm(dim=0)), kind == ROTATED)


def stored_layer(weight, form, kind, folder):
    packed = round_matrix(form.formed_weight(weight), kind)
    save_file({"w": packed, "w" + INPUT_FORM: form.shift_and_factors}, folder / "layer")
    record = TensorRecord(file="layer", shape=weight.shape, type=kind)
    return packed, as_listed(index_safetensors(folder / "layer").__getitem__, "w", record)


def in_onnx_runtime(stored, bias, x, folder):
    value = ir.val("x", ir.DataType.FLOAT, ir.Shape([1, "tokens", x.shape[-1]]))
    placeholder = ir.node("Identity", [value], outputs=[ir.val("out.y", ir.DataType.FLOAT)])
    graph = ir.Graph([value], placeholder.outputs, nodes=[placeholder], name="layer")
    graph.opset_imports.update({"": 21, RUNTIME: 1})
    build = Builder(graph, file := WeightsFile(folder / "weights"))
    build.replace(placeholder, IntegerLayers(build, True).linear(value, "w", stored, bias.numpy))
    ir.save(ir.Model(graph, ir_version=10), folder / "layer.onnx")
    engine = OnnxEngine("layer", {"step": folder / "layer.onnx"}, file.path, None, 1)
    return engine.step({"x": x.numpy()})["y"]


@both_types
@pytest.mark.parametrize("width", [64, 48, 35])
def test_the_runtime_and_torch_round_a_layer_alike(kind, width, tmp_path):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(40, width), torch.randn(40), uneven(1, 9, width)
    form = form_for(uneven(200, width, seed=2), weight, kind)
    x[0, 3] = form.shift  # This token is all zeros in its form.
    packed, stored = stored_layer(weight, form, kind, tmp_path)
    expected = PackedLinear(packed, kind, width, bias, form=form)(x).numpy()
    np.testing.assert_allclose(in_onnx_runtime(stored, bias, x, tmp_path), expected, atol=2e-3)
    plain = form.plain_rounded(x) @ read_tensor(stored).T + bias
    np.testing.assert_allclose(plain, expected, atol=2e-3)
    assert 1e-4 < relative_error([expected], [(x @ weight.T + bias).numpy()]) < 0.03


@both_types
@pytest.mark.parametrize("shape", [(3, 9), (5,), (0, 4)])
def test_the_product_of_integers_agrees_with_its_imitation(kind, shape, tmp_path):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(40, 48), torch.randn(40), uneven(*shape, 48)
    form = form_for(uneven(200, 48, seed=2), weight, kind)
    packed, _ = stored_layer(weight, form, kind, tmp_path)
    quick, plain = (PackedLinear(packed, kind, 48, bias, fast, form) for fast in (True, False))
    torch.testing.assert_close(quick(x), plain(x), atol=2e-3, rtol=0)
    assert quick(x.bfloat16()).dtype == torch.bfloat16


def test_the_largest_products_do_not_saturate(tmp_path):
    """On x86 without VNNI, this fails for any weight beyond 64."""
    weight, x = torch.tensor([[1.0] * 64, [-1.0] * 64]), torch.ones(1, 5, 64)
    _, stored = stored_layer(weight, InputForm.unchanged(64, W8A8), W8A8, tmp_path)
    found = in_onnx_runtime(stored, torch.zeros(2), x, tmp_path)
    np.testing.assert_allclose(found, x @ weight.T, rtol=1e-5)


@both_types
def test_no_method_gives_a_code_that_could_saturate(kind):
    torch.manual_seed(0)
    weight, x = torch.randn(48, 64).sign(), uneven(300, 64)
    weight[5], inputs = 0, InputStatistics(gram_matrix(x))
    for statistics in (
        {},
        {"inputs": inputs},
        {"inputs": inputs, "gradients": torch.randn(99, 48)},
    ):
        packed = round_matrix(weight * torch.rand(64).clamp(min=0.9), kind, **statistics)
        assert 2 * 255 * int(unpack_integers(packed)[1].int().abs().max()) == 32640 < 2**15
        assert decode(packed, kind)[5].abs().max() < 0.01


@both_types
def test_smoothing_cuts_the_error_of_unseen_inputs(kind):
    torch.manual_seed(0)
    weight, x = torch.randn(40, 64), uneven(4, 30, 64)

    def error(form):
        return ((form.plain_rounded(x) - x) @ weight.T).norm()

    calibrated = form_for(uneven(500, 64, seed=2), weight, kind)
    assert error(calibrated) < error(InputForm.unchanged(64, kind)) / 3


@both_types
def test_a_samples_scale_depends_on_that_sample_alone(kind):
    form, x = InputForm.unchanged(32, kind), uneven(2, 5, 32)
    louder = x * torch.tensor([1, 1000.0])[:, None, None]
    torch.testing.assert_close(form.rounded(louder)[0], form.rounded(x[:1])[0])


def test_a_channel_at_rest_stays_exactly_at_rest():
    """A shift would give all its tokens the same error, and those add up in the action."""
    x = uneven(1, 400, 32)
    x[..., 0] = (torch.arange(400) % 20 == 0) * 7.0
    form = form_for(x, torch.ones(4, 32), W8A8)
    assert form.shift[0] == 0 and form.shift.any()
    assert not form.plain_rounded(x)[x == 0].any()


def test_time_goes_to_the_layers_that_move_the_action_most():
    def choose(*errors):
        costs = {(n,): {W8A8: e, ROTATED: e / 10, None: 0} for n, e in enumerate(errors)}
        times = dict.fromkeys(costs, {W8A8: 10, ROTATED: 12, None: 30})  # noqa: RUF024
        return list(worth_their_time(costs, times).values())

    assert choose(1e-4, 1e-2, 1e-3) == [W8A8, ROTATED, ROTATED]
    assert choose(1, *[1e-9] * 19) == [None, *[W8A8] * 19]
    assert choose(*[1e-7] * 20) == [W8A8] * 20


@pytest.mark.parametrize(
    ("kind", "features", "advice"),
    [
        (W8A8, {"AVX2": True}, None),
        (ROTATED, {"ASIMDDP": True}, None),
        (ROTATED, {"ASIMD": True, "ASIMDDP": False}, "type=F32"),
        ("Q4_0", {"AVX2": True}, "type=W8A8"),
        ("F32", {"AVX2": True}, None),
    ],
)
def test_a_type_without_a_fast_kernel_is_named(kind, features, advice):
    said = why_slow({kind}, features)
    assert advice in said if advice else said is None


@pytest.fixture(scope="module")
def job(libero, tmp_path_factory):
    original = policies.smolvla(tmp_path_factory.mktemp("w8a8") / "original")
    data = ["dataset=libero_spatial", f"dataset.path={libero}", "dataset.fps=20"]
    return [f"model.checkpoint={original}", *data, "sampler.frames=8", "holdout_frames=4"]


@pytest.fixture(scope="module")
def made(job, tmp_path_factory):
    """Rotating takes longer than so tiny a product, so here it is made to seem quick."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_ROTATED_CHANNEL": 10, "_SMALL_ENOUGH": 0, "_EXTRA_TIME": 0.4}.items():
            patch.setattr(f"calib.quantize.policy.smoothing.{name}", value)
        return calib.quantize_policy(*job, "target=onnx", output_dir=tmp_path_factory.mktemp("out"))


def test_the_report_is_that_of_the_onnx_folder(made):
    quality, folder = made.quality, made.files["onnx"]
    assert quality["type"] == W8A8 and quality["folder"] == "onnx" and str(folder) in quality["run"]
    assert quality["bytes"] == sum(p.stat().st_size for p in folder.rglob("*") if p.is_file())
    holdout = calib.load(quality["holdout"]["location"])
    fast, original = (
        calib.load_policy(path).act_on(holdout)
        for path in (folder, quality["checkpoint"]["location"])
    )
    assert quality["relative_action_error"] == pytest.approx(relative_error(fast, original), 1e-3)
    assert 0 < quality["relative_action_error"] < quality["worst_action"]["error"] < 0.1
    assert 0 < quality["shifted_action_error"] < 0.05
    assert quality["chunk"] == {"actions": 4, "fps": 20}
    assert all(time > 0 for time in quality["latency_by_stage"]["compact"].values())
    assert "Latency in ONNX Runtime" in made.files["report"].read_text()
    assert policy_report(made).row["result"] == str(folder)


def test_the_head_is_calibrated_too_and_the_types_are_mixed(made):
    items = made.quality["allocation"]
    assert {item["part"] for item in items if item["cost"] is not None} >= {"vision", "head"}
    assert {item["type"] for item in items if item["cost"] is not None} == {W8A8, ROTATED, None}


def test_the_compact_policy_rounds_its_inputs_however_it_is_loaded(made):
    packed, unpacked, fast = (
        calib.load_policy(path, **options)
        for path, options in [
            (made.policy, {}),
            (made.policy, {"unpack": True}),
            (made.files["onnx"], {}),
        ]
    )
    seen, noise = [observe(fast, 0, "push the cup")], [noise_for(fast, 0)]
    expected = fast.act_on(seen, noise)
    for policy in (packed, unpacked):
        assert any(getattr(layer, "form", None) for layer in policy.network.modules())
        assert relative_error(policy.act_on(seen, noise), expected) < 0.05


def test_its_recipe_gives_the_same_weights_again(made, job):
    again = calib.quantize_policy(*job, recipe=made.files["recipe"])
    ours, theirs = ([p.read_bytes() for p in sorted(r.policy.glob("w*"))] for r in (made, again))
    assert ours == theirs


def test_a_rerun_keeps_the_figures_of_its_folder(made, job):
    again = calib.quantize_policy(*job, "target=onnx", output_dir=made.policy.parent)
    assert json.dumps(again.quality["latency_seconds"]) == json.dumps(
        made.quality["latency_seconds"]
    )


@pytest.mark.parametrize(
    ("keys", "types"),
    [
        (["target=onnx", "method=plain"], {ROTATED, "Q8_0"}),
        (["target=onnx", "table=W8A8"], {W8A8, "Q8_0"}),
        (["target=onnx", "type=F32"], {"F32"}),
        (["target=onnx", "type=Q4_0"], {"Q4_0", "Q8_0"}),
    ],
)
def test_the_types_that_are_planned(keys, types, job):
    planned = calib.quantize_policy(*job, *keys, "dry_run=true").quality["allocation"]
    assert {item["type"] for item in planned} - {None} == types
