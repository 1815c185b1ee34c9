"""MuJoCo's pictures without a screen."""

import atexit
import ctypes.util
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from calib.base.errors import CalibError, first_line, import_extra
from calib.files.arrays import Array

_MOST_GEOMS = 1000
_ADVICE = (
    "Install OSMesa (Debian and Ubuntu: apt install libosmesa6; Fedora: dnf install "
    "mesa-libOSMesa) and leave MUJOCO_GL unset, or set MUJOCO_GL=egl on a machine with a GPU."
)


def import_mujoco(extra: str) -> ModuleType:
    """MuJoCo picks its renderer as it is imported, and its own default needs a screen."""
    if sys.platform == "linux" and find_spec("mujoco") and not os.environ.get("MUJOCO_GL"):
        if not ctypes.util.find_library("OSMesa"):
            raise CalibError(f"There is no off-screen renderer. {_ADVICE}")
        os.environ["MUJOCO_GL"] = "osmesa"
    if backend() == "osmesa" and "OpenGL.osmesa" not in sys.modules:
        # torch's CUDA builds import Triton when a network is built. Loaded after OSMesa, Triton
        # would call into OSMesa's LLVM in place of its own, and the process would crash.
        with suppress(ImportError):
            import_module("triton")
    try:
        return import_extra("mujoco", extra, f"simulator={extra}")
    except Exception as error:  # PyOpenGL reports a missing library as one of several errors.
        raise (_cannot_render(error) if find_spec("mujoco") else error) from None


def backend() -> str:
    return os.environ.get("MUJOCO_GL") or "default"


def _cannot_render(error: BaseException) -> CalibError:
    reason = first_line(error.__cause__ or error)
    return CalibError(f"MuJoCo cannot render with MUJOCO_GL={backend()}: {reason} {_ADVICE}")


@cache
def _graphics() -> Any:
    """One OpenGL context for the process, so that its shaders are compiled once.

    `mujoco.Renderer` has one each, and closing one can blank the pictures of another.
    """
    import mujoco

    try:
        # OSMesa is imported by name, since a program may have imported MuJoCo before it was chosen.
        module = import_module("mujoco.osmesa") if backend() == "osmesa" else mujoco
        context = module.GLContext(1, 1)
        context.make_current()
    except Exception as error:
        raise _cannot_render(error) from None
    atexit.register(_graphics.cache_clear)  # Later, the modules that free it are gone.
    return context


class Renderer:
    """Draws any copy of one model, at one size."""

    def __init__(self, model: Any, size: int, shadows: bool) -> None:
        import mujoco

        self._size, self._shadows = size, shadows
        model.vis.global_.offwidth = model.vis.global_.offheight = size
        if not shadows:
            model.vis.quality.shadowsize = 0  # The unused shadow map would take 100 MB.
        self._scene = self.scene(model)
        _graphics().make_current()
        try:
            self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except mujoco.FatalError as error:
            raise _cannot_render(error) from None

    def scene(self, model: Any) -> Any:
        """An empty scene, for a caller that fills it at one moment and paints it at another."""
        import mujoco

        scene = mujoco.MjvScene(model, _MOST_GEOMS)
        scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = self._shadows
        scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = self._shadows
        return scene

    def draw(self, model: Any, data: Any, camera: Any) -> Array:
        import mujoco

        everything, options = mujoco.mjtCatBit.mjCAT_ALL, mujoco.MjvOption()
        mujoco.mjv_updateScene(model, data, options, None, camera, everything, self._scene)
        return self.paint(self._scene)

    def paint(self, scene: Any) -> Array:
        import mujoco

        whole = mujoco.MjrRect(0, 0, self._size, self._size)
        bottom_up = np.empty((self._size, self._size, 3), np.uint8)
        _graphics().make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(whole, scene, self._context)
        mujoco.mjr_readPixels(bottom_up, None, whole, self._context)
        return bottom_up[::-1].copy()

    def close(self) -> None:
        _graphics().make_current()
        self._context.free()
