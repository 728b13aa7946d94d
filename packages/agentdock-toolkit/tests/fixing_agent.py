"""An agent that fixes a failing test. As a script, it works in the current folder until it is killed."""

import asyncio
import re
import sys

from agentdock_models import ScriptedModel
from agentdock_toolkit import create_agent

call = ScriptedModel.call


def logged(name, command):
    return call("shell", {"command": f"echo {name} >> commands.log; {command}"})


def reply(request):
    """Each step follows from what the tools have answered, so a new process needs no state."""
    told = [part.output for each in request.messages if each.role == "tool" for part in each.content]
    if request.messages[0].text == "Delegate.":
        return told[0] if told else call("spawn_agent", {"task": "Fix the test.", "role": "coder"})
    match len(told):
        case 0:
            return logged("test", "python3 -B -m unittest")
        case 1:
            return call("grep", {"pattern": "def " + re.search(r"FAIL: test_(\w+)", told[0])[1]})
        case 2:
            return call("file_read", {"path": re.search(r"\S+\.py", told[1])[0]})
        case 3:
            line, path = re.search(r"return .*", told[2])[0], re.search(r"\S+\.py", told[1])[0]
            return call("file_edit", {"path": path, "old_text": line, "new_text": line.replace("+", "-")})
        case 4:
            return logged("build", "sleep 60")
        case 5:
            return logged("retest", "python3 -B -m unittest")
    return f"The build: {told[4]}\nThe tests: {told[5]}"


async def main():
    async with create_agent(name="bot", model=ScriptedModel(reply), lease_ttl=2) as agent:
        await agent.run(sys.argv[1])


if __name__ == "__main__":
    asyncio.run(main())
