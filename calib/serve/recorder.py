"""Cuts each client's requests into episodes, and writes them without making a robot wait."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import BoundedSemaphore, Thread

import numpy as np

from calib.base.errors import CalibError, first_line
from calib.base.notices import log
from calib.contracts.observation import Observation
from calib.files.arrays import Array
from calib.files.recording import EpisodeWriter, Header

_MOST_STEPS = 2000  # of an episode, since the index of its file is held in memory
_MOST_UNWRITTEN = 64


class Recorder:
    """Callers only queue events. One thread owns the episodes, and does all the writing."""

    def __init__(
        self, folder: Path, idle_seconds: float, checkpoint: str, convention: str | None = None
    ) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise CalibError(
                f"record={folder} cannot be written: {error.strerror}. Give another folder."
            ) from None
        self.folder, self._idle_seconds = folder, idle_seconds
        self.figures = {"episodes": 0, "steps": 0, "unrecorded": 0}
        self._header = partial(Header, checkpoint=checkpoint, convention=convention)
        self._episodes: dict[str, EpisodeWriter] = {}
        self._deadlines: dict[str, float] = {}
        self._events: SimpleQueue[tuple[float, Callable[[], object]] | None] = SimpleQueue()
        self._free_slots = BoundedSemaphore(_MOST_UNWRITTEN)
        # Copying a long episode takes seconds, for which new steps cannot wait.
        self._finisher = ThreadPoolExecutor(1, "finisher")
        self._thread = Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    @contextmanager
    def waiting(self, client: str) -> Iterator[None]:
        """A client that waits for a slow policy is not idle."""
        self._queue(self._deadlines.__setitem__, client, math.inf)
        try:
            yield
        finally:
            self._queue(self._deadlines.__setitem__, client, time.monotonic() + self._idle_seconds)

    def add(self, client: str, observation: Observation, actions: Array | None) -> None:
        if self._free_slots.acquire(blocking=False):
            self._queue(self._write, client, time.time(), observation, actions)
        else:
            self._queue(self._count_unrecorded, "Requests come faster than they can be written.")

    def end(self, client: str) -> None:
        self._queue(self._finish, client)

    def close(self) -> None:
        self._events.put(None)
        self._thread.join()
        self._finisher.shutdown()

    def _queue(self, action: Callable[..., object], *arguments: object) -> None:
        self._events.put((time.monotonic(), partial(action, *arguments)))

    def _run(self) -> None:
        while True:
            wait = min(self._deadlines.values(), default=math.inf) - time.monotonic()
            try:
                event = self._events.get(timeout=None if wait == math.inf else max(wait, 0))
            except Empty:
                event = time.monotonic(), lambda: None
            if event is None:
                break
            when, act = event
            for client in [c for c, deadline in self._deadlines.items() if deadline <= when]:
                self._finish(client)
            act()
        for client in list(self._episodes):
            self._finish(client)

    def _write(self, client: str, when: float, seen: Observation, actions: Array | None) -> None:
        try:
            frames = {camera: history[-1] for camera, history in seen.images.items()}
            sizes = {camera: frame.shape[:2] for camera, frame in frames.items()}
            state = None if seen.state is None else seen.state.astype(np.float32)
            width = None if state is None else len(state)
            header = self._header(task=seen.task, cameras=sizes, state_width=width)
            last = self._episodes.get(client)
            if last and (last.header != header or last.steps == _MOST_STEPS):
                self._publish(client)
            if client not in self._episodes:
                self._episodes[client] = EpisodeWriter(self.folder, header, when)
            self._episodes[client].add(when, frames, state, actions)
        except Exception as error:  # A full disk, for one, must not stop the robot.
            self._publish(client)
            self._count_unrecorded(first_line(error))
        finally:
            self._free_slots.release()

    def _finish(self, client: str) -> None:
        self._deadlines.pop(client, None)
        self._publish(client)

    def _publish(self, client: str) -> None:
        episode = self._episodes.pop(client, None)
        if episode and episode.steps:
            self.figures["episodes"] += 1
            self.figures["steps"] += episode.steps
            self._finisher.submit(_finish_file, episode)

    def _count_unrecorded(self, reason: str) -> None:
        if not self.figures["unrecorded"]:
            log.warning("Some requests are answered, and not recorded. %s", reason)
        self.figures["unrecorded"] += 1


def _finish_file(episode: EpisodeWriter) -> None:
    try:
        episode.finish()
    except Exception as error:
        log.debug("%s stays a journal, which is read as well. %s", episode.path, first_line(error))
