"""type=W8A8: its forms and codes, the choice among them, and its products in ONNX Runtime."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir
import pytest
import torch
from safetensors.torch import save_file

import calib
from calib.base.runtime import Runtime
from calib.files.arrays import index_safetensors
from calib.files.compact import INPUT_FORM, ROTATED, W8A8, TensorRecord, as_listed
from calib.nn.blocks import decode, unpack_integers
from calib.nn.engine import TorchEngine
from calib.nn.input_forms import InputForm
from calib.nn.packed import PackedLinear
from calib.plugins.targets.onnx.building import RUNTIME, Builder, WeightsFile
from calib.plugins.targets.onnx.integers import IntegerLayers
from calib.policy.onnx_engine import OnnxEngine
from calib.policy.onnx_kernels import why_slow
from calib.policy.policy import Policy
from calib.policy.weights import read_tensor, streamed
from calib.quantize.ggml import InputStatistics, gram_matrix, round_matrix
from calib.quantize.measures import relative_error
from calib.quantize.policy.report import policy_report
from calib.quantize.policy.smoothing import _Moments, worth_their_time
from tests.support import policies
from tests.support.observations import noise_for, observe
from tests.support.targets import model_at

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


def through_nodes(add_nodes, x, folder):
    """`add_nodes` gets a builder, its integer layers and the input, and gives the output."""
    value = ir.val("x", ir.DataType.FLOAT, ir.Shape([1, "tokens", x.shape[-1]]))
    placeholder = ir.node("Identity", [value], outputs=[ir.val("out.y", ir.DataType.FLOAT)])
    graph = ir.Graph([value], placeholder.outputs, nodes=[placeholder], name="layer")
    graph.opset_imports.update({"": 21, RUNTIME: 1})
    build = Builder(graph, file := WeightsFile(folder / "weights"))
    build.replace(placeholder, add_nodes(build, IntegerLayers(build, True), value))
    ir.save(ir.Model(graph, ir_version=10), folder / "layer.onnx")
    engine = OnnxEngine("layer", {"step": folder / "layer.onnx"}, file.path, None, 1)
    return engine.step({"x": x.numpy()})["y"]


def in_onnx_runtime(stored, bias, x, folder):
    return through_nodes(lambda _, layers, v: layers.linear(v, "w", stored, bias.numpy), x, folder)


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


@pytest.mark.parametrize("sign", [-1, 1])
def test_the_range_of_an_input_of_one_sign_starts_at_zero(sign, tmp_path):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(40, 32), torch.randn(40), sign * (3 + torch.rand(1, 9, 32))
    packed, stored = stored_layer(weight, form := InputForm.unchanged(32, W8A8), W8A8, tmp_path)
    expected = in_onnx_runtime(stored, bias, x, tmp_path)
    for fast in (True, False):
        found = PackedLinear(packed, W8A8, 32, bias, fast, form)(x)
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_norm_with_a_bias_takes_over_the_smoothing(tmp_path):
    torch.manual_seed(0)
    weight, (gain, bias), x = torch.randn(40, 32), uneven(2, 32), torch.randn(1, 50, 32)
    normed = torch.nn.functional.layer_norm(x, [32], gain, bias)
    _, stored = stored_layer(weight, form_for(normed, weight, W8A8), W8A8, tmp_path)

    def add_nodes(build, layers, value):
        constants = build.stored("gain", gain.numpy), build.stored("bias", bias.numpy)
        for constant, values in zip(constants, (gain, bias), strict=True):
            constant.const_value = ir.tensor(values.numpy(), name=constant.name)
        norm = build.op("LayerNormalization", value, *constants)
        return layers.linear(norm, "w", stored, lambda: 0.0)

    found = through_nodes(add_nodes, x, tmp_path)
    assert relative_error([found], [(normed @ weight.T).numpy()]) < 0.03
    assert "Mul" not in {node.op_type for node in ir.load(tmp_path / "layer.onnx").graph}


@pytest.mark.parametrize(("other", "roundings"), [(W8A8, 1), (ROTATED, 2)])
def test_layers_share_a_rounded_input_only_if_their_forms_are_equal(other, roundings, tmp_path):
    torch.manual_seed(0)
    weight, x, stored = torch.randn(40, 32), uneven(1, 50, 32), {}
    for name, kind in {"q": W8A8, "k": other}.items():
        (folder := tmp_path / name).mkdir()
        _, stored[name] = stored_layer(weight, form_for(x, weight, kind), kind, folder)

    def add_nodes(build, layers, value):
        return build.op("Add", *(layers.linear(value, *one, lambda: 0.0) for one in stored.items()))

    found = through_nodes(add_nodes, x, tmp_path)
    assert relative_error([found], [(2 * x @ weight.T).numpy()]) < 0.03
    nodes = ir.load(tmp_path / "layer.onnx").graph
    assert sum(node.op_type.endswith("QuantizeLinear") for node in nodes) == roundings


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


def test_an_inputs_form_does_not_depend_on_its_batches():
    x, weight = uneven(90, 32), torch.ones(4, 32)
    moments = _Moments.about(x[0])
    for batch in x.split(40):
        moments.add(batch)
    found = moments.shift_and_factors(weight.norm(dim=0))
    torch.testing.assert_close(found, form_for(x, weight, W8A8).shift_and_factors)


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


def test_the_saved_graphs_multiply_integers(made):
    """Those that the export checks first give the same actions from floats, and slowly."""
    graphs = (ir.load(path).graph for path in made.files["onnx"].glob("*.onnx"))
    operators = {node.op_type for graph in graphs for node in graph}
    assert "MatMulIntegerToFloat" in operators and "DequantizeLinear" not in operators


def test_every_step_multiplies_integers_if_the_head_is_rounded(job):
    """The gradients keep so tiny a head in floats, and `method=plain` keeps nothing."""
    result = calib.quantize_policy(*job, "target=onnx", "method=plain", "parts=[head]")
    step = ir.load(result.files["onnx"] / "step.onnx").graph
    rounded = [item for item in result.quality["allocation"] if item["type"] == ROTATED]
    in_prefill = ir.load(result.files["onnx"] / "prefill.onnx").graph
    products = [sum(n.op_type == "MatMulIntegerToFloat" for n in g) for g in (step, in_prefill)]
    assert sum(products) == len(rounded) and products[0] > products[1]
    assert 0 < result.quality["relative_action_error"] < 0.05


def test_the_head_is_calibrated_too_and_the_types_are_mixed(made):
    items = made.quality["allocation"]
    assert {item["part"] for item in items if item["cost"] is not None} >= {"vision", "head"}
    assert {item["type"] for item in items if item["cost"] is not None} == {W8A8, ROTATED, None}


def test_only_layers_that_take_the_same_input_share_its_form(made):
    sharing = defaultdict(list)
    for name, layer in calib.load_policy(made.policy).network.named_modules():
        if form := getattr(layer, "form", None):
            sharing[form.shift_and_factors.numpy().tobytes()].append(name.rpartition(".")[2])
    groups = {frozenset(names) for names in sharing.values() if len(names) > 1}
    attention, mlp = {"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"}
    assert attention in groups and all(one <= attention or one == mlp for one in groups)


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


def test_the_predicted_error_of_rounding_the_inputs_is_about_the_real_one(job, monkeypatch):
    """The choice of types stops at a fixed error, so a prediction's size matters too."""
    predicted = []

    def nowhere(costs, times):
        predicted.extend(own[W8A8] for own in costs.values())
        return dict.fromkeys(costs, W8A8)

    monkeypatch.setattr("calib.quantize.policy.smoothing.worth_their_time", nowhere)
    result = calib.quantize_policy(*job, "type=W8A8", "method=imatrix", "holdout_frames=0")
    policy, seen = calib.load_policy(result.policy), calib.load(result.quality["set"]["location"])
    exact = streamed(model_at(result.policy).network(), Runtime(), rounds_inputs=False)
    expected = Policy(policy.processor, TorchEngine(exact)).act_on(seen)
    assert 2 / 3 < relative_error(policy.act_on(seen), expected) / sum(predicted) ** 0.5 < 3 / 2


def test_its_recipe_gives_the_same_weights_again(made, job):
    again = calib.quantize_policy(*job, recipe=made.files["recipe"])
    ours, theirs = ([p.read_bytes() for p in sorted(r.policy.glob("w*"))] for r in (made, again))
    assert ours == theirs


def test_a_rerun_keeps_the_figures_of_its_folder(made, job):
    again = calib.quantize_policy(*job, "target=onnx", output_dir=made.policy.parent)
    assert again.quality["latency_seconds"] == made.quality["latency_seconds"]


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
