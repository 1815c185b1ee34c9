"""The commands and the code of the README and the walk-throughs, taken from their pages.

Random weights stand in for the toy, and the long jobs get fewer frames and shorter episodes.
tests/robot runs LeRobot's commands.
"""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

import calib
from calib.cli.main import main
from tests.support import authoring, policies
from tests.support.hub import serving
from tests.support.pages import arguments_of, blocks, commands
from tests.support.running import ROOT, contents, run
from tests.support.wandb_server import ENTITY, WandB

SET, FAST, METHOD = (f"docs/walkthroughs/{name}.md" for name in ("set", "fast-policy", "method"))
FEW_FRAMES = ["sampler.frames=4", "holdout_frames=4"]
SHORT_EPISODES = ["simulator.episodes=1", "simulator.max_steps=4", "simulator.tasks=push-v3"]


@pytest.fixture(autouse=True)
def toy(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    policies.smolvla(tmp_path / "outputs/toy", ("top",), 4, 4)


def shortened(arguments):
    """Hydra takes the last value of a key."""
    if arguments[0] == "quantize":
        return [*arguments, *FEW_FRAMES]
    if arguments[0] == "evaluate":
        plays = "simulator=metaworld" in arguments
        return [*arguments, *(SHORT_EPISODES if plays else ["sampler.frames=8"])]
    return arguments


def run_python(page):
    exec("\n".join(blocks(page, "python")), names := {})
    return names


def jobs_of_the_sweep():
    (table,) = Path("outputs/sweeps").glob("*/comparison.json")
    return json.loads(table.read_text())["jobs"]


@pytest.mark.parametrize("page", [SET, FAST, METHOD])
def test_what_a_page_installs_exists(page):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [word for _, *words in arguments_of("pip", page) for word in words if word != "-e"]
    for folder, _, extra in (word.removesuffix("]").partition("[") for word in wanted):
        assert (ROOT / folder / "pyproject.toml").is_file()
        assert not extra or extra in project["optional-dependencies"]
    ((script, _),) = arguments_of("python", page)
    assert wanted and (ROOT / script).is_file()


def test_a_set_for_my_checkpoint(capsys):
    *local, push, pull = arguments_of("calib", SET)
    for arguments in local:
        main(arguments)
    printed = capsys.readouterr().out
    plan, table = blocks(SET, "text")
    assert all(line in printed for line in plan.splitlines()[1:-1])
    header, *rows = (line.split() for line in table.splitlines())
    assert set(header) <= set(printed.splitlines()[-5].split())
    assert [job["overrides"].split() for job in jobs_of_the_sweep()] == [row[1:3] for row in rows]
    assert (
        len(run_python(SET)["samples"]) == 64 and Path("outputs/my_set/my_set_report.html").exists()
    )

    with serving(WandB, artifacts=[], blobs={}, refuses_uploads=False) as server:
        logged_in = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": None}
        run(*push, env=logged_in)  # W&B's client reads its variables once in a process.
        run(*(word.replace("TEAM", ENTITY) for word in pull), env=logged_in)
    assert contents("outputs/copy") == contents("outputs/my_set")


def test_my_fine_tune_faster_and_the_readme(capsys, monkeypatch):
    for arguments in arguments_of("calib", FAST):
        main(shortened(arguments))
    printed = capsys.readouterr().out
    for row in (
        "the original, with other noise",
        "on moved and relit frames",
        "ONNX Runtime on cpu",
    ):
        assert row in printed
    assert [{"latency_ms", "verdict"} <= job.keys() for job in jobs_of_the_sweep()] == [True] * 2
    (played,) = Path("outputs").glob("fast_*_metaworld-*/*_evaluation.json")
    assert json.loads(played.read_text())["comparison"]["verdict"] == "too_few_episodes"
    assert run_python(FAST)["chunk"].shape[1] == 4
    paths = {flags[0] for flags in arguments_of("lerobot-rollout", FAST)}
    assert paths == {"--policy.path=outputs/fast/onnx"}

    shutil.copytree("outputs/fast", "fast")  # The README asks for the same, which is slow to make.
    follow_the_readme(monkeypatch)


def follow_the_readme(monkeypatch):
    """Its first command downloads, so test_hub.py runs it. The server stops before it listens."""
    files = {"CHECKPOINT": "outputs/toy", "DATASET": "examples/policy/dataset"}
    monkeypatch.setattr("calib.serve.server.listening", lambda *_: sys.exit("listening"))
    _, *jobs, serve = arguments_of("calib", "README.md")
    for arguments in jobs:
        main(shortened([re.sub("|".join(files), lambda n: files[n[0]], a) for a in arguments]))
    with pytest.raises(SystemExit, match="listening"):
        main(serve)
    assert len(run_python("README.md")["samples"]) == 64


def test_my_own_method(tmp_path, monkeypatch):
    evaluate = calib.evaluate_policy
    monkeypatch.setattr(
        calib,
        "evaluate_policy",
        lambda **keys: evaluate(*SHORT_EPISODES * ("simulator" in keys), **keys),
    )
    names = run_python(METHOD)
    assert names["result"].quality["method"] == "clipped" and len(names["ranges"]) == 3
    assert names["error"].comparison.relative_action_error > 0.01
    assert names["played"].baseline.score.episodes == 1

    assert ["pip", "install", "-e", "examples/plugin"] in commands(METHOD)
    (sweep,) = arguments_of("calib", METHOD)
    with authoring.installed(authoring.EXAMPLE, tmp_path / "site"):
        main(shortened(sweep))
    plain, action, descent = (job["relative_action_error"] for job in jobs_of_the_sweep())
    assert 0 < action < plain != descent


def test_the_research_page():
    assert run_python("docs/research.md")["hidden"].isfinite().all()
    assert Path("changed/model.safetensors").is_file()
