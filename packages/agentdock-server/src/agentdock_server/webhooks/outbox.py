"""Webhooks are stored before their run's end is, and sent until they are accepted."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

import aiohttp
from pydantic_core import from_json

from agentdock_checkpoint import MAX_BYTES

from ..encoding import Json, dumps, now
from ..engine.run import Run
from ..errors import ApiError, logger
from ..records import SCHEDULED, Records, Scheduled
from ..server import Server
from ..threads import THREADS
from .policy import Webhooks

_COMMIT_SECONDS = 5
_MAX_PAYLOAD = MAX_BYTES - 64 * 1024


class Delivery(Scheduled, frozen=True):
    """A webhook that has not been accepted yet."""

    run_id: str
    thread_id: str
    url: str
    payload: Json
    failures: int = 0

    @property
    def key(self) -> str:
        return self.run_id

    @property
    def tags(self) -> Sequence[str]:
        return (SCHEDULED,)


class Outbox:
    """Adds webhooks to a server."""

    def __init__(self, server: Server, policy: Webhooks) -> None:
        self._server = server
        self._policy = policy
        self._deliveries = Records(server.checkpoint.store, "server_webhooks", Delivery)
        retry_after = _COMMIT_SECONDS + policy.timeout + server.settings.lease_ttl
        self._agenda = server.agenda(self._deliveries, self._deliver, retry_after=retry_after)
        server.check_webhook = self._check
        server.on_run_end.append(self._post)
        server.services.append(self._connections)

    async def _check(self, url: str) -> None:
        if objection := self._policy.objection(url):
            raise ApiError(422, f"webhook: {objection}")

    async def _post(self, run: Run, values: Any) -> None:
        if not (url := run.kwargs["webhook"]):
            return
        payload = _payload(run, values)
        delivery = Delivery(
            run_id=run.run_id, thread_id=run.thread_id, url=url, payload=payload, due_at=now()
        )
        await self._deliveries.replace(delivery)
        self._agenda.start(delivery.key)

    async def _deliver(self, delivery: Delivery) -> None:
        records, delays = self._deliveries, self._policy.retry_delays
        if not delivery.failures and not await self._is_committed(delivery):
            return
        # Another process may have taken the run over meanwhile, and brought it to another end.
        if await records.get(delivery.key) != delivery:
            return
        failure = self._policy.objection(delivery.url) or await self._send(delivery)
        if failure and delivery.failures < len(delays):
            delay = delays[delivery.failures]
            logger.warning(
                "The webhook of run %s is tried again in %g s. %s", delivery.run_id, delay, failure
            )
            later = now() + timedelta(seconds=delay)
            await records.save(delivery.but(failures=delivery.failures + 1, due_at=later))
            return
        if failure:
            logger.error("The webhook of run %s is given up. %s", delivery.run_id, failure)
        await records.delete(delivery.key)

    async def _is_committed(self, delivery: Delivery) -> bool:
        """A receiver that asks about the run must find it ended."""
        with suppress(TimeoutError), self._server.watcher.watch((THREADS, delivery.thread_id)) as changed:
            async with asyncio.timeout(_COMMIT_SECONDS):
                while (thread := await self._server.threads.get(delivery.thread_id)) and thread.open_run(
                    delivery.run_id
                ):
                    await changed.wait()
                    changed.clear()
                return True
        return False

    async def _send(self, delivery: Delivery) -> str | None:
        """Returns why it failed, in words that leave out the URL, which may hold a secret."""
        body = dumps({**delivery.payload, "webhook_sent_at": now()})
        headers = self._policy.signed_headers(delivery.run_id, int(time.time()), body)
        try:
            async with self._http.post(
                delivery.url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                return None if 200 <= reply.status < 300 else f"The receiver answered {reply.status}."
        except aiohttp.ClientConnectorError as error:
            return f"There was no connection: {error.os_error}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return f"The request raised {type(error).__name__}."

    @asynccontextmanager
    async def _connections(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=self._socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=self._policy.timeout),
        ) as self._http:
            yield

    def _socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        """Every connection begins here, so a name can't resolve to one address to pass and another to act."""
        family, kind, protocol, _, address = target
        if not self._policy.may_connect(str(address[0])):
            raise PermissionError(f"{address[0]} isn't a public address.")
        return socket.socket(family, kind, protocol)


def _payload(run: Run, values: Any) -> Json:
    """The run and its values, less its largest parts if it would be too large to store."""
    times = {"run_started_at": run.started_at, "run_ended_at": run.ended_at}
    payload = {**run.show(), **times, "values": values, **({"error": run.error} if run.error else {})}
    for name in ("values", "kwargs", "metadata"):
        if len(dumps(payload)) <= _MAX_PAYLOAD:
            break
        payload |= {name: None, "omitted": [*payload.get("omitted", ()), name]}
    plain: Json = from_json(dumps(payload))
    return plain
