import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class KernelTrace:
    """The kernels time themselves, by the same clock as Python's, so those inside a captured step show too."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._events: list[dict[str, Any]] = []
        stream.start_trace()

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.monotonic_ns()
        yield
        self._add("step", name, start, time.monotonic_ns())

    def save(self, path: Path) -> None:
        for name, start, end, rows, columns in self._stream.stop_trace():
            self._add("kernel", name, start, end, result=[rows, columns])
        path.write_text(json.dumps({"traceEvents": self._events}))

    def _add(self, category: str, name: str, start: int, end: int, **args: object) -> None:
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        self._events.append({"ph": "X", "cat": category, "name": name, "pid": os.getpid(), "args": args} | times)
