"""The original script's flags, and each of its twelve faults."""

import json
import shlex
import time
import tracemalloc

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.cli.original import translate_flags
from calib.contracts.sample import Segment
from calib.sets.writer import SLICE, SetWriter
from tests.support import checkpoints, datasets
from tests.support.running import run


@pytest.fixture
def flags(tiny_openvla, libero):
    return [
        "--vla_path",
        tiny_openvla,
        "--data_root_dir",
        libero,
        "--dataset_name",
        "libero_spatial_no_noops",
    ]


def test_the_flags_keep_the_originals_defaults_and_file_names(flags, tmp_path):
    result = run(
        *flags, "--output_path", "new/calib.bin", "--use_proprio", "False", "--batch_size=4"
    )
    summary = json.loads((tmp_path / "new/calib.json").read_text())
    assert list(summary)[:8] == [
        *("format", "version", "num_frames", "hidden_dim"),
        *("dataset", "model", "num_episodes", "sequence_length_stats"),
    ]
    assert [summary[key] for key in list(summary)[:3]] == ["openvla_oft_calibration", 2, 30]
    assert summary["provenance"]["datasets"][0]["choices"]["statistics"] == "dataset"
    assert np.load("new/calib_targets.npy").shape == (30, 57)
    assert np.array_equal(np.load("new/calib_oft_gt.npy"), np.load("new/calib_oft_targets.npy"))
    equivalent = shlex.split(result.stderr.splitlines()[0])[4:]
    assert calib.collect(*equivalent).metadata == summary
    targets_alone = run(
        *flags, "--output_path", "new/calib.bin", "--use_proprio", "False", "--targets_only", "True"
    )
    assert "up to date" in targets_alone.stdout


def test_use_proprio_true_means_auto():
    assert "model.proprio=auto" in translate_flags(["--use_proprio", "True"])


def test_1_sampling_is_stratified_and_repeatable(collect):
    plans = [
        collect("targets_only=true", "sampler.episodes=3", f"output_dir={n}").frames for n in "ab"
    ]
    assert plans[0] == plans[1] and set(plans[0]["task"].to_pylist()) == set(datasets.TASKS)


def test_2_the_proprio_row_is_made(collect):
    with_row, without = (
        collect("sampler.episodes=1", f"model.proprio={p}")[0] for p in ("auto", "false")
    )
    assert with_row["segments"][513] == Segment.STATE
    assert np.array_equal(
        np.delete(with_row["inputs_embeds"], 513, axis=0), without["inputs_embeds"]
    )


def test_3_a_short_episode_is_left_out_and_counted(collect, tmp_path):
    path = datasets.rlds(tmp_path / "data", [datasets.episode(0, 5), datasets.episode(1)])
    samples = collect(f"dataset.path={path}", "targets_only=true")
    assert set(samples.frames["episode"].to_pylist()) == {1}
    assert any("1 of 2 episodes" in warning for warning in samples.provenance["warnings"])


def test_4_the_last_steps_can_be_used(collect):
    samples = collect("targets_only=true", "model.pad_tail=true", "sampler.episodes=1")
    assert len(samples) == 12 and (samples[-1]["actions"] == samples[-2]["actions"][1]).all()


def test_5_the_checkpoints_statistics_are_preferred_and_the_dataset_is_not_written_to(
    collect, libero
):
    before = sorted(libero.rglob("*"))
    auto, own, theirs = (
        collect("targets_only=true", f"model.statistics={s}")[0]["targets"]
        for s in ("auto", "checkpoint", "dataset")
    )
    assert np.array_equal(auto, own) and not np.array_equal(auto, theirs)
    assert sorted(libero.rglob("*")) == before


def test_6_targets_alone_match_a_full_run(collect):
    full, alone = (
        collect("sampler.episodes=2"),
        collect("sampler.episodes=2", "targets_only=true", "output_dir=a/b"),
    )
    assert full.frames == alone.frames and not alone.place.file(".bin").exists()
    for suffix in ("_targets.npy", "_oft_targets.npy"):
        assert full.place.file(suffix).read_bytes() == alone.place.file(suffix).read_bytes()


@pytest.fixture
def bridge(tmp_path, tiny_openvla):
    data = [
        {
            "observation/image_0": e["observation/image"],
            "observation/state": e["observation/state"][:, :7],
        }
        | {"language_instruction": e["language_instruction"]}
        | {"action": np.hstack([e["action"][:, :6], e["action"][:, 6:].clip(0, 1)])}
        for e in datasets.episodes(2)
    ]
    path = datasets.rlds(tmp_path / "libero", data, "bridge_orig")
    return [
        "model=openvla",
        f"model.checkpoint={tiny_openvla}",
        "dataset=bridge_orig",
        f"dataset.path={path}",
    ]


def test_7_the_chunk_comes_from_the_preset(bridge):
    samples = calib.collect(*bridge, "model.num_images=1", "targets_only=true", "output_dir=aloha")
    assert samples[0]["actions"].shape == (5, 7)


def test_8_batches_are_never_padded(collect, tmp_path):
    steps = datasets.episode(0) | {"language_instruction": ["go", "go a very long way round"] * 6}
    path = datasets.rlds(tmp_path / "data", [steps])
    one, four = (
        collect(f"dataset.path={path}", f"batch_size={n}", "dtype=float32") for n in (1, 4)
    )
    assert len(set(four.frames["seq_len"].to_pylist())) == 2
    for a, b in zip(one, four, strict=True):
        np.testing.assert_allclose(a["inputs_embeds"], b["inputs_embeds"], atol=1e-5)


def test_9_no_black_stand_in_for_a_missing_camera(bridge):
    with pytest.raises(CalibError, match=r"none for wrist_image.*model\.num_images"):
        calib.collect(*bridge)


def test_10_plain_openvla_warns_of_the_oft_layout_and_has_its_own(collect, tmp_path):
    plain = f"model.checkpoint={checkpoints.openvla(tmp_path / 'plain', oft=False)}"
    warning = collect(plain, "targets_only=true").provenance["warnings"][0]
    assert (
        "no deployed policy" in warning
        and "openvla_oft" in warning
        and "openvla_autoregressive" in warning
    )
    sample = collect(plain, "model=openvla_autoregressive", "sampler.episodes=1")[0]
    assert len(sample["targets"]) == 8 and sample["inputs_embeds"][-8:].any(axis=1).all()
    assert np.array_equal(sample["attention_allowed"], np.tri(len(sample["segments"])))


def test_11_memory_holds_a_few_slices_of_a_set_and_rows_are_traced(collect, monkeypatch, tmp_path):
    path = datasets.rlds(tmp_path / "data", datasets.episodes(2, length=110))
    job, append = [f"dataset.path={path}", "format=actquant"], SetWriter.append
    collect(*job, "sampler.frames_per_episode=1")  # Imports whatever the job needs.
    # The worst case: a disk so slow that finished slices would pile up if they could.
    monkeypatch.setattr(SetWriter, "append", lambda *given: (time.sleep(0.4), append(*given)))
    tracemalloc.start()
    samples = collect(*job, "sampler.frames_per_episode=96")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Of 12 slices, one is being decoded, one waits, and one is being written, with its copy.
    assert len(samples) == 12 * SLICE and peak < 5 * SLICE * samples[0]["pixel_values"].nbytes
    assert samples.frames.column_names == ["dataset", "episode", "step", "task", "seq_len"]


def test_12_any_count_of_episodes_but_zero(flags):
    run(*flags, "--num_episodes", "4", "--targets_only", "True", "--output_path", "four.bin")
    assert calib.load("four.json").metadata["num_episodes"] == 4
    assert "at least 1" in run(*flags, "--num_episodes", "0", status=1).stderr
