"""Reviewers' accounts and sign-ins."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from secrets import token_urlsafe

from agentdock_checkpoint import Store

from ..errors import HubError, not_found
from ..projects import EVERY, check_name
from ..records import ALL, Record, Records, ref_of
from .keys import digest_of
from .passwords import Passwords

SIGN_IN_SECONDS = 7 * 86_400
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@+-]{0,99}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Reviewer:
    """Someone who may read sessions, stop them and decide their changes."""

    name: str
    """Recorded with each decision."""
    projects: Collection[str] = ()
    """Those that wrapped clients report to. `"*"` among them stands for all."""

    def __post_init__(self) -> None:
        if not 0 < len(self.name) <= 200:
            raise HubError(422, "invalid_name", "A reviewer's name has 1 to 200 characters.")
        if isinstance(self.projects, str):
            raise HubError(422, "invalid_name", f"Give projects as a list, such as [{self.projects!r}].")
        for project in set(self.projects) - {EVERY}:
            check_name("a project", project)


class _Account(Record):
    collection = "hub-reviewers"

    name: str
    projects: list[str]
    password: str

    def tags(self) -> Iterable[str]:
        return [ALL]


class _SignIn(Record):
    collection = "hub-sign-ins"
    lifetime = SIGN_IN_SECONDS

    name: str
    password_digest: str
    """Of the salted hash, so a new password, or a new account of the same name, ends the sign-in."""


class _SetUpLink(Record):
    collection = "hub-set-up-links"
    lifetime = 3600


class Reviewers:
    """The hub's own accounts. A name is the same in upper and lower case."""

    def __init__(self, store: Store) -> None:
        self._accounts = Records(store, _Account)
        self._sign_ins = Records(store, _SignIn)
        self._links = Records(store, _SetUpLink)
        self._passwords = Passwords(store)

    async def add(self, name: str, password: str, *, projects: Collection[str]) -> None:
        """Make an account that sees `projects`, or all of them with `["*"]`."""
        await self._store(await self._account(name, password, projects))

    async def update(
        self, name: str, *, password: str | None = None, projects: Collection[str] | None = None
    ) -> None:
        """Replace the password, which ends the reviewer's sign-ins, or the projects."""
        changes: dict[str, object] = {}
        if projects is not None:
            changes["projects"] = sorted(Reviewer(name=name, projects=projects).projects)
        if password is not None:
            changes["password"] = await self._passwords.hash(password)
        if not await self._accounts.update(_key(name), lambda account: account.but(**changes)):
            raise not_found("reviewer")

    async def remove(self, name: str) -> None:
        """Delete the account and end its sign-ins. Its decisions keep its name."""
        if not await self._accounts.delete(_key(name)):
            raise not_found("reviewer")

    async def list(self) -> list[Reviewer]:
        """All accounts, by name."""
        found = [Reviewer(name=each.name, projects=each.projects) async for each in self._accounts.scan(ALL)]
        return sorted(found, key=lambda reviewer: reviewer.name)

    async def set_up_token(self) -> str | None:
        """While there is no account: a secret with which the first can be made, once and within an hour."""
        if await self._exist():
            return None
        token = token_urlsafe(24)
        await self._links.put(digest_of(token), _SetUpLink())
        return token

    async def set_up(self, token: str, name: str, password: str) -> None:
        """Make the first account, which sees all projects."""
        if await self._links.get(digest_of(token)):
            # Made before the link is used up, so that a password which is too short doesn't cost it.
            account = await self._account(name, password, [EVERY])
            if await self._links.delete(digest_of(token)) and not await self._exist():
                return await self._store(account)
        raise HubError(403, "invalid_link", "This link has expired or was used. Sign in, or restart the hub.")

    async def sign_in(self, name: str, password: str, *, address: str) -> str:
        """The secret for a cookie. Failures are limited by name and by the client's `address`."""
        async with self._passwords.attempt(name.lower(), address):
            account = await self._accounts.get(_key(name))
            matches = await self._passwords.matches(password, account.password if account else None)
            if account is None or not matches:
                raise HubError(401, "wrong_password", "The name or password is wrong.")
        token = token_urlsafe(32)
        await self._sign_ins.put(
            digest_of(token), _SignIn(name=name, password_digest=digest_of(account.password))
        )
        return token

    async def sign_out(self, token: str) -> None:
        """End the sign-in that has this secret."""
        await self._sign_ins.delete(digest_of(token))

    async def signed_in_with(self, token: str) -> Reviewer | None:
        """The reviewer, with their current projects, if the sign-in still holds."""
        sign_in = await self._sign_ins.get(digest_of(token))
        account = await self._accounts.get(_key(sign_in.name)) if sign_in else None
        if sign_in and account and sign_in.password_digest == digest_of(account.password):
            return Reviewer(name=account.name, projects=account.projects)
        return None

    async def _exist(self) -> bool:
        return bool(await self._accounts.query([ALL], limit=1))

    async def _account(self, name: str, password: str, projects: Collection[str]) -> _Account:
        if not _NAME.fullmatch(name):
            message = "A name has up to 100 letters, digits and . _ @ + -, and starts with a letter or digit."
            raise HubError(422, "invalid_name", message)
        allowed = sorted(Reviewer(name=name, projects=projects).projects)
        return _Account(name=name, projects=allowed, password=await self._passwords.hash(password))

    async def _store(self, account: _Account) -> None:
        if not await self._accounts.put(_key(account.name), account):
            raise HubError(409, "name_taken", f"There is already a reviewer named {account.name}.")


def _key(name: str) -> str:
    return ref_of(name.lower())
