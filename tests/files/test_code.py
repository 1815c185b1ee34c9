"""Whatever a plugin's code reads when it runs is part of its fingerprint."""

import importlib
import sys

import pytest

from calib.files.code import fingerprint_code
from tests.support import datasets

FILES = {
    "work/mine/__init__.py": "",
    "work/mine/models/__init__.py": "",
    "work/mine/models/plugin.py": (
        "import theirs.rounding\nSETTINGS = 'bits.json'\n"
        "class Mine:\n    def build(self):\n        import installed\n        from . import a, b\n"
    ),
    "work/mine/models/a.py": "BITS = 8",
    "work/mine/models/b.py": "BITS = 2",
    "work/mine/models/bits.json": "8",
    "work/mine/models/results.json": "[]",
    "checkout/theirs/__init__.py": "",
    "checkout/theirs/rounding.py": "BITS = 8",
    "site-packages/installed.py": "",
    "site-packages/installed-1.dist-info/METADATA": "Name: installed\nVersion: 1",
    "site-packages/installed-1.dist-info/top_level.txt": "installed",
}


def fingerprint_of(root, files):
    for name, text in files.items():
        datasets.write(root / name, text.encode())
    with pytest.MonkeyPatch.context() as patch:
        for folder in ("work", "checkout", "site-packages"):
            patch.syspath_prepend(root / folder)
        patch.setattr("calib.files.code._distributions", lambda: {"installed": ["installed"]})
        try:
            return fingerprint_code(importlib.import_module("mine.models.plugin").Mine)
        finally:
            for name in [name for name in sys.modules if name.startswith(("mine", "theirs"))]:
                del sys.modules[name]


@pytest.mark.parametrize(
    ("changes", "counts"),
    [
        ({"work/mine/__init__.py": "PATCHED = True"}, True),
        ({"work/mine/models/a.py": "BITS = 2", "work/mine/models/b.py": "BITS = 8"}, True),
        ({"work/mine/models/bits.json": "2"}, True),
        ({"checkout/theirs/rounding.py": "BITS = 2"}, True),
        ({"site-packages/installed-1.dist-info/METADATA": "Name: installed\nVersion: 2"}, True),
        ({"work/mine/models/results.json": "[1]", "work/mine/other.py": ""}, False),
    ],
    ids=["package", "swapped", "settings", "checkout", "version", "unrelated"],
)
def test_what_counts(tmp_path, changes, counts):
    before = fingerprint_of(tmp_path / "before", FILES)
    assert (fingerprint_of(tmp_path / "after", FILES | changes) != before) == counts
