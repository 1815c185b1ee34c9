"""Advice on a set's choice of frames, and the coverage that it rests on."""

import numpy as np
import pytest

import calib
from calib.cli.main import main
from calib.job.merge import merge
from calib.sets.coverage import ColumnCoverage
from tests.support import datasets


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return datasets.rlds(tmp_path_factory.mktemp("many"), datasets.episodes(42, length=20, side=8))


@pytest.fixture
def make(recordings, tiny_smolvlm):
    def make(*overrides, path=recordings):
        keys = {"model": {"checkpoint": tiny_smolvlm}, "dataset": {"path": path}}
        return calib.collect("content=observations", *overrides, **keys)

    return make


def advice(samples):
    return "\n".join(samples.provenance["advice"])


def page(samples):
    return samples.place.file("_report.html").read_text("utf-8")


def test_coverage_counts_the_steps_whose_band_has_a_pick():
    values = np.arange(200.0) ** 3
    assert ColumnCoverage("x", values, values[[0, 1, 55, 199]]).coverage == pytest.approx(3 / 20)
    assert ColumnCoverage("gripper", np.repeat([-1, 1], [70, 30]), np.array([1])).coverage == 0.3


@pytest.mark.parametrize("content", ["embeddings", "observations"])
def test_two_frames_get_advice_everywhere_and_no_warning(content, make, capsys):
    samples = make("sampler.episodes=1", "sampler.frames_per_episode=2", f"content={content}")
    built = capsys.readouterr().out
    main(["inspect", str(samples.path)])
    for text in (advice(samples), page(samples), built, capsys.readouterr().out):
        for said in (
            "2 frames are too few",
            "2 of the 3 tasks",
            "1 of the 42",
            "is poor",
            "sampler.frames=64",
        ):
            assert said in text
    assert samples.provenance["warnings"] == [] and "No warnings" not in page(samples)
    assert "4 frames are too few" in advice(merge([samples] * 2, samples.path.with_name("both")))


@pytest.mark.parametrize("recipe", ["experiment=quantize", "sampler.frames=64"])
@pytest.mark.parametrize("part", ["calibration", "holdout"])
def test_a_good_set_and_its_holdout_get_none(recipe, part, make):
    samples = make(recipe, f"sampler.part={part}")
    assert samples.provenance["advice"] == [] and "No warnings" in page(samples)


@pytest.mark.parametrize("keys", ["tasks=*bowl", "exclude_tasks=*bowl", "only_episodes=[0,3]"])
def test_what_was_filtered_out_is_not_missed(keys, make):
    assert advice(make("sampler.frames=16", f"sampler.{keys}")) == ""


def test_a_task_on_the_other_side_of_the_split_is_not_missed(make, tmp_path):
    episodes = [datasets.episode(n, 20, f"task {n}", side=8) for n in range(10)]
    samples = make(
        "sampler.frames=16", "sampler.part=holdout", path=datasets.rlds(tmp_path, episodes)
    )
    assert advice(samples) == "" and samples.provenance["coverage"]["possible_tasks"] == 2


def test_a_robot_that_mostly_waits_gives_near_duplicates(make, tmp_path):
    steps = datasets.episode(0, 80, side=8)
    steps["observation/state"] = np.repeat(np.arange(20.0), 4)[:, None] * np.ones(8)
    path = datasets.rlds(tmp_path, [steps])
    (said,) = make("sampler.frames=-1", path=path).provenance["advice"]
    assert said.startswith("75% of the frames") and said.endswith("sampler.frames=20.")
    assert advice(make("sampler.frames=20", path=path)) == ""


def test_more_frames_are_not_advised_where_there_are_none(make, tmp_path):
    path = datasets.rlds(tmp_path, [datasets.episode(0, 5)])
    assert "no more steps" in advice(make("sampler.frames=-1", path=path))


def test_the_names_of_the_signals_are_recorded_and_drawn(make, recordings):
    samples = make("sampler.frames=2", "dataset.convention=libero")
    dataset = calib.open_dataset(recordings, convention="libero")
    names = samples.provenance["datasets"][0]["names"]
    assert names == {signal: dataset.names(signal) for signal in ("state", "action")}
    assert names["action"][-1] == "gripper" and "gripper: " in page(samples)
