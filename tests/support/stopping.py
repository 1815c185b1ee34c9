"""Runs calib in a process that gets a signal at a chosen point."""

import os
import signal
import sys
from pathlib import Path

from calib.cli.main import main
from calib.files.drafts import Draft
from calib.sets.writer import SetWriter

_OWNERS = {"commit": Draft, "seal": Draft, "finish": SetWriter, "replace": Path}


def stop(job, method, nth, number):
    """Send the signal `number` when `method` is called for the nth time."""
    from tests.support.running import python  # As a script, this file is outside its package.

    result = python(__file__, method, nth, int(number), *job, "output_dir=out")
    assert result.returncode == (-number if number == signal.SIGKILL else 130), result.stderr
    assert result.stderr and "Traceback" not in result.stderr


def _run(method, left, number, arguments):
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
    main(arguments)


if __name__ == "__main__":
    _run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
