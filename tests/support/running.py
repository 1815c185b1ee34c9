"""Runs calib as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command(*arguments):
    return [sys.executable, "-m", "calib", *map(str, arguments)]


def environment(changes):
    """None removes a variable."""
    return {k: v for k, v in (os.environ | (changes or {})).items() if v is not None}


def run(*arguments, status=0, env=None, **options):
    result = subprocess.run(
        command(*arguments),
        env=environment(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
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
        inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
        records = {}
        for line in subprocess.check_output(inspect, text=True).splitlines():
            record = json.loads(line)
            records.setdefault(record["type"], []).append(record.get(record["type"]))
        runs.append(records)
    return runs
