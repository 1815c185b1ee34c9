"""A run that is stopped at any point ends, when repeated, with the bytes of an unbroken one."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import calib
from calib import CalibError
from calib.files.drafts import Draft
from tests.support import datasets
from tests.support.running import command, contents, run, succeed
from tests.support.stopping import stop


@pytest.fixture(scope="module")
def longer(tmp_path_factory):
    return datasets.rlds(tmp_path_factory.mktemp("longer"), datasets.episodes(3, length=20))


@pytest.fixture
def job(openvla_job, longer):
    """39 frames: three slices."""
    return [*openvla_job[:3], f"dataset.path={longer}"]


@pytest.mark.parametrize("format_name", ["bin", "safetensors", "actquant"])
def test_killed_again_and_again(format_name, job, tmp_path):
    job = [*job, f"format={format_name}"]
    # In the first slice, in a later one, before the files are completed, after, and while moving.
    for method, nth in [("commit", 1), ("commit", 2), ("finish", 1), ("seal", 1), ("replace", 2)]:
        stop(job, method, nth, signal.SIGKILL)
        with pytest.raises(CalibError, match="unfinished"):
            calib.load("out")
    assert contents(calib.collect(*job, "output_dir=out").path) == contents(
        calib.collect(*job).path
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_continues(number, job, capsys):
    stop(job, "commit", 1, number)
    resumed = calib.collect(*job, "output_dir=out")
    assert "Resuming after 16 of 39" in capsys.readouterr().err
    assert contents(resumed.path) == contents(calib.collect(*job).path)


def test_a_full_disk(job, capsys):
    small_disk = {"FSIZE": 2_000_000}
    assert "no more room" in run(*job, "output_dir=out", status=1, limits=small_disk).stderr
    resumed = calib.collect(*job, "output_dir=out")
    assert "Resuming after 16" in capsys.readouterr().err
    assert contents(resumed.path) == contents(calib.collect(*job).path)


def test_changed_inputs_reuse_nothing(job, tmp_path, capsys):
    data = datasets.episodes(3, length=20)
    job = [*job[:3], f"dataset.path={datasets.rlds(tmp_path / 'data', data)}", "format=actquant"]
    stop(job, "commit", 2, signal.SIGKILL)
    data[0]["observation/image"][0] //= 2
    datasets.rlds(tmp_path / "data", data)
    changed = calib.collect(*job, "output_dir=out")
    assert "Resuming" not in capsys.readouterr().err
    assert contents(changed.path) == contents(calib.collect(*job).path)


def test_a_torn_journal_line_and_a_shortened_file(tmp_path):
    draft, file = Draft(tmp_path / "draft", "key", lambda _: 0), tmp_path / "draft/data"
    draft.reopen()
    for done in (1, 2):
        file.write_bytes(b"x" * done)
        draft.commit(done, [file], {})
    journal = tmp_path / "draft/.journal"
    journal.write_bytes(journal.read_bytes()[:-1])
    draft.reopen()
    assert (draft.done, file.read_bytes()) == (1, b"x")
    file.write_bytes(b"")
    draft.reopen()
    assert draft.done == 0


def test_two_runs_aimed_at_one_output(job):
    twice = """if True:
        import os, sys
        from calib.cli.main import main
        other = os.fork()
        main(sys.argv[1:])
        sys.exit(other and os.waitstatus_to_exitcode(os.waitpid(other, 0)[1]))
    """
    output = succeed("-c", twice, *job, "output_dir=out").stdout
    assert output.count("Wrote") == output.count("The set is up to date") == 1
    assert contents("out") == contents(calib.collect(*job).path)


def test_a_full_disk_in_the_middle_of_a_shard(job):
    job, small_disk = [*job, "format=safetensors"], {"FSIZE": 100_000}
    assert "no more room" in run(*job, "output_dir=out", status=1, limits=small_disk).stderr
    assert contents(calib.collect(*job, "output_dir=out").path) == contents(
        calib.collect(*job).path
    )


def descendants(pid):
    children = [
        int(c)
        for task in Path(f"/proc/{pid}/task").glob("*/children")
        for c in task.read_text().split()
    ]
    return children + [later for child in children for later in descendants(child)]


@pytest.mark.skipif(sys.platform != "linux", reason="finds its workers through /proc")
def test_two_ray_workers_give_the_local_set_even_if_one_is_killed(job, tmp_path):
    datasets.rlds(tmp_path / "data", datasets.episodes(20, length=23))
    job = [*job[:3], "dataset.path=data", "sampler.episodes=-1"]
    driver = subprocess.Popen(command(*job, "executor=ray", "executor.workers=2", "output_dir=out"))
    try:
        while not any(path.stat().st_size for path in tmp_path.glob("out/.*.partial/.journal")):
            assert driver.poll() is None
            time.sleep(0.02)
        workers = [
            p
            for p in descendants(driver.pid)
            if Path(f"/proc/{p}/cmdline").read_text().startswith("ray::Worker")
        ]
        assert len(workers) == 2
        os.kill(workers[0], signal.SIGKILL)
        assert not list(tmp_path.glob("out/*.json")) and driver.wait(300) == 0
    finally:
        driver.terminate()
    assert contents("out") == contents(calib.collect(*job).path)
