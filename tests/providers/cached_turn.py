"""One turn of a session, in a process of its own: `python cached_turn.py DATABASE (MODEL BASE_URL)...`."""

import asyncio
import sys
from enum import Enum

from agentdock import AgentDock, tool
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_models import AgentDockModel


class Depot(Enum):
    NORTH, SOUTH, EAST = "north", "south", "east"


@tool
async def find(query: dict, depot: Depot = Depot.NORTH, fields: frozenset[str] = frozenset("abcdef")) -> dict:
    """Find an order."""
    return {"z": 1.0, "a": [None, "é"], "fields": fields, "query": query}


@tool
async def archive(order: str) -> str:
    """Archive an order."""
    return order


async def main(database, *models):
    for name, base_url in zip(models[::2], models[1::2], strict=True):
        model = AgentDockModel.create(name, api_key="test-key", base_url=base_url)
        async with AgentDock(model, tools=[find, archive], checkpoint=SqliteCheckpoint(database)) as agent:
            result = await agent.run("Find it", session_id=name, system_prompt="Be brief.")
            assert (result.status, result.tool_errors) == ("completed", []), result


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
