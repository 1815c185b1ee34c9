"""`calib quantize` and `load_policy` on a full disk, a small device, and other kinds of machine."""

import errno
import os
import resource
import shutil
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

import calib
from calib import CalibError
from calib.base.exhaustion import FullDiskError, explaining_exhaustion
from calib.base.runtime import Runtime
from calib.files.compact import MANIFEST, read_manifest
from calib.policy import memory
from calib.policy.policy import Policy
from calib.policy.recognition import open_model
from calib.quantize.ggml import library
from calib.quantize.policy import pipeline, sensitivity
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.streams import Stream
from tests.compact.test_command import weights
from tests.support.devices import PretendMps
from tests.support.running import run


@contextmanager
def files_of_at_most(size):
    """Python ignores the signal, so a longer write fails as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def save_with_torch(path):
    with path.open("wb") as file:
        torch.save(torch.zeros(2**20), file)


@pytest.mark.parametrize(
    "write",
    [
        save_with_torch,
        lambda path: save_file({"x": torch.zeros(2**20)}, path),
        lambda path: np.zeros(2**20).tofile(path),
        lambda path: pq.write_table(pa.table({"x": np.arange(2**19)}), path),
    ],
)
def test_each_librarys_way_of_failing_to_write_becomes_the_one_message(write, tmp_path):
    with (
        pytest.raises(FullDiskError, match=r"no more room .* Free some space") as failure,
        explaining_exhaustion(),
        files_of_at_most(2**20),
    ):
        write(tmp_path / "file")
    assert failure.value.errno in (errno.EFBIG, errno.ENOSPC)


def test_other_errors_are_left_as_they_are():
    for error in (RuntimeError("a bug"), PermissionError(errno.EACCES, "Permission denied")):
        with pytest.raises(type(error)), explaining_exhaustion():
            raise error


@pytest.mark.parametrize(
    "stage",
    [
        "measure_sensitivity",
        "Rounding",
        "explanations",
        "write_target",
        "write_reports",
    ],
)
def test_a_disk_that_fills_at_any_stage_is_explained_and_costs_no_rounding(stage, job, monkeypatch):

    keys = [*job, "method=action", "parts=[connector]", "target=checkpoint", "output_dir=out"]
    keys += ["cache_dir=k"] * (stage == "measure_sensitivity")
    owner = pipeline.Measuring if stage == "explanations" else pipeline
    step, add, added = getattr(owner, stage), CompactWriter.add, []

    def filling(*arguments):
        filled.enter_context(files_of_at_most(0))
        return step(*arguments)

    def adding(writer, tensors):
        add(writer, tensors)
        added.extend(tensors if ".policy" in str(writer.folder) else ())

    monkeypatch.setattr(CompactWriter, "add", adding)
    with monkeypatch.context() as patch, pytest.raises(FullDiskError), ExitStack() as filled:
        patch.setattr(owner, stage, filling)
        calib.quantize_policy(*keys)
    result = calib.quantize_policy(*keys)
    assert sorted(added) == sorted(read_manifest(result.policy / MANIFEST).tensors)
    assert all(path.exists() for path in result.files.values()) and not list(Path().glob("out/.*"))


def test_a_full_disk_gives_no_traceback_from_wandbs_log_or_a_sweep(openvla_job):
    job = [*openvla_job, "targets_only=true"]
    for arguments in ([*job, "wandb.mode=offline"], ["-m", *job, "seed=1,2"]):
        result = run(*arguments, status=1, limits={"FSIZE": 1500})
        assert "There is no more room" in result.stderr and "Logging error" not in result.stderr


def test_room_is_asked_for_the_work_that_is_left_and_for_all_of_it(job, made, monkeypatch):
    usage, action = shutil.disk_usage("."), ["method=action", "output_dir=new"]
    shutil.copytree(made.policy.parent, "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    assert calib.quantize_policy(*job, "dry_run=true", "output_dir=out", "type=Q8_0").quality
    assert weights(calib.quantize_policy(*job, "output_dir=out")) == weights(made)
    free = int(2.2 * made.quality["bytes"])  # For the policy and its yardstick, and nothing else.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
    with pytest.raises(CalibError, match=r"Quantizing needs about .* cache_dir"):
        calib.quantize_policy(*job, *action)
    assert not Path("new").exists()


def test_a_policy_that_cannot_fit_is_refused_before_it_is_loaded(tiny, made, monkeypatch):
    for path in (tiny("smolvla"), made.policy):
        network = open_model({"plugin": "auto", "checkpoint": str(path)}).network()
        needed = memory.weight_bytes(network, Runtime())
        assert 0.9 * calib.load_policy(path).nbytes < needed <= calib.load_policy(path).nbytes
    monkeypatch.setattr(memory, "free_bytes", lambda device: needed)
    assert calib.load_policy(made.policy).cameras
    monkeypatch.setattr("calib.policy.weights.load", None)
    with pytest.raises(CalibError, match=r"in float32, and cpu has .* use dtype=bfloat16\.$"):
        calib.load_policy(tiny("smolvla"))
    with pytest.raises(CalibError, match="use unpack=false or dtype=bfloat16"):
        calib.load_policy(made.policy, unpack=True)


def test_a_full_device_names_keys_that_help(job, monkeypatch):
    enter = Stream.enter

    def entering(stream, *arguments):
        if max(map(len, stream._batches.spans)) > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GiB)")
        enter(stream, *arguments)

    monkeypatch.setattr(Stream, "enter", entering)
    keys = [*job, "method=imatrix", "parts=[connector]", "dtype=float32"]
    # Only equal shapes run together, and the last quarter of the frames runs apart: 4 and 2.
    keys += ["sampler.tasks=[*bowl*]", "sampler.frames=6", "holdout_frames=0"]
    with pytest.raises(CalibError, match="use batch_size=2 or dtype=bfloat16 or device=cpu"):
        calib.quantize_policy(*keys)
    assert calib.quantize_policy(*keys, "batch_size=2").policy.is_dir()


def test_success_is_played_in_a_type_and_a_batch_that_fit(player, course, monkeypatch):
    model = open_model({"plugin": "auto", "checkpoint": player[0].partition("=")[2]})
    needed = memory.weight_bytes(model.network(), Runtime(dtype="bfloat16"))
    monkeypatch.setattr("calib.quantize.policy.holding._HELD_WHOLE", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda device: needed - 1)
    with pytest.raises(CalibError, match="in bfloat16, and cpu has memory for"):
        calib.quantize_policy(*player, course, "cache_dir=cache")
    assert not list(Path().iterdir())

    def one_at_a_time(policy, observations, noises=None, act_on=Policy.act_on):
        if len(observations) > 1:
            raise torch.OutOfMemoryError
        return act_on(policy, observations, noises)

    monkeypatch.setattr(memory, "free_bytes", lambda device: needed)
    monkeypatch.setattr(Policy, "act_on", one_at_a_time)
    quality = calib.quantize_policy(*player, course, "batch_size=2").quality
    assert quality["success"]["baseline"]["policy"]["dtype"] == "bfloat16"
    assert quality["dtype"] == "float32" and quality["success_rate"] is not None


def test_apples_gpu_is_chosen_and_gets_no_float64(job, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    # torch compares the devices of a block's two runs, and sees the pretence in only one.
    unchecked = partial(sensitivity.checkpoint, determinism_check="none")
    monkeypatch.setattr(sensitivity, "checkpoint", unchecked)
    keys = [*job, "method=action", "bits=5", "parts=[connector]", "sampler.frames=1"]
    with PretendMps() as device:
        quality = calib.quantize_policy(*keys, "holdout_frames=1").quality
        with pytest.raises(TypeError, match="float64"):
            torch.ones(2).to("mps").double()
    assert quality["device"] == "mps" and device.operations > 1000
    assert 0 < quality["relative_action_error"] < 0.2


def test_no_file_is_replaced_or_deleted_while_it_is_mapped(job, monkeypatch):
    """Windows forbids that."""
    touched = []

    def watching(function):
        def watched(*paths, **options):
            names = {Path(path).name for path in paths if isinstance(path, str | Path)}
            lines = Path("/proc/self/maps").read_text().splitlines()
            mapped = {Path(line.split()[-1]).name for line in lines if str(Path.cwd()) in line}
            touched.append(names & mapped)
            return function(*paths, **options)

        return watched

    save = watching(lambda path, stream, *given, save=Stream._save: save(stream, *given))
    monkeypatch.setattr(Stream, "_save", lambda s, *a: save(f"{a[0]}.{a[1]}", s, *a))
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, watching(getattr(os, name)))
    calib.quantize_policy(*job, "method=action", "parts=[connector]", "output_dir=out")
    assert len(touched) > 20 and not any(touched)


def test_ggmls_encoder_is_found_in_the_wheel_for_windows(monkeypatch, tmp_path):
    (tmp_path / "xllamacpp").mkdir()
    for name in ("__init__.py", "xllamacpp.cpp", "xllamacpp.pyd"):
        (tmp_path / "xllamacpp" / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(library.VARIABLE, raising=False)
    with pytest.raises(CalibError, match=r"xllamacpp\.pyd is not a usable libggml"):
        library.encoder_file("IQ2_XS")
