"""Makes environments for the robot's install, outside the checkout."""

import shutil
import venv

from tests.support.running import ROOT

SOURCES = ("calib", "conf", "plugins")


def copy_of_the_source(root):
    """All that the packages are built from, with the changes that are not committed yet."""
    generated = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    for folder in (*SOURCES, "packages", "tests/robot/stand_in"):
        shutil.copytree(ROOT / folder, root / folder, symlinks=True, ignore=generated)
    shutil.copy(ROOT / "pyproject.toml", root)
    return root


def environment_with(packages, root):
    """Give the Python and the empty site-packages of an environment that sees only these packages.

    The links to them lie outside it, or pip could write through one into our own environment.
    """
    venv.create(root / "environment", symlinks=True)
    (site,) = root.glob("environment/lib/*/site-packages")
    (links := root / "links").mkdir()
    (site / "links.pth").write_text(str(links))
    entries = set()
    for package in packages:
        tops = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
        entries.update(map(package.locate_file, tops))
        entries.update(package.locate_file("").glob(f"{package.name}-*.egg-info"))
    for entry in entries:
        (links / entry.name).symlink_to(entry)
    return root / "environment/bin/python", site
