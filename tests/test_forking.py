"""A fork must be as good as a new interpreter, or the tests that use one prove nothing."""

from pathlib import Path

import pytest

from tests.support.running import python

PROGRAM = """
import atexit, os, resource, sys, threading
print("torch" in sys.modules)
from huggingface_hub import constants
atexit.register(print, "at exit", file=sys.stderr)
print(sys.argv, os.getcwd(), os.environ.get("WANDB_MODE"), constants.ENDPOINT, sys.stdin.read())
print(os.environ.get("PYTHONPATH") in sys.path, resource.getrlimit(resource.RLIMIT_FSIZE))
threading.Timer(0.1, print, ["a thread is waited for"]).start()
sys.exit("a message")
"""


@pytest.mark.parametrize(
    ("env", "forks"),
    [
        ({"WANDB_MODE": None}, True),
        ({"HF_ENDPOINT": "http://127.0.0.1:9"}, True),
        ({"PYTHONPATH": "/nowhere"}, True),
        ({"PYTHONHASHSEED": "1"}, False),
    ],
)
def test_a_fork_does_what_a_new_interpreter_does(env, forks):
    import transformers.models.llama.modeling_llama  # noqa: F401  It adds to the environment.

    Path("program.py").write_text(PROGRAM)
    usual, fresh = (
        python("program.py", "é b", env=env, fresh=flag, limits={"FSIZE": 10**6})
        for flag in (False, True)
    )
    assert usual.stdout == fresh.stdout.replace("False", str(forks), 1)
    for result in (usual, fresh):
        assert (result.returncode, result.stderr) == (1, "a message\nat exit\n")
