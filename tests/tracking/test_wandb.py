"""The real W&B client, against a stand-in server."""

import re

import pytest

import calib
from calib.job.producer import Producer
from tests.support.hub import serving
from tests.support.running import contents, offline_runs, run, succeed
from tests.support.wandb_server import WandB

KEY = "5ec2e7" + "0" * 34


@pytest.fixture
def server(tmp_path):
    with serving(WandB, artifacts=[], blobs={}, refuses_uploads=False) as server:
        server.env = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY, "WANDB_MODE": None}
        server.env |= {"HOME": str(tmp_path / "home"), "CALIB_CACHE": str(tmp_path / "cache")}
        yield server


@pytest.fixture
def job(openvla_job):
    return [*openvla_job, "targets_only=true", "name=my set"]


def test_upload_and_download_with_a_second_version_of_the_same_size(server, job, tmp_path):
    for version, chunk_source in enumerate(("checkpoint", "dataset")):
        result = run(
            *job, f"model.statistics={chunk_source}", f"output_dir=v{version}", env=server.env
        )
        assert "warning" not in result.stderr.replace("warning: 10 episodes", "")
        run("pull", re.search(r"wandb://\S+", result.stdout)[0], "pulled", env=server.env)
        assert contents("pulled") == contents(f"v{version}")
    old, new = (contents(name)["my set_targets.npy"] for name in ("v0", "v1"))
    assert old != new and len(old) == len(new)
    assert (
        "--overwrite"
        in run("pull", "lab/calib/my-set:latest", "v0", env=server.env, status=1).stderr
    )
    alias = calib.load("v0").metadata["set"]["id"]
    assert "OK" in run("verify", f"wandb://lab/calib/my-set:{alias}", env=server.env).stdout
    get = ["-m", "wandb", "artifact", "get", "lab/calib/my-set:latest", "--root", "plain"]
    succeed(*get, env=server.env)
    assert len(calib.load("plain")) == 30
    assert not list((tmp_path / "home").rglob("staging/*.npy"))
    (uploaded, _) = [a for a in server.artifacts if a["artifactTypeName"] == "calibration-set"]
    assert "fingerprint" in uploaded["metadata"]
    everything = [*server.blobs.values(), str(server.artifacts).encode(), *contents("v0").values()]
    assert not any(KEY.encode() in data for data in everything)


def test_a_failed_upload_keeps_the_set_and_push_retries(server, job):
    server.refuses_uploads = True
    assert "Retry with: calib push" in run(*job, "output_dir=out", env=server.env).stderr
    assert "OK" in run("verify", "out").stdout
    server.refuses_uploads = False
    address = run("push", "out", env=server.env).stdout.split()[-1]
    run("pull", address, "pulled", env=server.env)
    assert contents("pulled") == contents("out")
    name = next(name for name in reversed(server.blobs) if name.endswith("set_targets.npy"))
    server.blobs[name] = server.blobs[name][:-1] + b"\1"
    run("pull", address, "damaged", env=server.env, status=1)
    assert contents("damaged") == {}
    assert (
        "did not provide" in run("pull", "lab/calib/other:v0", "x", env=server.env, status=1).stderr
    )


def test_no_login_and_no_server_cost_nothing(job, tmp_path):
    assert "not logged in" in run(*job, "wandb.mode=online", "output_dir=a").stderr
    unreachable = {"WANDB_API_KEY": KEY, "WANDB_MODE": None, "WANDB_INIT_TIMEOUT": "2"}
    assert "W&B failed in online mode" in run(*job, "output_dir=b", env=unreachable).stderr
    assert len(offline_runs(tmp_path)) == 2 and len(calib.load("b")) == 30
    assert "wandb login" in run("push", "a", status=1).stderr


def test_a_large_set_is_logged_by_reference(collect, monkeypatch, tmp_path, capsys):
    import wandb

    monkeypatch.setattr("calib.tracking.artifacts.UPLOAD_LIMIT", 1000)
    try:
        samples = collect("targets_only=true", "wandb.mode=offline")
    finally:
        wandb.teardown()
    (artifact,) = [a for a in offline_runs(tmp_path)[0]["artifact"] if a["name"] == samples.name]
    assert samples.place.file("_targets.npy").as_uri() in str(artifact)
    assert "reference" in capsys.readouterr().err


def test_a_set_logged_by_reference_is_fetched_whole(server, job):
    result = run(*job, "wandb.artifact=reference", "output_dir=my sets/é 100%", env=server.env)
    address, expected = re.search(r"wandb://(\S+)", result.stdout), contents("my sets/é 100%")
    assert not any(
        artifact["files"]
        for artifact in server.artifacts
        if "my-set" in str(artifact["artifactCollectionName"])
    )
    run("pull", address[0], "pulled", env=server.env)
    load = f"import calib, shutil; shutil.copytree(calib.load('{address[0]}').path, 'loaded')"
    for program in (["-c", load], ["-m", "wandb", "artifact", "get", address[1], "--root", "got"]):
        succeed(*program, env=server.env)
    assert contents("pulled") == contents("loaded") == contents("got") == expected


@pytest.fixture
def offline():
    import wandb

    yield "wandb.mode=offline"
    wandb.teardown()


def test_a_failed_job_leaves_a_failed_run_with_its_progress(
    collect, offline, monkeypatch, tmp_path
):
    embed = Producer.embed

    def failing(self, made, *rest):
        if len(made.inputs) < 16:
            raise calib.CalibError("The device fell off.")
        return embed(self, made, *rest)

    monkeypatch.setattr(Producer, "embed", failing)
    with pytest.raises(calib.CalibError, match="fell off"):
        collect(offline, "format=actquant")
    (records,) = offline_runs(tmp_path)
    (step,) = records["history"]
    assert step["item"]["progress/frames"] == 16 and step["item"]["seq_len/max"] > 512
    assert records["exit"][0]["exit_code"] == 1 and "fell off" in str(records["summary"])


def test_a_client_that_fails_during_the_job_costs_nothing(collect, offline, monkeypatch, capsys):
    monkeypatch.setattr("wandb.Run.log", lambda *_: 1 / 0)
    assert len(collect(offline, "targets_only=true")) == 30
    assert capsys.readouterr().err.count("W&B failed") == 1
