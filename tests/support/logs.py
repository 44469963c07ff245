import logging
from logging.handlers import BufferingHandler

import pytest

from ascend_ray.console import log


@pytest.fixture
def records(monkeypatch):
    """What the product logs during a test."""
    handler, level = BufferingHandler(1000), log.level
    monkeypatch.setattr(log, "handlers", [handler])
    log.setLevel(logging.INFO)
    yield handler.buffer
    log.setLevel(level)


def messages(records):
    return [record.getMessage() for record in records]
