"""Builds each provider's driver from a constructor's arguments and the environment."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, cast

from agentdock_contracts import InvalidArgumentError, Json

from .anthropic import AnthropicDriver, default_max_tokens
from .caching import cache_control, refuse_cache_settings
from .catalog import CatalogEntry
from .chat_completions import ChatCompletionsDriver
from .driver import Driver
from .http import Endpoint, parse_url
from .ollama import OllamaDriver
from .options import ModelOptions, RequestOptions
from .reasoning import claude_thinking, nearest, openai_effort
from .responses import ResponsesDriver

# These have no Chat Completions at all, or refuse tools there at their default reasoning effort.
_NEEDS_RESPONSES = re.compile(
    r"^(gpt-|o\d).*-(pro|deep-research)\b|codex|^computer-use|^gpt-(5\.([6-9]|\d\d)|[6-9]|[12]\d)"
)
# These refuse tools there as soon as an effort is set.
_REASONS_IN_RESPONSES = re.compile(r"^gpt-5\.[45]")
_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_RESPONSES_PARAMS = {"reasoning", "text", "include", "truncation", "max_output_tokens"}


def openai(
    name: str, api_key: str | None, base_url: str | None, api: str | None, options: ModelOptions
) -> Driver:
    base_url = base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    api_key = required_key(api_key, "OpenAI", "OPENAI_API_KEY")
    refuse_cache_settings(options, name)
    # The environment's account goes with the environment's key, and not with a tenant's.
    account = _ACCOUNT if api_key == (os.environ.get("OPENAI_API_KEY", "").strip() or api_key) else {}
    headers = {header: value for header, variable in account.items() if (value := os.environ.get(variable))}
    responses = needs_responses(name, api, options)
    path = "/responses" if responses else "/chat/completions"
    params = _params(options, "max_output_tokens" if responses else "max_completion_tokens")
    return (ResponsesDriver if responses else ChatCompletionsDriver)(
        Endpoint(base_url, path, api_key=api_key, headers={**headers, **options.get("headers", {})}),
        provider="openai",
        name=name,
        params=with_openai_effort(params, name, options, responses=responses),
        options=options,
        catalog=CatalogEntry(name, provider_id="openai"),
    )


def needs_responses(name: str, api: str | None, options: ModelOptions) -> bool:
    """Whether a model of OpenAI is called through the Responses API."""
    if api not in (None, "chat", "responses"):
        raise InvalidArgumentError(f"api must be 'chat' or 'responses', not {api!r}.")
    if api:
        return api == "responses"
    params = options.get("params", {})
    reasons = options.get("reasoning_effort") or (
        "reasoning_effort" in params and _REASONS_IN_RESPONSES.match(name)
    )
    return bool(reasons or _NEEDS_RESPONSES.search(name) or not _RESPONSES_PARAMS.isdisjoint(params))


def with_openai_effort(
    params: Mapping[str, Json], name: str, options: ModelOptions, *, responses: bool
) -> dict[str, Json]:
    """The parameters with the effort under the name that the API has for it."""
    rest, effort = dict(params), options.get("reasoning_effort")
    if not (level := rest.pop("reasoning_effort", None) or (effort and openai_effort(name, effort))):
        return rest
    return _under({"reasoning": {"effort": level}} if responses else {"reasoning_effort": level}, rest)


def anthropic(
    name: str, api_key: str | None, base_url: str | None, citations: bool, options: ModelOptions
) -> Driver:
    base_url = base_url or os.environ.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com"
    # As in Anthropic's SDK, the token is for gateways, and the key comes first.
    token = api_key is None and not os.environ.get("ANTHROPIC_API_KEY")
    api_key = required_key(api_key, "Anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    headers = {"anthropic-version": "2023-06-01", **options.get("headers", {})}
    params = _params(options, "max_tokens")
    params["max_tokens"] = params["max_tokens"] or default_max_tokens(name)
    driver = AnthropicDriver(
        Endpoint(
            base_url,
            "/v1/messages",
            api_key=api_key,
            headers=headers,
            key_header=None if token else "x-api-key",
        ),
        provider="anthropic",
        name=name,
        params=with_claude_thinking(params, name, options, max_tokens=params["max_tokens"]),
        options=options,
        catalog=CatalogEntry(name, provider_id="anthropic"),
        cache_control=cache_control(options),
    )
    if citations:
        driver.cite_documents()
    return driver


def with_claude_thinking(
    params: Mapping[str, Json], name: str, options: ModelOptions, *, max_tokens: int
) -> dict[str, Json]:
    """The fields of a request to Claude, with those that stand for the effort."""
    effort = options.get("reasoning_effort")
    fields = _under(claude_thinking(name, effort, max_tokens) if effort else {}, params)
    if _forces_a_call(options) and (fields.get("thinking") or {}).get("type") == "enabled":
        raise InvalidArgumentError(f"{name} can't both reason and be made to call a tool. Leave one out.")
    return fields


def openrouter(name: str, api_key: str | None, base_url: str | None, options: ModelOptions) -> Driver:
    base_url = base_url or os.environ.get("OPENROUTER_BASE_URL") or "https://openrouter.ai/api/v1"
    api_key = required_key(api_key, "OpenRouter", "OPENROUTER_API_KEY")
    effort = options.get("reasoning_effort")
    return ChatCompletionsDriver(
        Endpoint(base_url, "/chat/completions", api_key=api_key, headers=options.get("headers", {})),
        provider="openrouter",
        name=name,
        params=_under({"reasoning": {"effort": effort}} if effort else {}, _params(options, "max_tokens")),
        options=options,
        catalog=CatalogEntry(name, provider_id="openrouter"),
        cache_control=cache_control(options, default="anthropic/" in name),
    )


def openai_compatible(name: str, api_key: str | None, base_url: str, options: ModelOptions) -> Driver:
    url = parse_url(base_url)
    # A local server has no price list, and a model's name says nothing of the window that it is served with.
    listed_at = str(url.with_user(None).with_query(None)) if url.scheme == "https" else None
    return ChatCompletionsDriver(
        Endpoint(base_url, "/chat/completions", api_key=api_key, headers=options.get("headers", {})),
        provider="openai-compatible",
        name=name,
        params={"reasoning_effort": options.get("reasoning_effort"), **_params(options, "max_tokens")},
        options=options,
        catalog=CatalogEntry(name, url=listed_at),
        # An unknown server may refuse the marks.
        cache_control=cache_control(options, default=False),
    )


def ollama(name: str, api_key: str | None, base_url: str | None, options: ModelOptions) -> Driver:
    refuse_cache_settings(options, name)
    if _forces_a_call(options):
        raise InvalidArgumentError(
            "Ollama can't make a model call a tool. tool_choice may be 'auto' or 'none'."
        )
    params = options.get("params", {})
    if effort := options.get("reasoning_effort"):
        # gpt-oss takes a level and can't stop reasoning. The other models have a switch.
        think = nearest(effort, ("low", "medium", "high")) if "gpt-oss" in name else effort != "none"
        params = {"think": think, **params}
    if not isinstance(params.get("options", {}), dict):
        raise InvalidArgumentError("params['options'] must be a dict, such as {'top_k': 20}.")
    named = {
        "temperature": options.get("temperature"),
        "num_predict": options.get("max_tokens"),
        "num_ctx": options.get("context_window"),
    }
    settings = {key: value for key, value in named.items() if value is not None} | params.get("options", {})
    host = _ollama_host(base_url or os.environ.get("OLLAMA_HOST", "").strip())
    api_key = os.environ.get("OLLAMA_API_KEY") if api_key is None else api_key
    return OllamaDriver(
        Endpoint(host, "/api/chat", api_key=api_key, headers=options.get("headers", {})),
        provider="ollama",
        name=name,
        params={**params, "options": settings},
        options=options,
        catalog=CatalogEntry(name),
    )


def _ollama_host(host: str) -> str:
    """Ollama's own tools take an address without its scheme, host or port."""
    if "://" in host:
        return host
    url = parse_url(f"http://127.0.0.1{host}" if host[:1] in ("", ":") else f"http://{host}")
    return str(url.with_port(url.explicit_port or 11434))


def from_langchain(chat_model: object, options: RequestOptions) -> Driver:
    from .langchain import LangChainDriver, unwrapped
    from .langchain_private import is_ollama

    model, bound = unwrapped(chat_model)
    if is_ollama(model):
        return _from_chat_ollama(model, bound, options)
    return LangChainDriver(model, bound, options)


def _from_chat_ollama(model: Any, bound: dict[str, Any], options: RequestOptions) -> Driver:
    """Take a `ChatOllama`'s settings and leave its conversions, which alter schemas and arguments."""
    from .langchain_private import ollama_request

    unused = {*(model.client_kwargs or ()), *(model.async_client_kwargs or ())} - {"headers"}
    if routes := sorted(unused & {"proxy", "transport", "mounts"}):
        raise InvalidArgumentError(
            f"Agentdock calls Ollama itself, so prompts would bypass ChatOllama's {routes[0]!r}. "
            "Remove it, and set HTTP_PROXY or HTTPS_PROXY."
        )
    unused |= {name for name in ("callbacks", "rate_limiter") if getattr(model, name)}
    if unused:
        message = (
            f"Agentdock calls Ollama itself, so these settings of ChatOllama have no effect: {sorted(unused)}"
        )
        warnings.warn(message, stacklevel=4)
    base_url, headers, params = ollama_request(model, bound)
    own = ("accept", "accept-encoding", "connection", "user-agent")
    settings = ModelOptions(
        params={key: value for key, value in params.items() if key not in ("model", "messages", "stream")},
        headers={key: value for key, value in headers.items() if key not in own},
    )
    return ollama(params["model"], None, base_url, cast(ModelOptions, {**settings, **options}))


def required_key(given: str | None, provider: str, *variables: str) -> str:
    """The given key, or the environment's. A tenant's empty key must not become the application's own."""
    key = next(filter(None, map(os.environ.get, variables)), None) if given is None else given
    if not key or (isinstance(key, str) and key.isspace()):
        raise InvalidArgumentError(
            f"{provider} needs an API key. Pass one as api_key, or leave that out and set {variables[0]}."
        )
    return key.strip() if isinstance(key, str) else key


def _forces_a_call(options: ModelOptions) -> bool:
    return options.get("tool_choice") not in (None, "auto", "none")


def _params(options: ModelOptions, max_tokens_key: str) -> dict[str, Json]:
    named = {"temperature": options.get("temperature"), max_tokens_key: options.get("max_tokens")}
    return {**named, **options.get("params", {})}


def _under(translated: Mapping[str, Json], params: Mapping[str, Json]) -> dict[str, Json]:
    """An option's fields together with `params`, which win. Both may fill one object, such as `reasoning`."""
    merged = {**translated, **params}
    for key, ours in translated.items():
        if isinstance(theirs := params.get(key), dict) and isinstance(ours, dict) and "type" not in theirs:
            merged[key] = ours | theirs
    return merged
