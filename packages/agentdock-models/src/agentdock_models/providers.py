"""Builds each provider's driver from a constructor's arguments and the environment."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, cast

from agentdock_contracts import InvalidArgumentError, Json

from .catalog import CatalogEntry
from .chat_completions import ChatCompletionsDriver
from .driver import Driver
from .http import Endpoint, parse_url
from .ollama import OllamaDriver
from .options import CallOptions, ModelOptions
from .responses import ResponsesDriver

# These have no Chat Completions at all, or refuse tools there at their default reasoning effort.
_NEEDS_RESPONSES = re.compile(
    r"^(gpt-|o\d).*-(pro|deep-research)\b|codex|^computer-use|^gpt-(5\.([6-9]|\d\d)|[6-9]|[12]\d)"
)
_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_RESPONSES_PARAMS = {"reasoning", "text", "include", "truncation", "max_output_tokens"}


def openai(
    name: str, api_key: str | None, base_url: str | None, api: str | None, options: ModelOptions
) -> Driver:
    if api not in (None, "chat", "responses"):
        raise InvalidArgumentError(f"api must be 'chat' or 'responses', not {api!r}.")
    base_url = base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    api_key = _key(api_key, "OPENAI_API_KEY", "OpenAI")
    # The environment's account goes with the environment's key, and not with a tenant's.
    account = _ACCOUNT if api_key == (os.environ.get("OPENAI_API_KEY") or api_key) else {}
    headers = {header: value for header, variable in account.items() if (value := os.environ.get(variable))}
    needed = _NEEDS_RESPONSES.search(name) or not _RESPONSES_PARAMS.isdisjoint(options.get("params", ()))
    responses = api == "responses" if api else needed
    path = "/responses" if responses else "/chat/completions"
    return (ResponsesDriver if responses else ChatCompletionsDriver)(
        Endpoint(base_url, path, api_key=api_key, headers={**headers, **options.get("headers", {})}),
        provider="openai",
        name=name,
        params=_params(options, "max_output_tokens" if responses else "max_completion_tokens"),
        options=options,
        catalog=CatalogEntry(name, provider_id="openai"),
    )


def openrouter(name: str, api_key: str | None, base_url: str | None, options: ModelOptions) -> Driver:
    base_url = base_url or os.environ.get("OPENROUTER_BASE_URL") or "https://openrouter.ai/api/v1"
    api_key = _key(api_key, "OPENROUTER_API_KEY", "OpenRouter")
    return _chat("openrouter", name, api_key, base_url, options, CatalogEntry(name, provider_id="openrouter"))


def openai_compatible(name: str, api_key: str | None, base_url: str, options: ModelOptions) -> Driver:
    url = parse_url(base_url)
    # A local server has no price list, and a model's name says nothing of the window that it is served with.
    catalog = CatalogEntry(
        name, url=str(url.with_user(None).with_query(None)) if url.scheme == "https" else None
    )
    return _chat("openai-compatible", name, api_key, base_url, options, catalog)


def _chat(
    provider: str, name: str, api_key: str | None, base_url: str, options: ModelOptions, catalog: CatalogEntry
) -> Driver:
    return ChatCompletionsDriver(
        Endpoint(base_url, "/chat/completions", api_key=api_key, headers=options.get("headers", {})),
        provider=provider,
        name=name,
        params=_params(options, "max_tokens"),
        options=options,
        catalog=catalog,
    )


def ollama(name: str, api_key: str | None, base_url: str | None, options: ModelOptions) -> Driver:
    params = options.get("params", {})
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


def from_langchain(chat_model: object, options: CallOptions) -> Driver:
    from .langchain import LangChainDriver, unwrapped
    from .langchain_private import is_ollama

    model, bound = unwrapped(chat_model)
    if is_ollama(model):
        return _from_chat_ollama(model, bound, options)
    return LangChainDriver(model, bound, options)


def _from_chat_ollama(model: Any, bound: dict[str, Any], options: CallOptions) -> Driver:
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


def _key(given: str | None, variable: str, provider: str) -> str:
    # A tenant's empty key must not become the application's own.
    key = os.environ.get(variable) if given is None else given
    if not key or (isinstance(key, str) and key.isspace()):
        raise InvalidArgumentError(
            f"{provider} needs an API key. Pass one as api_key, or leave that out and set {variable}."
        )
    return key


def _params(options: ModelOptions, max_tokens_key: str) -> Mapping[str, Json]:
    named = {"temperature": options.get("temperature"), max_tokens_key: options.get("max_tokens")}
    return {**named, **options.get("params", {})}
