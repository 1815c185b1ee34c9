"""The real download code, against a stand-in hub."""

import pytest

import calib
from calib.files.checkpoint import Checkpoint
from tests.support import checkpoints, datasets
from tests.support.running import run

SUITES = ("spatial", "object", "goal", "10")


@pytest.fixture
def stocked(hub, tiny_openvla, tmp_path):
    for suite in SUITES:
        datasets.rlds(tmp_path / "suites", name=f"libero_{suite}_no_noops")
    hub.repositories["openvla/modified_libero_rlds"] = tmp_path / "suites"
    hub.repositories["openvla/openvla-7b"] = checkpoints.openvla(tmp_path / "7b", oft=False)
    for suffix in ("goal", "spatial-object-goal-10"):
        hub.repositories[f"moojink/openvla-7b-oft-finetuned-libero-{suffix}"] = tiny_openvla
    return hub


def downloaded(hub, ending=""):
    return [name for _, name in hub.downloads if name.endswith(ending)]


def test_the_main_job_fetches_only_what_it_needs_and_then_works_offline(stocked):
    job = ["model=openvla", "dataset=libero_spatial"]
    run(*job, "dry_run=true", env=stocked.env)
    assert downloaded(stocked, ".safetensors") == []
    run(*job, "output_dir=out", env=stocked.env | {"HF_TOKEN": "hf_secret"})
    assert downloaded(stocked, ".safetensors") == ["model-00001-of-00002.safetensors"]
    assert {name.split("/")[0] for name in downloaded(stocked) if "/" in name} == {
        "libero_spatial_no_noops"
    }
    samples = calib.load("out")
    assert len(samples) == 30 and "hf_secret" not in str(samples.metadata)
    assert (
        "up to date"
        in run(*job, "output_dir=out", env=stocked.env | {"HF_HUB_OFFLINE": "1"}).stdout
    )
    local = ["dataset.path=suites", "sampler=replay", "sampler.source=out", "dry_run=true"]
    assert "30 frames" in run(*job, *local, env=stocked.env).stdout
    run("quantize", "set=out", "type=null", env=stocked.env)
    assert len(downloaded(stocked, ".safetensors")) == 2


def test_openvla_oft_takes_the_suites_own_checkpoint(stocked):
    run(
        "model=openvla_oft",
        "dataset=libero_goal",
        "targets_only=true",
        "output_dir=one",
        env=stocked.env,
    )
    run("experiment=actquant", "output_dir=all", env=stocked.env)
    one, every = calib.load("one"), calib.load("all")
    assert (
        one.metadata["model"].endswith("libero-goal")
        and one.provenance["model"]["layout"]["center_crop"]
    )
    assert every.metadata["model"].endswith("spatial-object-goal-10") and len(every) == 4 * 30
    assert downloaded(stocked, (".safetensors", ".pt")) == []


def test_a_lerobot_dataset_gives_only_the_files_of_the_plan(hub, tiny_smolvlm, tmp_path):
    hub.repositories["me/arm"] = datasets.lerobot(tmp_path / "arm", datasets.episodes(9))
    job = [
        f"model.checkpoint={tiny_smolvlm}",
        "dataset=auto",
        "dataset.path=me/arm",
        "dataset.cameras=[image]",
    ]
    run(*job, "sampler.episodes=2", "output_dir=out", env=hub.env)
    names = [
        f"episode_{e:06d}" for e in sorted(set(calib.load("out").frames["episode"].to_pylist()))
    ]
    assert all(name.startswith("meta/") for name in downloaded(hub)[:3])
    assert downloaded(hub, ".mp4") == [
        f"videos/chunk-000/observation.images.image/{n}.mp4" for n in names
    ]
    assert downloaded(hub, ".parquet") == [f"data/chunk-000/{name}.parquet" for name in names]


def test_an_unknown_repository_is_explained(hub):
    result = run("dataset=auto", "dataset.path=nobody/nothing", env=hub.env, status=1)
    assert "neither a folder here nor a Hugging Face dataset" in result.stderr


def test_two_folders_of_one_repository_have_different_fingerprints(hub_here, tmp_path):
    for name in ("early", "late"):
        (tmp_path / "run" / name).mkdir(parents=True)
        (tmp_path / "run" / name / "config.json").write_text("{}")
    hub_here.repositories["lab/run"] = tmp_path / "run"
    early, late = (Checkpoint(f"lab/run/{name}").describe() for name in ("early", "late"))
    assert early["fingerprint"] != late["fingerprint"]
