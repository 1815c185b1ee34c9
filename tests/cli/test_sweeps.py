import json

import pytest

import calib
from tests.support import datasets
from tests.support.running import offline_runs, run

LAUNCHERS = {
    "joblib": ["hydra.launcher.n_jobs=2"],
    # By default submitit makes a folder per job after starting it, and the job may look first.
    "submitit_local": ["hydra.launcher.submitit_folder=outputs/submitit"],
    "ray": ["+hydra.launcher.ray.init.include_dashboard=false"],
}


def test_a_sweep_gives_a_set_and_a_wandb_run_for_each_job(openvla_job, tmp_path):
    for name in ("libero_spatial_no_noops", "libero_goal_no_noops"):
        datasets.rlds(tmp_path / "data", name=name)
    job = [openvla_job[0], openvla_job[2], "dataset.path=data", "sampler.episodes=3"]
    run("-m", "dataset=libero_spatial,libero_goal", *job, env={"WANDB_MODE": None})
    sets = [calib.load(folder) for folder in sorted(tmp_path.glob("outputs/openvla_*"))]
    assert [s.metadata["dataset"] for s in sets] == [
        "libero_goal_no_noops",
        "libero_spatial_no_noops",
    ]
    *runs, closing = offline_runs(tmp_path)
    assert len({records["run"][0]["run_group"] for records in (*runs, closing)}) == 1
    (file,) = tmp_path.glob("outputs/wandb/offline-*/files/media/table/comparison*.json")
    table = json.loads(file.read_text())
    compared = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["overrides"], row["state_coverage"]) for row in compared] == [
        (f"dataset=libero_{suite}", samples.provenance["coverage"]["state"])
        for suite, samples in zip(("spatial", "goal"), reversed(sets), strict=True)
    ]
    for records, samples in zip(runs, reversed(sets), strict=True):
        logged = str(records["history"])
        for key in (
            "seq_len/min",
            "seq_len/max",
            "seq_len/mean",
            "seq_len/histogram",
            "frames_per_task",
            "throughput",
            "thumbnails",
            "coverage/state",
        ):
            assert key in logged
        assert samples.metadata["dataset"] in str(records["run"])
        (artifact,) = [a for a in records["artifact"] if a["name"] == samples.name]
        assert samples.metadata["set"]["id"] in artifact["aliases"]


def test_a_failed_job_stops_no_other_and_jobs_share_no_files(openvla_job, tmp_path):
    result = run(
        *openvla_job,
        "-m",
        "sampler.episodes=1,0,2",
        "targets_only=true",
        "output_dir=out",
        status=1,
    )
    table = result.stdout.strip().splitlines()[-3:]
    assert [line.split()[1:3] for line in table] == [
        [f"sampler.episodes={n}", "ok" if n else "failed"] for n in (1, 0, 2)
    ]
    assert sorted(len(calib.load(folder)) for folder in (tmp_path / "out").iterdir()) == [5, 10]
    assert "Job 2: sampler.episodes=2\n" in result.stderr


def test_the_table_leaves_out_an_earlier_sweep_in_the_same_folder(openvla_job):
    job = ["-m", *openvla_job, "targets_only=true", "hydra.sweep.dir=sweep"]
    run(*job, "sampler.episodes=1,2,0", status=1)
    assert run(*job, "sampler.episodes=1,2").stdout.count("sampler.episodes=") == 2


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_launchers(launcher, openvla_job, tmp_path):
    job = [*openvla_job, "seed=1,2", "targets_only=true", "output_dir=out"]
    result = run("-m", f"hydra/launcher={launcher}", *LAUNCHERS[launcher], *job)
    assert [len(calib.load(folder)) for folder in (tmp_path / "out").iterdir()] == [30, 30]
    assert result.stdout.count(" ok ") == 2
