"""Seeded fuzzing of the parsers written here, and their limits. Only a CalibError may come out.

Each fuzzer also meets its file unchanged, so that a reader that refuses everything fails.
"""

import json
import os
import pickle
import struct
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorflow_datasets.proto import tf_example_pb2

import calib
from calib import CalibError
from calib.cli.inspection import inspect
from calib.files.sealed import write_sealed
from calib.plugins.datasets.rlds.records import TFRecords, frame
from calib.sets.rewrite import convert
from tests.conformance.reference import writable_copy
from tests.support import datasets
from tests.support.running import ROOT, run

fuzzing = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))
byte_edits = st.lists(
    st.tuples(
        st.floats(0, 1, exclude_max=True),
        st.integers(0, 4),
        st.binary(max_size=4) | st.just(b"\xff" * 4),
    ),
    min_size=1,
    max_size=3,
)
json_edits = st.tuples(
    st.integers(0, 10**6),
    st.sampled_from(
        [
            None,
            True,
            -1,
            0,
            2**70,
            1.5,
            "",
            "-1",
            "9" * 12,
            "../x",
            "object",
            [],
            [[]],
            ["x"],
            {},
            {"a": 1},
        ]
    ),
)


def mutated(data, edits, within=None):
    for place, removed, inserted in edits:
        start = int(place * (within or len(data)))
        data = data[:start] + inserted + data[start + removed :]
    return data


def slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        yield from slots(child) if isinstance(child, dict | list) else ()


def mutated_json(text, edit):
    document = json.loads(text)
    if edit:
        every = list(slots(document))
        parent, key = every[edit[0] % len(every)]
        parent[key] = edit[1]
    return document


def read_dataset(path):
    with suppress(CalibError):
        dataset = calib.open_dataset(path)
        dataset.trajectory(0)
        for camera in dataset.cameras if dataset.episodes[0].length else ():
            assert dataset.images(0, [0], camera).shape[-1] == 3
            dataset.depth(0, 0, camera)
        return dataset
    return None


def read_set(path, output):
    with suppress(CalibError):
        assert len(list(calib.load(path))) >= 1
        inspect(str(path), None, as_json=False)
        convert(calib.load(path), output, "safetensors")
        return True
    return False


@pytest.fixture
def original():
    """Gives a file's first content, however often it has been overwritten since."""
    saved = {}
    return lambda path: saved.setdefault(path, path.read_bytes())


@pytest.fixture
def small(tmp_path):
    return lambda kind: (
        tmp_path / kind
        if (tmp_path / kind).exists()
        else datasets.WRITERS[kind](tmp_path / kind, datasets.episodes(1, length=2, side=16))
    )


@fuzzing
@given(edits=byte_edits)
@example(edits=[])
def test_record_framing_notices_any_change(edits, small, original):
    path = next(small("rlds").rglob("*tfrecord*"))
    path.write_bytes(data := mutated(original(path), edits))
    assert (read_dataset(path.parent) is not None) == (data == original(path))


@fuzzing
@given(edits=byte_edits)
@example(edits=[])
def test_records_with_valid_checksums(edits, small, original):
    path = next(small("rlds").rglob("*tfrecord*"))
    path.write_bytes(frame(mutated(original(path)[12:-4], edits)))
    assert read_dataset(path.parent) or edits


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("rlds", "features.json"),
        ("rlds", "dataset_info.json"),
        ("lerobot", "info.json"),
        ("irasim", "0.json"),
    ],
)
@fuzzing
@given(edit=json_edits)
@example(edit=None)
def test_dataset_metadata(kind, name, edit, small, original):
    path = next(small(kind).rglob(name))
    path.write_text(json.dumps(mutated_json(original(path), edit)))
    assert read_dataset(small(kind)) or edit


@fuzzing
@given(edits=byte_edits)
@example(edits=[])
def test_the_restricted_unpickler(edits, small, original):
    path = next(small("rlbench").rglob("low_dim_obs.pkl"))
    path.write_bytes(mutated(original(path), edits))
    assert read_dataset(small("rlbench")) or edits


@pytest.fixture
def released(tmp_path):
    return writable_copy(ROOT / "tests/released/1.0.0", tmp_path / "sets")


@fuzzing
@given(edits=byte_edits)
@example(edits=[])
def test_the_bin_header(edits, released, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    (folder / "a.bin").write_bytes(
        mutated((released / "bin/set.bin").read_bytes(), edits, within=72)
    )
    assert read_set(folder / "a.bin", folder / "converted") or edits


@pytest.mark.parametrize("format_name", ["bin", "safetensors", "actquant"])
@fuzzing
@given(edit=json_edits)
@example(edit=None)
def test_set_metadata_with_a_valid_checksum(
    format_name, edit, released, original, tmp_path_factory
):
    path = released / format_name / "set.json"
    write_sealed(path, mutated_json(original(path), edit))
    assert read_set(path, tmp_path_factory.mktemp("converted")) or edit


def huge_record(root):
    header = struct.pack("<Q", 2**40)
    next(root.rglob("*tfrecord*")).write_bytes(header + frame(header)[-4:])


def zlib_bomb(root):
    features = next(root.rglob("features.json"))
    features.write_text(features.read_text().replace('"none"', '"zlib"'))
    stream = zlib.compressobj(1)
    bomb = b"".join(stream.compress(bytes(2**24)) for _ in range(40)) + stream.flush()
    replace_feature(root, "steps/observation/state", [bomb] * 2)


def huge_image(root):
    png = bytearray(datasets.png(np.zeros((1, 1, 3), np.uint8)))
    png[16:24] = struct.pack(">II", 10_000, 10_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    replace_feature(root, "steps/observation/image", [bytes(png)] * 2)


def replace_feature(root, key, values):
    path = next(root.rglob("*tfrecord*"))
    record = tf_example_pb2.Example.FromString(TFRecords(path).read(0))
    record.features.feature[key].Clear()
    record.features.feature[key].bytes_list.value.extend(values)
    path.write_bytes(frame(record.SerializeToString()))


def replacing(name, content):
    return lambda root: next(root.rglob(name)).write_bytes(content)


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        ("rlds", huge_record, "the limit is"),
        ("rlds", zlib_bomb, "decompressed size"),
        ("rlds", huge_image, "pixel count"),
        ("rlds", replacing("features.json", b'{"a":' * 100_000), "nested too deeply"),
        (
            "rlds",
            replacing("features.json", b'{"sequence":{"feature":' * 99 + b"{}" + b"}}" * 99),
            "too deep",
        ),
        ("rlbench", replacing("low_dim_obs.pkl", b")" + b"2\x86" * 99 + b"}\x94."), "nests tuples"),
        ("rlbench", replacing("low_dim_obs.pkl", b"Nr\xff\xff\xff\x7f."), "holds no steps"),
        (
            "rlbench",
            replacing("low_dim_obs.pkl", pickle.BYTEARRAY8 + struct.pack("<Q", 2**40)),
            "not a readable",
        ),
    ],
)
def test_past_a_limit_input_is_refused_within_bounded_memory_and_time(
    kind, spoil, message, small, tiny_openvla
):
    spoil(small(kind))
    job = [
        "model=openvla",
        f"model.checkpoint={tiny_openvla}",
        "format=actquant",
        "model.pad_tail=true",
    ]
    dataset = [f"dataset={kind}", f"dataset.path={small(kind)}", "dataset.convention=libero"]
    limits = {"DATA": 3 * 2**30, "CPU": 30} if sys.platform == "linux" else None
    assert message in run(*job, *dataset, status=1, limits=limits).stderr
