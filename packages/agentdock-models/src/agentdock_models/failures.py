"""Sorts providers' failures into the codes that callers act on."""

import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz

from agentdock_contracts import Json, clean_text

from .exchange import ModelError

_MAX_MESSAGE_CHARS = 2_000
# Further on, a message may quote the request, and a user's words must not decide what kind of failure it is.
_REASON_CHARS = 300
_URL_LOGIN = re.compile(r"://[^\s/@]+@")
_SECRET_NAME = re.compile("auth|key|token|secret|cookie|sig|pass", re.IGNORECASE)

# No status tells an overflow from any other bad request, so it is known by each server's words.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|maximum context|(prompt|input) (is )?too long|prompt_too_long"
    r"|maximum (prompt|model) length|input token count.{0,40}exceeds|exceeded model token limit"
    r"|reduce the length of the messages|tokens exceed the configured limit",
    re.IGNORECASE,
)
# A 4xx is taken to be about what the request holds. The wordings below only find the exceptions to that, and
# a content filter that answers with another status.
_FILTERED = re.compile(
    r"content[ _](filter|policy|management|moderation)|moderation|\bflagged\b|guardrail|prohibited_content"
    r"|ResponsibleAIPolicy|data_?inspection_?failed|inappropriate content|safety (system|filter|check)",
    re.IGNORECASE,
)
_OUTAGE = re.compile(r"unavailable|timed? ?out|overloaded|rate.limit", re.IGNORECASE)
_WRONG_KEY = re.compile(
    r"(invalid|incorrect|missing|expired|no)[ _](x-)?api[ _-]?key|authentication_error|security token"
    r"|api[ _]key[ _](is )?(not valid|invalid|expired)",
    re.IGNORECASE,
)
_NO_ACCESS = re.compile(
    r"permission|access.?denied|(not|n't) have access|(not |un)auth(oriz|enticat)|credential|\bkey\b"
    r"|country|region|signature",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient[ _](quota|credit|balance|funds)|credit balance|billing_|api usage limits|budget_exceeded"
    r"|key limit exceeded|spending limit",
    re.IGNORECASE,
)
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|model_decommissioned|not_found_error model:|(unknown|invalid|not a valid) model\b"
    r"|\bmodel\b\S*( \S+)?( is| was| does)? not (found|exist)|model identifier is invalid",
    re.IGNORECASE,
)
_ABOUT_MEDIA = re.compile(
    r"\b(image|audio|video|file) (input|url)|\bfile\b.{1,80}not (found|exist)\b", re.IGNORECASE
)
_UNKNOWN_PATH = re.compile("not found|not allowed|invalid url|cannot post", re.IGNORECASE)
PATH_ADVICE = "Check the path of base_url: most end in /v1, but Anthropic's and Ollama's have no path."
# An error inside a stream has no status of its own, only a type or a code.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "request_too_large": 413,
    "insufficient_quota": 402,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "api_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "overloaded_error": 503,
    "billing_error": 402,
    "timeout_error": 504,
    "vector_store_timeout": 504,
    "bio_policy": 400,
    "misalignment_policy_violation": 400,
    # Bedrock's
    "validationexception": 400,
    "throttlingexception": 429,
    "internalserverexception": 500,
    "modelstreamerrorexception": 500,
    "modeltimeoutexception": 504,
    "serviceunavailableexception": 503,
}
# Groq answers so when the model has written a call that can't be read. Another try usually works.
_MODEL_SLIPPED = ("tool_use_failed", "output_parse_failed")


class ProviderError(ModelError):
    """A failure that says when to try again: after `retry_after` seconds, which is infinite for never."""

    retry_after: float | None = None
    filtered = False
    """Whether a content filter is the cause."""


def provider_error(
    body: Json, status: int | None = None, headers: Mapping[str, str] = {}, *, implied: int | None = None
) -> ModelError:
    """The error for a response with this status, or for an error object inside a stream.

    `implied` is the status that an exception's class stands for, where the real one is unknown.
    """
    detail = body[0] if isinstance(body, list) and body else body
    detail = detail.get("error") or detail if isinstance(detail, dict) else detail
    fields = detail if isinstance(detail, dict) else {"message": detail}
    message = str(fields.get("message") or fields.get("detail") or json.dumps(body, default=str))
    if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
        message += f" ({metadata['raw']})"  # OpenRouter keeps the upstream provider's words here.
    kinds = [str(fields.get("code")), str(fields.get("type"))]
    stated = [_status_of(kind) for kind in kinds]
    if kinds[0] in _MODEL_SLIPPED:
        return ProviderError(
            f"The model's reply was invalid: {message}", code="model_stream_cut", status=status
        )
    text = " ".join([*kinds, message])
    # A validation error lists the input that it objects to.
    quoted = isinstance(fields.get("message") or fields.get("detail"), list | dict)
    reason = "" if quoted else text[:_REASON_CHARS]
    meant = _meant(status or implied or stated[0] or stated[1], reason)
    code, cause = _cause(meant, text)
    # The advice comes first, since a long message is cut.
    said = f". {advice} It said" if (advice := _advice(meant, reason)) else ""
    error = ProviderError(
        f"{cause}{f' (HTTP {status})' if status else ''}{said}: {message}",
        code=code,
        status=status,
        refused=code == "agent_context_capacity" or _is_refusal(meant, reason),
    )
    error.filtered = _is_filtered(reason)
    error.retry_after = math.inf if meant == 402 or error.refused else _retry_after(headers)
    return error


def _status_of(kind: str) -> int | None:
    if kind.isdecimal():
        return int(kind)
    # The Responses API has a dozen codes for an image that it can't fetch or read.
    return _STATUS_OF_TYPE.get(kind.lower()) or (400 if "image" in kind.split("_") else None)


def _is_filtered(reason: str) -> bool:
    return bool(_FILTERED.search(reason)) and not _OUTAGE.search(reason)


def _meant(status: int | None, reason: str) -> int | None:
    """The usual status for this failure. Some providers answer 400 to a wrong key, or 500 to a prompt."""
    if _is_filtered(reason):
        return 400
    if _NO_CREDIT.search(reason):
        return 402
    return 401 if status in (None, 400) and _WRONG_KEY.search(reason) else status


def _is_refusal(status: int | None, reason: str) -> bool:
    match status:
        case 401 | 402 | 405 | 407 | 408 | 409 | 410 | 424 | None:
            return False
        case 403:
            about_account = _NO_ACCESS.search(reason) or _UNKNOWN_MODEL.search(reason)
            return not about_account or _ABOUT_MEDIA.search(reason) is not None
        case 404:  # OpenRouter's answer when none of a model's hosts takes the request's media.
            return _ABOUT_MEDIA.search(reason) is not None
        case 429:  # One request can be larger than all that the account may send in a minute.
            return "request too large" in reason.lower()
    return 400 <= status < 500 and not (_UNKNOWN_MODEL.search(reason) or "quota" in reason.lower())


def _cause(status: int | None, text: str) -> tuple[str, str]:
    if status == 429:
        return "model_rate_limited", "The provider's rate limit was reached"
    if status == 402:
        return "model_rate_limited", "The account's quota or credit is used up"
    if status in (401, 403):
        return "model_credentials", "The provider refused the API key or its permissions"
    if _OVERFLOW.search(text):
        return "agent_context_capacity", "The request is larger than the model's context window"
    if status is None or not 300 <= status < 600:
        return "model_failed", "The model call failed"
    if status >= 500 or status in (408, 409, 424):
        return "model_unavailable", "The provider is unavailable"
    return "model_request_invalid", "The provider refused the request"


def _advice(status: int | None, text: str) -> str | None:
    if status == 401:
        return "Check api_key or its environment variable, and that the key is one of this provider's."
    if status in (400, 404) and _UNKNOWN_MODEL.search(text):
        return "Check the model's name against the provider's list. Ollama needs `ollama pull` first."
    return PATH_ADVICE if status in (404, 405) and _UNKNOWN_PATH.search(text) else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value, milliseconds = headers.get("retry-after", ""), headers.get("retry-after-ms", "")
    try:
        seconds = float(milliseconds) / 1000 if milliseconds.replace(".", "", 1).isdecimal() else float(value)
    except ValueError:
        date = parsedate_tz(value)
        return max(0, mktime_tz(date) - time.time()) if date else None
    return seconds if seconds >= 0 else None


def secrets_in(settings: Mapping[str, object]) -> set[str]:
    """The credentials among headers or other settings, without a scheme such as `Bearer`."""
    values = [
        value for name, value in settings.items() if _SECRET_NAME.search(name) and isinstance(value, str)
    ]
    # Local servers take any word as a key, and hiding "x" would garble every message.
    return {secret for value in values if len(secret := value.strip().rpartition(" ")[2]) > 3}


def redacted(error: Exception, secrets: Iterable[str]) -> ProviderError:
    """A new error that holds no secret, and no link to the exceptions behind it, whose text might."""
    known = isinstance(error, ModelError)
    message = str(error) if known else f"The model call failed with {type(error).__name__}: {error}"
    message = _URL_LOGIN.sub("://", message)
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, "[redacted]")
    cause = error if isinstance(error, ModelError) else ModelError(message)
    message = clean_text(message[:_MAX_MESSAGE_CHARS])
    safe = ProviderError(message, code=cause.code, status=cause.status, refused=cause.refused)
    if isinstance(error, ProviderError):
        safe.retry_after, safe.filtered = error.retry_after, error.filtered
    return safe
