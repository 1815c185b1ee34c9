"""openpi's protocol: a WebSocket, on which the server speaks first and then answers in turn."""

import asyncio
import socket
import time
import uuid
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType, web

from calib.serve.service import Service
from calib.serve.wire import from_msgpack, to_msgpack

# A client that is silent for this long is pinged, and has half as long to answer.
_HEARTBEAT_SECONDS = 40
_DISCARDING_SECONDS = 2


class OpenPiEndpoint:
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
