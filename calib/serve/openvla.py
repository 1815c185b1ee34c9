"""The protocol of OpenVLA's and OpenVLA-OFT's clients: JSON, posted to /act."""

import asyncio
from dataclasses import replace
from http import HTTPStatus

import numpy as np
from aiohttp import web

from calib.base.errors import CalibError
from calib.serve.access import RefusalError
from calib.serve.service import Service
from calib.serve.wire import from_json, to_json

SILENCE_SECONDS = 30
"""An HTTP client that sends nothing for this long loses its connection."""


class OpenVlaEndpoint:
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
