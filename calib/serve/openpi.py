"""openpi's protocol: a WebSocket, on which the server speaks first and then answers in turn."""

import logging
import time
from http import HTTPStatus

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from calib.base.errors import CalibError
from calib.serve.door import HEALTH_PATH, HEALTHY, Door
from calib.serve.service import Client, Service
from calib.serve.wire import from_msgpack, to_msgpack

# The library's own log has tracebacks for a client's faults, and headers, which hold the key.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


def openpi_server(service: Service, door: Door) -> Server:
    def greet(connection: ServerConnection, request: Request) -> Response | None:
        if request.path.partition("?")[0] == HEALTH_PATH:
            return connection.respond(HTTPStatus.OK, HEALTHY)
        if refusal := door.admit(connection.socket, request.headers.raw_items()):
            return connection.respond(refusal[0], service.refuse(CalibError(refusal[1])) + "\n")
        return None

    return serve(
        lambda connection: _converse(service, connection),
        sock=door,
        process_request=greet,
        compression=None,
        max_size=service.settings.max_message_bytes,
        max_queue=1,
        server_header=None,
        logger=_SILENT,
    )


def _converse(service: Service, connection: ServerConnection) -> None:
    client = service.client(str(connection.id))
    timing: dict[str, float] = {}
    try:
        connection.send(to_msgpack(service.metadata()))
        while True:
            message = connection.recv()
            start = time.perf_counter()
            with service.in_hand():
                connection.send(_reply(service, client, message, timing))
            timing = {"prev_total_ms": 1000 * (time.perf_counter() - start)}
    except ConnectionClosed as closed:
        if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
            service.refuse(service.too_large())
    finally:
        service.leave(client)


def _reply(
    service: Service, client: Client, message: bytes | str, timing: dict[str, float]
) -> bytes | str:
    """An error is text. Upstream then closes; its client never reconnects, so this does not."""
    try:
        answer = service.answer(from_msgpack(message, service.settings.most_values), client)
    except Exception as error:
        return service.refuse(error)
    return to_msgpack(
        {
            service.policy.processor.answer: answer.values,
            "server_timing": {"infer_ms": answer.infer_ms, **timing},
            "policy_timing": {"infer_ms": answer.infer_ms},
        }
    )
