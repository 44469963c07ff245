"""Conversations between event loops. tests/gateway/connector has the ones that succeed."""

import asyncio
import socket

import pytest

from ascend_ray.transport import streams
from ascend_ray.transport.sockets import Endpoint


def test_a_reset_names_the_peer_and_its_address():
    async def call(port):
        loop = asyncio.get_running_loop()
        dialling = streams.dial(Endpoint(*port.getsockname(), b"secret"), "the prefill server", 60)
        greeting = asyncio.create_task(dialling.__aenter__())
        connection, _ = await loop.sock_accept(port)
        with connection:  # closed with bytes unread, as by a process that is killed
            await loop.sock_recv(connection, 1)
        await greeting

    with socket.create_server(("127.0.0.1", 0)) as port:
        port.setblocking(False)
        with pytest.raises(ConnectionError, match=f"the prefill server at 127.0.0.1:{port.getsockname()[1]} is lost"):
            asyncio.run(call(port))
