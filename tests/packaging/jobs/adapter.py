import asyncio
import sys

from agentdock_checkpoint import Content, open_checkpoint


async def main():
    async with open_checkpoint(sys.argv[1]) as checkpoint:
        lease, _ = await checkpoint.store.acquire("orders", "A17", ttl=15)
        await checkpoint.store.append(lease, 0, [b"placed", b"paid"], content=Content(tags=("open",)))
        (order,) = await checkpoint.store.query("orders", "open", limit=10)
        print(*await checkpoint.store.read(order, 1, 2))


asyncio.run(main())
