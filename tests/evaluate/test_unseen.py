"""A compact policy is scored on the episodes that it was not calibrated on."""

import shutil
from pathlib import Path

import pytest

import calib
from calib import CalibError
from calib.files.compact import MANIFEST, read_manifest, write_manifest
from calib.job.planning import Plan
from tests.evaluate.course import ROBOT
from tests.support import datasets

EPISODES = datasets.episodes(12, length=4)
PLACES = {"dataset.path": "data", "output_dir": "out", "cache_dir": "cache"}
BRIEFLY = ("sampler.frames_per_episode=1", "dtype=float32")


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """The folder with the data and the policy, and the episodes that it was calibrated on."""
    root = tmp_path_factory.mktemp("made")
    datasets.lerobot(root / "data", EPISODES, image_mode="RGB")
    places = (f"{key}={root / name}" for key, name in PLACES.items())
    sizes = ("sampler.frames=10", "holdout_frames=2", "sampler.split_seed=3", "target=checkpoint")
    calib.quantize_policy(f"model.checkpoint={tiny(**ROBOT)}", "method=plain", *places, *sizes)
    used = calib.load(read_manifest(root / "out/policy" / MANIFEST).provenance["set"]["location"])
    return root, set(used.frames["episode"].to_pylist())


@pytest.fixture
def scored(monkeypatch):
    """Evaluates, and gives the numbers of the episodes that were scored."""
    numbers, moment = set(), Plan.moment
    monkeypatch.setattr(Plan, "moment", lambda *a: numbers.add(a[1].pick.episode) or moment(*a))

    def evaluate(policy, data, *overrides):
        numbers.clear()
        places = (f"model.checkpoint={policy}", f"dataset.path={data}")
        evaluate.last = calib.evaluate_policy(*places, *BRIEFLY, *overrides)
        return set(numbers)

    return evaluate


def as_released(policy, **changes):
    """A copy with the manifest that calib 1.1 wrote, which lists no episodes."""
    copy = shutil.copytree(policy, Path("released"), dirs_exist_ok=True)
    manifest = read_manifest(copy / MANIFEST)
    for dataset in manifest.provenance["set"]["datasets"]:
        del dataset["episodes"]
    manifest.provenance["set"]["location"] = changes.pop(
        "set", manifest.provenance["set"]["location"]
    )
    manifest.provenance.update(changes)
    write_manifest(copy / MANIFEST, manifest)
    return copy


def test_calibration_episodes_are_left_out_without_a_warning(made, scored, tiny):
    (root, used), every = made, set(range(12))
    assert len(used) == 10 and scored(root / "out/policy", root / "data") == every - used
    evaluation = scored.last
    assert evaluation.warnings == [] and evaluation.baseline.score.episodes == 2
    assert "used for calibration are left out" in evaluation.files["report"].read_text()
    assert evaluation.name.startswith("out_smolvla_plain_")
    assert scored(tiny(**ROBOT), root / "data", f"baseline={root / 'out/policy'}") == every - used
    anyway = ("include_calibration=true", "sampler.episodes=-1", "baseline=null")
    assert scored(root / "out/policy", root / "data", *anyway) == every


def test_they_are_left_out_for_the_expanded_checkpoint_too(made, scored):
    root, used = made
    assert scored(root / "out/checkpoint", root / "data") == set(range(12)) - used


def test_they_are_found_in_a_copy_with_other_numbers_and_under_a_convention(made, scored):
    root, used = made
    extended = [datasets.episode(99, length=4), *EPISODES]
    copy = datasets.lerobot(Path("copy"), extended, image_mode="RGB")
    unseen = set(range(12)) - used
    assert scored(root / "out/policy", copy, "baseline=null") == {0, *(n + 1 for n in unseen)}
    keys = ("baseline=null", "dataset.convention=libero")
    assert scored(root / "out/policy", root / "data", *keys) == unseen


def test_it_is_refused_when_none_is_left(made, scored):
    root, used = made
    copy = datasets.lerobot(Path("copy"), [EPISODES[n] for n in used], image_mode="RGB")
    for data, keys in ((copy, []), (root / "data", [f"sampler.only_episodes=[{min(used)}]"])):
        with pytest.raises(CalibError, match=r"on every episode.*include_calibration=true"):
            scored(root / "out/policy", data, *keys)


def test_a_policy_of_an_earlier_release_goes_by_its_set_or_else_by_its_split(made, scored):
    root, used = made
    policy, moved = root / "out/policy", shutil.copytree(root / "data", Path("moved"))
    unseen = set(range(12)) - used
    assert (
        scored(as_released(policy, command="calib quantize set=s"), moved, "baseline=null")
        == unseen
    )
    assert scored(as_released(policy, set="gone"), moved, "baseline=null") == unseen
    with pytest.raises(CalibError, match="the set that said which is gone"):
        scored(as_released(policy, set="gone", command="calib quantize set=s"), moved)


def test_a_policy_that_was_made_from_a_set_knows_its_episodes_when_the_set_is_gone(
    made, scored, tiny
):
    data, model = made[0] / "data", f"model.checkpoint={tiny(**ROBOT)}"
    chosen = ("sampler.only_episodes=[2-9]", "sampler.frames_per_episode=1", "output_dir=seen")
    samples = calib.collect(model, f"dataset.path={data}", "content=observations", *chosen)
    calib.quantize_policy(f"set={samples.path}", "method=plain", "output_dir=out")
    shutil.rmtree("seen")
    assert scored("out/policy", data, "baseline=null") == {0, 1, 10, 11}
