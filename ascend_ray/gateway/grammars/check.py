"""Translates and tries out grammars, in processes that one may crash or keep busy without harming anyone."""

import contextlib
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from typing import Any

from ascend_ray.host import system

CPU_SECONDS = 3
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # at most half of what any thread of a rank has
_PATIENCE_S = 0.3  # for a process to come free, before another is started
_MOST_IDLE = 2


class Checkers:
    """Safe from any thread. A process ends when its pipe closes."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._first = threading.Lock()  # taken once, by the caller that need not wait
        weakref.finalize(self, _end_all, self._idle)

    def check(self, kind: str, text: str) -> tuple[list[dict[str, Any]], float]:
        """llguidance's form of the grammar, and its CPU time. Raises ValueError with the reason if it is unusable."""
        process = self._take()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([kind, text]).encode() + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()) and self._idle.qsize() < _MOST_IDLE:
            self._idle.put(process)
        elif (status := _end(process)) > 0 and not line:
            raise RuntimeError(f"the grammar checker has ended with status {status}")
        answer = json.loads(line) if line else f"it is too deep, or too complex to compile in {CPU_SECONDS} s"
        if isinstance(answer, str):
            raise ValueError(answer)
        return answer[0], answer[1]

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(queue.Empty):
            process = self._idle.get(timeout=0 if self._first.acquire(blocking=False) else _PATIENCE_S)
            if process.poll() is None:
                return process
            _end(process)
        return subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | system.python_path(),
            start_new_session=True,  # away from Ctrl-C
        )


def _end(process: subprocess.Popen[bytes]) -> int:
    with contextlib.suppress(BrokenPipeError), process:
        pass
    return process.wait()


def _end_all(idle: queue.SimpleQueue[subprocess.Popen[bytes]]) -> None:
    while not idle.empty():
        (process := idle.get()).kill()
        _end(process)


def _serve() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process, even in native code
        (kind, text), start = json.loads(line), time.process_time()
        try:
            grammar = grammar_from(kind, text)
            is_lark = kind in ("lark", "grammar")
            answer = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
            matcher = LLMatcher(tokenizer, json.dumps({"grammars": answer}), log_level=0, limits=limits)
            if not matcher.is_error():
                matcher.compute_bitmask()
            print(json.dumps(matcher.get_error() or [answer, time.process_time() - start]), flush=True)
        except (ValueError, RecursionError) as error:
            print(json.dumps(str(error)), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = lambda failure: os._exit(1)
    threading.Thread(target=_serve).start()
