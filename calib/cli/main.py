"""Chooses the command. Each is imported only when it runs, so that all start quickly."""

import signal
import sys
from collections.abc import Sequence

from calib.base.errors import CalibError, suggest
from calib.base.terminal import exiting_on_mistakes, show_log
from calib.base.version import __version__

SET_COMMANDS = ("list", "inspect", "verify", "convert", "merge", "push", "pull")


def main(arguments: Sequence[str] | None = None) -> None:
    show_log()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with exiting_on_mistakes():
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))


def _dispatch(arguments: list[str]) -> None:
    first = arguments[0] if arguments else ""
    if first == "--version":
        print(f"calib {__version__}")
    elif first in SET_COMMANDS:
        from calib.cli.commands import run_command

        run_command(arguments)
    elif first == "quantize":
        from calib.cli.quantize import run_quantize

        run_quantize(arguments[1:])
    elif first == "evaluate":
        from calib.cli.evaluate import run_evaluate

        run_evaluate(arguments[1:])
    elif first == "serve":
        from calib.cli.serve import run_serve

        run_serve(arguments[1:])
    elif first.isidentifier():
        hint = suggest(first, [*SET_COMMANDS, "quantize", "evaluate", "serve"])
        raise CalibError(f"'{first}' is neither a command nor KEY=VALUE. {hint}")
    else:
        from calib.cli.build import run_build

        run_build(arguments)
