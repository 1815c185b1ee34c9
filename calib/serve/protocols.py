"""The two protocols that robots' clients speak: openpi's and OpenVLA's."""

import asyncio
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus

import numpy as np
from aiohttp import WSCloseCode, WSMsgType, web

from calib.base.errors import CalibError
from calib.serve.service import RefusalError, Service
from calib.serve.wire import from_json, from_msgpack, to_json, to_msgpack

# A client that is silent for this long is pinged, and has half as long to answer.
_HEARTBEAT_SECONDS = 40
_DISCARDING_SECONDS = 2
SILENCE_SECONDS = 30
"""An HTTP client that sends nothing for this long loses its connection."""


class OpenPiEndpoint:
    """A WebSocket, on which the server speaks first and then answers each request in turn."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._connections: set[_Connection] = set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        too_large = self._service.settings.max_message_bytes + 1
        websocket = web.WebSocketResponse(
            compress=False, max_msg_size=too_large, heartbeat=_HEARTBEAT_SECONDS
        )
        await websocket.prepare(request)
        # aiohttp closes its socket as soon as a message is too large. This copy keeps it open.
        with request.get_extra_info("socket").dup() as copy:
            self._connections.add(connection := _Connection(self._service, websocket))
            await connection.answer_requests()
            self._connections.remove(connection)
            await _discard_the_rest(copy)
        return websocket

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections))


class _Connection:
    def __init__(self, service: Service, websocket: web.WebSocketResponse) -> None:
        self._service, self._websocket = service, websocket
        self._client = service.client(uuid.uuid4().hex)
        self._timing: dict[str, float] = {}
        self._sending = asyncio.create_task(self._send(to_msgpack(service.metadata())))

    async def answer_requests(self) -> None:
        """Each reply is a task of its own, because aiohttp answers pings only while it reads."""
        async for message in self._websocket:
            await self._sending
            if message.type != WSMsgType.ERROR:
                self._sending = asyncio.create_task(self._answer(message.data))
            elif getattr(message.data, "code", None) == WSCloseCode.MESSAGE_TOO_BIG:
                self._service.refuse(self._service.too_large())
        await self._sending
        self._service.leave(self._client)

    async def close(self) -> None:
        await self._sending
        await self._websocket.close(code=WSCloseCode.GOING_AWAY)

    async def _answer(self, data: bytes | str) -> None:
        service, start = self._service, time.perf_counter()
        try:
            request = from_msgpack(data, service.settings.most_values)
            answer = await service.answer(request, self._client)
        except Exception as error:
            # openpi's own server closes after an error. Its client never reconnects, so this stays.
            await self._send(service.refuse(error))
        else:
            reply = {
                service.policy.processor.answer: answer.values,
                "server_timing": {"infer_ms": answer.infer_ms, **self._timing},
                "policy_timing": {"infer_ms": answer.infer_ms},
            }
            await self._send(to_msgpack(reply))
        self._timing = {"prev_total_ms": 1000 * (time.perf_counter() - start)}

    async def _send(self, reply: bytes | str) -> None:
        """The client takes a text message for an error."""
        with suppress(ConnectionError):  # The client has gone.
            if isinstance(reply, str):
                await self._websocket.send_str(reply)
            else:
                await self._websocket.send_bytes(reply)


async def _discard_the_rest(connection: socket.socket) -> None:
    """Closing with data unread resets a connection, and the client never sees the close code."""
    with suppress(OSError):  # That includes the timeout.
        connection.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(_DISCARDING_SECONDS):
            while await asyncio.get_running_loop().sock_recv(connection, 2**18):
                await asyncio.sleep(0)  # While data is ready, `sock_recv` lets nothing else run.


class OpenVlaEndpoint:
    """JSON that is posted to /act, as OpenVLA's and OpenVLA-OFT's clients do."""

    def __init__(self, service: Service) -> None:
        self._service = service
        # Upstream's clients connect anew for each request, so they all share one noise generator.
        self._anyone = service.client("")

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await self._read(request)
        try:
            reply = await self._answer(body, str(request.remote))
        except Exception as error:
            # Upstream's clients check no status, but they cannot take plain text for actions.
            status = 400 if isinstance(error, CalibError) else 500
            return web.Response(status=status, text=self._service.refuse(error))
        return web.Response(body=reply.encode(), content_type="application/json")

    async def _read(self, request: web.BaseRequest) -> bytes:
        if request.method != "POST" or request.path.rstrip("/") != "/act":
            raise RefusalError(
                HTTPStatus.NOT_FOUND, "This server takes POST /act, and GET /healthz."
            )
        if request.content_length is None:
            raise RefusalError(
                HTTPStatus.LENGTH_REQUIRED, "Send the request whole, with its Content-Length."
            )
        if request.content_length > self._service.settings.max_message_bytes:
            raise self._service.too_large()
        if request.headers.get("Expect", "").lower() == "100-continue":  # curl waits for this.
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks = []
        while not request.content.at_eof():
            async with asyncio.timeout(SILENCE_SECONDS):
                chunks.append(await request.content.readany())
        return b"".join(chunks)

    async def _answer(self, body: bytes, address: str) -> str:
        service = self._service
        request = from_json(body, most := service.settings.most_values)
        if is_wrapped := request.keys() == {"encoded"} and isinstance(request["encoded"], str):
            request = from_json(request["encoded"].encode(), most)
        answer = await service.answer(request, replace(self._anyone, name=address))
        values = answer.values.astype(np.float64)
        if service.policy.processor.answer != "actions":
            reply = to_json(values)
        else:  # OpenVLA's clients take one bare action, and OFT's take a list.
            is_openvla = "image" in request and "full_image" not in request
            reply = to_json(values[0] if is_openvla else list(values))
        return to_json(reply) if is_wrapped else reply
