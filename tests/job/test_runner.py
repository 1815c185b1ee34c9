"""What a run promises about its output."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from calib.base.runtime import Runtime
from calib.plugins.models.openvla.network import OpenVLANetwork
from tests.support import datasets
from tests.support.running import contents, run


def test_the_same_inputs_give_the_same_bytes_wherever_they_lie(
    collect, libero, tiny_openvla, tmp_path
):
    first = collect("sampler.episodes=2")
    moved = [
        shutil.copytree(path, tmp_path / name)
        for path, name in ((libero, "d"), (tiny_openvla, "m"))
    ]
    second = collect(
        "sampler.episodes=2",
        f"dataset.path={moved[0]}",
        f"model.checkpoint={moved[1]}",
        "output_dir=b",
    )
    assert first.metadata["set"]["id"] == second.metadata["set"]["id"]
    assert first.place.file(".bin").read_bytes() == second.place.file(".bin").read_bytes()


def test_a_finished_set_is_up_to_date_and_a_damaged_one_is_made_again(collect, capsys):
    samples = collect("sampler.episodes=1")
    before, file = contents(samples.path), samples.place.file(".bin")
    collect("sampler.episodes=1")
    assert "up to date" in capsys.readouterr().out
    file.write_bytes(before[file.name][:-1] + b"?")
    assert contents(collect("sampler.episodes=1").path) == before


def test_a_different_set_is_replaced_only_when_asked(collect, tmp_path):
    before = contents(collect("output_dir=out", "sampler.episodes=1").path)
    with pytest.raises(CalibError, match="overwrite=true"):
        collect("output_dir=out", "sampler.episodes=2")
    assert contents(tmp_path / "out") == before
    replaced = collect(
        "output_dir=out", "sampler.episodes=2", "format=safetensors", "overwrite=true"
    )
    assert set(contents(replaced.path)) == {
        *replaced.metadata["files"],
        replaced.metadata_path.name,
    }


def test_another_programs_file_is_not_replaced(collect, tmp_path):
    (tmp_path / "calib.bin").write_text("precious")
    with pytest.raises(CalibError, match=r"calib\.bin"):
        collect("output_dir=.", "name=calib")
    assert (tmp_path / "calib.bin").read_text() == "precious"


def test_a_dry_run_prints_the_plan_and_the_size(openvla_job, collect, tmp_path):
    output = run(*openvla_job, "dry_run=true").stdout
    assert all(task in output for task in datasets.TASKS) and not list(tmp_path.iterdir())
    real = sum(file["size"] for file in collect().metadata["files"].values())
    assert float(output.split("about ")[1].split(" MB")[0]) == pytest.approx(real / 1e6, rel=0.1)


def test_free_space_is_checked_first(collect, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CalibError, match=r"needs about .* has 1\.0 kB free"):
        collect()
    assert not list(tmp_path.iterdir())


def test_non_finite_embeddings_stop_the_run_and_name_the_frame(collect, tiny_openvla, tmp_path):
    shard = shutil.copytree(tiny_openvla, tmp_path / "model") / "model-00001-of-00002.safetensors"
    save_file(load_file(shard) | {"projector.fc3.bias": torch.full((32,), torch.nan)}, shard)
    for dtype in ("bfloat16", "float32"):
        with pytest.raises(CalibError, match="episode 0, step 0"):
            collect("model.checkpoint=model", f"dtype={dtype}")
    assert not (tmp_path / "outputs").exists()


def test_an_automatic_batch_shrinks_when_memory_runs_out(collect, monkeypatch):
    embed = OpenVLANetwork.embed

    def small_device(self, batch):
        if len(batch["segments"]) > 2:
            raise torch.OutOfMemoryError
        return embed(self, batch)

    monkeypatch.setattr(OpenVLANetwork, "embed", small_device)
    with pytest.raises(CalibError, match="use batch_size=2"):
        collect("batch_size=4")
    monkeypatch.setattr(
        "calib.job.executor.resolve_runtime", lambda *_: Runtime("cpu", "float32", 8, True)
    )
    samples = collect()
    assert len(samples) == 30 and samples.provenance["runtime"]["batch_size"] == 2


@pytest.mark.parametrize(
    ("episodes", "expected"), [("null", [10, 10, 10, 30]), ("12", [2, 2, 2, 6])]
)
def test_a_mixture_has_a_quota_and_statistics_for_each_dataset(
    episodes, expected, collect, tmp_path
):
    suites = [f"libero_{suite}_no_noops" for suite in ("spatial", "object", "goal", "10")]
    for number, suite in enumerate(suites):
        datasets.rlds(
            tmp_path / "all",
            [datasets.episode(40 * number + n, 8, side=8) for n in range(33)],
            suite,
        )
    samples = collect(
        "dataset=libero_all",
        "dataset.path=all",
        f"sampler.episodes={episodes}",
        "targets_only=true",
    )
    assert list(Counter(samples.frames["dataset"].to_pylist()).items()) == list(
        zip(suites, expected, strict=True)
    )
    assert len({str(d["choices"]["action_scaling"]) for d in samples.provenance["datasets"]}) == 4


def test_a_mixture_of_formats(tiny_smolvlm, libero, tmp_path):
    datasets.lerobot(tmp_path / "arm")
    parts = f"dataset.parts=[{{dataset: libero_spatial, path: '{libero}', episodes: 2}}, arm]"
    samples = calib.collect(
        f"model.checkpoint={tiny_smolvlm}", "dataset=mixture", parts, "sampler.frames_per_episode=1"
    )
    assert Counter(samples.frames["dataset"].to_pylist()) == {
        "libero_spatial_no_noops": 2,
        "arm": 6,
    }


def test_empty_instructions_are_counted_and_can_be_supplied(collect_smolvlm, tmp_path):
    gap = datasets.episode(2) | {"language_instruction": [""] * 6 + ["läuft 寿司"] * 6}
    path = datasets.rlds(tmp_path / "data", [datasets.episode(0, task=" "), gap])
    samples = collect_smolvlm(path, "targets_only=true")
    assert samples.frames["task"].to_pylist() == ["läuft 寿司"] * 6
    assert sum("dataset.instruction" in warning for warning in samples.provenance["warnings"]) == 2
    supplied = collect_smolvlm(path, "targets_only=true", "dataset.instruction=tidy up, please")
    assert Counter(supplied.frames["task"].to_pylist()) == {"tidy up, please": 18, "läuft 寿司": 6}


def test_nan_in_actions_is_named_or_skipped(collect, tmp_path):
    data = datasets.episodes(3)
    data[1]["action"][4, 2] = np.nan
    job = [f"dataset.path={datasets.rlds(tmp_path / 'data', data)}", "targets_only=true"]
    with pytest.raises(CalibError, match=r"episode 1.*action is NaN or infinite at step 4"):
        collect(*job)
    samples = collect(*job, "dataset.on_error=skip", "model.statistics=dataset")
    assert set(samples.frames["episode"].to_pylist()) == {0, 2}
    assert all(np.isfinite(sample["actions"]).all() for sample in samples)


def test_the_demo_is_real_rlds_and_says_that_it_is_synthetic(tiny_smolvlm):
    import tensorflow_datasets as tfds

    from calib.plugins.datasets.rlds.records import TFRecords

    samples = calib.collect(f"model.checkpoint={tiny_smolvlm}")
    assert len(samples) == 30 and "synthetic" in samples.provenance["warnings"][0]
    dataset = calib.open_dataset(samples.provenance["datasets"][0]["location"])
    assert (
        min(e.length for e in dataset.episodes) >= 40
        and len({e.task for e in dataset.episodes}) == 4
    )
    features = tfds.builder_from_directory(dataset.source.label).info.features
    first = features.deserialize_example_np(TFRecords(dataset.files()[1]).read(0))
    assert np.array_equal(first["steps"][3]["action"], dataset.signals(0).action[3])
