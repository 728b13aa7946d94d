"""Builds the models that are reached through LangChain's integrations, each of which is an extra."""

import os
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from typing import Any, cast

from pydantic import ValidationError

from agentdock_contracts import InvalidArgumentError

from .anthropic import default_max_tokens
from .driver import Driver
from .http import parse_url
from .langchain import LangChainDriver
from .options import ModelOptions, RequestOptions
from .providers import needs_responses, required_key, with_claude_thinking, with_openai_effort
from .reasoning import gemini_thinking, nearest

# The dated version that has both Chat Completions and Responses.
_AZURE_VERSION = "2025-04-01-preview"
_AZURE_TOKENS = ("azure_ad_token", "azure_ad_token_provider", "azure_ad_async_token_provider")
_AWS_KEYS = ("aws_access_key_id", "credentials_profile_name")


def azure(
    name: str,
    api_key: str | None,
    base_url: str | None,
    deployment: str | None,
    api: str | None,
    options: ModelOptions,
) -> Driver:
    kind = _chat_class("langchain_openai", "AzureChatOpenAI", extra="azure")
    if not (endpoint := base_url or os.environ.get("AZURE_OPENAI_ENDPOINT")):
        raise InvalidArgumentError(
            "Azure needs its resource's address. Pass base_url, or set AZURE_OPENAI_ENDPOINT."
        )
    params, responses = options.get("params", {}), needs_responses(name, api, options)
    # LangChain would fall back on OPENAI_API_KEY, and prefer the environment's token to a tenant's key.
    by_token = api_key is None and (
        os.environ.get("AZURE_OPENAI_AD_TOKEN") or any(map(params.get, _AZURE_TOKENS))
    )
    key = (
        {}
        if by_token
        else {"api_key": required_key(api_key, "Azure", "AZURE_OPENAI_API_KEY"), "azure_ad_token": None}
    )
    settings = {
        **key,
        "azure_endpoint": str(parse_url(endpoint)),
        "azure_deployment": deployment or name,
        "api_version": os.environ.get("OPENAI_API_VERSION") or _AZURE_VERSION,
        "use_responses_api": responses,
        "max_retries": 0,
        **({"store": False, "include": ["reasoning.encrypted_content"]} if responses else {}),
        **_named(options, headers="default_headers"),
        **with_openai_effort(params, name, options, responses=responses),
    }
    # The Responses API has the deployment where OpenAI has the model.
    return _driver(
        _built(kind, name, settings), {"model": deployment} if responses and deployment else {}, options, name
    )


def gemini(name: str, api_key: str | None, base_url: str | None, options: ModelOptions) -> Driver:
    kind = _chat_class("langchain_google_genai", "ChatGoogleGenerativeAI", extra="gemini")
    params = options.get("params", {})
    vertex = api_key is None and (
        params.get("vertexai") or params.get("project") or params.get("credentials")
    )
    settings = {
        **(
            {} if vertex else {"api_key": required_key(api_key, "Gemini", "GOOGLE_API_KEY", "GEMINI_API_KEY")}
        ),
        "base_url": base_url and str(parse_url(base_url)),
        "max_retries": 1,  # It counts the first try.
        "temperature": None,  # LangChain would send 0.7.
        **_named(options, headers="additional_headers"),
        **params,
    }
    model, effort = _built(kind, name, settings), options.get("reasoning_effort")
    return _driver(model, gemini_thinking(name, effort, _levels(model)) if effort else {}, options, name)


def bedrock(
    name: str, api_key: str | None, base_url: str | None, region: str | None, options: ModelOptions
) -> Driver:
    kind = _chat_class("langchain_aws", "ChatBedrockConverse", extra="bedrock")
    params, effort = options.get("params", {}), options.get("reasoning_effort")
    settings = {
        "region_name": region,
        "base_url": base_url and str(parse_url(base_url)),
        **_named(options, headers="default_headers"),
        **_aws_access(api_key, options),
        **params,
    }
    base = params.get("base_model") or name
    if claude := "claude" in base:
        limit = settings.setdefault("max_tokens", default_max_tokens(base)) if effort else 0
        fields = params.get("additional_model_request_fields", {})
        settings["additional_model_request_fields"] = (
            with_claude_thinking(fields, base, options, max_tokens=limit) or None
        )
    model = _built(kind, name, settings)
    if claude or not effort:
        return _driver(model, {}, options, base)
    if not _levels(model):
        raise InvalidArgumentError(
            f"{name} has no levels of reasoning in Bedrock, so leave out reasoning_effort."
        )
    return _driver(model, {"reasoning_effort": nearest(effort, _levels(model))}, options, base)


def _aws_access(api_key: str | None, options: ModelOptions) -> dict[str, Any]:
    """The arguments that say how Bedrock is called, and with whose credentials."""
    from botocore import UNSIGNED  # type: ignore[import-untyped]
    from botocore.config import Config  # type: ignore[import-untyped]

    headers, signature = dict(options.get("headers", {})), "v4"
    own_credentials = any(map(options.get("params", {}).get, _AWS_KEYS))
    if api_key is not None or (os.environ.get("AWS_BEARER_TOKEN_BEDROCK") and not own_credentials):
        # Given the key itself, boto3 would still search for credentials, which blocks for seconds.
        key = required_key(api_key, "Bedrock", "AWS_BEARER_TOKEN_BEDROCK")
        headers["Authorization"], signature = f"Bearer {key}", UNSIGNED
    stall = options.get("stall_timeout", 300)
    config = Config(
        signature_version=signature,
        read_timeout=(stall.total_seconds() if isinstance(stall, timedelta) else stall) + 1,
        retries={"total_max_attempts": 1},
        max_pool_connections=100,
    )
    # With no key, or with `None`, LangChain would use the environment's in place of a tenant's credentials.
    return {"config": config, "default_headers": headers, "bedrock_api_key": ""}


def _chat_class(module: str, name: str, *, extra: str) -> Callable[..., Any]:
    try:
        return cast(Callable[..., Any], getattr(import_module(module), name))
    except ImportError as error:
        raise ImportError(
            f"AgentDockModel.{extra} needs {module.replace('_', '-')}. "
            f"Run `pip install 'agentdock-models[{extra}]'`, with the same path, wheel folder or git URL "
            "as before."
        ) from error


def _named(options: ModelOptions, *, headers: str) -> dict[str, Any]:
    named = {
        "temperature": options.get("temperature"),
        "max_tokens": options.get("max_tokens"),
        headers: options.get("headers"),
    }
    return {key: value for key, value in named.items() if value is not None}


def _built(kind: Callable[..., Any], name: str, settings: dict[str, Any]) -> Any:
    try:
        return kind(**{"model": name, **{key: value for key, value in settings.items() if key != "tools"}})
    except ValidationError as invalid:
        # The error's own text quotes every argument, and so the key.
        first = invalid.errors()[0]
        cause = " ".join([*map(str, first["loc"][:1]), first["msg"]])
    raise InvalidArgumentError(f"The model {name} can't be set up: {cause}")


def _levels(model: Any) -> list[str]:
    return list((model.profile or {}).get("reasoning_effort_levels") or ())


def _driver(model: Any, bound: dict[str, Any], options: ModelOptions, name: str) -> Driver:
    if tools := options.get("params", {}).get("tools"):
        bound = {**bound, "tools": list(tools)}
    # The retries are ours, so that they follow one set of rules and can come after a first token.
    return LangChainDriver(model, bound, cast(RequestOptions, {"max_retries": 2, **options}), name=name)
