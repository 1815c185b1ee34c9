"""An evaluation's files: their names, what they may replace, and a full disk."""

import errno
import json
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

import calib
from calib import CalibError
from calib.evaluate.provenance import default_name
from calib.files.cache import cache_folder
from calib.files.checkpoint import Checkpoint
from calib.files.publishing import holding
from tests.evaluate.course import ROBOT
from tests.evaluate.test_closed_loop import evaluate as play
from tests.support import datasets


@pytest.fixture
def evaluate(tiny, data):
    job = [f"model.checkpoint={tiny(**ROBOT)}", f"dataset.path={data}", "sampler.frames=1"]
    return lambda **keys: calib.evaluate_policy(*job, "name=a", "output_dir=out", **keys)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("small/policy", "small_metaworld"),
        ("fast/onnx", "fast_metaworld"),
        ("run7/checkpoints/020000/pretrained_model", "run7_020000_metaworld"),
        ("my policy", "my_policy_metaworld"),
    ],
)
def test_a_folder_that_every_run_has_is_named_after_its_run(folder, name):
    datasets.write(Path(folder) / "config.json", b"{}")
    assert default_name(Checkpoint(f"./{folder}"), "metaworld") == name


@pytest.mark.parametrize("name", ["a_evaluation.json", "a_evaluation.html"])
def test_a_file_that_calib_did_not_write_is_kept(evaluate, name):
    datasets.write(Path("out") / name, b"my notes")
    with pytest.raises(CalibError, match="overwrite=true"):
        evaluate()
    assert [path.read_text() for path in Path("out").iterdir()] == ["my notes"]


@pytest.mark.parametrize("suffix", [".json", ".html"])
def test_a_rerun_keeps_a_file_that_was_edited(evaluate, suffix):
    evaluate()
    path = Path("out/a_evaluation").with_suffix(suffix)
    path.write_text(edited := path.read_text().replace("a", "A", 1))
    evaluate()
    evaluate()
    assert [kept.read_text() for kept in Path("out").glob("*.edited-*")] == [edited]


def test_a_run_sees_what_another_wrote_while_it_waited(evaluate, monkeypatch):
    is_held, is_waiting = threading.Event(), threading.Event()
    monkeypatch.setattr("calib.files.publishing.log", Mock(info=lambda _: is_waiting.set()))

    def another_run():
        with holding(Path("out"), ".a_evaluation.lock"):
            is_held.set()
            is_waiting.wait(60)
            Path("out/a_evaluation.json").write_text('{"identity": "other"}')

    other = threading.Thread(target=another_run)
    other.start()
    is_held.wait(60)
    with pytest.raises(CalibError, match="overwrite=true"):
        evaluate()
    other.join()
    assert json.loads(Path("out/a_evaluation.json").read_text()) == {"identity": "other"}


def test_a_full_disk_stops_the_run_and_loses_no_episode_that_was_kept(constant, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(figures):
        if figures["progress/policy_episodes"] == 2:
            patch.setattr(Path, "write_bytes", no_room)

    with monkeypatch.context() as patch, pytest.raises(CalibError, match="no more room in"):
        play(constant(1.5), batch_size=1, run={"report": fill_the_disk})
    assert len(play(constant(1.5))[1]) == 4


def test_a_damaged_episode_is_played_again(constant):
    first, _ = play(constant(1.5))
    entry = next(p for p in (cache_folder() / "episodes").iterdir() if b"true" in p.read_bytes())
    entry.write_bytes(entry.read_bytes().replace(b"true", b"false"))
    again, played = play(constant(1.5))
    assert len(played) == 1 and again.policy.score == first.policy.score
