import json
import struct
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import calib
from calib import CalibError
from calib.contracts.sample import token_rows
from calib.files.arrays import widened
from calib.job.merge import merge
from calib.sets.rewrite import convert
from tests.support.running import contents
from tests.support.sets import bfloat16, write_set


@st.composite
def token_samples(draw):
    random, width = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(1, 9))
    dtype, pattern = (
        draw(st.sampled_from([np.float32, bfloat16])),
        draw(st.sampled_from(["causal", "bidirectional"])),
    )
    return [
        token_rows(random.integers(0, 99, rows), random.integers(0, 5, rows), pattern)
        | {
            "inputs_embeds": dtype(random.normal(size=(rows, width))),
            "deepstack": dtype(random.normal(size=(rows // 2, width, 2))).T,
            "targets": random.integers(0, 99, 3),
            "flow_time": np.array(random.random(), np.float32),
            "flags": random.random(rows) < 0.5,
        }
        for rows in draw(st.lists(st.integers(1, 12), min_size=1, max_size=20))
    ]


def assert_holds(samples, expected):
    assert len(samples) == len(expected)
    for found, sample in zip(samples, expected, strict=True):
        assert found.keys() - {"attention_allowed"} == sample.keys()
        for key, array in sample.items():
            np.testing.assert_array_equal(found[key], widened(array), strict=True)


@pytest.mark.parametrize("format_name", ["bin", "safetensors"])
@given(samples=token_samples(), slice_size=st.integers(1, 7))
def test_round_trip(format_name, samples, slice_size, tmp_path_factory):
    assert_holds(
        write_set(tmp_path_factory.mktemp("set"), samples, format_name, slice_size=slice_size),
        samples,
    )


@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=20), slice_size=st.integers(1, 7))
def test_actquant_round_trip(lengths, slice_size, tmp_path_factory):
    random = np.random.default_rng(0)
    samples = [
        {
            "input_ids": random.integers(31998, 32002, length, np.int32),
            "pixel_values": random.normal(size=(6, 2, 2)).astype(np.float16),
            "actions": random.normal(size=(2, 7)),
        }
        for length in lengths
    ]
    assert_holds(
        write_set(tmp_path_factory.mktemp("set"), samples, "actquant", "inputs", slice_size),
        samples,
    )


@given(samples=token_samples())
def test_bin_to_safetensors_to_bin_gives_the_same_bytes(samples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    first = write_set(folder / "a", samples, "bin", slice_size=3)
    convert(convert(first, folder / "b", "safetensors"), folder / "c", "bin")
    assert contents(folder / "a") == contents(folder / "c")


def test_safetensors_is_lossless_at_half_the_size_and_needs_only_its_library(collect):
    wide, narrow = (collect("dtype=bfloat16", f"format={name}") for name in ("bin", "safetensors"))
    shards = sorted(narrow.path.glob("*.safetensors"))
    assert shards[0].stat().st_mode == narrow.metadata_path.stat().st_mode
    with safe_open(shards[1], "pt") as shard:
        rows = shard.get_tensor("17.inputs_embeds")
    assert str(rows.dtype) == "torch.bfloat16" and np.array_equal(
        rows.float(), wide[17]["inputs_embeds"]
    )
    assert narrow.stored(17)["inputs_embeds"].nbytes * 2 == wide.stored(17)["inputs_embeds"].nbytes


def test_actquants_folder_needs_no_weights(collect, tiny_openvla, tmp_path):
    import shutil

    shutil.copytree(
        tiny_openvla, tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors*")
    )
    folder, embedded = (
        collect("format=actquant", "model.checkpoint=light").path,
        collect("targets_only=true"),
    )
    arrays = {path.stem: np.load(path) for path in folder.glob("*.npy")}
    longest = max(len(sample["input_ids"]) for sample in embedded)
    assert {name: (str(array.dtype), array.shape[1:]) for name, array in arrays.items()} == {
        "pixel_values": ("float16", (12, 224, 224)),
        "input_ids": ("int32", (longest,)),
        "attention_mask": ("bool", (longest,)),
        "proprio": ("float32", (8,)),
        "targets": ("int64", (57,)),
        "oft_gt": ("float32", (8, 7)),
    }
    assert np.array_equal(
        arrays["input_ids"][0][arrays["attention_mask"][0]], embedded[0]["input_ids"]
    )
    metadata = json.loads((folder / "metadata.json").read_text())
    assert (metadata["total_frames"], metadata["has_proprio"]) == (30, True)
    assert [episode["num_frames"] for episode in metadata["suites"][0]["episodes"]] == [5] * 6


@pytest.fixture
def bare(collect, tmp_path):
    """The four files that the original script writes."""
    made = collect("name=calib", "output_dir=bare", "sampler.episodes=1", "model.proprio=false")
    expected = [
        {key: np.array(sample[key]) for key in ("inputs_embeds", "targets", "actions")}
        for sample in made
    ]
    for path in made.path.iterdir():
        if path.name not in ("calib.bin", "calib_targets.npy", "calib_oft_targets.npy"):
            path.unlink()
    (made.path / "calib.json").write_text(
        json.dumps(dict(list(made.metadata.items())[:8]), indent=2)
    )
    return made.path, expected


def test_a_bare_bin_opens_and_needs_to_be_told_its_attention(bare, tmp_path):
    folder, expected = bare
    for location in (folder, *folder.iterdir()):
        assert_holds(calib.load(location), expected)
    assert calib.load(folder).frames["seq_len"].to_pylist() == [
        len(s["inputs_embeds"]) for s in expected
    ]
    with pytest.raises(CalibError, match="attention=bidirectional"):
        calib.load(folder).dataloader()
    assert convert(calib.load(folder, "bidirectional"), tmp_path / "new", "safetensors")[0][
        "attention_allowed"
    ].all()
    assert len(merge([calib.load(folder)] * 2, tmp_path / "twice")) == 10
    np.save(folder / "calib_targets.npy", np.zeros((4, 57)))
    with pytest.raises(CalibError, match="one row for each of the 5 frames"):
        calib.load(folder)


@pytest.mark.parametrize(
    ("offset", "value"), [(16, 3), (20, 2**32 - 1), (20, 0), (24, 2**32 - 1), (48, 2**31), (76, 4)]
)
def test_a_lying_header_is_refused_at_once(offset, value, bare):
    with (bare[0] / "calib.bin").open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<I", value))
    started = time.process_time()
    with pytest.raises(CalibError, match=r"calib\.bin is damaged"):
        calib.load(bare[0] / "calib.bin")
    assert time.process_time() - started < 5
