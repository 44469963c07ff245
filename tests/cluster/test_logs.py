"""What ranks and replicas have to say reaches the operator. None of this starts Ray."""

import asyncio
import logging
import socket
from collections import namedtuple
from logging.handlers import BufferingHandler

import pytest
from msgspec import structs

from ascend_ray.cluster.replica_log import relay_log
from ascend_ray.console import log
from ascend_ray.engine.execution.rank_sockets import RankSockets
from ascend_ray.errors import EngineError
from ascend_ray.gateway.routing.replicas import Replica
from ascend_ray.launch.local_engine import LocalEngine
from ascend_ray.launch.summary import log_engine
from ascend_ray.protocol.events import Place
from ascend_ray.rank.service import RankService
from ascend_ray.transport import sockets, wire
from tests.support.fleet import ANY_ENGINE, Listener

Entry = namedtuple("Entry", "id number endpoint")
PLACE = Place("", "127.0.0.1", "CPU", 7)


@pytest.fixture
def records(monkeypatch):
    handler, level = BufferingHandler(1000), log.level
    monkeypatch.setattr(log, "handlers", [handler])
    log.setLevel(logging.INFO)
    yield handler.buffer
    log.setLevel(level)


def test_the_engine_logs_a_ranks_traceback_before_it_fails(records, monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        service = RankService(theirs, PLACE)
        with monkeypatch.context() as in_the_rank:
            in_the_rank.setattr(log, "handlers", [])
            in_the_rank.setattr(service, "_start", lambda: log.info("100% loaded") or 1 / 0)
            relay_log(service.relay)
            ours.shutdown(socket.SHUT_WR)
            service.run()
        with pytest.raises(EngineError, match="rank 0: ZeroDivisionError"):
            list(RankSockets([ours], 60).receive(60))
    line, failure = records
    assert (line.levelno, line.getMessage()) == (logging.INFO, "From rank 0: 100% loaded")
    assert failure.levelno == logging.ERROR
    assert "Traceback" in failure.getMessage()


def test_a_new_groups_notices_are_logged(records):
    engine = LocalEngine.__new__(LocalEngine)
    engine.failure, engine._gateway, engine._replica = None, Listener(), Replica("a", "both", 0)
    engine._gateway.router.on_event = lambda replica, event: None
    engine._on_event(structs.replace(ANY_ENGINE, notices=["rotary is slow"]))
    assert (records[-1].levelno, records[-1].getMessage()) == (logging.WARNING, "The new group: rotary is slow")


def test_a_replicas_notices_are_logged_and_its_fallbacks_count_while_it_lives(records, monkeypatch):
    from ascend_ray.cluster.discovery import Discovery  # imports Ray, which is slow

    listener, counts = Listener(), []
    discovery = Discovery(listener.router, "both", None, None)

    async def attend(number, fallbacks):
        ours, theirs = socket.socketpair()
        monkeypatch.setattr(sockets, "dial", lambda endpoint: ours)
        discovery._connected.add(entry := Entry(str(number), number, None))
        task = asyncio.create_task(discovery._attend(entry))
        theirs.sendall(wire.pack(structs.replace(ANY_ENGINE, notices=[*fallbacks.values()], fallbacks=fallbacks)))
        await asyncio.to_thread(theirs.recv, 1000)  # the gateway subscribes
        return theirs, task

    async def come_and_go():
        for connection, task in [await attend(0, {"rotary": "rotary is slow"}), await attend(1, {})]:
            counts.append(listener.metric("ascend_ray:operator_fallbacks"))
            connection.close()
            await task

    asyncio.run(come_and_go())
    assert counts == [1, 0]
    assert "Replica 0: rotary is slow" in [record.getMessage() for record in records]


@pytest.mark.parametrize("cache_bytes", [0, 4096])
def test_the_summary_sizes_only_a_cache_that_exists(records, cache_bytes):
    log_engine(structs.replace(ANY_ENGINE, cache_bytes=cache_bytes, ranks=[PLACE]))
    text = " ".join(record.getMessage() for record in records)
    assert ("cache up to" in text) == ("tokens in pages" in text) == bool(cache_bytes)
