"""`calib quantize` on a whole policy: its inputs, reruns and refusals."""

import shutil
from pathlib import Path

import pytest

import calib
from calib import CalibError
from calib.cli.main import main
from calib.files.compact import MANIFEST, read_manifest


def weights(result):
    return {path.name: path.read_bytes() for path in result.policy.glob("*.safetensors")}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_ready_sets_give_the_same_policy_and_name_their_checkpoint(job, made):
    built = calib.quantize_policy(*job, "method=compensated")
    for key in ("set", "holdout"):
        shutil.copytree(built.quality[key]["location"], "both", dirs_exist_ok=True)
    sets = {"set": "both/calibration.json", "holdout": "both/holdout.json"}
    given = calib.quantize_policy(**sets, method="compensated", output_dir="given")
    assert weights(given) == weights(built) != weights(made)
    assert given.quality["relative_action_error"] == built.quality["relative_action_error"]
    assert "rounded plainly" in given.files["report"].read_text()


def test_a_set_that_names_the_checkpoint_meets_the_same_refusals(made, data):
    with pytest.raises(CalibError, match=r"Leave out model\.statistics=dataset"):
        calib.quantize_policy("model.statistics=dataset", set=made.quality["set"]["location"])
    rounded = ["model=auto", f"model.checkpoint={made.policy}", "content=observations"]
    samples = calib.collect(*rounded, *data, "sampler.frames=1")
    with pytest.raises(CalibError, match="is quantized already"):
        calib.quantize_policy(set=samples.path)


def test_an_original_too_large_to_load_leaves_the_compact_policy_timed(made, monkeypatch):
    monkeypatch.setattr("calib.quantize.policy.holding._HELD_WHOLE", 0)
    result = calib.quantize_policy(set=made.quality["set"]["location"], method="plain")
    seconds = result.quality["latency_seconds"]
    assert seconds["original"] is None and seconds["compact"] > 0


def test_the_holdouts_episodes_that_were_calibrated_on_are_left_out(made):
    samples, holdout = (made.quality[key]["location"] for key in ("set", "holdout"))
    with pytest.raises(CalibError, match="shares all its episodes"):
        calib.quantize_policy(set=samples, holdout=samples, method="plain")
    main(["merge", samples, holdout, "--output", "both"])
    quality = calib.quantize_policy(set=samples, holdout="both", method="plain").quality
    assert quality["relative_action_error"] == made.quality["relative_action_error"]
    assert {frame["index"] for frame in quality["worst_frames"]} == {4, 5, 6, 7}
    assert quality["holdout"]["frames"] == 4 and quality["warnings"] == []


def test_the_policy_records_the_episodes_that_it_was_calibrated_on(made):
    samples = calib.load(made.quality["set"]["location"])
    (recorded,) = read_manifest(made.policy / MANIFEST).provenance["set"]["datasets"]
    episodes = samples.provenance["datasets"][0]["episodes"]
    used = map(str, samples.frames["episode"].to_pylist())
    assert recorded["episodes"] == {number: episodes[number]["fingerprint"] for number in used}


def test_without_a_holdout_no_error_is_claimed(made, capsys):
    result = calib.quantize_policy(set=made.quality["set"]["location"], method="plain")
    assert result.quality["relative_action_error"] is None
    assert "Add holdout=SET" in capsys.readouterr().out
    assert "None was measured" in result.files["report"].read_text()


def test_a_rerun_keeps_the_policy_and_mends_what_was_lost(job):
    first = calib.quantize_policy(*job, "output_dir=out")
    before, page, data = stamps(first.policy), first.files["report"].read_text(), weights(first)
    first.files["report"].unlink()
    assert calib.quantize_policy(*job, "output_dir=out").quality == first.quality
    assert stamps(first.policy) == before and first.files["report"].read_text() == page
    (first.policy / "weights-000.safetensors").write_bytes(b"cut")
    assert weights(calib.quantize_policy(*job, "output_dir=out")) == data


def test_another_holdout_gets_no_old_figures(job, made):
    shutil.copytree(made.policy.parent, "out")
    other = calib.quantize_policy(*job, "holdout_frames=2", "output_dir=out").quality
    assert other["relative_action_error"] != made.quality["relative_action_error"]


def test_another_policy_is_replaced_only_on_request_and_takes_its_report_along(job, made):
    shutil.copytree(made.policy.parent, "out")
    Path("out/mine_quality.json").write_text("{}")
    before = stamps(Path("out"))
    with pytest.raises(CalibError, match="overwrite=true"):
        calib.quantize_policy(*job, "output_dir=out", "type=Q8_0")
    assert stamps(Path("out")) == before
    result = calib.quantize_policy(*job, "output_dir=out", "type=Q8_0", "overwrite=true")
    reports = {path.name for path in Path("out").glob("*_quality.*")}
    assert reports == {"mine_quality.json", *(result.files[k].name for k in ("figures", "report"))}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("type=Q4_2", "There is no type Q4_2"),
        ("type=null", "needs a type"),
        ("parts=eyes", "parts=.* is not valid"),
        ("target=tflite", "no target plugin 'tflite'"),
        ("gguf=model.gguf", "for a set of embeddings"),
        ("model.statistics=dataset", "checkpoint's own statistics"),
        ("holdout=nowhere holdout_frames=0", "nowhere does not exist"),
        ("holdout=nowhere", "holdout_frames has no effect with holdout="),
        ("type=Q4_0 bits=3", "bits= and type= both choose"),
        ("damping=0.02", "damping has no effect with method=plain"),
        ("feed=quantized", "for a set of embeddings"),
        ("sampler.part=all", r"sampler\.part has no effect unless holdout_frames=0"),
        ("set={set}", r"sampler\.frames has no effect with set="),
        ("set={set} holdout_frames=0", "dataset has no effect with set="),
        ("size='1,5GB'", "a number with no comma"),
        ("size='1.5.0MB'", "a number with no comma"),
        ("size=1,5GB", "one number with no comma"),
        ("model.checkpoint={policy}", "quantized already"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(job, made, override, message):
    with pytest.raises(CalibError, match=message):
        calib.quantize_policy(
            *job, *override.format(policy=made.policy, set=made.quality["set"]["location"]).split()
        )
    assert not list(Path().iterdir())


def test_it_says_what_is_missing(job):
    with pytest.raises(CalibError, match=r"Add dataset\.path=FOLDER"):
        calib.quantize_policy(job[0])
