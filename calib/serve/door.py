"""The listening socket, and who gets in."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from threading import Lock
from typing import Any

from calib.base.errors import CalibError, first_line
from calib.serve.settings import ServeSettings
from calib.serve.web_pages import sign_of_a_page

Refusal = tuple[HTTPStatus, str]
HEALTH_PATH, HEALTHY = "/healthz", "OK\n"
_SPARE_CONNECTIONS = 32  # for health checks, and for telling surplus clients why


class Door(socket.socket):
    """It is bound at once, so that a taken port fails early, and refuses all until `open`."""

    def __init__(self, settings: ServeSettings, api_key: str | None) -> None:
        self._settings, self._key = settings, api_key
        self._lock = Lock()
        self._accepted: set[socket.socket] = set()
        self._admitted: set[socket.socket] = set()
        try:
            found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
            family, *_, address = min(found)  # IPv4 first: openpi's client defaults to it.
            super().__init__(family)
        except (OSError, UnicodeError) as error:
            raise self._cannot_listen(error) from None
        self._is_local = ipaddress.ip_address(address[0]).is_loopback
        if not (self._is_local or api_key or settings.allow_keyless):
            self.close()
            raise CalibError(
                f"host={settings.host} would let anyone who can reach this machine use the policy. "
                "Set a key in CALIB_API_KEY, or accept that with allow_keyless=true."
            )
        try:
            if os.name == "posix":  # Or a restart would wait a minute for the port.
                self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.bind(address)
        except OSError as error:
            self.close()
            raise self._cannot_listen(error) from None

    @property
    def address(self) -> str:
        host, port, *_ = self.getsockname()
        return f"[{host}]:{port}" if self.family == socket.AF_INET6 else f"{host}:{port}"

    def open(self) -> None:
        try:
            self.listen()
        except OSError as error:
            raise self._cannot_listen(error) from None

    def accept(self) -> tuple[socket.socket, Any]:
        """Past the limit, a connection is hung up on, so that its thread ends at once."""
        connection, address = super().accept()
        with self._lock:
            self._accepted = _still_open(self._accepted)
            if len(self._accepted) < self._settings.max_clients + _SPARE_CONNECTIONS:
                self._accepted.add(connection)
            else:
                _hang_up(connection)
        return connection, address

    def admit(
        self, connection: socket.socket, headers: Iterable[tuple[str, str]]
    ) -> Refusal | None:
        """A connection that is let in keeps its place until it is closed."""
        sent: dict[str, str] = {}
        for name, value in headers:  # One that comes twice is joined, and so matches nothing.
            sent[name.lower()] = f"{sent.get(name.lower(), '')} {value}".strip()
        guards = {"has_key": bool(self._key), "is_local": self._is_local}
        if sign := sign_of_a_page(sent.get("origin"), sent.get("host"), self._settings, **guards):
            return HTTPStatus.FORBIDDEN, sign
        if self._key and not _holds_key(sent.get("authorization", ""), self._key):
            return (
                HTTPStatus.UNAUTHORIZED,
                "The key is missing or wrong. Send the header `Authorization: Api-Key KEY`.",
            )
        with self._lock:
            self._admitted = _still_open(self._admitted) - {connection}
            if len(self._admitted) >= (most := self._settings.max_clients):
                return (
                    HTTPStatus.SERVICE_UNAVAILABLE,
                    f"The server is full, at max_clients={most}. Try later, or raise that.",
                )
            self._admitted.add(connection)
        return None

    def hang_up(self) -> None:
        with self._lock:
            for connection in self._accepted:
                _hang_up(connection)

    def _cannot_listen(self, error: Exception) -> CalibError:
        return CalibError(
            f"Cannot listen at host={self._settings.host} port={self._settings.port}: "
            f"{first_line(error)} Give an address of this machine, and a port that is free."
        )


def _holds_key(authorization: str, key: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    is_right = hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())
    return is_right and scheme.lower() in ("api-key", "bearer")


def _still_open(connections: set[socket.socket]) -> set[socket.socket]:
    return {connection for connection in connections if connection.fileno() != -1}


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
