"""Projects' API keys."""

import re
from collections.abc import Iterable
from datetime import datetime
from hashlib import sha256
from secrets import compare_digest, token_hex

from agentdock_checkpoint import Store, time_key
from agentdock_contracts import Contract

from ..errors import HubError, not_found
from ..projects import Projects, check_name
from ..records import ALL, Record, Records, ref_of

KEY = re.compile(r"adk_(?P<id>[0-9a-f]{12})_[0-9a-f]{48}")


class KeyInfo(Contract):
    """What can be told of a key after it was made. `id` is the part between its underscores."""

    id: str
    project: str
    created_at: datetime


class _Key(KeyInfo, Record):
    collection = "hub-keys"

    digest: str

    def tags(self) -> Iterable[str]:
        return [ALL]

    def sort(self) -> str:
        return time_key(self.created_at.timestamp())


class Keys:
    """A key lets a client report to one project. It can read no session and decide nothing."""

    def __init__(self, store: Store, projects: Projects) -> None:
        self._records = Records(store, _Key)
        self._projects = projects

    async def create(self, project: str) -> str:
        """A new key, and the project too if it is new. Only a hash of the key is stored."""
        await self._projects.note(check_name("a project", project))
        id = token_hex(6)
        key = f"adk_{id}_{token_hex(24)}"
        record = _Key(id=id, project=project, created_at=await self._records.now(), digest=digest_of(key))
        await self._records.put(ref_of(id), record)
        return key

    async def list(self) -> list[KeyInfo]:
        """The keys that work, oldest first."""
        return [KeyInfo.model_validate(dict(key)) async for key in self._records.scan(ALL)]

    async def revoke(self, id: str) -> None:
        """Refuse the key from now on, in every process. `id` may also be the whole key."""
        whole = KEY.fullmatch(id)
        if not await self._records.delete(ref_of(whole["id"] if whole else id)):
            raise not_found("key")

    async def project_of(self, key: str) -> str:
        """The project that a key reports to."""
        parts = KEY.fullmatch(key)
        record = await self._records.get(ref_of(parts["id"])) if parts else None
        if record is None or not compare_digest(record.digest, digest_of(key)):
            raise HubError(401, "invalid_key", "The API key is missing, wrong or revoked.")
        return record.project


def digest_of(secret: str) -> str:
    """For random secrets, which are too long to guess and so need no slow hash."""
    return sha256(secret.encode(errors="replace")).hexdigest()
