"""Answers requests with a policy, whichever protocol they came by."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from statistics import median
from typing import Any

import numpy as np

from calib.base.errors import CalibError, first_line
from calib.base.notices import log, recording
from calib.base.terminal import printable
from calib.contracts.cameras import short_name
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor
from calib.files.arrays import Array
from calib.policy.latency import latencies
from calib.policy.policy import Policy
from calib.serve.recorder import Recorder
from calib.serve.request_reader import RequestReader, text_at, value_at
from calib.serve.settings import ServeSettings
from calib.serve.wire import Message

_RECENT_TIMINGS = 1000
_WARM_UP_IMAGE = (224, 224, 3)


class RefusalError(CalibError):
    """A request that is answered with this HTTP status, after which its connection is closed."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Client:
    name: str
    random: np.random.Generator
    """Draws this client's noise, so that its answers do not depend on what others ask."""


@dataclass(frozen=True)
class Answer:
    values: Array
    infer_ms: float


class Service:
    """Requests come from one event loop. The policy answers them in order, on its own thread."""

    def __init__(
        self,
        policy: Policy,
        settings: ServeSettings,
        recorder: Recorder | None = None,
        robot: str | None = None,
        running: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`robot` names the statistics in use, if the checkpoint has them by name. The policy
        computes inside `running`, which may explain its failures."""
        self.policy, self.settings = policy, settings
        self._reader = RequestReader(policy.processor, settings)
        self._recorder, self._robot, self._running = recorder, robot, running
        self._worker = ThreadPoolExecutor(1, "policy")
        self._counts = Counter(requests=0, refused=0)
        self._timings: deque[float] = deque(maxlen=_RECENT_TIMINGS)
        # A robot makes the same request, or the same mistake, many times a second.
        self._log_once = lru_cache(64)(log.log)

    def warm_up(self, stand_in: Policy) -> float:
        """Act on a made-up observation, and return the milliseconds of a warm call.

        A processor gives each warning only once. `stand_in` has a processor of its own, so that
        these inputs do not use up a warning that the robot's should cause.
        """
        processor = stand_in.processor
        frames = np.full((len(processor.frame_offsets), *_WARM_UP_IMAGE), 128, np.uint8)
        images = dict.fromkeys(processor.present_cameras, frames)
        observation = Observation(images, np.zeros(processor.state_width or 0), "Warm up")

        def latency() -> float:
            with recording(quiet=True), self._running():
                return 1000 * latencies([stand_in], observation, calls=1)[0]

        return self._worker.submit(latency).result()

    def client(self, name: str) -> Client:
        return Client(name, np.random.default_rng(self.settings.seed))

    def metadata(self) -> Message:
        processor = self.policy.processor
        return {
            "answer": processor.answer,
            "cameras": processor.present_cameras,
            "state_width": processor.state_width,
            "action_width": processor.action_width,
            "chunk": self.settings.actions_per_chunk or processor.chunk,
            "noise_shape": processor.noise_shape,
            **(self.settings.metadata or {}),
        }

    async def answer(self, request: Message, client: Client) -> Answer:
        self._require_own_statistics(request)
        camera_keys = self._reader.camera_keys(request)
        observation = self._reader.observation(request, camera_keys)
        noise = _noise(request, self.policy.processor, client)
        recorder = self._recorder
        with recorder.waiting(client.name) if recorder else nullcontext():
            try:
                computing = self._worker.submit(self._timed, observation, noise)
            except RuntimeError:
                raise CalibError("The server is stopping. Ask again when it is back.") from None
            answer = await asyncio.wrap_future(computing)
            commands = self._commands(answer.values)
            if recorder:
                is_chunk = self.policy.processor.answer == "actions"
                recorder.add(client.name, observation, answer.values if is_chunk else None)
        used = ", ".join(f"{short_name(c)} <- {camera_keys[c]}" for c in observation.images)
        self._log_once(logging.INFO, f"Answering with {used}.")
        self._counts["requests"] += 1
        self._timings.append(answer.infer_ms)
        return Answer(commands, answer.infer_ms)

    def refuse(self, error: Exception) -> str:
        """Count and log a request that failed, and return the message for its client."""
        self._counts["refused"] += 1
        if isinstance(error, CalibError):
            message = str(error)
            self._log_once(logging.WARNING, f"A request was refused: {' '.join(message.split())}")
        else:
            message = f"The policy failed on this request: {first_line(error):.300}"
            log.error("%s", message, exc_info=error)
        return printable(message).encode(errors="replace").decode()

    def too_large(self) -> RefusalError:
        return RefusalError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The request is larger than max_message_mb={self.settings.max_message_mb:g}. "
            "Send smaller images, or raise that.",
        )

    def leave(self, client: Client) -> None:
        if self._recorder:
            self._recorder.end(client.name)

    def figures(self) -> dict[str, Any]:
        timings = {"latency_ms": median(self._timings)} if self._timings else {}
        return {**self._counts, **timings, **(self._recorder.figures if self._recorder else {})}

    async def stop(self) -> None:
        """Take no more requests, and finish those that are queued, however long that takes."""
        await asyncio.to_thread(self._worker.shutdown)

    def _commands(self, values: Array) -> Array:
        settings, processor = self.settings, self.policy.processor
        values = values[: settings.actions_per_chunk]
        if convention := settings.robots_convention:
            values = processor.commands(values, convention)
        if not np.isfinite(values).all():
            raise CalibError("The policy's answer is NaN or infinite, so it was not sent.")
        return values

    def _timed(self, observation: Observation, noise: Array | None) -> Answer:
        start = time.perf_counter()
        with self._running():
            (values,) = self.policy.act_on([observation], [noise])
        return Answer(values, 1000 * (time.perf_counter() - start))

    def _require_own_statistics(self, request: Message) -> None:
        if self._robot is None or not (asked := text_at(request, "unnorm_key")):
            return
        names = {name.lower().removesuffix("_no_noops") for name in (asked, self._robot)}
        if len(names) > 1:
            raise CalibError(
                f"The request has unnorm_key={asked:.60}, and this server uses the statistics "
                f"of {self._robot}. Leave the key out, or start the server with those."
            )


def _noise(request: Message, processor: Processor, client: Client) -> Array | None:
    if not (shape := processor.noise_shape):
        return None
    if not isinstance(given := value_at(request, "noise"), np.ndarray | None):
        raise CalibError("'noise' is not a NumPy array. Send one, or leave it out.")
    return client.random.standard_normal(shape, np.float32) if given is None else given
