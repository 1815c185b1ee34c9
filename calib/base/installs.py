"""Tells the robot's install, of packages/robot, from the full one. Their source is the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from calib.base.errors import CalibError
from calib.base.version import DISTRIBUTION

_ROBOTS = f"{DISTRIBUTION}-robot"


@cache
def is_robots_install() -> bool:
    from importlib.metadata import distributions

    robots, full = (list(distributions(name=name)) for name in (_ROBOTS, DISTRIBUTION))
    return bool(robots) and not full


def require_full_install(what: str) -> None:
    if is_robots_install():
        raise CalibError(
            f"{what} needs calib's full install. This is the robot's, which loads, serves, "
            "inspects and verifies ONNX policies. From the root of calib's repository, run: "
            f"pip uninstall {_ROBOTS} && pip install ."
        ) from None


@contextmanager
def explaining_a_missing_library() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        require_full_install(f"This uses {str(error.name).partition('.')[0]}, so it")
        raise
