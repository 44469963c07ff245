import asyncio
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn

from ascend_ray.api import protocol
from ascend_ray.protocol.events import Failure
from ascend_ray.transport import greeting, sockets, wire
from tests.support.logs import messages


def test_a_caller_is_served_only_after_the_secret():
    served = queue.SimpleQueue()
    endpoint = sockets.listen("127.0.0.1", lambda connection: served.put(wire.read_message(connection, Failure)))
    assert endpoint.secret.hex() not in repr(endpoint)
    with socket.create_connection((endpoint.host, endpoint.port)) as stranger:
        stranger.sendall(bytes(32))
        assert stranger.recv(1) == b""
    with socket.create_connection((endpoint.host, endpoint.port)) as friend:
        for byte in endpoint.secret + wire.pack(greeting.own_version()) + wire.pack(Failure("real")):
            friend.sendall(bytes([byte]))
        assert served.get(timeout=60) == Failure("real")


def test_each_secret_tells_the_listener_who_calls():
    arrivals = queue.SimpleQueue()
    listener = sockets.Listener("127.0.0.1", lambda *arrival: arrivals.put(arrival), "a rank", count=3)
    for number in (2, 0, 1):
        with sockets.dial(listener.endpoints[number]):
            assert arrivals.get(timeout=60)[1] == number
    listener.close()


def test_a_caller_of_another_version_learns_ours_and_is_refused_with_both(records):
    served = queue.SimpleQueue()
    endpoint = sockets.listen("127.0.0.1", served.put, "a gateway")
    with socket.create_connection((endpoint.host, endpoint.port)) as caller:
        caller.sendall(endpoint.secret + wire.pack(greeting.Version(99, "9.0")))
        assert list(wire.Inbox(caller, greeting.Version)) == [greeting.own_version()]
    assert served.empty()
    [line] = messages(records)
    assert "a gateway on 127.0.0.1 speaks protocol 99 (ascend-ray 9.0)" in line
    assert str(greeting.own_version()) in line


def test_an_endpoint_of_another_version_is_not_dialled_twice(records):
    with sockets.open_port("127.0.0.1") as port, ThreadPoolExecutor(1) as pool:
        endpoint = sockets.Endpoint(*port.getsockname(), b"x" * 32)
        dialling = pool.submit(sockets.dial, endpoint)
        with port.accept()[0] as connection:
            connection.sendall(wire.pack(greeting.Version(99, "9.0")))
            assert isinstance(dialling.exception(), greeting.VersionMismatchError)
    with pytest.raises(greeting.VersionMismatchError, match="protocol 99"):  # and not that the port is closed
        sockets.dial(endpoint)
    assert len(records) == 1


def test_an_outbox_never_waits_keeps_the_order_and_cuts_off_a_reader_that_is_far_behind(monkeypatch):
    monkeypatch.setattr(wire, "_MOST_UNSENT_BYTES", 8 << 20)
    ours, theirs = socket.socketpair()
    outbox, sent = wire.Outbox(ours), [Failure(str(number) * 100_000) for number in range(40)]
    for message in sent:
        outbox.send(message)
    assert [wire.read_message(theirs, Failure) for _ in sent] == sent
    for message in sent * 3:
        outbox.send(message)
    assert len(list(wire.Inbox(theirs, Failure))) < len(sent)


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
