"""Every use of asyncpg's private names. The package's requirements cap its version for them."""

import socket
from typing import Any, cast

import asyncpg


async def copy_pool(pool: Any) -> "asyncpg.Pool[asyncpg.Record]":
    """A pool of one connection on the running loop, which connects as `pool` does."""
    copy: asyncpg.Pool[asyncpg.Record] = await asyncpg.create_pool(
        *pool._connect_args,
        min_size=0,
        max_size=1,
        connect=pool._connect,
        init=pool._init,
        setup=pool._setup,
        reset=pool._reset,
        connection_class=pool._connection_class,
        **pool._connect_kwargs,
    )
    return copy


def socket_of(connection: Any) -> socket.socket:
    return cast(socket.socket, connection._transport.get_extra_info("socket"))
