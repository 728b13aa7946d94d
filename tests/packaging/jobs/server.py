import asyncio

import httpx

from agentdock_server import Chunk, create_app


class Echo:
    async def stream(self, run):
        self.said = run.input
        yield Chunk("values", run.input)

    async def get_state(self, scope, *, subgraphs=False):
        return {"values": self.said}


async def main():
    app = create_app(graphs={"echo": Echo()})
    async with app.state.server, httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        body = {"assistant_id": "echo", "input": {"a": 1}}
        print((await http.post("http://127.0.0.1/runs/wait", json=body)).text)


asyncio.run(main())
