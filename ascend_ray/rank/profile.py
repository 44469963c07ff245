"""Traces of a rank's steps: of the first ones with `--profile`, and between /start_profile and /stop_profile."""

import gzip
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ascend_ray.backends.base import Backend
from ascend_ray.backends.traces import Trace
from ascend_ray.config.engine import ObservabilitySettings
from ascend_ray.config.profiler import ProfilerConfig
from ascend_ray.console import log
from ascend_ray.errors import EngineError, UserError
from ascend_ray.protocol.steps import Step


@dataclass
class _Recording:
    path: Path
    steps_left: int  # a trace is held in memory, so each has an end
    steps_to_skip: int = 0
    config: ProfilerConfig | None = None  # if /start_profile began it
    trace: Trace | None = None


class Profiler:
    def __init__(self, backend: Backend, settings: ObservabilitySettings, rank: int) -> None:
        self._backend, self._config = backend, ProfilerConfig.of(settings.profiler_config)
        self._name = f"rank{rank}-{socket.gethostname()}-{os.getpid()}"
        self.recording: _Recording | None = None
        self._unreported: EngineError | None = None  # from a trace that ended by itself
        if settings.profile:
            if problem := _prepare(folder := Path(settings.profile).expanduser()):
                raise UserError(f"--profile: {problem}")
            self.recording = _Recording(folder / f"{self._name}.json", settings.profile_steps)

    def start(self) -> None:
        """Does nothing if it has been started already. A trace of `--profile` ends here."""
        if not (config := self._config):
            raise UserError("the model was started without --profiler-config")
        if self.recording and self.recording.config:
            return
        if problem := _prepare(folder := Path(config.torch_profiler_dir)):
            raise EngineError(f"--profiler-config: {problem}")
        self._finish_or_warn()
        self._unreported = None
        path = folder / f"{self._name}.{time.time_ns()}.pt.trace.json"
        self.recording = _Recording(path, config.steps_to_record, config.steps_to_skip, config)

    def stop(self) -> str | None:
        """Returns the file, if this call wrote one."""
        failure, self._unreported = self._unreported, None
        if failure:
            raise failure
        return self._finish() if self.recording and self.recording.config else None

    @contextmanager
    def around(self, step: Step) -> Iterator[None]:
        recording = self.recording
        assert recording
        if recording.steps_to_skip:
            recording.steps_to_skip -= 1
            yield
            return
        recording.trace = recording.trace or self._backend.start_trace()
        sequences, tokens = len(step.req_indices), sum(step.counts)
        kind = f"prefill {tokens}" if tokens > sequences else f"decode {sequences}"
        with recording.trace.span(f"{kind}, drafting {step.num_draft_tokens}" if step.num_draft_tokens else kind):
            yield
        recording.steps_left -= 1
        if not recording.steps_left:
            if recording.config and not recording.config.step_limit:
                log.warning("The trace ends after %d steps; see max_iterations", recording.config.steps_to_record)
            self._finish_or_warn()

    def _finish_or_warn(self) -> None:
        try:
            self._finish()
        except EngineError as error:
            log.warning("Profiling has failed: %s", error)
            self._unreported = error

    def _finish(self) -> str | None:
        recording, self.recording = self.recording, None
        if not recording:
            return None
        if not recording.trace:
            log.info("No step was recorded, so no trace is written")
            return None
        path = recording.path
        try:
            recording.trace.save(path)
            path.stat()  # torch's profilers only print their failures
            if recording.config and recording.config.torch_profiler_use_gzip:
                path = _compress(path)
        except (OSError, RuntimeError) as error:
            raise EngineError(f"the trace {path} was not written: {error}") from None
        log.info("Wrote the trace %s", path)
        return str(path)


def _prepare(folder: Path) -> str | None:
    """Returns what is wrong with it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder}: {error.strerror}"
    return None


def _compress(path: Path) -> Path:
    compressed = path.with_name(f"{path.name}.gz")
    with path.open("rb") as source, gzip.open(compressed, "wb", compresslevel=3) as target:
        shutil.copyfileobj(source, target)
    path.unlink()
    return compressed
