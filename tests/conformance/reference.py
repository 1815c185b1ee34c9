import hashlib
import json
import shutil

import numpy as np

from tests.support.running import ROOT

REFERENCE = ROOT.parent / "shared/reference"
OPENVLA = REFERENCE / "openvla/data"
DATASETS = REFERENCE / "datasets/data"
POLICY = REFERENCE / "policy"
MODELS = REFERENCE / "models/data"


def read(path):
    return json.loads(path.read_text("utf-8"))


def writable_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in (target, *target.rglob("*/")):
        folder.chmod(0o755)
    return target


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


def assert_close(found, expected, tolerance):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(found), expected, rtol=0, atol=tolerance)


def assert_picture(frame, expected, tolerance=0.05):
    height, width, _ = frame.shape
    assert list(frame.shape) == expected["shape"]
    rows, columns = (
        [slice(i * n // 4, (i + 1) * n // 4) for i in range(4)] for n in (height, width)
    )
    thumbnail = [[frame[row, column].mean(axis=(0, 1)) for column in columns] for row in rows]
    assert_close(thumbnail, expected["thumb4x4"], tolerance)
    if "sha256" in expected:
        assert hashlib.sha256(frame.tobytes()).hexdigest() == expected["sha256"]
