"""A fork must be as good as a new interpreter, or the tests that use one prove nothing."""

from pathlib import Path

import pytest

from tests.support.running import python

PROGRAM = """
import atexit, os, sys
print("torch" in sys.modules)
from huggingface_hub import constants
atexit.register(print, "at exit", file=sys.stderr)
print(sys.argv, os.getcwd(), os.environ.get("WANDB_MODE"), constants.ENDPOINT, sys.stdin.read())
print("calib" in sys.modules)
sys.exit(3)
"""


@pytest.mark.parametrize(
    ("env", "forks"),
    [
        ({"WANDB_MODE": None}, True),
        ({"HF_ENDPOINT": "http://127.0.0.1:9"}, True),
        ({"PYTHONHASHSEED": "1"}, False),
    ],
)
def test_a_fork_does_what_a_new_interpreter_does(env, forks):
    import transformers.models.llama.modeling_llama  # noqa: F401  It adds to the environment.

    Path("program.py").write_text(PROGRAM)
    usual, fresh = (python("program.py", "é b", env=env, fresh=flag) for flag in (False, True))
    assert usual.stdout == fresh.stdout.replace("False", str(forks), 1)
    assert (usual.returncode, usual.stderr) == (fresh.returncode, fresh.stderr) == (3, "at exit\n")
