"""Chooses the command. Each is imported only when it runs, so that all start quickly."""

import atexit
import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from calib.base.errors import CalibError, suggest
from calib.base.installs import require_full_install
from calib.base.terminal import exiting_on_mistakes, show_log
from calib.base.version import __version__

_SET_COMMANDS = ("inspect", "verify", "convert", "merge", "push", "pull")
_POLICY_COMMANDS = ("quantize", "evaluate", "serve")
_ON_A_ROBOT = ("inspect", "verify", "serve")


def main(arguments: Sequence[str] | None = None) -> None:
    show_log()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with exiting_on_mistakes():
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))


def _dispatch(arguments: list[str]) -> None:
    first = arguments[0] if arguments else ""
    if first in (*_SET_COMMANDS, *_POLICY_COMMANDS) and first not in _ON_A_ROBOT:
        require_full_install(f"calib {first}")
    if first == "--version":
        print(f"calib {__version__}")
    elif first == "list":
        from calib.cli.help import list_options

        list_options(arguments[1:])
    elif first in _SET_COMMANDS:
        from calib.cli.commands import run_command

        run_command(arguments)
    elif first in _POLICY_COMMANDS:
        import_module(f"calib.cli.{first}").COMMAND.main(arguments[1:])
    elif first.isidentifier():
        hint = suggest(first, ["list", *_SET_COMMANDS, *_POLICY_COMMANDS])
        raise CalibError(f"'{first}' is neither a command nor KEY=VALUE. {hint}")
    else:
        if first not in ("-h", "--help"):
            require_full_install("Building a set")

        from calib.cli.build import COMMAND

        # Both make the process start and end sooner. `calib.collect` leaves them to its caller.
        gc.set_threshold(20_000)  # Most new objects come from imports, and are never garbage.
        atexit.register(gc.freeze)
        COMMAND.main(arguments)
