"""The listening socket, and the aiohttp server that answers on it from a thread of its own."""

import asyncio
import ipaddress
import logging
import os
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from threading import Thread

from aiohttp import web

from calib.base.errors import CalibError, first_line
from calib.base.notices import log
from calib.serve.access import AccessControl, RefusalError
from calib.serve.openpi import OpenPiEndpoint
from calib.serve.openvla import SILENCE_SECONDS, OpenVlaEndpoint
from calib.serve.service import Service
from calib.serve.settings import ServeSettings

_SPARE_CONNECTIONS = 32  # for health checks, and for telling surplus clients why they are refused
_PARTING_SECONDS = 3  # how long a stopping server waits for a client to take its last reply
# aiohttp logs a client's faults with tracebacks that quote headers, which may hold the key.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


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
def listening(service: Service, bound: socket.socket, api_key: str | None) -> Iterator[None]:
    """On leaving, the requests that have arrived are answered before any connection is closed."""
    with _explaining_the_address(service.settings):
        bound.listen()
    # Once a block this large has been freed, glibc keeps smaller ones for reuse. Otherwise each
    # request's buffers would be fresh pages, which add half to the time of a round trip.
    bytes(2**24)
    stop: Future[None] = Future()
    thread = Thread(target=asyncio.run, args=[_serve(service, bound, api_key, stop)], daemon=True)
    thread.start()
    try:
        yield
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
