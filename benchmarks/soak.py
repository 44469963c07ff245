"""Two replicas at twice their capacity, with clients that leave or read slowly, while one is killed again and again.

Fails if an admitted request is lost, a reply differs from the quiet server's, or memory grows. For CPUs on Linux.
"""

import argparse
import asyncio
import json
import re
import socket
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, Literal

import aiohttp
import msgspec
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from ascend_ray.measure.client import Chunk, Client, ReplicaStatus, ServerError
from ascend_ray.measure.vocabulary import PromptVocabulary
from benchmarks.versus_llama_cpp import Server, serve

Body = dict[str, Any]
Reply = tuple[str, str | None]  # the text, and why it ended, if it was read that far
Manner = Literal["streamed", "whole", "leaving", "slow"]
MANNERS: list[Manner] = ["streamed", "streamed", "streamed", "whole", "leaving", "slow"]
FLAGS = "-dp 2 --max-num-seqs 4 --max-waiting-requests 4 --num-gpu-blocks-override 22 --max-model-len 320"
POOL_SIZE, CLOSED_LOOP_CLIENTS = 20, 16  # a client for each sequence that can run or wait in the queues
SLOW_READ_BYTES, SLOW_PAUSE_S = 2048, 0.25
PATIENCE_S, SAMPLE_PERIOD_S, MAX_GROWTH_MIB = 300, 3, 32
PROPERTIES = {"mood": {"enum": ["calm", "busy", "lost"]}, "title": {"type": "string", "maxLength": 40}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}
METRICS = ["vllm:num_preemptions_total", "ascend_ray:requests_resumed_total", "vllm:prefix_cache_hits_total"]
LEFTOVERS = ["vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting"]


def request_pool(model: str, rng: Random) -> list[Body]:
    def words(count: int) -> str:
        return " ".join(rng.choices(PromptVocabulary().words, k=count))

    prefixes, pool = ["", words(48), words(96)], []
    for number in range(POOL_SIZE):
        prompt = f"{prefixes[number % 3]} Tell a story about: {words(rng.choice([4, 16, 64]))}."
        body: Body = {"messages": [{"role": "user", "content": prompt}]} if number % 2 else {"prompt": prompt}
        body |= {"model": model, "max_tokens": rng.choice([16, 40, 96]), "seed": number, "temperature": number // 2 % 2}
        if number % 5 == 0:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "note", "schema": SCHEMA}}
        pool.append(body)
    return pool


def narrow_socket(address: Any) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SLOW_READ_BYTES)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # Linux sizes the sender's buffer by this
    return connection


async def read_stream(response: aiohttp.ClientResponse, is_slow: bool, leave_after: int | None) -> Reply:
    pieces, reason, rest, is_done = list[str](), None, b"", False
    while received := await response.content.read(SLOW_READ_BYTES):
        *lines, rest = (rest + received).split(b"\n")
        for event in (line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: ")):
            if is_done := event == b"[DONE]":
                continue
            chunk = msgspec.json.decode(event, type=Chunk)
            if chunk.error:
                raise ServerError(str(chunk.error))
            for choice in chunk.choices or []:
                pieces += [choice.answer] if choice.answer else []
                reason = choice.finish_reason or reason
            if len(pieces) == leave_after and not reason:
                return "".join(pieces), None
        await asyncio.sleep(SLOW_PAUSE_S * is_slow)
    if not (reason and is_done):
        raise ServerError("the stream ended before the reply had finished")
    return "".join(pieces), reason


class Traffic:
    def __init__(self, url: str, model: str) -> None:
        self._url, self._rng = url, Random(0)
        self._pool, self._references = request_pool(model, self._rng), list[Reply]()
        self.counts, self.problems = Counter[str](), list[str]()

    async def record_references(self) -> None:
        for body in self._pool:
            reply = await self._send(body, "streamed")
            assert reply, "the quiet server refused a request"
            self._references.append(reply)

    async def measure_capacity(self, seconds: float) -> float:
        async def keep_asking() -> None:
            while time.monotonic() < end:
                if await self._visit() == "refused":
                    await asyncio.sleep(0.2)
                elif end - seconds < time.monotonic() < end:
                    served.append(time.monotonic())

        served, end = list[float](), time.monotonic() + 1.3 * seconds  # the ramp is not counted
        await asyncio.gather(*(keep_asking() for _ in range(CLOSED_LOOP_CLIENTS)))
        return len(served) / seconds

    async def offer(self, rate: float, end: float) -> None:
        self.counts, due = Counter(dict.fromkeys(["offered", "refused", "lost", "wrong"], 0)), time.monotonic()
        async with asyncio.TaskGroup() as visits:
            while (due := due + self._rng.expovariate(rate)) < end:
                await asyncio.sleep(due - time.monotonic())
                self.counts["offered"] += 1
                visits.create_task(self._visit())

    async def _visit(self) -> str:
        number, manner, detail = self._rng.randrange(POOL_SIZE), self._rng.choice(MANNERS), ""
        expected = self._references[number]
        try:
            if (reply := await self._send(self._pool[number], manner)) is None:
                outcome = "refused"
            elif reply == expected:
                outcome = "completed"
                self.counts["of_those_slow"] += manner == "slow"
            elif manner == "leaving" and reply[1] is None and expected[0].startswith(reply[0]):
                outcome = "disconnected"
            else:
                outcome, detail = "wrong", f"{reply!r}, not {expected!r}"
        except (ServerError, aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            outcome, detail = "lost", repr(error)
        self.counts[outcome] += 1
        self.problems += [f"{outcome}: request {number}, {manner}: {detail}"] if detail else []
        return outcome

    async def _send(self, body: Body, manner: Manner) -> Reply | None:
        """None if the queue is full."""
        is_chat, is_slow = "messages" in body, manner == "slow"
        url, body = f"{self._url}/v1/{'chat/' * is_chat}completions", body | {"stream": manner != "whole"}
        if is_slow:
            body |= {"logprobs": True, "top_logprobs": 20} if is_chat else {"logprobs": 20}
        connector = aiohttp.TCPConnector(socket_factory=narrow_socket if is_slow else None)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=PATIENCE_S)) as session,
            session.post(url, json=body, read_bufsize=SLOW_READ_BYTES) as response,
        ):
            if response.status == 429 and "Retry-After" in response.headers:
                return None
            if response.status != 200:
                raise ServerError(f"HTTP {response.status}: {await response.text()}")
            if manner != "whole":
                return await read_stream(response, is_slow, self._rng.randint(1, 12) if manner == "leaving" else None)
            [choice] = (await response.json())["choices"]
            return choice["message"]["content"] if is_chat else choice["text"], choice["finish_reason"]


def memory_mib(pid: int) -> float:
    """PSS without mapped files, whose share changes with whatever else runs on the machine."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", rollup, re.MULTILINE))) / 1024


class Replicas:
    """One is never killed, so that its memory is seen over the whole run."""

    def __init__(self, server: Server, client: Client, survivor: int) -> None:
        self._server, self._client, self._survivor = server.process, client, survivor
        self.kills: list[dict[str, float]] = []
        self._samples: list[dict[str, float]] = []
        self._peaks: dict[int, float] = defaultdict(float)  # of each life of the other replica

    async def torment(self, kill_every: float, end: float) -> None:
        """Memory is sampled only while both serve, so that the tree is always the same size."""
        due = time.monotonic() + kill_every
        while time.monotonic() < end:
            victim = await self._victim()
            if due <= time.monotonic() and due < end - kill_every / 2:
                await self._kill(victim)
                due += kill_every
            else:
                await asyncio.to_thread(self._sample, victim.ranks[0].pid)
                await asyncio.sleep(SAMPLE_PERIOD_S)

    def memory(self) -> dict[str, tuple[float, float]]:
        """Medians of the first and the last quarter. A replaced replica starts afresh, so its lives are compared."""
        quarter, peaks = max(1, len(self._samples) // 4), list(self._peaks.values())
        early, late = self._samples[:quarter], self._samples[-quarter:]
        parts = {key: (median(each[key] for each in early), median(each[key] for each in late)) for key in early[0]}
        return parts | {"replaced_replica_peak": (peaks[0], max(peaks[1:] or peaks))}

    async def _victim(self, gone: int | None = None) -> ReplicaStatus:
        async with asyncio.timeout(PATIENCE_S):
            while True:
                ready = {each.ranks[0].pid: each for each in await self._client.replicas() if each.state == "ready"}
                if not ready.pop(self._survivor, None):
                    raise ServerError("the replica that was never killed has failed")
                if ready and gone not in ready:
                    return ready.popitem()[1]
                await asyncio.sleep(0.25)

    async def _kill(self, victim: ReplicaStatus) -> None:
        process, start = psutil.Process(victim.ranks[0].pid), time.monotonic()
        if self._server not in process.parents():
            raise ServerError(f"/status names process {process.pid}, which is not the server's")
        process.kill()
        await self._victim(gone=process.pid)
        recovery = round(time.monotonic() - start, 1)
        self.kills.append({"running": victim.running, "waiting": victim.waiting, "recovery_s": recovery})

    def _sample(self, victim: int) -> None:
        sizes, gateways = dict[int, float](), []
        for process in [self._server, *self._server.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                sizes[process.pid] = memory_mib(process.pid)
                if "ServeReplica:ascend-ray:gateway" in " ".join(process.cmdline()):
                    gateways.append(process.pid)
        [gateway], total = gateways, sum(sizes.values())
        parts = {"gateway": sizes[gateway], "surviving_replica": sizes[self._survivor]}
        self._samples.append(parts | {"the_rest": total - sum(parts.values()) - sizes[victim], "whole_tree": total})
        self._peaks[victim] = max(self._peaks[victim], sizes[victim])


async def read_metrics(url: str, names: list[str]) -> dict[str, float]:
    async with aiohttp.request("GET", f"{url}/metrics", raise_for_status=True) as response:
        samples = [each for family in text_string_to_metric_families(await response.text()) for each in family.samples]
    if missing := set(names) - {each.name for each in samples}:
        raise ServerError(f"/metrics lacks {missing}")
    return {name: sum(each.value for each in samples if each.name == name) for name in names}


async def soak(server: Server, seconds: float, kill_every: float) -> list[str]:
    """Prints the figures, and returns what went wrong."""
    async with Client(url := f"http://127.0.0.1:{server.port}", api_key="") as client:
        traffic = Traffic(url, await client.first_model())
        await traffic.record_references()
        capacity = await traffic.measure_capacity(max(30, seconds / 20))
        replicas = Replicas(server, client, survivor=(await client.replicas())[0].ranks[0].pid)
        before, end = await read_metrics(url, METRICS), time.monotonic() + seconds
        outcomes = await asyncio.gather(
            traffic.offer(2 * capacity, end), replicas.torment(kill_every, end), return_exceptions=True
        )
    deadline = time.monotonic() + 30  # the last disconnects must reach the engines
    while any((left := await read_metrics(url, LEFTOVERS)).values()) and time.monotonic() < deadline:
        await asyncio.sleep(0.5)
    memory, after = replicas.memory(), await read_metrics(url, METRICS)
    figures = {"capacity_per_s": round(capacity, 2), "requests": traffic.counts, "kills": replicas.kills}
    figures["pss_mib_early_and_late"] = {part: [round(size, 1) for size in sizes] for part, sizes in memory.items()}
    print(json.dumps(figures | {name: after[name] - before[name] for name in METRICS} | left))
    problems = traffic.problems + [repr(error) for error in outcomes if error]
    problems += [f"{name} is {value:g} at the end" for name, value in left.items() if value]
    growth = {part: late - early for part, (early, late) in memory.items() if part != "whole_tree"}  # the others' sum
    problems += [f"{part} grew by {mib:.0f} MiB" for part, mib in growth.items() if mib > MAX_GROWTH_MIB]
    trials = {name: traffic.counts[name] for name in ("refused", "disconnected", "of_those_slow")}
    trials["killed under load"] = sum(kill["running"] > 0 for kill in replicas.kills)
    trials["preempted"] = int(after[METRICS[0]] - before[METRICS[0]])
    return problems + [f"the run proves too little: '{name}' is 0" for name, count in trials.items() if not count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"No part may grow by over {MAX_GROWTH_MIB} MiB.")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--kill-every", type=float, default=180, metavar="SECONDS")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if not 0 < 1.5 * args.kill_every < 60 * args.minutes:
        parser.error("--kill-every must be positive, and under two thirds of the run")
    with serve(args.model, "--host", "127.0.0.1", *FLAGS.split()) as server:
        problems = uvloop.run(soak(server, 60 * args.minutes, args.kill_every))
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
