"""Imports LIBERO without its questions and its files in the user's home, and finds its assets."""

import logging
import os
import sys
from contextlib import ExitStack, redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType

from calib.base.errors import CalibError, import_extra
from calib.base.paths import user_path
from calib.files.cache import cache_folder
from calib.files.publishing import written_whole
from calib.plugins.simulators.rendering import import_mujoco

ASSETS_ADVICE = (
    "Clone https://github.com/Lifelong-Robot-Learning/LIBERO, and give its folder as "
    "simulator.assets=FOLDER."
)
_CONFIG_VARIABLE = "LIBERO_CONFIG_PATH"


@cache
def import_libero() -> ModuleType:
    import_mujoco("libero")
    with ExitStack() as restoring:
        if _CONFIG_VARIABLE not in os.environ:  # No path in it is used, but it must exist.
            with written_whole(config := cache_folder() / "libero/config.yaml") as draft:
                draft.write_text("{}")
            os.environ[_CONFIG_VARIABLE] = str(config.parent)
            restoring.callback(os.environ.pop, _CONFIG_VARIABLE)
        # robosuite asks for a file of private settings, which it does not need.
        restoring.callback(
            setattr, logger := logging.getLogger("robosuite_logs"), "disabled", False
        )
        logger.disabled = True
        for module in ("libero.libero.benchmark", "libero.libero.envs"):
            import_extra(module, "libero", "simulator=libero")
    return sys.modules["libero.libero"]


def find_assets(given: str | None) -> Path:
    """A folder of assets, a clone that has one, or else what the package downloads."""
    if given is None:
        with redirect_stdout(sys.stderr):
            folder = Path(import_libero().get_assets_path())
        problem = "LIBERO's assets could not be downloaded."
    else:
        folder = user_path(given).absolute()
        problem = f"simulator.assets={given} does not hold LIBERO's assets."
    for assets in (folder, folder / "assets", folder / "libero/libero/assets"):
        if all((assets / part).is_dir() for part in ("scenes", "articulated_objects")):
            return assets
    raise CalibError(f"{problem} {ASSETS_ADVICE}")


def use_assets(assets: Path) -> None:
    """The package has no public way to be told where they are."""
    vars(import_libero())["_assets_path_cache"] = str(assets)
