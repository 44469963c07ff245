"""The one thread that launches a process's work on its card, and ends at the first launch that fails.

As in torch_npu's core/npu/NPUQueue.cpp (`ReadQueue`, `Enqueue`, `MakeSureQueueEmpty`). The host runs ahead of that
thread until it waits, so the call that fails returns, and what follows it is thrown away. The next use of the queue
raises, once. All work after that is dropped in silence. A SyncLaunchStream, or TASK_QUEUE_ENABLE=0, goes around the
queue (framework/OpCommand.cpp), so there the call itself raises and no harm is done.
"""

import os

from ascend_ray.backends.emulator import faults


class LaunchQueue:
    def __init__(self) -> None:
        self.times_emptied = 0
        self.revive()

    def revive(self) -> None:
        """On a card, only a new process does this."""
        self._failed: str | None = None
        self.has_ended = self._has_raised = False

    def launch(self, operator: str) -> bool:
        """Whether the work reaches the card."""
        if self.has_ended:
            self.drain()
        elif not self._failed and faults.launch_fails(operator):
            self._failed = operator
        return not self._failed

    def catch_up(self) -> None:
        """The host waits for an event, which does not ask how the queue fared."""
        self.times_emptied += 1
        self.has_ended = bool(self._failed)

    def drain(self) -> None:
        self.catch_up()
        if self._failed and not self._has_raised:
            self._has_raised = True
            raise RuntimeError(
                f"The process exits for this inner error, and the current working operator name is {self._failed}"
            )


def launch_directly(operator: str) -> bool:
    if faults.launch_fails(operator):
        raise RuntimeError(f"NPU function error: call {operator} failed")
    return True


def is_enabled() -> bool:
    return os.environ.get("TASK_QUEUE_ENABLE") != "0"


queue = LaunchQueue()
