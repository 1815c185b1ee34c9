"""Starts Python programs as forks of a process that has already imported the slow libraries.

A fork has its own arguments, folder, environment, limits, output and exit status. It ends as any
interpreter does, but for freeing its modules.
"""

import atexit
import gc
import json
import os
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import defaultdict
from importlib import import_module
from pathlib import Path

TIMEOUT = 600
_LIBRARIES = (
    "calib.cli.build",
    "calib.cli.commands",
    "calib.job.report",
    "calib.job.runner",
    "calib.plugins.datasets.lerobot",
    "calib.plugins.datasets.rlds",
    "calib.plugins.models.openvla.network",
    "calib.policy.weights",
    "rich.table",
    "tensorflow_datasets.core.proto",
)
_WANDB = ("wandb.apis.public", "wandb.sdk.artifacts._models.pagination", "wandb.cli.cli")
"""They go first: their import searches every module that is loaded."""
_TRANSFORMERS = (
    "transformers.models.llama.modeling_llama",
    "calib.plugins.models.smolvla.network",
    "calib.quantize.language.pipeline",
    "calib.quantize.policy.reporting",
)
"""They read HF_* when imported."""
_READ_LATE = ("CALIB_", "HF_", "HOME", "HYDRA_FULL_ERROR", "PYTEST_", "PYTHONPATH", "WANDB_")
"""Variables that a fork may change. Any other might have been read at start-up or on import."""
_SET_BY_IMPORTS = ("KMP_", "MUJOCO_GL", "PYGAME_", "PYOPENGL_", "RAY_CLIENT_", "TORCHINDUCTOR_")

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


def run_forked(arguments, env, cwd, limits):
    """As `subprocess.run([sys.executable, *arguments])`, for a script, `-c` or `-m`."""
    same_hub = not any(name.startswith("HF_") for name in _changed(env))
    libraries = (*_WANDB, *_LIBRARIES, *_TRANSFORMERS) if same_hub else _LIBRARIES
    server = _idle[libraries].pop() if _idle[libraries] else _start(libraries)
    with tempfile.TemporaryDirectory() as folder:
        streams = [os.devnull, f"{folder}/stdout", f"{folder}/stderr"]
        request = [arguments, env, str(Path(cwd).absolute()), streams, limits]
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


def set_limits(limits):
    for name, most in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))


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
    gc.disable()
    for library in sys.argv[1:]:
        import_module(library)
    assert ("huggingface_hub.constants" in sys.modules) == (_TRANSFORMERS[0] in sys.argv)
    runpy.run_path(str(Path(__file__).with_name("composing.py")))["remember_own_files"]()
    import_module("calib.cli.composition").compose("config", [])
    _do_what_every_job_would()
    gc.freeze()  # Or each fork would copy all these pages to collect its garbage.
    gc.enable()
    for line in sys.stdin:
        if not (child := os.fork()):
            _exit(_status_of(json.loads(line)))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    _exit(0)


def _do_what_every_job_would():
    from calib.base import registry
    from calib.files.code import fingerprint_code
    from calib.report.page import _environment

    for group, name in (("model", "openvla"), ("dataset", "rlds"), ("sampler", "stratified")):
        fingerprint_code(registry.find(group, name))
    for name in _environment().list_templates():
        _environment().get_template(name)


def _status_of(request):
    try:
        _become(*request)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _exit(status):
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _become(arguments, env, cwd, streams, limits):
    signal.alarm(TIMEOUT)
    if media := sys.modules.get("wandb.sdk.data_types._private"):
        Path(media.MEDIA_TMP.name).mkdir(exist_ok=True)  # Made on import, deleted by each fork.
    for number, stream in enumerate(streams):
        with Path(stream).open("w" if number else "r") as file:
            os.dup2(file.fileno(), number)
    set_limits(limits)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    import_module("calib.base.registry")._entries.cache_clear()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, cwd)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _serve()
