"""The folders that the benchmarks make once and keep."""

import subprocess

import pytest
import torch

from benchmarks import checkpoints, fixtures, keeping
from benchmarks.features import inputs


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """A function that commits a text to a new repository, and gives the commit's short name."""
    (root := tmp_path / "repository").mkdir()
    monkeypatch.setattr(keeping, "ROOT", root)

    def git(*words):
        settings = ("user.name=test", "user.email=test@localhost", "commit.gpgsign=false")
        options = [word for setting in settings for word in ("-c", setting)]
        return subprocess.check_output(["git", *options, *words], cwd=root, text=True)

    def commit(text):
        (root / "file").write_text(text)
        git("add", "file")
        git("commit", "-m", text)
        return git("rev-parse", "HEAD")[:7]

    git("init")
    return commit


def test_a_name_that_has_moved_gives_its_present_commit(commit, tmp_path):
    for text in ("first", "second"):
        name = commit(text)
        source = keeping.source_at("HEAD", tmp_path / "work")
        assert (source.name, (source / "file").read_text()) == (name, text)


def test_a_folder_that_is_given_for_a_commit_is_refused_and_kept(commit, tmp_path):
    commit("first")
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "file").write_text("mine")
    with pytest.raises(SystemExit, match="is no commit"):
        keeping.source_at(str(checkout), tmp_path / "work")
    assert (checkout / "file").read_text() == "mine"


def test_the_two_openvla_checkpoints_do_not_replace_each_other(tmp_path, monkeypatch):
    for module in (fixtures, inputs):
        monkeypatch.setattr(module, "WORK", tmp_path)
    monkeypatch.setattr(fixtures, "_random", lambda shape: torch.zeros(1))  # Gigabytes otherwise.
    monkeypatch.setattr(checkpoints, "write_random", lambda path, shapes: path.touch())
    short, whole = inputs.checkpoint("openvla"), fixtures.openvla()
    assert (short / "model.safetensors").is_file()
    assert (whole / "model.safetensors.index.json").is_file()
