"""Listens for clients, decides which are served, and runs aiohttp on a thread of its own."""

import asyncio
import hmac
import ipaddress
import logging
import os
import re
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from threading import Thread

from aiohttp import web

from calib.base.errors import CalibError, first_line
from calib.base.notices import log
from calib.serve.protocols import SILENCE_SECONDS, OpenPiEndpoint, OpenVlaEndpoint
from calib.serve.service import RefusalError, Service
from calib.serve.settings import ServeSettings

_SPARE_CONNECTIONS = 32  # for health checks, and for telling surplus clients why they are refused
_PARTING_SECONDS = 3  # how long a stopping server waits for a client to take its last reply
# aiohttp logs a client's faults with tracebacks that quote headers, which may hold the key.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)
_PORT = re.compile(r":[0-9]*$")


@contextmanager
def bound_socket(settings: ServeSettings, api_key: str | None) -> Iterator[socket.socket]:
    """A socket that does not listen yet, so that a taken port fails before the weights load."""
    with ExitStack() as stack:
        with _explaining_the_address(settings):
            found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
            family, *_, address = min(found)  # IPv4 comes first: openpi's client defaults to it.
            is_loopback = ipaddress.ip_address(address[0]).is_loopback
            if not (is_loopback or api_key or settings.allow_keyless):
                raise CalibError(
                    f"host={settings.host} would let anyone who can reach this machine use the "
                    "policy. Set a key in CALIB_API_KEY, or accept that with allow_keyless=true."
                )
            bound = stack.enter_context(socket.socket(family))
            if os.name == "posix":  # Without this, a restart would wait a minute for the port.
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        yield bound


@contextmanager
def listening(service: Service, bound: socket.socket, api_key: str | None) -> Iterator[Thread]:
    """Gives the thread that serves. On leaving, the requests that have arrived are answered
    before any connection is closed."""
    with _explaining_the_address(service.settings):
        bound.listen()
    # Once a block this large has been freed, glibc keeps smaller ones for reuse. Otherwise each
    # request's buffers would be fresh pages, which add half to the time of a round trip.
    bytes(2**24)
    stop: Future[None] = Future()
    thread = Thread(target=asyncio.run, args=[_serve(service, bound, api_key, stop)], daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        log.info("Stopping, once the requests in hand are answered.")
        stop.set_result(None)
        thread.join()


async def _serve(
    service: Service, bound: socket.socket, api_key: str | None, stop: Future[None]
) -> None:
    settings = service.settings
    is_loopback = ipaddress.ip_address(bound.getsockname()[0]).is_loopback
    access = AccessControl(settings, api_key, is_loopback)
    endpoint = (OpenPiEndpoint if settings.protocol == "openpi" else OpenVlaEndpoint)(service)

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "GET" and request.path == "/healthz":
            return web.Response(text="OK\n")
        try:
            access.admit(request)
            return await endpoint.handle(request)
        except RefusalError as refusal:
            response = web.Response(status=refusal.status, text=service.refuse(refusal))
            response.force_close()
            return response

    server = _LimitedServer(
        handle,
        keepalive_timeout=SILENCE_SECONDS,
        auto_decompress=False,  # A compressed body could grow far past max_message_mb.
        logger=_SILENT,
        access_log=None,
    )
    server.most_connections = settings.max_clients + _SPARE_CONNECTIONS
    runner = web.ServerRunner(server, shutdown_timeout=_PARTING_SECONDS)
    await runner.setup()
    await web.SockSite(runner, bound).start()
    await asyncio.wrap_future(stop)
    await service.stop()
    if isinstance(endpoint, OpenPiEndpoint):
        with suppress(TimeoutError):
            await asyncio.wait_for(endpoint.close(), _PARTING_SECONDS)
    await runner.cleanup()


class _LimitedServer(web.Server):
    """Closes each connection past a limit at once, even one that never sends a request."""

    most_connections: int

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self.connections) > self.most_connections:
            transport.close()


@contextmanager
def _explaining_the_address(settings: ServeSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise CalibError(
            f"Cannot listen at host={settings.host} port={settings.port}: "
            f"{first_line(error)} Give an address of this machine, and a port that is free."
        ) from None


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
