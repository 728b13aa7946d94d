"""The provider's HTTP server. It has its own thread, so it serves any loop, thread or process."""

import asyncio
import inspect
import json
import threading
from collections import deque
from functools import partial

from aiohttp import web

from agentdock_models import AgentDockModel

from .anthropic import Anthropic, WholeAnthropic
from .bedrock import Bedrock
from .chat_completions import ChatCompletions
from .gemini import Gemini
from .ollama import Ollama
from .responses import Responses
from .script import CUT, END, HANG, Fault, HttpError, Pause, Raw, Refusal, Reply

ROUTES = {
    **{
        protocol.path: protocol
        for protocol in (ChatCompletions, Responses, Ollama, Anthropic, Gemini, Bedrock)
    },
    "/openai/deployments/{name}/chat/completions": ChatCompletions,
    "/openai/responses": Responses,
}
WIRES = [
    "compatible",
    "openai",
    "openrouter",
    "responses",
    "ollama",
    "anthropic",
    "langchain-chat",
    "langchain-responses",
    "langchain-ollama",
    "langchain-anthropic",
]
CLOUDS = {"azure": "gpt-4o", "gemini": "gemini-3.5-flash", "bedrock": "us.anthropic.claude-sonnet-4-6"}
"""More wires, with the model that each has by default. They serve only the plain steps and `Raw`."""


class Provider:
    """A scripted provider on a free local port, for use in a `with` block."""

    api_key = "sk-test-0f3a9c7e51d24b68"

    def __init__(self, script=None, *, tls=None):
        self.script = script
        """A function (sync or async) from a request's body to its reply, used when the queue is empty."""
        self.requests = []
        self.raw_requests = []
        self.paths = []
        self.headers = []
        self.refusals = []
        self.connections = set()
        self._replies = deque()
        self._tls = tls
        self._hangs = self._disconnects = 0
        self._released = False

    def queue(self, *replies):
        """Add one reply for each coming request."""
        self._replies.extend(replies)

    def model(self, name=None, *, wire="compatible", **options):
        """A model that calls this provider, in one of the `WIRES`."""
        where = {"base_url": self.base_url, "api_key": self.api_key}
        match wire:
            case "compatible":
                return AgentDockModel.openai_compatible(name or "test-model", **where | options)
            case "openai" | "responses":
                api = "chat" if wire == "openai" else wire
                return AgentDockModel.openai(name or "test-model", api=api, **where | options)
            case "openrouter":
                return AgentDockModel.openrouter(name or "test/model", **where | options)
            case "anthropic":
                return AgentDockModel.anthropic(
                    name or "claude-test", **where | {"base_url": self.url} | options
                )
            case "azure" | "gemini" | "bedrock":
                where |= {"base_url": self.url, **({"region": "us-east-1"} if wire == "bedrock" else {})}
                return AgentDockModel.create(f"{wire}:{name or CLOUDS[wire]}", **where | options)
            case "ollama":
                return AgentDockModel.ollama(name or "test-model", **where | {"base_url": self.url} | options)
        return AgentDockModel.from_langchain(self.chat_model(name, wire=wire), **options)

    def chat_model(self, name=None, *, wire, **settings):
        """The LangChain model of one of the `langchain-` wires."""
        settings = {"model": name or "test-model", "base_url": self.url, **settings}
        if wire == "langchain-ollama":
            from langchain_ollama import ChatOllama

            headers = {"authorization": f"Bearer {self.api_key}"}
            return ChatOllama(**{"client_kwargs": {"headers": headers}, **settings})
        settings = {"api_key": self.api_key, "max_retries": 0, **settings}
        if wire == "langchain-anthropic":
            from langchain_anthropic import ChatAnthropic

            return ChatAnthropic(thinking={"type": "adaptive"}, **settings)
        from langchain_openai import ChatOpenAI

        responses = wire == "langchain-responses"
        return ChatOpenAI(**settings | {"base_url": self.base_url, "use_responses_api": responses})

    @property
    def base_url(self):
        return f"{self.url}/v1"

    @property
    def env(self):
        """Environment variables that point every provider here."""
        keys = {f"{name}_API_KEY": self.api_key for name in ("OPENAI", "OPENROUTER", "ANTHROPIC")}
        urls = {"OPENAI_BASE_URL": self.base_url, "OPENROUTER_BASE_URL": self.base_url}
        return {**keys, **urls, "ANTHROPIC_BASE_URL": self.url, "OLLAMA_HOST": self.url}

    async def hanging(self, count=1):
        """Wait until `count` streams have reached a `HANG`."""
        await _until(lambda: self._hangs >= count)

    async def disconnected(self, count=1):
        """Wait until clients have closed `count` unfinished streams."""
        await _until(lambda: self._disconnects >= count)

    def release(self):
        """Let every `HANG`, now and later, go on to the rest of its reply."""
        self._released = True

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        assert ready.wait(30), "the provider didn't start"
        return self

    def __exit__(self, *_):
        self._stop()
        self._thread.join()

    async def _serve(self, ready):
        app = web.Application(client_max_size=2**28)
        app.add_routes([web.post(path, partial(self._answer, protocol)) for path, protocol in ROUTES.items()])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024, ssl_context=self._tls).start()
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        stopped = asyncio.Event()
        self._stop = partial(asyncio.get_running_loop().call_soon_threadsafe, stopped.set)
        ready.set()
        await stopped.wait()
        await runner.cleanup()

    async def _answer(self, protocol, request):
        body = json.loads(await request.read())
        self.requests.append(body)
        self.raw_requests.append(await request.read())
        self.paths.append(request.path)
        self.headers.append(request.headers)
        self.connections.add(request.transport.get_extra_info("peername"))
        wire = WholeAnthropic(body) if protocol is Anthropic and not body.get("stream") else protocol(body)
        try:
            wire.check()
            reply = await self._next(body)
        except Exception as error:
            self.refusals.append(str(error) if isinstance(error, Refusal) else repr(error))
            reply = HttpError(400, self.refusals[-1])
        if isinstance(reply, HttpError):
            error = wire.error(reply.status, reply.message) if reply.body is None else reply.body
            respond = web.Response if isinstance(error, str) else web.json_response
            text = error if isinstance(error, str) else json.dumps(error)
            return respond(text=text, status=reply.status, headers=reply.headers)
        response = web.StreamResponse(headers={"content-type": wire.content_type})
        try:
            await self._stream(wire, reply, request, response)
        except (asyncio.CancelledError, ConnectionError):
            self._disconnects += 1
        return response

    async def _next(self, body):
        if self._replies or not self.script:
            reply = self._replies.popleft() if self._replies else HttpError(400, "No reply is scripted.")
        elif inspect.isawaitable(reply := self.script(body)):
            reply = await reply
        if isinstance(reply, Reply | HttpError):
            return reply
        return Reply(*reply) if isinstance(reply, list | tuple) else Reply(reply)

    async def _stream(self, wire, reply, request, response):
        async def send(chunks):
            frames = [chunk if isinstance(chunk, bytes) else wire.frame(chunk) for chunk in chunks]
            for frame in frames if reply.pace else [b"".join(frames)]:
                await asyncio.sleep(reply.pace)
                if frame:
                    await response.write(frame)

        if reply.steps[:1] != (CUT,):
            await response.prepare(request)
            await send(wire.start())
        for step in reply.steps:
            if step is CUT:
                await asyncio.sleep(0.05)  # Lets the client read what came before the reset.
                return request.transport.abort()
            if step is END:
                return None
            if isinstance(step, Fault):
                return await send([wire.fault(step.message)])
            if step is HANG:
                self._hangs += 1
                while not self._released:
                    await send([wire.keep_alive])
                    await asyncio.sleep(0.05)
            elif isinstance(step, Pause):
                await asyncio.sleep(step.seconds)
            else:
                await send([step.chunk] if isinstance(step, Raw) else wire.step(step))
        return await send(wire.end(reply))


async def _until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110 (another thread changes it)
            await asyncio.sleep(0.005)
