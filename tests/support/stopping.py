"""Runs calib in a process that gets a signal at a chosen point."""

import multiprocessing
import os
import signal
from pathlib import Path

from calib.cli.main import main
from calib.sets.draft import Draft
from calib.sets.writer import SetWriter

_OWNERS = {"commit": Draft, "seal": Draft, "finish": SetWriter, "replace": Path}
_STDERR = Path("stopped.log")


def stop(job, method, nth, number):
    """Send the signal `number` when `method` is called for the nth time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "calib.job.runner"])  # Saves seconds a process.
    process = context.Process(target=_run, args=([*job, "output_dir=out"], method, nth, number))
    process.start()
    process.join()
    stderr = _STDERR.read_text()
    assert process.exitcode == (-number if number == signal.SIGKILL else 130), stderr
    assert stderr and "Traceback" not in stderr


def _run(arguments, method, left, number):
    original = getattr(_OWNERS[method], method)

    def stopping(self, *given):
        nonlocal left
        left -= method != "replace" or self.parent.name.endswith(".partial")
        if left == 0:
            left = -1
            os.kill(os.getpid(), number)
        return original(self, *given)

    setattr(_OWNERS[method], method, stopping)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has it ignored.
    with _STDERR.open("w") as log:
        os.dup2(log.fileno(), 2)
    main(arguments)
