import asyncio

from agentdock_contracts import Message, TextPart
from agentdock_models import AgentDockModel, Conversation, ModelRequest


async def main():
    model = AgentDockModel.openai("gpt-5.4-mini")
    conversation = Conversation([Message(role="user", content=[TextPart(text="Hi.")])])
    await model.generate(ModelRequest(conversation=conversation), lambda kind, text: print(text, end=""))
    await model.close()


asyncio.run(main())
