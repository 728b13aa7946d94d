"""Database servers on loopback, set to persist. They need no pytest, and every method blocks.

with PostgresServer() as server:
    ...  # Use server.url.
    server.kill()
    server.start()  # On the same port, with the same data.
"""

import os
import pwd
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
PASSWORD = "test-password"
_INSTALLED = Path(__file__).parents[3] / ".tools" / "servers" / "bin"


class MissingServerError(Exception):
    """A server's program isn't installed."""


def find_program(name):
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), str(_INSTALLED), "/usr/sbin"]))
    if path is None:
        raise MissingServerError(f"{name} isn't on PATH. Run .ci/install-servers to get it.")
    return Path(path).resolve()


def free_port():
    """A port below the range of outgoing connections, so that none takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port


class Server:
    """One process with a port and a folder of its own."""

    program = ""
    refuses_root = False
    stop_signal = signal.SIGTERM
    kill_signal = signal.SIGKILL

    def __init__(self):
        self.binary = find_program(self.program)
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"agentdock-{self.program}-"))
        self.process = None
        self._prepared = False
        self._user = {}
        if self.refuses_root and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        """Return once the server takes writes. Does nothing if it is running."""
        if self.process and self.process.poll() is None:
            return
        if not self._prepared:
            self._prepare()
            self._prepared = True
        self.process = self._spawn(self.binary, *self._arguments())
        deadline = time.monotonic() + 90
        while not (self._is_listening() and self._is_ready()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.03)

    def stop(self):
        """Shut down in good order."""
        self._end(self.stop_signal)

    def kill(self):
        """Crash, so that the next start must recover."""
        self._end(self.kill_signal)

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        """End the server and remove its data."""
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _prepare(self):
        """Fill the folder before the first start."""

    def _arguments(self):
        raise NotImplementedError

    def _is_ready(self):
        return True

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def _spawn(self, *command):
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._user,
            )

    def _end(self, signal_number):
        if self.process:
            self.process.send_signal(signal_number)
            self.process.wait(60)

    def _failure(self):
        log = (self.folder / "log").read_text(errors="replace")
        return RuntimeError(f"{self.program} didn't start:\n{log[-3000:]}")


class PostgresServer(Server):
    program = "postgres"
    refuses_root = True
    stop_signal = signal.SIGINT
    # This ends every backend at once with no checkpoint. SIGKILL would reach only their parent.
    kill_signal = signal.SIGQUIT

    @property
    def url(self):
        return f"postgresql://agentdock:{PASSWORD}@{HOST}:{self.port}/postgres"

    def _prepare(self):
        if self._user and not all(folder.stat().st_mode & 0o001 for folder in self.binary.parents):
            self._copy_installation()
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = "-D data -U agentdock --pwfile=password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        if self._spawn(self.binary.with_name("initdb"), *options.split()).wait():
            raise self._failure()

    def _copy_installation(self):
        """Bring the programs out of a folder that the server's user can't enter, such as root's home."""
        source, target = self.binary.parents[1], self.folder / "installation"
        for part in ("lib", "share"):
            shutil.copytree(source / part, target / part, symlinks=True)
        (target / "bin").mkdir()
        for name in ("initdb", "postgres"):
            # A conda build holds its folder's path, in strings that are padded so that it can be replaced.
            program = re.sub(
                re.escape(bytes(source)) + rb"[^\0]*\0+",
                lambda old: (
                    old[0].replace(bytes(source), bytes(target)).ljust(len(old[0]), b"\0")[: len(old[0])]
                ),
                (source / "bin" / name).read_bytes(),
            )
            self.binary = target / "bin" / name
            self.binary.write_bytes(program)
            self.binary.chmod(0o755)

    def _arguments(self):
        # A shutdown waits for a client that has connected and said nothing, as a blocked test's may have.
        patience = "--authentication_timeout=20"
        return ["-D", "data", "-h", HOST, "-p", self.port, "-k", "", "-N", 200, patience]

    def _is_ready(self):
        return "ready" in (self.folder / "data" / "postmaster.pid").read_text().split()


class PostgresStandby(PostgresServer):
    """A copy of a `PostgresServer` that follows it until it is promoted."""

    def __init__(self, primary):
        super().__init__()
        self.primary, self.binary = primary, primary.binary

    def _prepare(self):
        backup = [find_program("postgres").with_name("pg_basebackup"), "-d", self.primary.url]
        subprocess.run([*backup, "-D", self.folder / "data", "-R", "-c", "fast", "--no-sync"], check=True)
        if self._user:
            for path in self.folder.rglob("*"):
                os.chown(path, self._user["user"], self._user["group"])

    def _is_ready(self):
        return bool({"ready", "standby"} & {*(self.folder / "data" / "postmaster.pid").read_text().split()})


class PgBouncer(Server):
    """A pooler in transaction mode, in front of a `PostgresServer`."""

    program = "pgbouncer"
    refuses_root = True

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres

    @property
    def url(self):
        return f"postgresql://agentdock:{PASSWORD}@{HOST}:{self.port}/postgres"

    def _prepare(self):
        files = {
            "users.txt": ['"agentdock" "' + PASSWORD + '"'],
            "pgbouncer.ini": [
                "[databases]",
                f"* = host={HOST} port={self.postgres.port}",
                "[pgbouncer]",
                f"listen_addr = {HOST}",
                f"listen_port = {self.port}",
                "unix_socket_dir =",
                "auth_type = scram-sha-256",
                "auth_file = users.txt",
                "pool_mode = transaction",
                "max_client_conn = 500",
                "server_login_retry = 1",
                # A few connections, taken in turn, expose anything that relies on a session's state.
                "default_pool_size = 4",
                "server_round_robin = 1",
            ],
        }
        for name, lines in files.items():
            (self.folder / name).write_text("\n".join(lines) + "\n")
            (self.folder / name).chmod(0o644)

    def _arguments(self):
        return ["pgbouncer.ini"]


class MongoDBServer(Server):
    program = "mongod"

    @property
    def url(self):
        return f"mongodb://{HOST}:{self.port}/"

    def _arguments(self):
        options = "--dbpath . --nounixsocket --quiet --wiredTigerCacheSizeGB 1"
        return ["--bind_ip", HOST, "--port", self.port, *options.split()]


class MongoDBReplicaSet(MongoDBServer):
    """A replica set of one member."""

    @property
    def url(self):
        return f"{super().url}?replicaSet=agentdock"

    def _arguments(self):
        return [*super()._arguments(), "--replSet", "agentdock"]

    def _is_ready(self):
        import pymongo

        with pymongo.MongoClient(HOST, self.port, directConnection=True) as client:
            if client.local.system.replset.find_one() is None:
                members = [{"_id": 0, "host": f"{HOST}:{self.port}"}]
                client.admin.command("replSetInitiate", {"_id": "agentdock", "members": members})
            return client.admin.command("hello")["isWritablePrimary"]


class MongoDBMember(MongoDBServer):
    """A member of a replica set that the test initiates."""

    def _arguments(self):
        return [*super()._arguments(), "--replSet", "agentdock"]


class RedisServer(Server):
    program = "redis-server"

    @property
    def url(self):
        return f"redis://:{PASSWORD}@{HOST}:{self.port}"

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)

    def _arguments(self):
        persistence = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        return ["--bind", HOST, "--port", self.port, "--requirepass", PASSWORD, *persistence]

    def _is_ready(self):
        with self.client() as client:
            return not client.info("persistence")["loading"]


class RedisNode(RedisServer):
    """A server that can join a cluster."""

    def _prepare(self):
        self.bus_port = free_port()

    def _arguments(self):
        return [*super()._arguments(), "--cluster-enabled", "yes", "--cluster-port", self.bus_port]


class RedisCluster:
    """Three primaries that share the slots, with the methods of a `Server`."""

    def __init__(self):
        self.nodes = [RedisNode() for _ in range(3)]
        self.url = self.nodes[0].url.replace("redis:", "redis+cluster:")

    __enter__, __exit__, restart = Server.__enter__, Server.__exit__, Server.restart

    def start(self):
        for index, node in enumerate(self.nodes):
            new = node.process is None
            node.start()
            if new:
                self._join(index, node)
        for node in self.nodes:
            with node.client() as client:
                deadline = time.monotonic() + 60
                while client.cluster("INFO")["cluster_state"] != "ok":
                    if time.monotonic() > deadline:
                        raise node._failure()
                    time.sleep(0.05)

    def stop(self):
        for node in self.nodes:
            node.stop()

    def kill(self):
        for node in self.nodes:
            node.kill()

    def close(self):
        for node in self.nodes:
            node.close()

    def _join(self, index, node):
        slots = range(16384 * index // 3, 16384 * (index + 1) // 3)
        with node.client() as client:
            client.cluster("ADDSLOTS", *slots)
            for earlier in self.nodes[:index]:
                client.cluster("MEET", HOST, earlier.port, earlier.bus_port)
