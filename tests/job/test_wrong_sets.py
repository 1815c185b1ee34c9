"""Ways to a set that looks right and is wrong, each of which must end in the right set or none."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.base import limits
from calib.base.notices import log, warn
from calib.contracts.sample import token_rows
from calib.files.drafts import Draft
from calib.job.job import Job
from calib.job.planning import Plan
from calib.job.producer import Findings, Producer
from calib.sets.verify import find_damage
from calib.sets.writer import SetWriter
from tests.support import datasets
from tests.support.running import contents
from tests.support.sets import bfloat16, write_set


@pytest.fixture
def interrupt(collect, monkeypatch):
    """Stops a job as it is about to call a method for the nth time."""

    def interrupt(owner, method, nth, *job):
        original, calls = getattr(owner, method), []

        def stopping(*given):
            calls.append(given)
            if len(calls) == nth:
                raise KeyboardInterrupt
            return original(*given)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, method, stopping)
            collect(*job, "output_dir=out")

    return interrupt


@pytest.fixture
def after_prepare(monkeypatch):
    """Passes each sample that a job's feed prepares through `change(sample, pick)`."""

    def after_prepare(change):
        def wrapped(feeds, *rest):
            prepare = feeds[0].prepare
            feeds[0].prepare = lambda moment: change(prepare(moment), moment.pick)
            return Plan(feeds, *rest)

        monkeypatch.setattr("calib.job.job.Plan", wrapped)

    return after_prepare


def sample(rows=3):
    ids = np.zeros(rows, int)
    return token_rows(ids, ids, "causal") | {"inputs_embeds": np.ones((rows, 2), np.float32)}


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("format_name", ["bin", "safetensors", "actquant"])
@pytest.mark.parametrize("bad", [np.float16([np.inf]), np.array(np.nan), bfloat16([-np.inf])])
def test_no_format_takes_a_value_that_is_not_finite(format_name, bad, tmp_path):
    content = "inputs" if format_name == "actquant" else "embeddings"
    samples = [sample() | {"state": np.zeros_like(bad)}, sample() | {"state": bad}]
    with pytest.raises(CalibError, match="state is NaN or infinite for sample 1"):
        write_set(tmp_path / "out", samples, format_name, content)
    assert not (tmp_path / "out").exists()


def test_a_target_that_is_not_finite_names_its_frame(collect, after_prepare):
    def spoil(sample, pick):
        spoiled = (pick.episode, pick.step) == (4, 3)
        return sample | {"actions": sample["actions"] * (np.nan if spoiled else 1)}

    after_prepare(spoil)
    with pytest.raises(CalibError, match=r"actions is NaN .* episode 4, step 3"):
        collect("targets_only=true")


def test_the_longest_sample_is_refused_while_planning(collect, monkeypatch, tmp_path):
    data = datasets.episodes(12)
    data[1] = datasets.episode(1, task="pick up the bowl " * 9)
    path = datasets.rlds(tmp_path / "data", data)
    job = [f"dataset.path={path}", "sampler.episodes=-1", "sampler.frames_per_episode=1"]
    longest = max(collect(*job, "targets_only=true").frames["seq_len"].to_pylist())
    monkeypatch.setattr(limits, "ROWS", longest - 1)
    monkeypatch.delattr(Job, "producer")
    with pytest.raises(CalibError, match=f"episode 1, .* {longest} tokens, and the limit is"):
        collect(*job)


@pytest.mark.parametrize(
    ("key", "pattern"), [("dataset.path", "*tfrecord*"), ("model.checkpoint", "*.safetensors")]
)
def test_an_input_that_is_replaced_and_restored_during_the_run(
    key, pattern, collect, libero, tiny_openvla, monkeypatch, tmp_path
):
    copy = shutil.copytree(libero if key == "dataset.path" else tiny_openvla, tmp_path / "copy")
    embed = Producer.embed

    def meddling(*given):
        for file in copy.rglob(pattern):
            before = file.stat()
            with file.open("r+b") as handle:
                handle.write(file.read_bytes())
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        return embed(*given)

    monkeypatch.setattr(Producer, "embed", meddling)
    with pytest.raises(CalibError, match=r"copy/.* has changed since"):
        collect(f"{key}=copy", "targets_only=true", "output_dir=out")
    assert not Path("out").exists()


def test_an_edit_that_no_fingerprint_sees_is_not_resumed_over(
    collect, interrupt, tiny_openvla, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr("calib.files.checksums.checksum", lambda _: "same")
    shutil.copytree(tiny_openvla, tmp_path / "model")
    interrupt(Draft, "commit", 2, "model.checkpoint=model")
    flip(tmp_path / "model/model-00001-of-00002.safetensors", -4)
    collect("model.checkpoint=model", "output_dir=out")
    log = capsys.readouterr().err
    assert "Starting over" in log and "Resuming" not in log


@pytest.mark.parametrize(
    ("format_name", "pattern", "position", "resumed"),
    [
        ("bin", "*.bin", -5, 16),
        ("bin", "*.bin", 50, 30),
        ("bin", "*_targets.npy", 200, 0),
        ("bin", ".*_targets.npy.shapes", 9, 0),
        ("safetensors", "*16.safetensors", -5, 16),
        ("actquant", "pixel_values.npy", -5, 16),
    ],
)
def test_a_damaged_draft_is_made_again_from_the_damage_on(
    format_name, pattern, position, resumed, collect, interrupt, capsys
):
    interrupt(Draft, "seal", 1, f"format={format_name}")
    flip(next(Path("out").glob(f".*.partial/{pattern}")), position)
    samples = collect(f"format={format_name}", "output_dir=out")
    log = capsys.readouterr().err
    assert (f"Resuming after {resumed} " in log) if resumed else ("Resuming" not in log)
    assert contents(samples.path) == contents(collect(f"format={format_name}").path)


def test_of_two_sets_with_the_same_file_names_one_is_refused(monkeypatch, tmp_path):
    barrier, publish = Barrier(2, timeout=60), SetWriter._publish
    monkeypatch.setattr(SetWriter, "_publish", lambda self: (barrier.wait(), publish(self)))

    def write(name):
        samples = [{"input_ids": np.full(3, ord(name), np.int32)}]
        try:
            return write_set(tmp_path, samples, "actquant", "inputs", name=name).name
        except CalibError as error:
            assert "already holds" in str(error)
            return ""

    with ThreadPoolExecutor(2) as threads:
        winner = "".join(threads.map(write, "ab"))
    samples = calib.load(tmp_path)
    assert (samples.name, samples[0]["input_ids"][0]) == (winner, ord(winner))
    assert find_damage(samples.metadata_path) == []


def test_a_warning_about_any_pick_is_given_and_recorded_once(
    collect, after_prepare, interrupt, capsys
):
    def complain(sample, pick):
        if pick.step == 1 and pick.episode in (0, 1, 5):
            warn(f"The prompt is cut in part {pick.episode // 5}.")
        return sample

    after_prepare(complain)
    expected = ["The prompt is cut in part 0.", "The prompt is cut in part 1."]
    interrupt(Draft, "commit", 2)
    capsys.readouterr()
    on_ray = "targets_only=true executor=ray output_dir=ray"
    for job in ("output_dir=out", "output_dir=unbroken", "targets_only=true", on_ray):
        assert [w for w in collect(*job.split()).provenance["warnings"] if "cut" in w] == expected
        assert capsys.readouterr().err.count("is cut in part") == 2
    assert contents("out") == contents("unbroken")


@pytest.mark.parametrize(
    ("suffix", "length"), [("_shapes.npz", None), ("_segments.npy", 128), ("_state.npy", 128)]
)
def test_a_flipped_bit_in_a_header_is_refused_or_harmless(suffix, length, tmp_path):
    state = np.arange(6, dtype=np.float32).reshape(2, 3)
    samples = [sample(rows) | {"state": state * rows} for rows in (2, 3)]
    path = write_set(tmp_path / "set", samples, "bin").place.file(suffix)
    data, refused = path.read_bytes(), 0
    for position in range(0, length or len(data), 1 if length else 7):
        flipped = bytes([data[position] ^ (1 << position % 8)])
        path.write_bytes(data[:position] + flipped + data[position + 1 :])
        try:
            found = list(calib.load(path.parent))
        except CalibError:
            refused += 1
            continue
        for key in samples[1]:
            np.testing.assert_array_equal(found[1][key], samples[1][key], strict=True)
    assert refused > 50


def test_a_set_that_is_up_to_date_gives_its_warnings_again(collect, monkeypatch):
    job, logged = ("targets_only=true", "sampler.episodes=1"), []
    monkeypatch.setattr(Findings, "final_warnings", lambda self: ["A camera is constant."])
    monkeypatch.setattr(log, "warning", logged.append)
    assert collect(*job).provenance["warnings"] == collect(*job).provenance["warnings"]
    assert logged.count("A camera is constant.") == 2
