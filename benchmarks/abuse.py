"""Requests past each limit: how soon each is refused, what it adds to the gateway's memory, and a stream's longest gap.

python -m benchmarks.abuse [serve's flags]
"""

import asyncio
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from ascend_ray.cli.flags import parse_settings
from ascend_ray.config.server import ServerSettings
from ascend_ray.measure.client import Client
from ascend_ray.qualify.launch import Address, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def cases() -> Iterator[tuple[str, str, Any]]:
    prose, one = "The kettle is on, and the cat is out. ", {"prompt": "a"}
    yield "A body of 40 MB", COMPLETIONS, {"prompt": "a" * 40_000_000}
    yield "30 MB of brackets", COMPLETIONS, b"[" * 30_000_000
    yield "30 MB of quotes", COMPLETIONS, b'"' * 30_000_000
    yield "10 million empty lists", COMPLETIONS, b'{"prompt": [' + b"[]," * 10_000_000 + b"[]]}"
    yield "A million token ids", COMPLETIONS, {"prompt": [1] * 1_000_000}
    yield "A million wrong items", COMPLETIONS, {"prompt": [0.5] * 1_000_000}
    yield "60,000 prompts", COMPLETIONS, {"prompt": ["a"] * 60_000}
    yield "60,000 stop strings", COMPLETIONS, one | {"stop": ["a"] * 60_000}
    yield "A 10 MB prompt", COMPLETIONS, {"prompt": prose * 263_000}
    yield "A 10 MB prompt of one word", COMPLETIONS, {"prompt": "a" * 10_000_000}
    yield "A 10 MB message in Chinese", CHAT, {"messages": [{"role": "user", "content": "猫在家" * 1_110_000}]}
    yield "12,000 long messages", CHAT, {"messages": [{"role": "user", "content": prose * 20}] * 12_000}
    yield "A schema of 30 MB, as a string", COMPLETIONS, one | {"guided_json": "[" + "[]," * 10_000_000 + "[]]"}
    yield "2,048 prompts of 4,000 tokens", COMPLETIONS, {"prompt": [prose * 360] * 2048}
    yield "A huge n", COMPLETIONS, one | {"n": 10**9}
    yield "Huge logprobs", COMPLETIONS, one | {"logprobs": 10**9}
    yield "49,000 biases, 128 times", COMPLETIONS, one | {"n": 128, "logit_bias": dict.fromkeys(range(49_000), 1)}


async def measure(address: Address, gateway: psutil.Process) -> None:
    arrivals: list[float] = []
    memory: list[int] = []

    async def stream(client: Client) -> None:
        while True:
            async for _ in client.stream({"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}):
                arrivals.append(time.perf_counter())
                memory.append(gateway.memory_info().rss)

    encoded = [(name, path, body if isinstance(body, bytes) else _encode(body)) for name, path, body in cases()]
    headers = {"Authorization": f"Bearer {address.key}", "Content-Type": "application/json"}
    async with Client(*address) as client, aiohttp.ClientSession(address.url, headers=headers) as session:
        streaming = asyncio.create_task(stream(client))
        await asyncio.sleep(2)
        print(f"{'':<30}{'Status':>7}{'Time (s)':>10}{'Memory (MiB)':>14}{'Gap (ms)':>10}")
        for name, path, body in [("An ordinary request", COMPLETIONS, _encode({"prompt": "a"})), *encoded]:
            del arrivals[:-1], memory[:-1]
            started = time.perf_counter()
            async with session.post(path, data=_pieces(body)) as response:
                seconds = time.perf_counter() - started
            await asyncio.sleep(1)
            gap = max(later - earlier for earlier, later in itertools.pairwise([*arrivals, time.perf_counter()]))
            grown = (max(memory) - memory[0]) >> 20
            print(f"{name:<30}{response.status:>7}{seconds:>10.2f}{grown:>14}{gap * 1000:>10.0f}")
        streaming.cancel()


def _encode(body: Any) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode()


async def _pieces(body: bytes) -> Any:
    """Chunked, so that the server cannot tell the size beforehand."""
    for start in range(0, len(body), 1 << 16):
        yield body[start : start + (1 << 16)]


def main() -> None:
    settings = parse_settings(ServerSettings, [MODEL, "--cpu-threads=1", *sys.argv[1:]], "abuse", __doc__)
    with tempfile.TemporaryDirectory() as folder, serving(settings, Path(folder, "log")) as address:
        asyncio.run(measure(address, psutil.Process().children()[0]))


if __name__ == "__main__":
    main()
