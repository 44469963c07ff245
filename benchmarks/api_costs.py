"""What a grammar costs, and embeddings beside sentence-transformers. Ours over HTTP, in alternating rounds."""

import argparse
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any
from urllib.request import Request, urlopen

import numpy as np

from ascend_ray.quantize.loss import read_sample
from benchmarks.schemas import schema
from benchmarks.versus_llama_cpp import serve

SMOL, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
SCHEMAS, STREAMS = 200, 32


def post(url: str, body: dict[str, Any]) -> Any:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
        return json.load(response)


def timed(work: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start, result = time.perf_counter(), work(*args)
    return time.perf_counter() - start, result


def report(title: str, amount: float, ours: list[float], theirs: list[float]) -> None:
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    rates = f"{amount / median(ours):.0f} against {amount / median(theirs):.0f} a second"
    print(f"{title}: {rates}, {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def grammars(rounds: int) -> None:
    """Every request has a schema that the server has not seen. Its free twin writes as many tokens."""
    import jsonschema

    bound, free = [], []
    with serve(SMOL) as server, ThreadPoolExecutor(STREAMS) as pool:

        def ask(fields: dict[str, Any]) -> Any:
            messages = [{"role": "user", "content": "Write some JSON."}]
            return post(f"{server.url}/v1/chat/completions", {"messages": messages, "max_tokens": 400} | fields)

        ask({"guided_choice": ["warm"]})
        for number in range(rounds):
            schemas = [schema(seed) for seed in range(number * SCHEMAS, (number + 1) * SCHEMAS)]
            seconds, replies = timed(lambda own: [*pool.map(ask, ({"guided_json": each} for each in own))], schemas)
            for reply, wanted in zip(replies, schemas, strict=True):
                jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), wanted)
            twins = [{"max_tokens": each["usage"]["completion_tokens"], "ignore_eos": True} for each in replies]
            tokens = sum(each["max_tokens"] for each in twins)
            bound.append(seconds / tokens)
            free.append(timed(lambda own: [*pool.map(ask, own)], twins)[0] / tokens)
    report(f"Tokens under {rounds * SCHEMAS} schemas, all valid, and free", 1, bound, free)


def embeddings(rounds: int) -> None:
    from sentence_transformers import SentenceTransformer

    peer, words, generator = SentenceTransformer(EMBEDDER, device="cpu"), read_sample(None).split(), random.Random(0)
    with serve(EMBEDDER) as server:
        for count, lengths in ((512, (5, 40)), (128, (20, 200)), (64, (200, 200))):
            texts = [" ".join(generator.choices(words, k=generator.randint(*lengths))) for _ in range(count)]
            body, ours, theirs = {"input": texts, "truncate_prompt_tokens": -1}, [], []
            for _ in range(1 + rounds):
                seconds, reply = timed(post, f"{server.url}/v1/embeddings", body)
                ours.append(seconds)
                seconds, expected = timed(peer.encode, texts)
                theirs.append(seconds)
            cosine = (np.array([each["embedding"] for each in reply["data"]]) * expected).sum(axis=1).min()
            report(f"{count} texts of {lengths} words (least cosine {cosine:.6f})", count, ours[1:], theirs[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["grammars", "embeddings"])
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    (grammars if args.subject == "grammars" else embeddings)(args.rounds)
