"""What `calib quantize` keeps, reuses and replaces: the user's files, the cache, other results."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from calib.base import registry
from calib.cli.composition import compose_request
from calib.cli.quantize import read_settings
from calib.files.compact import MANIFEST, read_manifest
from calib.quantize.policy import pipeline
from tests.compact.test_command import stamps, weights


@pytest.fixture
def again(made):
    """Quantizes into a copy of that result's folder, without measuring."""
    shutil.copytree(made.policy.parent, "out")
    keys = {"set": made.quality["set"]["location"], "method": "plain", "output_dir": "out"}
    return lambda **more: calib.quantize_policy(**keys | more)


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return shutil.copytree(tiny("smolvla"), tmp_path / "checkpoint")


def put(name, text="mine"):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_a_target_takes_no_folder_of_the_users_and_spares_their_files_in_its_own(again):
    mine = put("out/checkpoint/my_finetune.pt")
    with pytest.raises(CalibError, match=r"already holds checkpoint, .* overwrite=true"):
        again(target="checkpoint")
    rival = put("out/checkpoint/adapter_model.safetensors")
    with pytest.raises(CalibError, match=r"holds adapter_model\.safetensors, which calib did not"):
        again(target="checkpoint", overwrite=True)
    rival.unlink()
    first, log = again(target="checkpoint", overwrite=True), put("out/policy/logs/run.txt")
    before = stamps(Path("out/checkpoint"))
    assert again(target="checkpoint").quality["deployment"] == first.quality["deployment"]
    assert stamps(Path("out/checkpoint")) == before

    other = again(type="Q8_0", overwrite=True)
    assert list(mine.parent.iterdir()) == [mine] and log.read_text() == "mine"
    assert calib.load_policy(other.policy).cameras and other.quality["warnings"] == []


def test_a_target_that_was_worked_on_is_kept_whole(again):
    folder = again(target="checkpoint").files["checkpoint"]
    put(folder / "model.safetensors", "trained further")
    before = stamps(folder)
    with pytest.raises(CalibError, match=r"model\.safetensors is not as calib wrote it"):
        again(target="checkpoint")
    (warning,) = again(type="Q8_0", overwrite=True).quality["warnings"]
    assert "may hold the policy that was replaced" in warning and stamps(folder) == before


def test_an_edited_recipe_or_report_is_never_lost(again, made):
    recipe, figures = (Path("out", made.files[key].name) for key in ("recipe", "figures"))
    put(recipe, edited := recipe.read_text().replace("Q4_0", "Q8_0", 1))
    put(figures, json.dumps(made.quality | {"bytes": 1}))
    assert again().quality["bytes"] == made.quality["bytes"] and recipe.read_text() == edited
    again(overwrite=True)
    kept = sorted(Path("out").glob("*.edited-*.json"))
    assert json.loads(kept[0].read_text())["bytes"] == 1 and kept[1].read_text() == edited
    assert recipe.read_text() == made.files["recipe"].read_text()


def test_an_edited_file_of_the_policy_is_kept_beside_the_one_that_replaces_it(again, made):
    config = put("out/policy/config.json", "{}")
    assert calib.load_policy(again().policy).cameras
    assert config.read_text() == (made.policy / "config.json").read_text()
    assert [path.read_text() for path in config.parent.glob("config.edited-*.json")] == ["{}"]


@pytest.mark.parametrize("name", ["policy/notes.txt", "q_quality.html", "q_recipe.json"])
def test_a_name_that_the_user_has_taken_is_refused(name, made):
    mine = put(f"out/{name}")
    with pytest.raises(CalibError, match="not by calib"):
        calib.quantize_policy(set=made.quality["set"]["location"], name="q", output_dir="out")
    assert [path for path in Path("out").rglob("*") if path.is_file()] == [mine]


def test_of_two_runs_into_one_folder_the_later_is_refused(made, monkeypatch):
    keys = {"set": made.quality["set"]["location"], "method": "plain", "output_dir": "out"}
    asked = [compose_request("quantize", [f"type={kind}"], keys) for kind in ("Q8_0", "Q5_0")]
    both_planned, plan_alone, hold = (
        threading.Barrier(2),
        threading.Lock(),
        pipeline.holding_outputs,
    )

    def holding_together(*arguments):
        plan_alone.release()
        both_planned.wait(60)
        return hold(*arguments)

    def run(request):
        plan_alone.acquire()  # Building a network changes settings of the whole process.
        return pipeline.quantize(read_settings(request), "", False, print)

    monkeypatch.setattr(pipeline, "holding_outputs", holding_together)
    with ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(run, request) for request in asked]
    won, lost = sorted(runs, key=lambda run: run.exception() is not None)
    assert "made from other inputs" in str(lost.exception())
    provenance = read_manifest(Path("out/policy") / MANIFEST).provenance
    assert provenance["type"] == won.result().quality["type"]
    assert all(path.exists() for path in won.result().files.values())


def test_a_changed_weight_anywhere_in_a_large_checkpoint_is_noticed(checkpoint, job):
    path, table = checkpoint / "model.safetensors", "model.text_model.embed_tokens.weight"
    tensors = load_file(path)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    span = [len(data) - end, len(data) - end + 2**28]
    unread = {"dtype": "U8", "shape": [2**28], "data_offsets": span}
    padding = {"model.vlm_with_expert.vlm.lm_head.padding": unread}

    def write_padded():
        save_file(tensors, path)
        data = path.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(json.loads(data[8:end]) | padding).encode()
        with path.open("wb") as file:  # The padding is a hole, which takes no room.
            file.write(len(header).to_bytes(8, "little") + header + data[end:])
            file.truncate(file.tell() + 2**28)

    keys = [*job, f"model.checkpoint={checkpoint}", "holdout_frames=0", "output_dir=out"]
    write_padded()
    calib.quantize_policy(*keys)
    tensors[f"model.vlm_with_expert.vlm.{table}"][40:180] *= -1
    write_padded()
    with pytest.raises(CalibError, match="made from other inputs"):
        calib.quantize_policy(*keys)


@pytest.mark.parametrize("change", [{"seed": 1}, {"batch_size": 1}])
def test_another_seed_or_batch_size_gets_no_old_policy_from_the_same_set(change, again):
    with pytest.raises(CalibError, match="made from other inputs"):
        again(**change)


def test_damaged_or_empty_files_in_the_cache_are_made_again(job):
    keys = [*job, "method=action", "holdout_frames=0", "cache_dir=k", "parts=[connector]"]
    expected = weights(calib.quantize_policy(*keys, "batch_size=2", "output_dir=a"))
    first, second, *_ = sorted(Path().glob("k/sensitivity-*/*.safetensors"))
    data = first.read_bytes()
    first.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    second.write_bytes(b"")
    next(Path().glob("k/calibration-*/calibration.json")).write_bytes(b"")
    assert weights(calib.quantize_policy(*keys, "batch_size=2", "output_dir=b")) == expected
    assert first.read_bytes() == data


MODEL = """
from calib.plugins.models.smolvla import SmolVLA

class Mine(SmolVLA):
    edition = {}
"""
TARGET = """
from calib.quantize.target import Target

class Stamp(Target):
    def write(self, compact, original, folder):
        (folder / "edition-{}").touch()
        return []
"""


def test_an_edited_plugin_gets_no_old_gradients_policy_or_target(made, monkeypatch, tmp_path):
    def install(model, target):
        folder = tmp_path / f"plugins-{model}-{target}"
        for module, text in (
            ("my_model", MODEL.format(model)),
            ("my_target", TARGET.format(target)),
        ):
            put(folder / f"{module}.py", text)
            monkeypatch.delitem(sys.modules, module, raising=False)
        monkeypatch.syspath_prepend(folder)

    entries = [entry for entry in registry._entries() if entry.name != "smolvla"]
    entries.append(EntryPoint("smolvla", "my_model:Mine", "calib.models"))
    entries.append(EntryPoint("stamp", "my_target:Stamp", "calib.targets"))
    monkeypatch.setattr(registry, "_entries", lambda: entries)
    keys = {"set": made.quality["set"]["location"], "parts": "connector", "cache_dir": "k"}
    keys |= {"target": "stamp", "output_dir": "out"}
    for edition in (1, 2):
        install(model=1, target=edition)
        calib.quantize_policy(**keys)
        assert [path.name for path in Path("out/stamp").iterdir()] == [f"edition-{edition}"]
    install(model=2, target=2)
    with pytest.raises(CalibError, match="made from other inputs"):
        calib.quantize_policy(**keys)
    calib.quantize_policy(**keys, overwrite=True)
    assert len(list(Path().glob("k/sensitivity-*"))) == 2


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        ("action_out_proj.bias", float("nan"), "holds NaN or infinity"),
        ("text_model.layers.0.mlp.up_proj.weight", float("inf"), "holds NaN or infinity"),
        ("text_model.layers.0.mlp.up_proj.weight", 1e6, "cannot be rounded. Its values are too"),
        ("action_out_proj.weight", 3e38, "NaN or infinit"),
    ],
)
def test_weights_that_cannot_work_are_named_and_leave_no_policy(
    tensor, value, message, checkpoint, made
):
    tensors = load_file(checkpoint / "model.safetensors")
    (name,) = (name for name in tensors if name.endswith(tensor))
    tensors[name][0] = value
    save_file(tensors, checkpoint / "model.safetensors")
    keys = {"set": made.quality["set"]["location"], "method": "plain", "output_dir": "out"}
    with pytest.raises(CalibError, match=message) as refusal:
        calib.quantize_policy(f"model.checkpoint={checkpoint}", **keys)
    assert (name in str(refusal.value)) == (value != 3e38) and not list(Path().glob("out/[!.]*"))
