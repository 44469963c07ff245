import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from ascend_ray.protocol.events import EngineEvent, Failure, Notice
from ascend_ray.transport import wire


def test_a_damaged_length_takes_no_memory():
    near, far = socket.socketpair()
    with far:
        far.sendall((200 << 20).to_bytes(4, "little") + b"and little more")
    tracemalloc.start()
    try:
        with near, pytest.raises(ConnectionError):
            wire.read_message(near, Failure)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_long_message_leaves_the_bytes_that_follow_it():
    message = Random(0).randbytes(2_500_000)
    near, far = socket.socketpair()
    near.settimeout(30)
    with ThreadPoolExecutor() as pool, near, far:
        pool.submit(far.sendall, wire.pack(message) + b"raw")
        assert wire.read_message(near, bytes) == message
        wire.read_into(near, rest := bytearray(3))
    assert rest == b"raw"


@pytest.mark.parametrize("read", [wire.read_message, lambda *arguments: wire.Inbox(*arguments).take()])
def test_an_unreadable_message_is_logged(records, read):
    near, far = socket.socketpair()
    with near, far, pytest.raises(wire.ProtocolError, match="rank 3 sent"):
        far.sendall(wire.pack(Notice("ready")))
        read(near, Failure, "rank 3")
    assert "rank 3 cannot be read" in records[0].getMessage()


def test_where_the_bytes_are_cut_changes_nothing():
    messages = [Failure("é" * 200), Notice("ready"), Failure("")]
    data = b"".join(map(wire.pack, messages))
    for size in range(1, len(data) + 1):
        received = []
        receiver = wire.MessageProtocol(EngineEvent, received.append, lambda error: None)
        for start in range(0, len(data), size):
            receiver.data_received(data[start : start + size])
        assert received == messages
