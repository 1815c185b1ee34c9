"""The manual's links and imports. test_walkthroughs.py runs its commands."""

import re
import tomllib

import pytest

import calib
from tests.support.running import ROOT, succeed

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
PAGES += [*ROOT.glob("examples/*/README.md"), *ROOT.glob("packages/*/README.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_packages_have_the_version_that_heads_the_changelog():
    newest = re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[0]
    plugin = tomllib.loads((ROOT / "packages/lerobot/pyproject.toml").read_text("utf-8"))
    assert calib.__version__ == plugin["project"]["version"] == newest


def test_the_pages_that_messages_and_help_name_exist():
    patterns = ("calib/**/*.py", "plugins/**/*.py", "conf/**/*.yaml", "benchmarks/**/*.py")
    source = "".join(file.read_text("utf-8") for pattern in patterns for file in ROOT.glob(pattern))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert len(named) > 5 and [page for page in named if not (ROOT / page).is_file()] == []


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
