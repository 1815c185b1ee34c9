"""`calib quantize` when it is killed, runs out of memory, or meets a changed machine."""

import json
import os
import shutil
import signal
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch

import calib
from calib import CalibError
from calib.base import registry
from calib.files.drafts import Draft
from calib.files.outputs import Outputs
from calib.quantize.language.gguf_file import GgufFile, open_gguf
from calib.quantize.language.llama_cpp import LlamaQuantize
from tests.support.running import ROOT, python

DIE_WITHIN_THE_SECOND_LAYER = """
import json, os, signal, sys
from calib.quantize.language.gguf_file import GgufFile
from calib.quantize.language.pipeline import quantize
from calib.quantize.settings import QuantizeSettings

def dying(file, name, blocks, overwrite=GgufFile.overwrite):
    overwrite(file, name, blocks)
    if name == "blk.1.attn_output.weight":
        os.kill(os.getpid(), signal.SIGKILL)

GgufFile.overwrite = dying
quantize(QuantizeSettings(**json.loads(sys.argv[1])))
"""


def test_a_killed_run_continues_at_its_layer_and_leaves_nothing(
    make, sets, llama_cpp, monkeypatch, tmp_path
):
    whole = make(holdout=None, name="q").files["model"]
    options = {"set": sets["set"], "llama_cpp": str(llama_cpp), "name": "q", "output_dir": "out"}
    killed = python("-c", DIE_WITHIN_THE_SECOND_LAYER, json.dumps(options))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    written, overwrite = [], GgufFile.overwrite
    monkeypatch.setattr(GgufFile, "overwrite", lambda *a: (written.append(a[1]), overwrite(*a)))
    assert make(**options, holdout=None).files["model"].read_bytes() == whole.read_bytes()
    assert len(written) == 7 and all(name.startswith("blk.1.") for name in written)
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(whole.parent))  # noqa: PTH208
    assert not list(tmp_path.rglob(".*"))


def after_a_layer(patch, fail):
    def failing(draft, *given, commit=Draft.commit):
        commit(draft, *given)
        if draft.folder.name.endswith(".gguf.unfinished"):
            fail()

    patch.setattr(Draft, "commit", failing)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "This machine ran out of memory"),
        (lambda: bytearray(2**60), "This machine ran out of memory"),
        (
            lambda: (_ for _ in ()).throw(torch.OutOfMemoryError()),
            "The GPU ran out of memory.* use device=cpu",
        ),
    ],
)
def test_a_full_memory_is_explained_and_the_run_continues(fail, message, make, monkeypatch):
    options = {"holdout": None, "feed": "original"}
    with monkeypatch.context() as patch, pytest.raises(CalibError, match=message):
        after_a_layer(patch, fail)
        make(**options)
    continued, whole = (make(**options, **more).quality for more in ({}, {"output_dir": "whole"}))
    assert continued["xxh3_128"] == whole["xxh3_128"]


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))


@pytest.mark.parametrize("tensor", ["token_embd.weight", "blk.0.ffn_up.weight"])
def test_a_damaged_draft_or_cache_is_made_again(tensor, make, monkeypatch, tmp_path):
    options = {"holdout": None, "name": "q", "cache_dir": "cache"}
    whole = make(**options).files["model"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_a_layer(patch, Mock(side_effect=KeyboardInterrupt))
        make(**options, output_dir="out")
    draft = open_gguf(whole).at(*tmp_path.glob("out/.*/q.gguf"))
    draft.overwrite(tensor, 0 * draft.blocks(tensor))
    for path in tmp_path.glob("cache/*/*.gguf"):
        zero_the_middle(path) if "blk" in tensor else path.write_bytes(b"")
    assert make(**options, output_dir="out").files["model"].read_bytes() == whole.read_bytes()


def test_a_file_that_is_the_users_or_was_changed_is_not_replaced(make, tmp_path):
    options = {"holdout": None, "method": "plain", "name": "q", "output_dir": "out"}
    (tmp_path / "out").mkdir()
    (page := tmp_path / "out/q_quality.html").write_text("mine")
    with pytest.raises(CalibError, match=r"already holds q_quality\.html"):
        make(**options)
    assert page.read_text() == "mine"
    model = make(**options, overwrite=True).files["model"]
    zero_the_middle(model)
    changed = model.read_bytes()
    with pytest.raises(CalibError, match=r"q\.gguf is not as calib wrote it"):
        make(**options)
    assert model.read_bytes() == changed


@pytest.mark.parametrize(
    "key", ["seed=42", "holdout_frames=64", "sampler.frames=8", "batch_size=2"]
)
def test_a_key_that_embeddings_have_no_use_for_is_refused(key, sets):
    with pytest.raises(CalibError, match=f"{key.partition('=')[0]} is for a whole policy"):
        calib.quantize_policy(key, **sets)


def test_the_draft_of_other_inputs_is_not_taken_up(tmp_path):
    outputs = Outputs(tmp_path, "result", overwrite=False)
    with pytest.raises(KeyboardInterrupt), outputs.drafting("file", "one") as draft:
        (draft.folder / "file").write_text("half")
        draft.commit(1, [draft.folder / "file"])
        raise KeyboardInterrupt
    with outputs.drafting("file", "two") as draft:
        assert not list(draft.folder.iterdir())
        (draft.folder / "file").write_text("whole")
        outputs.publish(draft.folder / "file")
    assert (tmp_path / "file").read_text() == "whole" and not list(tmp_path.glob(".*"))


def test_each_device_has_its_own_cached_files(make, tmp_path):
    options = {"holdout": None, "method": "imatrix", "cache_dir": "cache"}
    recipes = {make(**options, device=device).quality["recipe"] for device in ("cpu", "cpu:0")}
    steps = sorted(path.name.split("-")[0] for path in tmp_path.glob("cache/*/*.gguf"))
    assert len(recipes) == 2 and steps == ["export", "imatrix", "imatrix", "stock", "stock"]


def test_the_fingerprint_of_llama_cpp_covers_its_libraries(llama_cpp, tmp_path):
    libraries = list((llama_cpp.parent / "lib").glob("libggml-base.so.?"))
    if not libraries:
        pytest.skip("this llama.cpp is not laid out as conda's is")
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    shutil.copy(llama_cpp / "llama-quantize", "bin")
    shutil.copy(libraries[0], "lib")
    for path in set(libraries[0].parent.iterdir()) - {libraries[0]}:
        (tmp_path / "lib" / path.name).symlink_to(path)
    assert LlamaQuantize("bin").fingerprint == LlamaQuantize(str(llama_cpp)).fingerprint
    with (tmp_path / "lib" / libraries[0].name).open("ab") as library:
        library.write(b"newer")
    assert LlamaQuantize("bin").fingerprint != LlamaQuantize(str(llama_cpp)).fingerprint


def test_a_model_without_a_checkpoint_has_nothing_to_quantize(make, libero, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples/plugin")
    colours, find = import_module("calib_example.model").Colours, registry.find
    monkeypatch.setattr(
        registry, "find", lambda group, name: colours if group == "model" else find(group, name)
    )
    job = ["hydra.searchpath=[pkg://calib_example.conf]", "model=colours", "dataset=libero_spatial"]
    with pytest.raises(CalibError, match="has no language model"):
        make(set=str(calib.collect(*job, f"dataset.path={libero}").path), holdout=None)
