"""What gateways connect to. It outlasts the engines that it serves, as when a group is rebuilt or resized."""

import queue
import socket
import threading
import time
from collections.abc import Callable

from ascend_ray.engine.loop import EngineLoop
from ascend_ray.engine.subscribers import Subscriber
from ascend_ray.protocol.commands import EngineCommand, Resize, Subscribe
from ascend_ray.protocol.events import EngineEvent, EngineInfo, Failure, LogLine, Notice
from ascend_ray.transport import wire

_DRAIN_PERIOD_S = 0.1


class EngineServer:
    def __init__(self, *, rebuilds: bool = False) -> None:
        """Its supervisor takes the `events`, and `rebuilds` says whether a new engine follows a failed one."""
        self.rebuilds = rebuilds
        self.events: queue.SimpleQueue[Resize | Failure] = queue.SimpleQueue()
        self.engine: EngineLoop | None = None
        self._info: EngineInfo | None = None
        self._notice = Notice("ready")
        self._gateways: list[wire.Outbox] = []
        self._lock = threading.RLock()

    def serve(self, engine: EngineLoop, info: EngineInfo) -> None:
        with self._lock:
            self.withdraw("the group is being replaced")
            self.engine, self._info = engine, info
            self.announce(info)
        threading.Thread(target=self._watch, args=(engine,), name="engine watch", daemon=True).start()

    def withdraw(self, reason: str, *, restarting: bool = True) -> None:
        """Stop the engine, so that the gateways take their sequences elsewhere."""
        with self._lock:
            engine, self.engine, self._info = self.engine, None, None
            if engine:
                engine.stop(reason)
                self.announce(Failure(reason, restarting=restarting, planned=True))

    def drain(self, timeout: float) -> None:
        self.announce(Notice("draining"))
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            time.sleep(_DRAIN_PERIOD_S)
            if not (engine := self.engine) or not any(stats.running or stats.waiting for stats in engine.stats):
                break
        self.withdraw("the replica is being removed", restarting=False)

    def announce(self, event: EngineEvent) -> None:
        with self._lock:
            if isinstance(event, Notice):
                if self._notice.state == "draining":
                    event = Notice("draining", event.problem)
                self._notice = Notice(event.state)
            for gateway in self._gateways:
                gateway.send(event)

    def relay(self, line: LogLine) -> None:
        """To one gateway. Without the lock, which is held while an engine that may log is being stopped."""
        for gateway in self._gateways[:1]:
            gateway.send(line)

    def serve_gateway(self, connection: socket.socket, on_joined: Callable[[], None] = lambda: None) -> None:
        """Until it leaves."""
        outbox = wire.Outbox(connection)
        subscriber: Subscriber = outbox.send
        with self._lock:
            self._gateways.append(outbox)
            if self._info:
                outbox.send(self._notice)
                outbox.send(self._info)
        on_joined()
        engine = None
        try:
            for command in wire.Inbox(connection, EngineCommand | Resize, "a gateway"):
                if isinstance(command, Resize):
                    self._begin_resize(command, outbox)
                    continue
                if isinstance(command, Subscribe):
                    with self._lock:
                        engine = self.engine if self._info and self._info.id == command.engine else None
                if engine and not engine.stopped.is_set():
                    engine.handle(command, subscriber)
        except wire.ProtocolError:
            pass  # it has been logged
        finally:
            with self._lock:
                self._gateways.remove(outbox)
            if engine:
                engine.handle(None, subscriber)

    def _begin_resize(self, command: Resize, asker: wire.Outbox) -> None:
        with self._lock:
            if self._notice.state == "ready":
                self.announce(Notice("resizing"))
                self.events.put(command)
            else:
                why = f"it is {self._notice.state}"
                asker.send(Notice(self._notice.state, Failure(f"the group cannot be resized: {why}", user_error=True)))

    def _watch(self, engine: EngineLoop) -> None:
        engine.stopped.wait()
        with self._lock:
            if self.engine is engine:
                self.engine = self._info = None
                restarting = self.rebuilds or self._notice.state == "resizing"
                self.announce(failure := Failure(str(engine.failure), restarting=restarting))
                self.events.put(failure)
