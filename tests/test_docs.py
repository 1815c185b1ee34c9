"""The manual's links, and the README's commands with tiny stand-ins for the user's files."""

import json
import re
import shlex
import sys

import pytest

import calib
from calib.cli.main import main
from tests.support import policies
from tests.support.hub import serving
from tests.support.running import ROOT, contents, run, succeed
from tests.support.wandb_server import WandB

README = (ROOT / "README.md").read_text("utf-8")
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_readmes_commands(tmp_path, monkeypatch):
    """The one that downloads is `test_hub.py`'s, and the server stops when it would listen."""
    checkpoint = policies.smolvla(tmp_path / "checkpoint", ("top",), 4, 4)
    (tmp_path / "CHECKPOINT").symlink_to(checkpoint)
    (tmp_path / "DATASET").symlink_to(ROOT / "examples/policy/dataset")
    monkeypatch.setattr("calib.serve.server.listening", lambda *_: sys.exit("listening"))
    shorter = {"evaluate": ["simulator.episodes=1", "simulator.max_steps=4"], "serve": ["port=0"]}
    shorter["quantize"] = ["sampler.frames=4", "holdout_frames=4", "method=plain"]
    lines = re.findall(r"(?m)^calib (?!model=openvla_oft)([^#\n]*)", README.replace("TEAM", "lab"))
    *jobs, serve = ([*w, *shorter.get(w[0], [])] for w in map(shlex.split, lines))
    with serving(WandB, artifacts=[], blobs={}, refuses_uploads=False) as server:
        logged_in = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": None}
        for job in jobs:
            if "my_set" in str(job):  # W&B's client reads its variables once in a process.
                run(*job, env=logged_in)
            else:
                main(job)
    assert contents("copy") == contents("my_set")
    (figures,) = tmp_path.glob("outputs/*/*_evaluation.json")
    assert json.loads(figures.read_text())["baseline"]["episodes"] == 4 and len(jobs) == 6
    with pytest.raises(SystemExit, match="listening"):
        main(serve)
    exec(re.search(r"```python\n(.*?)```", README, re.S)[1], names := {})
    assert len(names["samples"]) == 64


def test_the_docs_and_examples_import_through_three_modules_only():
    for path in [*PAGES, *ROOT.glob("examples/**/*.py")]:
        imported = re.findall(r"(?m)^\s*(?:from|import) (calib\b[\w.]*)", path.read_text("utf-8"))
        assert set(imported) <= {"calib", "calib.plugin", "calib.testing"}, path


def test_calib_plugin_gives_each_name_and_loads_torch_only_when_one_needs_it():
    script = """
import sys
from calib import CONVENTIONS, Observation, plugin
from calib.plugin import Dataset, EpisodeSampler, Format, PolicyModel, Processor, Simulator
assert "torch" not in sys.modules
assert all(getattr(plugin, name) is not None for name in plugin.__all__) and plugin.Network
"""
    succeed("-c", script, fresh=True)


def test_the_research_pages_code(tmp_path, monkeypatch, capsys):
    """The toy is stood in for by random weights, and Meta-World's episodes are cut short."""
    policies.smolvla(tmp_path / "outputs/toy", ("top",), 4, 4)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    short = ("simulator.episodes=1", "simulator.max_steps=4")
    evaluate = calib.evaluate_policy
    monkeypatch.setattr(
        calib, "evaluate_policy", lambda **keys: evaluate(*short * ("simulator" in keys), **keys)
    )
    page = (ROOT / "docs/research.md").read_text("utf-8")
    first, *others = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(first, names := {})
    assert len(first.splitlines()) < 40 and "Success: 0%, against 0%." in capsys.readouterr().out
    assert names["error"].comparison.relative_action_error > 0.01 and len(names["ranges"]) == 3
    for code in others:
        exec(code, names)
    assert (tmp_path / "changed/model.safetensors").is_file()
