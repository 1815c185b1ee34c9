"""Runs calib as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.forking import TIMEOUT, can_fork, run_forked

ROOT = Path(__file__).parents[2]


def command(*arguments):
    return [sys.executable, "-m", "calib", *map(str, arguments)]


def environment(changes):
    """None removes a variable."""
    return {k: v for k, v in (os.environ | (changes or {})).items() if v is not None}


def python(*arguments, env=None, cwd=".", fresh=False, **options):
    """Run a script or `-m MODULE`, as a fork where that makes no difference.

    `fresh=True` is for tests of start-up and imports. An option of `subprocess.run`, or a variable
    that may be read at start-up, such as PYTHONPATH, also gives a new interpreter.
    """
    arguments, env = list(map(str, arguments)), environment(env)
    if not fresh and not options and can_fork(env):
        return run_forked(arguments, env, cwd)
    return subprocess.run(
        [sys.executable, *arguments],
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        **options,
    )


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
    """The records of each offline W&B run below a folder, by their type."""
    runs = []
    for file in sorted(Path(folder).rglob("offline-run-*/*.wandb")):
        inspect = python("-m", "wandb", "leet", "inspect", "--json", file)
        assert inspect.returncode == 0, inspect.stderr
        records = {}
        for line in inspect.stdout.splitlines():
            record = json.loads(line)
            records.setdefault(record["type"], []).append(record.get(record["type"]))
        runs.append(records)
    return runs
