"""Decides which clients are served: those that have the key, are no web page, and find a place."""

import asyncio
import hmac
import ipaddress
import re
import socket
from http import HTTPStatus

from aiohttp import web

from calib.base.errors import CalibError
from calib.serve.settings import ServeSettings

_PORT = re.compile(r":[0-9]*$")


class RefusalError(CalibError):
    """A request that is answered with this HTTP status, after which its connection is closed."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class AccessControl:
    def __init__(self, settings: ServeSettings, api_key: str | None, is_loopback: bool) -> None:
        self._settings, self._key, self._is_loopback = settings, api_key, is_loopback
        self._admitted: set[asyncio.Transport | None] = set()

    def admit(self, request: web.BaseRequest) -> None:
        """Refuse the request, or give its connection a place until that connection is closed."""
        # A header that comes twice is joined, so that it matches nothing.
        origin, host, authorization = (
            " ".join(request.headers.getall(name)) if name in request.headers else None
            for name in ("Origin", "Host", "Authorization")
        )
        self.refuse_web_page(origin, host)
        if self._key and not _holds_key(authorization or "", self._key):
            raise RefusalError(
                HTTPStatus.UNAUTHORIZED,
                "The key is missing or wrong. Send the header `Authorization: Api-Key KEY`.",
            )
        others = {t for t in self._admitted - {request.transport} if t and not t.is_closing()}
        if len(others) >= (most := self._settings.max_clients):
            raise RefusalError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"The server is full, at max_clients={most}. Try later, or raise that.",
            )
        self._admitted = {*others, request.transport}

    def refuse_web_page(self, origin: str | None, host: str | None) -> None:
        """Any page that is open in a browser can reach a server on that machine.

        The browser then names the page in `Origin`. A page may also have its own name resolve to
        the server's address (DNS rebinding), which leaves that name in both `Origin` and `Host`.
        """
        # websocket-client sends the server's own address as its origin. No page is served there.
        if origin is not None and origin.partition("://")[2].lower() != (host or "\0").lower():
            raise RefusalError(
                HTTPStatus.FORBIDDEN,
                "Requests from web pages are refused. Send this one without an Origin header.",
            )
        # A page does not know the key. Across a network, robots use names that cannot be foreseen.
        could_be_rebound = not self._key and (self._is_loopback or origin is not None)
        if could_be_rebound and host is not None and not self._is_own_name(host):
            raise RefusalError(
                HTTPStatus.FORBIDDEN,
                "The Host header has a name that is not this server's, as a web page's would. "
                "Connect by address, or start the server with 'allowed_hosts=[NAME]'.",
            )

    def _is_own_name(self, host: str) -> bool:
        name = _PORT.sub("", host).strip("[]").removesuffix(".").lower()
        try:
            ipaddress.ip_address(name)  # Only a name can be rebound, so any address is safe.
        except ValueError:
            given = (self._settings.host, *(self._settings.allowed_hosts or ()))
            return name in map(str.lower, ("localhost", socket.gethostname(), *given))
        return True


def _holds_key(authorization: str, key: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    is_right = hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())
    return is_right and scheme.lower() in ("api-key", "bearer")
