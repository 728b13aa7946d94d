"""Checked by mypy, never run. Strict mode fails on an ignored error that doesn't occur."""

from typing import assert_type

from anthropic import Anthropic, AnthropicBedrock, AsyncAnthropic, AsyncAnthropicVertex, AsyncStream, Stream
from anthropic.types import Message, RawMessageStreamEvent

from agentdock_sdk import AgentDockHub, AsyncSession, Session, WrappedAnthropic, WrappedAsyncAnthropic


def blocking(hub: AgentDockHub) -> Anthropic:
    client = assert_type(hub.wrap_anthropic(Anthropic()), WrappedAnthropic)
    assert_type(client.with_options(timeout=5), WrappedAnthropic)
    with client.with_session(name="Task") as session:
        assert_type(session, Session)
        assert_type(client.messages.create(model="m", max_tokens=1, messages=[]), Message)
        events = client.messages.create(model="m", max_tokens=1, messages=[], stream=True)
        assert_type(events, Stream[RawMessageStreamEvent])
    client.copy(timeot=5)  # type: ignore[call-arg]
    client.end_session(status="ok")  # type: ignore[arg-type]
    return client


async def awaited(hub: AgentDockHub) -> AsyncAnthropic:
    client = assert_type(hub.wrap_anthropic(AsyncAnthropic()), WrappedAsyncAnthropic)
    assert_type(await client.with_session(), AsyncSession)
    async with client.copy().with_session() as session:
        assert_type(session.id, str)
        assert_type(await client.messages.create(model="m", max_tokens=1, messages=[]), Message)
        events = await client.messages.create(model="m", max_tokens=1, messages=[], stream=True)
        assert_type(events, AsyncStream[RawMessageStreamEvent])
    client.end_session()  # type: ignore[unused-coroutine]
    return client


async def clouds(hub: AgentDockHub) -> tuple[AnthropicBedrock, AsyncAnthropicVertex]:
    bedrock, vertex = hub.wrap_anthropic(AnthropicBedrock()), hub.wrap_anthropic(AsyncAnthropicVertex())
    assert_type(bedrock.with_options(aws_region="us-east-1").with_session(), Session)
    assert_type(await vertex.with_session(), AsyncSession)
    assert_type(await vertex.messages.create(model="m", max_tokens=1, messages=[]), Message)
    return bedrock, vertex
