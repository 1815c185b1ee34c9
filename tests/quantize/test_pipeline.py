"""`calib quantize`, with the real llama.cpp."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import calib
from calib import CalibError
from calib.base import registry
from calib.contracts.sample import attention_allowed, attention_blocks
from calib.plugin import Method
from calib.quantize.ggml import decode, round_matrix
from calib.quantize.gguf_writer import GgufTensor
from calib.quantize.language.calibration import write_imatrix
from calib.quantize.language.export import export_gguf
from calib.quantize.language.gguf_file import matrix_names, open_gguf
from calib.quantize.language.quality import measure
from tests.support import checkpoints, datasets, llama
from tests.support.running import ROOT, offline_runs, run
from tests.support.targets import read_gguf, values_of


def language_model(samples):
    made = samples.provenance["model"]
    return registry.build("model", {"plugin": made["plugin"], **made["options"]}).language_model()


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_S", "Q6_K", "IQ4_XS", "Q5_1"])
def test_compensation_helps_at_equal_size_and_llama_cpp_runs_the_file(kind, make, llama_cpp):
    stock, compensated = (make(type=kind, method=method) for method in ("imatrix", "compensated"))
    assert compensated.quality["bytes"] == stock.quality["bytes"]
    assert compensated.quality["hidden_error"] < 0.8 * stock.quality["hidden_error"]
    assert compensated.quality["action_error"] < stock.quality["action_error"]
    assert compensated.quality["warnings"] == []
    llama.generate(llama_cpp, compensated.files["model"], "open the")  # It checks the status.


def test_the_report_measures_the_file_itself_with_its_own_token_table(make, sets):
    result, holdout = make(), calib.load(sets["holdout"])
    path, model = result.files["model"], language_model(holdout)
    tensors = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors
    }
    table, error, energy, rebuilt = model.tensor("embed_tokens.weight").numpy(), 0, 0, []
    tokens = {row.tobytes(): token for token, row in enumerate(table) if row.any()}
    for sample, exact in zip(holdout, model.predict(holdout), strict=True):
        rows = sample["inputs_embeds"].copy()
        ids = {n: tokens[row.tobytes()] for n, row in enumerate(rows) if row.tobytes() in tokens}
        assert len(ids) > 5
        rows[list(ids)] = tensors["token_embd.weight"][list(ids.values())]
        rebuilt.append(sample | {"inputs_embeds": rows})
        rough = llama.llama_from_gguf(path, rows, sample["attention_allowed"])
        error += np.square(rough[-58:-2] - exact.hidden[-58:-2].numpy()).sum()
        energy += exact.hidden[-58:-2].square().sum().item()
    assert result.quality["hidden_error"] == pytest.approx((error / energy) ** 0.5, rel=1e-4)
    pairs = zip(
        model.predict(holdout), open_gguf(path).applied_to(model).predict(rebuilt), strict=True
    )
    errors = torch.cat([(exact.actions - rough.actions).abs() for exact, rough in pairs])
    assert result.quality["action_error"] == pytest.approx(errors.mean().item(), rel=1e-4)
    assert result.quality["action_error_by_dimension"] == pytest.approx(
        errors.mean(0).tolist(), rel=1e-4
    )


def test_the_errors_are_of_what_the_head_reads(sets, monkeypatch):
    holdout = calib.load(sets["holdout"])
    exact, rough = language_model(holdout), language_model(holdout)
    predictions = list(exact.predict(holdout))
    for model, factor in ((exact, 1), (rough, 1.25)):
        changed = [replace(one, read=factor * one.hidden[:, :9]) for one in predictions]
        monkeypatch.setattr(model, "predict", lambda _, changed=changed: iter(changed))
    quality = measure(exact, rough, holdout, ["task"] * len(holdout))
    assert (quality.hidden_error, quality.signal_error) == pytest.approx((0.25, 0.25), rel=1e-3)


def test_real_smolvlm_agrees_with_llama_imatrix_and_runs_at_q4_0(llama_cpp, tmp_path):
    from calib.quantize.language.calibration import compensate
    from calib.quantize.language.llama_cpp import LlamaQuantize

    whole = registry.build(
        "model", {"plugin": "smolvlm", "checkpoint": "HuggingFaceTB/SmolVLM-256M-Instruct"}
    )
    model, text = whole.language_model(), " ".join((ROOT / "LICENSE").read_text().split()[:330])
    export_gguf(model, tmp_path / "model.gguf")
    ids = whole.vocabulary.encode(text)
    assert llama.tokenize(llama_cpp, tmp_path / "model.gguf", text) == ids.tolist()
    (tmp_path / "text").write_text(text)
    llama.program(llama_cpp, "llama-quantize", "model.gguf", "f32.gguf", "F32")
    options = ["-c", 128, "--chunks", 2, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama.program(
        llama_cpp, "llama-imatrix", "-m", "f32.gguf", "-f", "text", "-o", "stock.gguf", *options
    )
    (tmp_path / "f32.gguf").unlink()
    table, causal = (
        model.tensor("embed_tokens.weight").numpy(),
        attention_allowed(attention_blocks("causal", 128)),
    )
    samples = [
        {"inputs_embeds": table[chunk], "attention_allowed": causal}
        for chunk in ids[:256].reshape(2, -1)
    ]
    write_imatrix(model, samples, "text", tmp_path / "ours.gguf")
    stock, ours = llama.read_imatrix("stock.gguf"), llama.read_imatrix("ours.gguf")
    assert stock.keys() == ours.keys() and len(ours) == 210
    assert (
        max(
            np.linalg.norm(ours[name] - stock[name]) / np.linalg.norm(stock[name]) for name in stock
        )
        < 1e-3
    )

    LlamaQuantize(str(llama_cpp)).quantize(
        open_gguf(tmp_path / "model.gguf"), tmp_path / "ours.gguf", "Q4_0", tmp_path / "q.gguf"
    )
    compensate(model, samples, open_gguf(tmp_path / "q.gguf"), tmp_path / "better.gguf", "original")
    prompt = " ".join(text.split()[:40])
    rows = table[whole.vocabulary.encode(prompt)]
    sample = {"inputs_embeds": rows, "attention_allowed": np.tri(len(rows), dtype=bool)}
    (ours,) = open_gguf(tmp_path / "better.gguf").applied_to(model).predict([sample])
    theirs = llama.generate(llama_cpp, tmp_path / "better.gguf", prompt, tokens=1).rstrip("\n")
    assert whole.vocabulary.encode(theirs).tolist() == [ours.logits.argmax()]


def test_an_export_holds_the_very_codes_that_it_is_given(sets, llama_cpp, tmp_path):
    model = language_model(calib.load(sets["holdout"]))
    kinds = dict.fromkeys(matrix_names(2), "Q4_K") | {"embed_tokens.weight": "Q8_0"}
    packed = {name: (kind, round_matrix(model.tensor(name), kind)) for name, kind in kinds.items()}
    given = {
        name: GgufTensor(kind, tuple(model.tensor(name).shape), blocks.numpy)
        for name, (kind, blocks) in packed.items()
    }
    export_gguf(model, tmp_path / "own.gguf", given)
    read = open_gguf(tmp_path / "own.gguf").applied_to(model)
    for name, (kind, blocks) in packed.items():
        assert torch.equal(read.tensor(name), decode(blocks, kind))
    llama.generate(llama_cpp, tmp_path / "own.gguf", "open the")  # It checks the status.


def test_a_sweep_gives_a_table_a_plot_and_wandb_runs(sets, llama_cpp, tmp_path):
    job = [f"{key}={value}" for key, value in sets.items()] + [
        f"llama_cpp={llama_cpp}",
        "output_dir=out",
    ]
    result = run(
        "quantize", "-m", *job, "type=Q4_0,Q8_0", "method=plain,compensated", "wandb.mode=offline"
    )
    assert result.stdout.count(" ok ") == 4 and "action_error" in result.stdout.splitlines()[-5]
    assert len(list(tmp_path.glob("outputs/sweeps/*/*.png"))) == 1
    *jobs, last = offline_runs(tmp_path)
    assert len(jobs) == 4 and last["run"][0]["job_type"] == "compare"
    (table,) = tmp_path.rglob("media/table/comparison*")
    assert len(json.loads(table.read_text())["data"]) == 4
    assert list(table.parents[1].glob("images/size_against_error*.png"))
    for path in tmp_path.glob("out/*/*_quality.json"):
        assert json.loads(path.read_text()).keys() >= {
            "kl",
            "hidden_error",
            "signal_error",
            "action_error",
            "bits_per_weight",
        }


def test_a_method_of_ones_own_rounds_the_language_model_too(make):
    class Zeroing(Method):
        needs = ("energy",)

        def round(self, weight, type, statistics):
            assert statistics.energy.shape == weight.shape[1:]
            return round_matrix(weight * ("up_proj" not in statistics.name), type)

    result = make(method={"plugin": "zeroing"}, method_object=Zeroing, holdout=None)
    tensors = read_gguf(result.files["model"])[1]
    assert not values_of(tensors["blk.1.ffn_up.weight"]).any()
    assert values_of(tensors["blk.1.ffn_down.weight"]).any()
    assert result.quality["method"] == "zeroing"


def test_fallbacks_and_the_true_size_are_reported(collect_smolvlm, libero, make):
    samples, holdout = (
        str(collect_smolvlm(libero, "sampler.frames_per_episode=2", f"sampler.part={part}").path)
        for part in ("calibration", "all")
    )
    quality = make(set=samples, holdout=holdout, type="Q2_K").quality
    assert {"tensor": "blk.0.attn_q.weight", "asked": "Q2_K", "got": "Q4_0"} in quality["fallbacks"]
    assert (
        quality["bits_per_weight"] > 4.5 and quality["kl"] > 0 and quality["action_error"] is None
    )
    assert quality["holdout"]["frames"] == 2 and "fell back" in quality["warnings"][0]


def test_other_types_use_the_matrix_alone_and_say_so(make):
    assert "IQ3_S are not compensated" in make(type="IQ3_S", holdout=None).quality["warnings"][0]


def test_steps_are_cached_and_usable_alone(make, monkeypatch, tmp_path):
    exported, matrix = (
        make(type="export").files["model"],
        make(type=None, llama_cpp="nowhere").files["imatrix"],
    )
    assert gguf.GGUFReader(matrix).fields["general.type"].contents() == "imatrix"
    for step in ("export_gguf", "write_imatrix"):
        monkeypatch.setattr(f"calib.quantize.language.pipeline.{step}", pytest.fail)
    own, given = make(), make(gguf=str(exported))
    assert own.files["model"].read_bytes() == given.files["model"].read_bytes()
    monkeypatch.setattr("calib.quantize.language.pipeline.compensate", None)
    assert make().quality == own.quality
    with pytest.raises(CalibError, match="already quantized"):
        make(gguf=str(own.files["model"]))


def test_bfloat16_changes_only_the_codes_of_coarse_types(make, monkeypatch):
    monkeypatch.setattr("calib.quantize.ggml.rounding.has_bfloat16", lambda device: True)

    def both(type):
        return [make(type=type, dtype=dtype) for dtype in ("float32", "bfloat16")]

    exact, rough = both("Q4_0")
    assert rough.quality["xxh3_128"] != exact.quality["xxh3_128"]
    assert rough.files["imatrix"].read_bytes() == exact.files["imatrix"].read_bytes()
    stock = make(method="imatrix").quality["hidden_error"]
    assert max(result.quality["hidden_error"] for result in (exact, rough)) < stock / 2
    assert len({result.quality["xxh3_128"] for result in both("Q5_0")}) == 1


def test_what_is_refused_before_any_work(make, sets, collect, tmp_path):
    other = checkpoints.openvla(tmp_path / "other", width=256, seed=1)
    export_gguf(
        registry.build("model", {"plugin": "openvla", "checkpoint": str(other)}).language_model(),
        tmp_path / "other.gguf",
    )
    retrained = shutil.copytree(calib.load(sets["set"]).metadata["model"], tmp_path / "retrained")
    shutil.copy(other / "model-00002-of-00002.safetensors", retrained)
    for options, message in [
        ({"checkpoint": str(retrained)}, "not the checkpoint that the set was made from"),
        ({"holdout": sets["set"]}, "shares all its episodes"),
        ({"method": "plain", "damping": 0.1}, "damping has no effect with method=plain"),
        ({"method": "imatrix", "dtype": "float32"}, "dtype has no effect with method=imatrix"),
        ({"type": "export", "holdout": sets["holdout"]}, "holdout has no effect with type=export"),
        ({"gguf": "other.gguf"}, "has other values"),
        ({"llama_cpp": str(tmp_path)}, "conda install"),
        ({"type": "Q4_KM"}, "Did you mean 'Q4_K_M'"),
        ({"type": "IQ2_XS", "method": "plain"}, "needs an importance matrix"),
        ({"holdout": str(collect("sampler.episodes=1").path)}, "not made like the set"),
        ({"set": str(collect("targets_only=true").path)}, "holds no embeddings"),
    ]:
        with pytest.raises(CalibError, match=message):
            make(**options, output_dir="out")
    assert not (tmp_path / "out").exists()


def test_room_is_checked_first_and_the_estimate_is_a_close_lower_bound(make, monkeypatch, tmp_path):
    options = {"method": "plain", "holdout": None, "cache_dir": "cache", "output_dir": "out"}
    make(**options)
    taken = sum(path.stat().st_size for path in tmp_path.rglob("*.gguf"))
    shutil.rmtree("cache")
    shutil.rmtree("out")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=taken // 4))
    with pytest.raises(CalibError, match=r"needs about .* cache_dir"):
        make(**options)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=taken))
    assert make(**options).files["model"].is_file()


def test_another_model_is_not_replaced_and_a_failure_leaves_no_file(make, tmp_path):
    make(name="q", output_dir="out", method="plain")
    with pytest.raises(CalibError, match="overwrite=true"):
        make(name="q", output_dir="out", method="plain", type="Q8_0")
    program = tmp_path / "llama-quantize"
    program.write_text(
        '#!/bin/sh\necho "  2  or  Q4_0 : usage"\n[ -n "$2" ] && echo partial > "$2"\nexit 1\n'
    )
    program.chmod(0o755)
    with pytest.raises(CalibError, match="llama-quantize failed"):
        make(method="plain", llama_cpp=str(tmp_path), output_dir="failed", cache_dir="cache")
    assert not (tmp_path / "failed").exists() and {
        p.name[:6] for p in (tmp_path / "cache").iterdir()
    } == {"export"}


def test_an_importance_matrix_has_nothing_that_llama_quantize_would_mishandle(sets, tmp_path):
    """A missing entry, another type, a wrong length or a zero ruins a matrix without an error."""
    samples = calib.load(sets["holdout"])
    model = language_model(samples).with_weights(
        lambda name: torch.zeros(128, 256) if "v_proj" in name else None
    )
    write_imatrix(model, samples, "set", tmp_path / "imatrix.gguf")
    found = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "imatrix.gguf").tensors}
    for name, gguf_name in matrix_names(2).items():
        sums, counts = found[f"{gguf_name}.in_sum2"], found[f"{gguf_name}.counts"]
        assert sums.dtype == counts.dtype == np.float32 and sums.size == model.tensor(name).shape[1]
        assert np.isfinite(sums).all() and sums.min() > 0 and counts.min() > 0


def test_a_bare_bin_needs_its_checkpoint_and_attention(make, sets, tmp_path):
    samples = calib.load(sets["set"])
    shutil.copy(samples.place.file(".bin"), "calib.bin")
    options = {"set": "calib.bin", "holdout": None, "type": None}
    for more, message in (
        ({}, "attention=bidirectional"),
        ({"attention": "causal"}, "checkpoint=PATH"),
    ):
        with pytest.raises(CalibError, match=message):
            make(**options, **more)
    bare = {
        a: llama.read_imatrix(
            make(**options, attention=a, checkpoint=samples.metadata["model"]).files["imatrix"]
        )
        for a in ("causal", "bidirectional")
    }
    own, name = llama.read_imatrix(make(type=None).files["imatrix"]), "blk.1.ffn_down.weight"
    assert np.array_equal(bare["bidirectional"][name], own[name]) and not np.allclose(
        bare["causal"][name], own[name]
    )


def test_a_model_that_ignores_the_image_has_a_signal_error_of_one(collect_smolvlm, tmp_path):
    samples = collect_smolvlm(
        datasets.rlds(tmp_path / "data", datasets.episodes(1)), "sampler.frames_per_episode=4"
    )
    model = language_model(samples)
    blind = model.with_weights(lambda name: torch.zeros(64, 64) if "o_proj" in name else None)
    assert measure(model, blind, samples, ["task"] * 4).signal_error == pytest.approx(1)
    assert measure(model, model, samples, ["task"] * 4).kl == 0
