"""Starts Python programs as forks of a process that has already imported the slow libraries.

A fork has its own arguments, folder, environment, output and exit status, and it ends as any
interpreter does. calib itself is never imported ahead.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path

TIMEOUT = 600
_LIBRARIES = (
    "av",
    "gguf",
    "h5py",
    "hydra",
    "jinja2",
    "matplotlib.figure",
    "pyarrow.compute",
    "pyarrow.parquet",
    "pydantic.main",
    "tensorflow_datasets.core.proto",
    "torch._dynamo",
)
"""Not wandb: on import it makes a temporary folder, which the first fork to end would delete."""
_HUB_LIBRARIES = ("transformers.models.llama.modeling_llama",)  # They read HF_* when imported.
_READ_LATE = ("CALIB_", "HF_", "HOME", "HYDRA_FULL_ERROR", "PYTEST_", "WANDB_")
"""Variables that a fork may change. Any other might have been read at start-up or on import."""
_SET_BY_IMPORTS = ("KMP_INIT_AT_FORK", "RAY_CLIENT_MODE", "TORCHINDUCTOR_CACHE_DIR")

_session = {}
_idle = defaultdict(list)


def keep_environment():
    """Servers start in the environment as it is now, whatever a test later makes of it."""
    _session.update(os.environ)


def can_fork(env):
    return bool(_session) and all(name.startswith(_READ_LATE) for name in _changed(env))


def _changed(env):
    names = {name for name, _ in env.items() ^ _session.items()}
    return {name for name in names if not name.startswith(_SET_BY_IMPORTS)}


def run_forked(arguments, env, cwd):
    """As `subprocess.run([sys.executable, *arguments])`, for a script or `-m MODULE`."""
    same_hub = not any(name.startswith("HF_") for name in _changed(env))
    libraries = _LIBRARIES + _HUB_LIBRARIES * same_hub
    server = _idle[libraries].pop() if _idle[libraries] else _start(libraries)
    with tempfile.TemporaryDirectory() as folder:
        streams = [os.devnull, f"{folder}/stdout", f"{folder}/stderr"]
        request = [arguments, env, str(Path(cwd).absolute()), streams]
        print(json.dumps(request), file=server.stdin, flush=True)
        child = int(server.stdout.readline())
        try:
            status = int(server.stdout.readline())
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        _idle[libraries].append(server)
        output = (Path(stream).read_text() for stream in streams[1:])
        return subprocess.CompletedProcess(arguments, status, *output)


def _start(libraries):
    server = subprocess.Popen(
        [sys.executable, "-P", __file__, *libraries],
        env=_session,
        cwd=tempfile.gettempdir(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def _serve():
    """Fork for each request. It returns only in a fork."""
    for library in sys.argv[1:]:
        import_module(library)
    gc.freeze()  # Or each fork would copy all these pages to collect its garbage.
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _become(arguments, env, cwd, streams):
    signal.alarm(TIMEOUT)
    for number, stream in enumerate(streams):
        with Path(stream).open("w" if number else "r") as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, cwd)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _become(*_serve())
