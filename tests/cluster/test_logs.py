"""What ranks and replicas have to say reaches the operator. None of this starts Ray."""

import logging
import socket

import pytest
from msgspec import structs

from ascend_ray.console import log
from ascend_ray.engine.execution.rank_sockets import RankSockets
from ascend_ray.errors import EngineError
from ascend_ray.launch.log_relay import relay_log
from ascend_ray.launch.summary import log_engine
from ascend_ray.protocol.events import Place
from ascend_ray.rank.service import RankService
from tests.support.fleet import ANY_ENGINE

PLACE = Place("", "127.0.0.1", "CPU", 7)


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


@pytest.mark.parametrize("cache_bytes", [0, 4096])
def test_the_summary_sizes_only_a_cache_that_exists(records, cache_bytes):
    log_engine(structs.replace(ANY_ENGINE, cache_bytes=cache_bytes, ranks=[PLACE]))
    text = " ".join(record.getMessage() for record in records)
    assert ("cache up to" in text) == ("tokens in pages" in text) == bool(cache_bytes)
