"""`bits=`, `size=` and `recipe=`."""

import json
import re
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from calib.files.compact import MANIFEST, read_manifest
from calib.nn.blocks import GGML_TYPES
from tests.policy.test_quantizing import answers
from tests.support.running import edit_json


@pytest.fixture(scope="module")
def quantize(tiny, libero, tmp_path_factory):
    where = [
        f"model.checkpoint={tiny('smolvla')}",
        "dataset=libero_spatial",
        f"dataset.path={libero}",
    ]
    where += ["sampler.frames=12", "holdout_frames=4", f"cache_dir={tmp_path_factory.mktemp('c')}"]
    return lambda *keys: calib.quantize_policy(*where, *keys)


@pytest.fixture(scope="module")
def allocated(quantize, tmp_path_factory):
    return quantize("bits=4.5", f"output_dir={tmp_path_factory.mktemp('allocated')}")


def weights(result):
    files = read_manifest(result.policy / MANIFEST).files
    return {name: file.xxh3_128 for name, file in files.items()}


def stored_bits(result):
    listed = [item for item in result.quality["allocation"] if item["part"] != "table"]
    tensors = calib.load_policy(result.policy).network.tensors
    size = sum(tensors.stored(item["tensor"]).nbytes for item in listed)
    return 8 * size / sum(item["weights"] for item in listed)


def test_bits_are_met_and_spent_better_than_on_one_type(allocated, quantize, monkeypatch):
    monkeypatch.setattr("calib.quantize.policy.sensitivity._measure", None)  # It is measured once.
    quality, even = allocated.quality, quantize("type=Q4_0").quality
    assert 4.4 < stored_bits(allocated) == quality["bits_per_weight"] <= 4.5
    assert len({item["type"] for item in quality["allocation"]}) > 2
    assert sum(item["cost"] for item in quality["allocation"]) == pytest.approx(1)
    assert quality["relative_action_error"] < 0.8 * even["relative_action_error"]


def test_a_rerun_reports_the_same_choice_without_measuring(allocated, quantize, monkeypatch):
    monkeypatch.setattr("calib.quantize.policy.pipeline.measure_sensitivity", None)
    again = quantize("bits=4.5", f"output_dir={allocated.policy.parent}")
    assert again.quality == allocated.quality


def test_a_size_is_nearly_filled_and_the_smallest_one_is_named(quantize):
    with pytest.raises(CalibError, match="1,000 bytes cannot be met") as refusal:
        quantize("size=1kB")
    least = float(re.search(r"size=([\d.]+)MB", str(refusal.value))[1])
    planned = quantize(f"size={least}MB", "dry_run=true").quality
    assert planned["allocation"] is planned["bits_per_weight"] is None
    size = round(1e6 * least + 40_000)
    result = quantize(f"size={size}", "method=plain")
    taken = sum(path.stat().st_size for path in result.policy.rglob("*") if path.is_file())
    assert 0.95 * size <= taken == result.quality["bytes"] <= size
    assert result.quality["table"] != "Q8_0"


def test_a_size_spares_a_table_that_also_gives_the_logits(copy, libero):
    file = copy("smolvlm") / "model.safetensors"
    job = [f"model.checkpoint={file.parent}", "dataset=libero_spatial", f"dataset.path={libero}"]
    job += ["size=250kB", "dry_run=true"]
    assert calib.quantize_policy(*job).quality["table"] is None
    save_file({k: v.clone() for k, v in load_file(file).items() if k != "lm_head.weight"}, file)
    edit_json(file.with_name("config.json"), tie_word_embeddings=True)
    assert calib.quantize_policy(*job).quality["table"] == "Q8_0"


def test_a_saved_recipe_gives_the_same_bytes_however_it_was_saved_again(allocated, quantize):
    text = allocated.files["recipe"].read_text().replace('"Q', '"q').replace("\n", "\r\n")
    Path("mine.json").write_bytes(text.encode("utf-8-sig"))
    assert weights(quantize("recipe=mine.json")) == weights(allocated)


def test_an_edited_recipe_is_followed(allocated, quantize, tiny):
    first, second, third, *_ = asked = json.loads(allocated.files["recipe"].read_text())
    del asked[third]
    Path("mine.json").write_text(json.dumps(asked | {first: "Q5_1", second: None}))
    result = quantize("recipe=mine.json", "method=plain")
    tensors = read_manifest(result.policy / MANIFEST).tensors
    assert [tensors[name].type for name in (first, second, third)] == ["Q5_1", None, None]
    assert result.quality["exceptions"][third] == "kept: not in the recipe"
    assert answers(result.policy, calib.load(result.quality["holdout"]["location"]))[0].any()


def test_a_target_limits_the_choice(quantize):
    with pytest.raises(CalibError, match=r"The least is bits=.*the target can run"):
        quantize("bits=2.5", "target=llama_cpp")
    result = quantize("bits=5", "target=llama_cpp", "method=plain")
    assert {item["type"] for item in result.quality["allocation"]} <= {*GGML_TYPES, None}


@pytest.mark.parametrize(
    ("keys", "recipe", "message"),
    [
        (["bits=1"], "", r"bits=1 cannot be met. The least is bits=\d"),
        (["bits=3", "size=9MB"], "", "bits= and size= both choose"),
        (["bits=3", "type=Q5_0"], "", "bits= and type= both choose"),
        (["size=big"], "", "size='big' is not valid"),
        (["recipe=none.json"], "", "none.json is no file"),
        (["recipe=r.json"], "{}", "names no tensor"),
        (["recipe=r.json"], '{"NAME": "Q4_0",}', "not valid JSON"),
        (["recipe=r.json"], '{"NAME": "Q4"}', "unknown type 'Q4'. Did you mean"),
        (["recipe=r.json"], '{"NAMEs": "Q4_0"}', "no matrix.*Did you mean"),
        (["recipe=r.json"], '{"NAME": "Q4_0", "NAME": "Q8_0"}', "2 times"),
        (["recipe=r.json", "target=llama_cpp"], '{"NAME": "N2"}', "llama_cpp cannot run it as N2"),
    ],
)
def test_what_cannot_be_done_is_refused(keys, recipe, message, quantize, allocated):
    Path("r.json").write_text(recipe.replace("NAME", allocated.quality["allocation"][0]["tensor"]))
    with pytest.raises(CalibError, match=message):
        quantize(*keys)
    assert not Path("outputs").exists()
