"""An adapter that breaks its contract, to show that the audit of unattended work can fail."""

import random
from dataclasses import replace

from agentdock_checkpoint import CheckpointAdapter


class Careless(CheckpointAdapter):
    """Its clock jumps about, it loses the first order's prompt, and it changes what signals say."""

    async def now(self):
        return await super().now() - random.uniform(0, 5)

    async def put(self, collection, key, content, **versions):
        if collection == "line_data" and b'"o0 ' in content.body:
            return True
        if collection == "signals":
            content = replace(content, body=b'"garbled"')
        return await super().put(collection, key, content, **versions)
