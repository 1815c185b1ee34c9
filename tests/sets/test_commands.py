"""inspect, verify, convert and merge, and the batches for quantizers."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import calib
from calib import CalibError
from calib.base import registry
from calib.cli.commands import run_command
from calib.job.merge import merge
from calib.sets.compare import differences
from tests.support import checkpoints, datasets
from tests.support.running import ROOT, run


@pytest.mark.parametrize("format_name", ["bin", "safetensors", "actquant"])
def test_verify_catches_a_flipped_byte_and_a_cut_end_in_every_file(format_name, collect):
    samples = collect(f"format={format_name}", "sampler.episodes=4")
    for path in samples.path.iterdir():
        data = path.read_bytes()
        assert calib.load(path).metadata == samples.metadata
        flipped = [
            data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :]
            for i in (0, len(data) // 2, len(data) - 1)
        ]
        for damaged in (*flipped, data[:-1]):
            path.write_bytes(damaged)
            with pytest.raises(CalibError, match=path.name):
                run_command(["verify", str(samples.path)])
        path.write_bytes(data)
    assert "OK" in run("verify", samples.path).stdout
    samples.place.file("_frames.parquet").unlink()
    assert "is missing" in run("verify", samples.path, status=1).stderr


def test_mending_a_set_deletes_no_file_that_it_does_not_list(collect):
    samples = collect("output_dir=out", "targets_only=true")
    (mine := samples.place.file(".bin")).write_text("mine")
    samples.place.file("_frames.parquet").write_bytes(b"")
    with pytest.raises(CalibError, match=f"already holds {mine.name}"):
        collect("output_dir=out", "targets_only=true")
    assert mine.read_text() == "mine"


def test_a_finished_draft_that_was_damaged_is_not_published(collect, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("calib.sets.writer.publish", Mock(side_effect=KeyboardInterrupt))
        collect("output_dir=out", "targets_only=true", "name=set")
    next(tmp_path.glob("out/.*.partial/set.json")).write_bytes(b"")
    assert len(collect("output_dir=out", "targets_only=true", "name=set")) == 30


def test_a_finished_draft_is_published_and_then_made_again_with_overwrite(collect, monkeypatch):
    job = ["output_dir=out", "targets_only=true", "overwrite=true"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("calib.sets.writer.publish", Mock(side_effect=KeyboardInterrupt))
        collect(*job)
    assert len(collect(*job)) == 30


def test_a_rerun_keeps_a_report_that_was_edited(collect):
    samples = collect("output_dir=out")
    (report := samples.place.file("_report.html")).write_text("my notes")
    collect("output_dir=out")
    assert [path.read_text() for path in samples.path.glob("*.edited-*")] == ["my notes"]
    assert "<html" in report.read_text()


def test_inspect(collect):
    samples = collect()
    assert "pick up the bowl" in run("inspect", samples.path).stdout
    summary = json.loads(run("inspect", samples.place.file(".bin"), "--json").stdout)
    assert summary["num_frames"] == 30 and summary["tasks"] == dict.fromkeys(datasets.TASKS, 10)


def test_a_set_is_a_sequence_that_maps_its_files(collect):
    samples = collect()
    assert len(samples[5:8]) == 3 and np.array_equal(samples[-1]["targets"], samples[29]["targets"])
    assert not samples[0]["inputs_embeds"].flags.owndata
    with pytest.raises(IndexError):
        samples[30]


def test_a_folder_with_two_sets_needs_a_file_named(collect):
    for name in ("a", "a_b"):
        collect("output_dir=out", f"name={name}", "targets_only=true")
    with pytest.raises(CalibError, match="several sets"):
        calib.load("out")
    assert calib.load("out/a_b_targets.npy").name == "a_b"


def test_convert_refuses_damage_itself_and_a_format_that_does_not_fit(collect):
    samples = collect("sampler.episodes=1")
    for output, name, message in (
        ("out", "actquant", "preprocessed inputs"),
        ("out", "bn", "Did you mean 'bin'"),
        (samples.path, "safetensors", "being read"),
    ):
        with pytest.raises(CalibError, match=message):
            run_command(["convert", str(samples.path), str(output), "--format", name])
    with samples.place.file(".bin").open("r+b") as file:
        file.seek(5000)
        file.write(b"flip")
    assert (
        "checksum"
        in run("convert", samples.path, "out", "--format", "safetensors", status=1).stderr
    )


def test_merge_joins_sets_of_any_format(collect, tmp_path):
    other = datasets.rlds(tmp_path / "other", datasets.episodes(8)[6:])
    parts = [
        collect("sampler.episodes=2"),
        collect(f"dataset.path={other}", "format=safetensors", "sampler=keyframe"),
    ]
    run("merge", *(part.path for part in parts), "--output", "out")
    merged = calib.load("out")
    for found, expected in zip(merged, [*parts[0], *parts[1]], strict=True):
        assert all(np.array_equal(found[key], expected[key]) for key in expected)
    assert (
        merged.metadata["num_episodes"] == 4 and len(set(merged.frames["dataset"].to_pylist())) == 2
    )
    assert "OK" in run("verify", "out").stdout and "openvla" in run("inspect", "out").stdout


def test_merge_says_how_sets_differ(collect, tmp_path):
    other = checkpoints.openvla(tmp_path / "other", seed=1)
    sets = [
        collect("sampler.episodes=1", *more).path
        for more in ([], [f"model.checkpoint={other}", "model.chunk=4"])
    ]
    message = run("merge", *sets, "--output", "out", status=1).stderr
    assert "layout.chunk: 8 against 4" in message and "model-00001-of-00002.safetensors" in message
    assert not (tmp_path / "out").exists()


def test_merge_refuses_one_dataset_under_two_scalings(collect):
    sets = [
        collect("targets_only=true", f"model.statistics={source}").path
        for source in ("checkpoint", "dataset")
    ]
    message = run("merge", *sets, "--output", "out", status=1).stderr
    assert "checkpoint against dataset" in message and "action_scaling" in message


@pytest.mark.parametrize(("model", "mask_rank"), [("openvla", 4), ("openvla_autoregressive", 2)])
def test_batches_make_a_stock_llama_compute_what_the_policy_does(model, mask_rank, collect):
    from transformers import LlamaModel

    samples = collect(f"model={model}", "sampler.episodes=3", "sampler.frames_per_episode=1")
    policy = registry.build(
        "model", {"plugin": "openvla", **samples.provenance["model"]["options"]}
    ).language_model()
    llama = LlamaModel(policy.config).eval()
    llama.load_state_dict({name: policy.tensor(name) for name in llama.state_dict()})
    (batch,) = samples.dataloader(batch_size=3)
    assert (
        batch["attention_mask"].ndim == mask_rank
        and len(set(samples.frames["seq_len"].to_pylist())) > 1
    )
    for hidden, prediction in zip(
        llama(**batch).last_hidden_state, policy.predict(samples), strict=True
    ):
        torch.testing.assert_close(
            hidden[: len(prediction.hidden)], prediction.hidden, atol=1e-4, rtol=0
        )
    assert (
        next(iter(samples.dataloader(dtype=torch.bfloat16)))["inputs_embeds"].dtype
        == torch.bfloat16
    )


def test_inspect_tells_a_checkpoint_and_a_dataset(tiny_openvla, libero, tmp_path, capsys):
    def shown(*arguments):
        run_command(["inspect", *map(str, arguments)])
        return capsys.readouterr().out

    about = json.loads(shown(tiny_openvla, "--json"))
    assert (about["family"], about["action_width"], about["chunk"]) == ("openvla_oft", 7, 8)
    assert ["family", "openvla_oft"] in [line.split() for line in shown(tiny_openvla).splitlines()]
    assert "12 to 12 steps" in shown(libero) and "32×32" in shown(libero)
    with pytest.raises(CalibError, match="neither a set, a dataset nor a checkpoint"):
        shown(tmp_path)


def test_a_model_told_from_its_files_gives_the_same_rows(collect):
    named, told = (
        collect(f"model={name}", "targets_only=true") for name in ("openvla_oft", "auto")
    )
    assert told.provenance["model"] == named.provenance["model"]
    assert all(np.array_equal(a["targets"], b["targets"]) for a, b in zip(named, told, strict=True))


def test_merge_compares_every_pair_of_sets(tmp_path):
    first, second, third = (calib.load(ROOT / "tests/released/1.0.0/bin") for _ in range(3))
    first.record.provenance.datasets[0].fingerprint = "of other data"
    third.record.provenance.datasets[0].orientation = "mirror"
    with pytest.raises(CalibError, match=r"orientation of .* against mirror"):
        merge([first, second, third], tmp_path / "out")


def test_a_choice_that_an_earlier_release_did_not_record_is_no_difference():
    earlier, later = (calib.load(ROOT / "tests/released/1.0.0/bin") for _ in range(2))
    made = later.record.provenance
    made.datasets[0].choices["unnorm_key"] = "libero"
    assert len(differences(earlier, later)) == 1
    made.versions["calib"] = "1.1.0"
    assert differences(earlier, later) == differences(later, earlier) == []
    made.datasets[0].choices["chunk"] = 3
    assert len(differences(earlier, later)) == 1
