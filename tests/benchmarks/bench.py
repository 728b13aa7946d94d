"""The processes, files and servers that the workloads share."""

from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from support.databases import Places

from .contenders import BASELINE
from .worker import Worker


class Bench(AsyncExitStack):
    """Each contender has one process, which idles while another is measured."""

    def __init__(self, output, baseline=None):
        super().__init__()
        self._environments = {BASELINE: baseline}
        self.profile = None
        """Where the next calls write a profile of what they time."""
        # Beside the results, since the system's temporary folder may be in memory, where a commit is free.
        self._folder = self.enter_context(TemporaryDirectory(dir=output))
        self._places = self.enter_context(Places())
        self._workers = {}
        self._sizes = {}

    async def __aenter__(self):
        provider = Worker()
        self.push_async_callback(provider.close)
        self._provider = await provider.call("provider.serve")
        return self

    def worker(self, contender, *, role="measured"):
        if (contender, role) not in self._workers:
            environment = self._environments.get(contender)
            worker = Worker(environment, contender=contender, provider=self._provider, folder=self._folder)
            self.push_async_callback(worker.close)
            self._workers[contender, role] = worker
        return self._workers[contender, role]

    async def call(self, contender, function, **arguments):
        return await self.worker(contender).call(function, profile=self.profile, **arguments)

    async def call_fresh(self, contender, function, **arguments):
        """The same, in a process that does nothing else."""
        worker = self.worker(contender, role="fresh")
        result = await worker.call(function, profile=self.profile, **arguments)
        await worker.close()
        return result

    async def long_session(self, contender, turns):
        """Make a session of that many turns, once, and return its database's size in MB."""
        if (contender, turns) not in self._sizes:
            snapshots = [turns - 2, turns - 1, turns]
            sizes = await self.call_fresh(contender, "compare.grow_session", turns=turns, snapshots=snapshots)
            self._sizes[contender, turns] = sizes[str(turns)]
        return self._sizes[contender, turns]

    @contextmanager
    def database(self, kind):
        """The URL of an empty database."""
        with self.place(kind) as place:
            yield place.url

    @contextmanager
    def place(self, kind):
        place = self._places.create(kind)
        try:
            yield place
        finally:
            place.drop()

    def tidy(self):
        """Remove the last workload's databases."""
        for path in Path(self._folder).iterdir():
            if "-turn-" not in path.name:
                path.unlink()
