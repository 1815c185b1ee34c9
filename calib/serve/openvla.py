"""The protocol of OpenVLA's and OpenVLA-OFT's clients: JSON, posted to /act."""

import re
import socket
import time
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from calib.base.errors import CalibError
from calib.serve.door import HEALTH_PATH, HEALTHY, Door, Refusal
from calib.serve.service import Service
from calib.serve.wire import from_json, to_json

_TEXT = "text/plain; charset=utf-8"
_ELSEWHERE = HTTPStatus.NOT_FOUND, f"This server takes POST /act, and GET {HEALTH_PATH}."
_LINGER_SECONDS = 2


class OpenVlaServer(ThreadingHTTPServer):
    def __init__(self, service: Service, door: Door) -> None:
        super().__init__(door.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.door, self.service = door, door, service
        # Upstream's clients connect anew for each request, so all share one stream of noise.
        self.anyone = service.client("")

    def serve_forever(self, poll_interval: float = 0.05) -> None:
        super().serve_forever(poll_interval)


class _Handler(BaseHTTPRequestHandler):
    server: OpenVlaServer
    protocol_version = "HTTP/1.1"
    timeout = 30
    disable_nagle_algorithm = True
    error_content_type, error_message_format = _TEXT, "%(explain)s.\n"

    def handle(self) -> None:
        with suppress(OSError):  # The client has gone.
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        return

    def do_GET(self) -> None:
        is_health = self.path.partition("?")[0] == HEALTH_PATH
        self._send(*((HTTPStatus.OK, HEALTHY) if is_health else _ELSEWHERE))

    def do_POST(self) -> None:
        service = self.server.service
        if refusal := self._refusal():
            self._send(refusal[0], service.refuse(CalibError(refusal[1])), last=True)
            self._linger()
            return
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with service.in_hand():
            try:
                reply = self._reply(body)
            except Exception as error:
                # Upstream's clients check no status. Plain text cannot be taken for actions.
                is_bad = isinstance(error, CalibError)
                status = HTTPStatus.BAD_REQUEST if is_bad else HTTPStatus.INTERNAL_SERVER_ERROR
                self._send(status, service.refuse(error))
            else:
                self._send(HTTPStatus.OK, reply, "application/json")

    def _refusal(self) -> Refusal | None:
        service, door = self.server.service, self.server.door
        if refusal := door.admit(self.connection, self.headers.items()):
            return refusal
        if self.path.partition("?")[0].rstrip("/") != "/act":
            return _ELSEWHERE
        length = self.headers.get("Content-Length", "").strip()
        if not re.fullmatch(r"[0-9]{1,18}", length) or "Transfer-Encoding" in self.headers:
            return HTTPStatus.LENGTH_REQUIRED, "Send the request whole, with its Content-Length."
        if int(length) > service.settings.max_message_bytes:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(service.too_large())
        return None

    def _reply(self, body: bytes) -> str:
        service = self.server.service
        request = from_json(body, most := service.settings.most_values)
        if is_wrapped := request.keys() == {"encoded"} and isinstance(request["encoded"], str):
            request = from_json(request["encoded"].encode(), most)
        client = replace(self.server.anyone, name=self.client_address[0])
        values = service.answer(request, client).values.astype(np.float64)
        if service.policy.processor.answer != "actions":
            reply = to_json(values)
        else:  # OpenVLA's clients take one bare action, and OFT's a list.
            is_openvla = "image" in request and "full_image" not in request
            reply = to_json(values[0] if is_openvla else list(values))
        return to_json(reply) if is_wrapped else reply

    def _send(self, status: HTTPStatus, text: str, kind: str = _TEXT, last: bool = False) -> None:
        body = text.encode()
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if last:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def _linger(self) -> None:
        """Closing on a body that is unread resets the connection, and the client sees no reply."""
        self.connection.shutdown(socket.SHUT_WR)
        self.connection.settimeout(_LINGER_SECONDS)
        end = time.monotonic() + _LINGER_SECONDS
        while self.connection.recv(2**16) and time.monotonic() < end:
            pass
