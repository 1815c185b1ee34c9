import json
from pathlib import Path

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.cli.main import main
from tests.support.running import ROOT, install, offline_runs, run

BRIEFLY = ["simulator=metaworld", "simulator.tasks=push-v3", "simulator.episodes=1"]
BRIEFLY += ["simulator.max_steps=6", "simulator.image_size=32"]


def test_the_command_gives_tables_json_a_page_and_a_wandb_run(tiny, constant, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    checkpoints = [f"model.checkpoint={tiny()}", f"baseline={constant(0.5)}"]
    main(["evaluate", *checkpoints, *BRIEFLY, "name=trial", "output_dir=out"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "push-v3 0/1 0% (0-79) 0/1 0% (0-79) 0 0" in printed and "neither policy" in printed
    found = json.loads(Path("out/trial_evaluation.json").read_text())
    for figures in (found, found["tasks"]["push-v3"], found["baseline"]):
        assert (figures["success_rate"], figures["episodes"]) == (0, 1)
    assert found["latency_ms"] > 0 and 0 < found["weight_bytes"] < found["process_peak_bytes"]
    recorded = {"camera": "free", "image_size": 32, "max_steps": 6, "actions_per_chunk": 4}
    recorded["instructions"] = {"push-v3": "Push the puck to the goal"}
    assert recorded.items() <= found["protocol"].items() and found["protocol"]["versions"]["mujoco"]
    assert found["warnings"] == []
    assert Path("out/trial_evaluation.html").read_text().count("data:image/webp") == 2
    (logged,) = offline_runs(".")
    for key in ("success_rate", "baseline/success_rate", "comparison/lost", "tasks", "report"):
        assert key in json.dumps(logged["history"])


@pytest.mark.parametrize("key", ["seed", "threads"])
def test_a_sweep_keeps_its_jobs_apart(tiny, capsys, key):
    main(["evaluate", "-m", f"model.checkpoint={tiny()}", *BRIEFLY, f"{key}=1,2", "output_dir=out"])
    assert len(list(Path("out").rglob("*_evaluation.json"))) == 2
    header, *rows = capsys.readouterr().out.splitlines()[-3:]
    assert "success_rate" in header and [row.split()[1:3] for row in rows] == [
        [f"{key}=1", "ok"],
        [f"{key}=2", "ok"],
    ]


def test_another_evaluation_is_replaced_only_on_request(tiny):
    job = [f"model.checkpoint={tiny()}", *BRIEFLY, "output_dir=out"]
    figures = calib.evaluate_policy(*job).files["figures"]
    calib.evaluate_policy(*job)
    with pytest.raises(CalibError, match="overwrite=true"):
        calib.evaluate_policy(*job, seed=1)
    calib.evaluate_policy(*job, seed=1, overwrite=True)
    assert json.loads(figures.read_text())["protocol"]["seed"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "Add simulator=metaworld"),
        (["simulator=metaworld", "dataset.path=data"], "Both a simulator and a dataset"),
        (["simulator=metaword"], "Did you mean 'metaworld'"),
        (["simulator=metaworld", "baseline=./nowhere"], "baseline=./nowhere cannot be opened"),
        (["dataset=mixture"], "one dataset at a time"),
    ],
)
def test_mistakes_are_named(tiny, overrides, message):
    with pytest.raises(CalibError, match=message):
        calib.evaluate_policy(f"model.checkpoint={tiny()}", *overrides)


def test_a_third_party_package_adds_a_simulator(tiny, tmp_path):
    env = install(ROOT / "examples/simulator", tmp_path)
    policy = tiny(state=2, action=2, always=(1, 0))
    job = ["simulator=reach", "simulator.episodes=20", "simulator.max_steps=8", "name=toy"]
    run("evaluate", f"model.checkpoint={policy}", *job, "output_dir=out", env=env)
    outcomes = json.loads(Path("out/toy_evaluation.json").read_text())["outcomes"]
    # Going straight to the right, the hand meets the dots that lie in that lane.
    for outcome in outcomes:
        dots = np.random.default_rng(outcome["seed"]).uniform(-0.8, 0.8, (2, 2))
        x, y = dots[["red", "blue"].index(outcome["task"])]
        assert outcome["success"] == (np.hypot(np.arange(1, 9) / 10 - x, y).min() < 0.15)
    assert len(outcomes) == 40 and any(outcome["success"] for outcome in outcomes)
