"""The server under test, and what it says about itself."""

import contextlib
import itertools
import secrets
from dataclasses import dataclass
from typing import Any

from ascend_ray.measure.client import Client, ServerError
from ascend_ray.quantize.loss import read_sample

Json = dict[str, Any]


@dataclass(frozen=True)
class Scored:
    """Tokens, and the log-probabilities that the server gave the last of them."""

    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int = 0


@dataclass(frozen=True)
class ServerClient:
    client: Client
    model: str
    context: int
    replica: Json  # from /status; empty if the server has none
    sample: list[int]  # a text's tokens

    @classmethod
    async def open(cls, client: Client, names: list[str]) -> "ServerClient":
        """Takes the first of `names` that is served, or else the server's first model."""
        cards = {card["id"]: card for card in (await client.fetch("/v1/models"))["data"]}
        model = next(name for name in [*names, *cards] if name in cards)
        sample = await client.fetch("/tokenize", {"model": model, "prompt": read_sample(None)})
        replicas = []
        with contextlib.suppress(ServerError):
            replicas = (await client.fetch("/status"))["replicas"]
        own = [each for each in replicas if each["model"] == cards[model].get("root") and each.get("dtype")]
        return cls(client, model, cards[model]["max_model_len"], own[-1] if own else {}, sample["tokens"])

    @property
    def is_exact(self) -> bool:
        return self.replica.get("dtype") == "float32"

    async def post(self, path: str, **body: Any) -> Json:
        reply: Json = await self.client.fetch(path, {"model": self.model} | body)
        return reply

    def passage(self, number: int, length: int) -> list[int]:
        """Each number starts at another place in the text."""
        return [*itertools.islice(itertools.cycle(self.sample), 37 * number, 37 * number + length)]

    async def continue_text(self, prompt: list[int], count: int, seed: int, salt: str = "") -> Scored:
        """Sampled, since an unlikely token shows an error that the likeliest hides. Without a salt, it runs cold."""
        sampling = {"max_tokens": count, "ignore_eos": True, "temperature": 1, "top_k": 20, "seed": seed}
        extras = {"logprobs": 0, "return_token_ids": True, "cache_salt": salt or secrets.token_hex(8)}
        reply = await self.post("/v1/completions", prompt=prompt, **sampling, **extras)
        choice, details = reply["choices"][0], reply["usage"].get("prompt_tokens_details") or {}
        return Scored(
            prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"], details.get("cached_tokens") or 0
        )

    async def read_text(self, tokens: list[int]) -> Scored:
        """Scores every token but the first as a prompt, which no captured step and no cached page has a part in."""
        extras: Json = {"echo": True, "logprobs": 0, "cache_salt": secrets.token_hex(8)}
        reply = await self.post("/v1/completions", prompt=tokens, max_tokens=1, **extras)
        return Scored(tokens, reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(tokens)])
