"""A checkpoint's fingerprint covers every byte, and a rerun reads none of them again."""

import json
import os
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from calib import CalibError
from calib.base.notices import recording
from calib.files import checksums
from calib.files.checkpoint import Checkpoint

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its file counts as large, and as written long ago."""
    monkeypatch.setattr("calib.files.fingerprints.WHOLE_BYTES", 0)
    monkeypatch.setattr(checksums, "_CLOCK_TICK", 0)
    save_file({"table": np.arange(2**21, dtype=np.float32)}, tmp_path / WEIGHTS)
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def described(folder):
    return Checkpoint(str(folder)).describe()


def edit(path, offset):
    """In place, and with the time of the last change put back, as `rsync --inplace` does."""
    before = path.stat()
    time.sleep(0.02)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_one_changed_byte_changes_the_fingerprint(folder):
    before = described(folder)
    edit(folder / WEIGHTS, 2**20)
    assert described(folder)["fingerprint"] != before["fingerprint"]
    with pytest.raises(CalibError, match=f"they differ in {WEIGHTS}"):
        Checkpoint(str(folder)).require_same(before)


def test_a_shard_in_a_subfolder_is_covered(folder):
    (folder / "shards").mkdir()
    shard = (folder / WEIGHTS).rename(folder / "shards/one.safetensors")
    index = {"weight_map": {"table": "shards/one.safetensors"}}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
    before = described(folder)
    edit(shard, 2**20)
    assert described(folder)["fingerprint"] != before["fingerprint"]


@pytest.mark.parametrize(("tick", "reads"), [(0, 1), (3600, 2)])
def test_a_file_is_read_once_unless_it_was_just_written(tick, reads, folder, monkeypatch):
    read, checksum = [], checksums.checksum
    monkeypatch.setattr(checksums, "_CLOCK_TICK", tick)
    monkeypatch.setattr(checksums, "checksum", lambda path: read.append(path) or checksum(path))
    assert described(folder) == described(folder)
    assert len(read) == reads


def test_the_samples_that_an_earlier_release_recorded_are_still_compared(folder):
    by_that_release = {WEIGHTS: "f8d366a5ba84868f7f696555d9b435bf"}
    by_that_release["optimizer.pt"] = "deleted since"
    recorded = {"location": "there", "commit": None, "files": by_that_release}
    with recording() as warnings:
        Checkpoint(str(folder)).require_same(recorded)
    assert len(warnings) == 1 and f"only samples of {WEIGHTS}" in warnings[0]
    edit(folder / WEIGHTS, 200)
    with pytest.raises(CalibError, match=f"they differ in {WEIGHTS}"):
        Checkpoint(str(folder)).require_same(recorded)
