import asyncio
import queue
import socket

import pytest
import uvicorn

from ascend_ray.api import protocol
from ascend_ray.protocol.events import Failure
from ascend_ray.transport import sockets, wire


def test_a_caller_is_served_only_after_the_secret():
    served = queue.SimpleQueue()
    endpoint = sockets.listen("127.0.0.1", lambda connection: served.put(wire.read_message(connection, Failure)))
    assert endpoint.secret.hex() not in repr(endpoint)
    with socket.create_connection((endpoint.host, endpoint.port)) as stranger:
        stranger.sendall(bytes(32))
        assert stranger.recv(1) == b""
    with socket.create_connection((endpoint.host, endpoint.port)) as friend:
        for byte in endpoint.secret + wire.pack(Failure("real")):
            friend.sendall(bytes([byte]))
        assert served.get(timeout=60) == Failure("real")


def test_an_outbox_never_waits_keeps_the_order_and_cuts_off_a_reader_that_is_far_behind(monkeypatch):
    monkeypatch.setattr(wire, "_MOST_UNSENT_BYTES", 8 << 20)
    ours, theirs = socket.socketpair()
    outbox, messages = wire.Outbox(ours), [Failure(str(number) * 100_000) for number in range(40)]
    for message in messages:
        outbox.send(message)
    assert [wire.read_message(theirs, Failure) for _ in messages] == messages
    for message in messages * 3:
        outbox.send(message)
    assert len(list(wire.receive(theirs, Failure))) < len(messages)


@pytest.mark.parametrize("reads", [True, False])
def test_an_http_client_that_stops_reading_is_cut_off(monkeypatch, reads):
    monkeypatch.setattr(protocol, "READER_PATIENCE_S", 60 if reads else 0.1)
    size, ended = 64 << 20, asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for more_body in (True, False):
            await send({"type": "http.response.body", "body": bytes(size * more_body), "more_body": more_body})
        ended.set()

    async def scenario():
        server = uvicorn.Server(uvicorn.Config(app, http=protocol.HttpProtocol, lifespan="off", log_config=None))
        listener = sockets.open_port("127.0.0.1")
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        if not reads:
            await asyncio.wait_for(ended.wait(), 60)
        received = await reader.read()
        server.should_exit = True
        await serving
        return len(received)

    assert (asyncio.run(scenario()) > size) == reads
