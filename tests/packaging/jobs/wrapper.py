from anthropic import Anthropic

from agentdock_sdk import AgentDockHub

with AgentDockHub() as hub:
    client = hub.wrap_anthropic(Anthropic())
    with client.with_session(name="Greeting"):
        messages = [{"role": "user", "content": "Hi."}]
        print(
            client.messages.create(model="claude-sonnet-4-6", max_tokens=64, messages=messages)
            .content[0]
            .text
        )
