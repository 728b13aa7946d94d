"""Where webhooks may go, and how they are signed."""

import hmac
import re
import socket
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from yarl import URL

from ..guards import is_loopback, refuse_bare_text

_TRANSLATED = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True, slots=True, kw_only=True)
class Webhooks:
    """The rules for the `webhook` of a run or a cron."""

    secret: str | None = field(default=None, repr=False)
    """Signs each request as Standard Webhooks describes: `whsec_`, then 24 or more bytes in base64."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    require_https: bool = True
    allow_loopback: bool = False
    allow_private: bool = False
    """Allows private networks. Link-local addresses, where clouds keep credentials, stay refused."""
    allowed_domains: Sequence[str] = ()
    """If any are given, the only hosts allowed. `*.example.com` stands for its subdomains."""
    allowed_ports: Sequence[int] = ()
    max_url_length: int = 4096
    timeout: float = 10
    retry_delays: Sequence[float] = (5, 30, 300, 1800, 7200, 18_000, 36_000)
    """Seconds before each further attempt."""

    def __post_init__(self) -> None:
        refuse_bare_text("allowed_domains", self.allowed_domains)
        if self.secret is not None and len(self._key()) < 24:
            raise ValueError("The webhook secret must be whsec_ and then 24 or more random bytes in base64.")
        for name, value in self.headers.items():
            if not (_HEADER_NAME.fullmatch(name) and value.isprintable()):
                raise ValueError(f"The webhook header {name!r} has a character that a header can't hold.")
        if self.headers and not self.allowed_domains:
            raise ValueError(
                "The webhook headers would go to any URL that a client names. "
                'Set allowed_domains, to ["*"] if they hold no secret.'
            )

    def objection(self, address: str) -> str | None:
        """Why the URL is refused, as far as its text shows. It looks nothing up."""
        if len(address) > self.max_url_length:
            return f"It is longer than {self.max_url_length} characters."
        try:
            url = URL(address)
            host, port = (url.raw_host or "").lower().rstrip("."), url.port
        except ValueError:
            return "It isn't a URL."
        if url.scheme not in ("http", "https") or not host or not address.isprintable():
            return "It must be a whole http or https URL."
        if (literal := _literal(host)) and not self.may_connect(literal):
            return "It points to an address that isn't public."
        if self.require_https and url.scheme != "https":
            return "It must use https."
        if self.allowed_domains and not any(_is_in(host, domain) for domain in self.allowed_domains):
            return "Its host isn't among the allowed domains."
        if self.allowed_ports and port not in self.allowed_ports:
            return "Its port isn't among the allowed ports."
        return None

    def may_connect(self, host: str) -> bool:
        """Whether a connection to this IP address is allowed."""
        address = _unwrapped(ip_address(host))
        if address.is_loopback:
            return self.allow_loopback
        if address.is_link_local or address.is_multicast or address.is_unspecified or address.is_reserved:
            return False
        public = address.is_global and (address.version == 4 or address in _GLOBAL_UNICAST)
        return public or self.allow_private

    def signed_headers(self, message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
        """A request's headers, with its signature if there is a `secret`."""
        headers = {"webhook-id": message_id, "webhook-timestamp": str(timestamp)}
        if self.secret is not None:
            digest = hmac.digest(self._key(), f"{message_id}.{timestamp}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{b64encode(digest).decode()}"
        return {**self.headers, "Content-Type": "application/json", **headers}

    def _key(self) -> bytes:
        try:
            return b64decode((self.secret or "").removeprefix("whsec_"), validate=True)
        except ValueError:
            return b""


def _literal(host: str) -> str | None:
    """The IP address that a host spells, in any of the ways that a resolver accepts."""
    try:
        return str(ip_address(host)) if ":" in host else socket.inet_ntoa(socket.inet_aton(host))
    except (OSError, ValueError):
        return "127.0.0.1" if is_loopback(host) else None


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 one leads to, if it carries one."""
    if isinstance(address, IPv4Address):
        return address
    if address in _TRANSLATED:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_in(host: str, domain: str) -> bool:
    return (
        host.endswith(domain[1:].lower())
        if domain == "*" or domain.startswith("*.")
        else host == domain.lower()
    )
