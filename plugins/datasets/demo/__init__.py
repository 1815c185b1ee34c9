"""A synthetic dataset that needs no download. It is real RLDS, read by the ordinary reader."""

import shutil

import filelock

from calib.base.errors import CalibError
from calib.base.notices import log, warn
from calib.contracts.episodes import Index
from calib.files.cache import cache_folder
from calib.files.source import Folder, Source
from calib.plugins.datasets.demo.scene import TASKS, demonstration
from calib.plugins.datasets.rlds import RLDS
from calib.plugins.datasets.rlds.writer import write_rlds

_NAME = "demo_synthetic"
_VERSION = "1.0.0"  # Raise it when the scene changes, so that cached copies are not reused.
_EPISODES_PER_TASK = 5


class Demo(RLDS):
    @staticmethod
    def recognises(source: Source) -> bool:
        return False

    def open_source(self) -> Source:
        if self.options.path is not None:
            raise CalibError(
                "The demo dataset has no path. To read your own data, add dataset=auto."
            )
        warn("The demo dataset is synthetic. Calibrate a real policy on its own demonstrations.")
        folder = cache_folder() / _NAME / _VERSION
        with filelock.FileLock(folder.with_name(".lock")):
            if not folder.is_dir():
                log.info("Generating the demo dataset in %s", folder)
                draft = folder.with_name(".partial")
                shutil.rmtree(draft, ignore_errors=True)
                episodes = [demonstration(seed) for seed in range(_EPISODES_PER_TASK * len(TASKS))]
                write_rlds(draft, _NAME, episodes, 4, "A synthetic pick-and-place scene.")
                draft.replace(folder)
        return Folder(folder)

    def scan(self) -> Index:
        index = super().scan()
        index.convention, index.fps = "libero", 10.0
        return index
