"""A deployment: one database, one provider, replicas, and an agent in this process that outlives them."""

from functools import partial

from agentdock import open_checkpoint
from support import agents

from .replicas import Replica
from .shop import Ledger, answer, make_agent, script

SHORT = 1
"""The lease of a replica that a test will kill or freeze. Nothing contends with it until then."""

until = partial(agents.until, seconds=90)


class Site:
    def __init__(self, database, provider, folder):
        self.database, self.provider, self.ledger = database, provider, Ledger(folder)
        provider.script = script
        self._replicas, self._agents = [], []
        self.adapter = open_checkpoint(database.url)
        self.store = self.adapter.store
        self.agent = self.local(self.adapter)

    def local(self, checkpoint, **options):
        """Another agent in this process."""
        options = {"lease_ttl": 120, **options}
        self._agents.append(make_agent(checkpoint, self.provider.base_url, self.ledger, **options))
        return self._agents[-1]

    async def replica(self, **options):
        options = {"lease_ttl": 120, **options}
        replica = await Replica.start(self.database.url, self.provider.base_url, self.ledger, **options)
        self._replicas.append(replica)
        return replica

    async def worker(self, name="shop", **options):
        """A replica that is taking its agent's work."""
        replica = await self.replica(name=name, **options)
        await replica.initialize()
        return replica

    async def victim(self, session_id="s"):
        """A replica with a short lease. Its session is made first: an empty one would go with a lapse."""
        await self.agent.run("hello", session_id=session_id)
        return await self.replica(lease_ttl=SHORT)

    async def effect(self, order, what):
        await until(lambda: self.ledger.count(order, what))

    async def status(self, run_id, namespace=None):
        run = await self.agent.get_run(run_id, session_namespace=namespace)
        return run and run.status

    async def reaches(self, status, run_id, namespace=None):
        async def has():
            return await self.status(run_id, namespace) == status

        await until(has)

    async def orphaned(self, run_id):
        await self.reaches("orphaned", run_id)

    async def listed(self, status=None):
        return [run.run_id for run in (await self.agent.list_runs(status=status, limit=1000)).items]

    async def texts(self, session_id="s"):
        return [message.text for message in (await self.agent.get_session(session_id)).messages]

    async def works(self, session_id="s", **options):
        """Whether the strict provider takes the session's next turn."""
        result = await self.agent.run("again", session_id=session_id, **options)
        return (result.status, result.text) == ("completed", answer("again"))

    async def close(self):
        for replica in self._replicas:
            await replica.kill()
        for agent in reversed(self._agents):
            await agent.close(0)
