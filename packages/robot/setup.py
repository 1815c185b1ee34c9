"""Packages the source that the repository's pyproject.toml describes, with fewer libraries."""

import re
import runpy
import tomllib
from pathlib import Path

from setuptools import setup

ROOT = Path("../..")
NEEDED = {
    "aiohttp",
    "cachetools",
    "filelock",
    "huggingface-hub",
    "jinja2",
    "lazy-loader",
    "msgpack",
    "numpy",
    "onnxruntime",
    "pillow",
    "platformdirs",
    "pybase64",
    "pydantic",
    "pyyaml",
    "rich",
    "simplejpeg",
    "tokenizers",
    "tqdm",
    "typing-extensions",
    "xxhash",
}
# Hydra 1.3 needs a version of ANTLR that has no wheel, so a new environment gets 1.4. That and its
# OmegaConf are release candidates, so none is allowed that is newer than the tested ones.
HYDRA = ["hydra-core>=1.3.2,<=1.4.0rc3", "omegaconf>=2.3,<=2.4.1rc2"]

whole = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
project, layout = whole["project"], whole["tool"]["setuptools"]
entry_points = project["entry-points"] | {"console_scripts": project["scripts"]}

setup(
    version=runpy.run_path(str(ROOT / "calib/base/version.py"))["__version__"],
    python_requires=project["requires-python"],
    install_requires=[
        *HYDRA,
        *(one for one in project["dependencies"] if re.split(r"[^\w-]", one)[0] in NEEDED),
    ],
    entry_points={
        group: [f"{name} = {target}" for name, target in entries.items()]
        for group, entries in entry_points.items()
    },
    packages=layout["packages"],
    package_dir={name: (ROOT / path).as_posix() for name, path in layout["package-dir"].items()},
    package_data=layout["package-data"],
    include_package_data=False,
)
