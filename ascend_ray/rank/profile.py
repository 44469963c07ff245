"""`--profile`: a trace of a rank's first steps."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ascend_ray.backends.base import Backend
from ascend_ray.backends.traces import Trace
from ascend_ray.console import log
from ascend_ray.errors import UserError
from ascend_ray.protocol.steps import Step


class Profile:
    def __init__(self, backend: Backend, folder: str, steps: int, rank: int) -> None:
        self._backend, self.steps_left = backend, steps
        self._path = Path(folder).expanduser() / f"rank{rank}-{socket.gethostname()}-{os.getpid()}.json"
        self._trace: Trace | None = None
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise UserError(f"--profile: cannot write to {folder}: {error.strerror}") from None

    @contextmanager
    def around(self, step: Step) -> Iterator[None]:
        self._trace = self._trace or self._backend.start_trace()
        sequences, tokens = len(step.req_indices), sum(step.counts)
        kind = f"prefill {tokens}" if tokens > sequences else f"decode {sequences}"
        with self._trace.span(f"{kind}, drafting {step.num_draft_tokens}" if step.num_draft_tokens else kind):
            yield
        self.steps_left -= 1
        if not self.steps_left:
            try:
                self._trace.save(self._path)
                log.info("Wrote the trace %s", self._path)
            except (OSError, RuntimeError) as error:
                log.warning("The trace %s was not written: %s", self._path, error)
            self._trace = None
