"""Runs calib as a user would."""

import json
import os
import shutil
import subprocess
import sys
from datetime import datetime
from functools import partial
from pathlib import Path

from tests.support.forking import TIMEOUT, can_fork, run_forked, set_limits

ROOT = Path(__file__).parents[2]


def command(*arguments):
    return [sys.executable, "-m", "calib", *map(str, arguments)]


def environment(changes):
    """None removes a variable."""
    return {k: v for k, v in (os.environ | (changes or {})).items() if v is not None}


def python(*arguments, env=None, cwd=".", fresh=False, limits=None):
    """Run a script, `-c` or `-m`, as a fork where that makes no difference.

    `fresh=True` is for tests of start-up and imports. A variable that may be read at start-up also
    gives a new interpreter. `limits` are those of `resource`, such as `{"FSIZE": 1000}`.
    """
    arguments, env, limits = list(map(str, arguments)), environment(env), limits or {}
    if not fresh and can_fork(env):
        return run_forked(arguments, env, cwd, limits)
    return subprocess.run(
        [sys.executable, *arguments],
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        preexec_fn=partial(set_limits, limits) if limits else None,
    )


def succeed(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def install(source, folder):
    """Install a package with pip, and give the variable under which it is found."""
    copy = shutil.copytree(source, folder / "source")
    options = ["-q", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    succeed("-m", "pip", "install", *options, "--target", folder / "site", copy, fresh=True)
    return {"PYTHONPATH": str(folder / "site")}


def run(*arguments, status=0, env=None, **options):
    result = python("-m", "calib", *arguments, env=env, **options)
    result.output = result.stdout + result.stderr
    assert result.returncode == status, result.output
    assert "Traceback" not in result.output, result.output
    return result


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def offline_runs(folder):
    """The records of each offline W&B run below a folder, by their type, earliest run first."""
    runs = []
    for file in Path(folder).rglob("offline-run-*/*.wandb"):
        inspect = succeed("-m", "wandb", "leet", "inspect", "--json", file)
        records = {}
        for line in inspect.stdout.splitlines():
            record = json.loads(line)
            records.setdefault(record["type"], []).append(record.get(record["type"]))
        runs.append(records)
    # A folder's name has only the second, in which several runs may start, and then a random id.
    return sorted(runs, key=lambda records: datetime.fromisoformat(records["run"][0]["start_time"]))
