"""A receiver of webhooks, on loopback."""

import json

import pytest

from .serving import serving


class Receiver:
    """Answers with each of `statuses` in turn, and then with 200."""

    def __init__(self):
        self.requests, self.paths, self.statuses = [], [], []
        self.on_request = None

    async def answer(self, request):
        from starlette.responses import Response

        self.requests.append((dict(request.headers), await request.body()))
        self.paths.append(request.url.path)
        if self.on_request:
            await self.on_request(json.loads(await request.body()))
        return Response(None, self.statuses.pop(0) if self.statuses else 200, {"Location": "/elsewhere"})


@pytest.fixture
async def receiver():
    from starlette.applications import Starlette
    from starlette.routing import Route

    receiver = Receiver()
    async with serving(Starlette(routes=[Route("/{path}", receiver.answer, methods=["POST"])])) as url:
        receiver.url = f"{url}/hook"
        yield receiver
