import asyncio

from agentdock import AgentDock, tool
from agentdock_models import ScriptedModel


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def main():
    model = ScriptedModel([ScriptedModel.call("add", {"a": 2, "b": 3}), "Done."])
    async with AgentDock(model, tools=[add]) as agent:
        result = await agent.run("Add.", session_id="s1")
        print(result.status, result.tool_results[0].output)


asyncio.run(main())
