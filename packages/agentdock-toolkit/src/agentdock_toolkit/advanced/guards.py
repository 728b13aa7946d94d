"""The rules that guardrails apply to a text."""

import re
import unicodedata
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from agentdock_contracts import InvalidArgumentError

Action: TypeAlias = Literal["block", "filter", "retry"]
Check: TypeAlias = Callable[[str], bool | str | Awaitable[bool | str]]
Filter: TypeAlias = Callable[[str], str | Awaitable[str]]

_REDACTED = "[redacted]"
_GAP = r"[ \t\u00a0\u2009-\u2013\u202f-]{0,2}"
# Each begins at a boundary or has bounded repeats, so that a search takes linear time.
_KINDS = {
    "private_key": r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?s:.*?)(?:-----END [A-Z ]{1,60}-----|\Z)",
    "api_key": (
        r"(?<![A-Za-z0-9])(?:sk-[\w-]{20,}|[sr]k_(?:live|test)_\w{16,}|gh[pousr]_\w{30,}|github_pat_\w{30,}"
        r"|glpat-[\w-]{20,}|xox[abeprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35})"
    ),
    "email": r"(?<![\w.%+-])[\w.%+-]++@(?:[\w-]{1,63}\.){1,8}[^\W\d_]{2,}",
    # It looks ahead, so that a number which fails the checksum, such as a year, can't hide a card after it.
    "card": (
        r"(?<!\d)(?<!\d\.)"
        rf"(?=([2-6]\d{{3}}(?:(?:{_GAP}\d{{4}}){{3}}|{_GAP}\d{{6}}{_GAP}\d{{4,5}}))(?!\d))"
    ),
    "ssn": r"(?<![\d-])\d{3}-\d{2}-\d{4}(?!-?\d)",
    "phone": r"(?<![\w+])(?:\+\d(?:[ ().-]{0,2}\d){7,14}|(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4})(?!\d)",
}
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")


@dataclass(frozen=True, kw_only=True)
class Guard:
    """One rule. Make it with `content_guard`, `topic_guard`, `length_guard` or `custom_guard`."""

    name: str
    check: Check
    action: Action
    filter: Filter | None = None
    tool_calls: bool = False
    """On output, the rule also holds for the arguments of tool calls."""
    about_size: bool = False
    """The rule says nothing of reasoning, and comes last, so that its cut can't hide half a secret."""

    def __post_init__(self) -> None:
        if self.action not in ("block", "filter", "retry"):
            raise InvalidArgumentError(
                f'There is no action {self.action!r}. Use "block", "filter" or "retry".'
            )
        if not callable(self.check):
            raise InvalidArgumentError(f"The check of guard {self.name!r} must be a function of the text.")
        if self.action == "filter" and not callable(self.filter):
            raise InvalidArgumentError(
                f"To filter, guard {self.name!r} needs filter=, a function of the text."
            )


def content_guard(
    *kinds: str,
    patterns: Iterable[str | re.Pattern[str]] = (),
    action: Action = "filter",
    tool_calls: bool = True,
) -> Guard:
    """Secrets and personal data, which `"filter"` replaces with `[redacted]`.

    The kinds are `private_key`, `api_key`, `email`, `card`, `ssn` and `phone`; `patterns` are regular
    expressions of your own. With neither, it looks for every kind.
    """
    if unknown := [kind for kind in kinds if kind not in _KINDS]:
        raise InvalidArgumentError(f"There is no kind {unknown[0]!r}. There are {', '.join(_KINDS)}.")
    own = [("a forbidden pattern", _compiled(pattern)) for pattern in _several("patterns", patterns)]
    chosen = [kind for kind in _KINDS if kind in kinds or not (kinds or own)]
    rules = [(kind, re.compile(_KINDS[kind])) for kind in chosen] + own

    def spans(text: str) -> list[tuple[int, int, str]]:
        return sorted(
            (*match.span(1 if kind == "card" else 0), kind)
            for kind, pattern in rules
            for match in pattern.finditer(text)
            if (_passes_luhn(match[1]) if kind == "card" else match[0])
        )

    def check(text: str) -> bool | str:
        found = dict.fromkeys(kind for *_, kind in spans(text))
        return f"It contains: {', '.join(found)}." if found else True

    def redact(text: str) -> str:
        # All are found before any is replaced, so that matches which overlap are removed whole.
        kept, position = [], 0
        for start, end, _ in spans(text):
            if start >= position:
                kept.append(text[position:start])
            position = max(position, end)
        return _REDACTED.join([*kept, text[position:]])

    return Guard(name="content", check=check, action=action, filter=redact, tool_calls=tool_calls)


def topic_guard(blocked: Iterable[str], *, action: Action = "block", tool_calls: bool = False) -> Guard:
    """Words or phrases that must not occur, in any case, width or spacing. `"filter"` redacts them."""
    topics = [
        _plain(topic).split() if isinstance(topic, str) else [] for topic in _several("blocked", blocked)
    ]
    if not topics or not all(topics):
        raise InvalidArgumentError("topic_guard needs one or more topics, each a word or a phrase.")
    phrases = sorted(map(_phrase, topics), key=len, reverse=True)
    pattern = re.compile("|".join(phrases), re.IGNORECASE)
    return Guard(
        name="topic",
        check=lambda text: not pattern.search(_plain(text)) or "It mentions a blocked topic.",
        action=action,
        filter=lambda text: pattern.sub(_REDACTED, _plain(text)),
        tool_calls=tool_calls,
    )


def length_guard(
    *, max_chars: int | None = None, max_words: int | None = None, action: Action = "block"
) -> Guard:
    """A limit on characters, on words, or on both. `"filter"` cuts the text there."""
    limits = {
        unit: most for unit, most in {"characters": max_chars, "words": max_words}.items() if most is not None
    }
    if not limits or any(type(most) is not int or most < 1 for most in limits.values()):
        raise InvalidArgumentError("length_guard needs max_chars or max_words, as a whole number from 1.")
    reason = f"It is longer than {' or '.join(f'{most:,} {unit}' for unit, most in limits.items())}."

    def cut(text: str) -> str:
        if max_words and len(words := text.split(maxsplit=max_words)) > max_words:
            text = text[: -len(words[-1])].rstrip()
        return text[:max_chars]

    return Guard(
        name="length",
        check=lambda text: cut(text) == text or reason,
        action=action,
        filter=cut,
        about_size=True,
    )


def custom_guard(
    name: str,
    check: Check,
    *,
    action: Action = "block",
    filter: Filter | None = None,
    tool_calls: bool = False,
) -> Guard:
    """A rule of your own. `check(text)`, sync or async, returns `True`, or else `False` or the reason.

    The reason is stored, and on a retry the model is told it, so keep the text out of it.
    """
    if filter is not None and action != "filter":
        raise InvalidArgumentError(f'The filter of guard {name!r} needs action="filter".')
    return Guard(name=name, check=check, action=action, filter=filter, tool_calls=tool_calls)


def _several(name: str, values: Iterable[str | re.Pattern[str]]) -> list[str | re.Pattern[str]]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InvalidArgumentError(f"{name} must be a list, such as [{values!r}].")
    return list(values)


def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InvalidArgumentError(f"{pattern!r} is no regular expression: {error}.") from None


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return sum(sum(divmod(digit * (1 + place % 2), 10)) for place, digit in enumerate(digits)) % 10 == 0


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))


def _phrase(words: list[str]) -> str:
    """Matches whole words, except in scripts that have no case, many of which put no spaces between words."""
    first, last = words[0][0], words[-1][-1]
    letter = r"[0-9A-Za-z\u00c0-\u052f]"
    before = f"(?<!{letter})" if re.match(letter, first) else ""
    after = f"(?!{letter})" if re.match(letter, last) else ""
    return before + r"[\s_*-]++".join(map(re.escape, words)) + after
