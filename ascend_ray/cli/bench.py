"""`ascend-ray bench serve`: put an OpenAI-compatible server under load, and report throughput and latency."""

import argparse
import json
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from itertools import cycle, islice
from math import inf
from pathlib import Path
from random import Random
from typing import Any

from ascend_ray.cli.arguments import parse_arguments
from ascend_ray.console import log, progress
from ascend_ray.errors import UserError


def _number(kind: type, wanted: str, accept: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if accept(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse


_POSITIVE = _number(int, "a whole number above 0", lambda value: value > 0)
_NATURAL = _number(int, "a whole number, 0 or more", lambda value: value >= 0)
_RATE = _number(float, "a number above 0", lambda value: value > 0)
_RATIO = _number(float, "a number from 0 to below 1", lambda value: 0 <= value < 1)
_FINITE = _number(float, "a number, 0 or more", lambda value: 0 <= value < inf)

# For each data set, its flags: the workload's parameter, its type, its default and its meaning.
_DATASETS: dict[str, dict[str, tuple[str, Callable[[str], Any], Any, str]]] = {
    "random": {
        "--random-input-len": ("input_len", _POSITIVE, 1024, "tokens in each prompt, after the prefix"),
        "--random-output-len": ("output_len", _POSITIVE, 128, "tokens to generate"),
        "--random-prefix-len": ("prefix_len", _NATURAL, 0, "tokens in a prefix that all prompts share"),
        "--random-range-ratio": ("range_ratio", _RATIO, 0.0, "vary both lengths by up to this fraction"),
    },
    "prefix_repetition": {
        "--prefix-repetition-prefix-len": ("prefix_len", _POSITIVE, 256, "tokens in each shared prefix"),
        "--prefix-repetition-suffix-len": ("input_len", _NATURAL, 256, "tokens after the prefix"),
        "--prefix-repetition-num-prefixes": ("num_prefixes", _POSITIVE, 10, "different prefixes"),
        "--prefix-repetition-output-len": ("output_len", _POSITIVE, 128, "tokens to generate"),
    },
    "custom": {
        "--dataset-path": ("path", str, None, 'a JSONL file with a "prompt" or "messages" on each line'),
        "--custom-output-len": ("output_len", _POSITIVE, None, 'overrides the lines\' "output_tokens", or their 256'),
    },
}
_DEFAULT_NUM_PROMPTS = 1000


def run(argv: list[str]) -> int:
    if argv[:1] not in (["serve"], ["-h"], ["--help"]):
        raise UserError("name the benchmark first: `ascend-ray bench serve [options]`")
    args = parse_arguments(_parser(), argv[1:] if argv[0] == "serve" else argv)
    result_path = _result_path(args)

    import uvloop

    from ascend_ray.measure.summary import format_table

    with suppress(ValueError, OSError):  # each request in flight holds a socket
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    result = uvloop.run(_measure(args))
    with suppress(BrokenPipeError):  # the result must still be saved
        print(format_table(result), flush=True)
    if result["failed"]:
        log.error("%d of %d requests failed. First: %s", result["failed"], result["num_prompts"], result["first_error"])
    if result_path:
        try:
            result_path.write_text(json.dumps(result, indent=2) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {result_path}: {error.strerror}") from None
        log.info("Saved %s", result_path)
    return 1 if result["failed"] else 0


async def _measure(args: argparse.Namespace) -> dict[str, Any]:
    from ascend_ray.measure.client import Client
    from ascend_ray.measure.load import Target, run_load
    from ascend_ray.measure.summary import summarize
    from ascend_ray.measure.vocabulary import PromptVocabulary, load_vocabulary
    from ascend_ray.measure.workloads import random_requests, read_requests

    url, chat = _endpoint(args)
    dataset, workload = _workload(args)
    sampling = {name: vars(args)[name] for name in ("temperature", "top_p", "top_k", "ignore_eos")}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    if dataset == "custom":
        lines = read_requests(Path(workload["path"]), chat=chat, output_len=workload["output_len"])
        requests = list(islice(cycle(lines), args.num_prompts or len(lines)))
    vocabulary = load_vocabulary(args.tokenizer) if args.tokenizer else PromptVocabulary()

    async with Client(url, args.api_key) as client:
        model = args.model or await client.first_model()
        target = Target(client, {"model": model} | sampling, chat)
        await target.check()
        if dataset != "custom":
            units = await target.prompt_units(vocabulary)
            requests = random_requests(units, Random(args.seed), args.num_prompts or _DEFAULT_NUM_PROMPTS, **workload)
        log.info("Sending %d requests for %r to %s", len(requests), model, client.url)
        with progress("Requests", len(requests)) as advance:
            traces = await run_load(
                target,
                requests,
                rate=args.request_rate,
                concurrency=args.max_concurrency,
                seed=args.seed,
                advance=advance,
            )
    return summarize(traces) | {
        "date": f"{datetime.now():%Y%m%d-%H%M%S}",
        "backend": "openai-chat" if chat else "openai",
        "model_id": model,
        "tokenizer_id": args.tokenizer,
        "num_prompts": len(requests),
        "request_rate": args.request_rate if args.request_rate < inf else "inf",
        "max_concurrency": args.max_concurrency,
        "seed": args.seed,
        "dataset": {"name": dataset} | workload,
        "sampling": sampling,
    }


def _endpoint(args: argparse.Namespace) -> tuple[str, bool]:
    """The API's root, and whether to use its chat route."""
    if args.base_url and (args.host or args.port):
        raise UserError("give either --base-url, or --host and --port")
    host = args.host or "127.0.0.1"
    base = args.base_url or f"{f'[{host}]' if ':' in host and '[' not in host else host}:{args.port or 8000}"
    path = args.endpoint or ("/v1/chat/completions" if args.backend == "openai-chat" else "/v1/completions")
    url = f"{base.rstrip('/').removesuffix('/v1')}/{path.strip('/')}"
    chat = url.endswith("/chat/completions")
    if not url.endswith("/completions"):
        raise UserError("--endpoint must end in /completions or /chat/completions")
    if args.backend and chat != (args.backend == "openai-chat"):
        raise UserError(f"--backend {args.backend} does not fit --endpoint {path}; either is enough")
    return url.removesuffix("/chat/completions" if chat else "/completions"), chat


def _workload(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """The data set's name and parameters. Another data set's flag is an error."""
    given = {flag: value for flag, value in vars(args).items() if flag.startswith("--") and value is not None}
    dataset = args.dataset_name or ("custom" if "--dataset-path" in given else "random")
    for other, flags in _DATASETS.items():
        if other != dataset and (misplaced := flags.keys() & given):
            raise UserError(f"{min(misplaced)} belongs to --dataset-name {other}, not {dataset}")
    if dataset == "custom" and "--dataset-path" not in given:
        raise UserError("--dataset-name custom needs --dataset-path")
    if dataset == "custom" and args.tokenizer:
        log.warning("Ignoring --tokenizer: only random prompts use it")
        args.tokenizer = None
    return dataset, {name: given.get(flag, default) for flag, (name, _, default, _) in _DATASETS[dataset].items()}


def _result_path(args: argparse.Namespace) -> Path | None:
    """Checked before the run, so that a long one is not lost to a typing mistake."""
    if not (args.save_result or args.result_dir or args.result_filename):
        return None
    path = Path(args.result_dir or "", args.result_filename or f"bench-{datetime.now():%Y%m%d-%H%M%S}.json")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"cannot write the result to {path}")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ascend-ray bench serve",
        usage="%(prog)s [options]",
        description="Put an OpenAI-compatible server under load, and report throughput and latency.",
    )

    add = parser.add_argument_group("server").add_argument
    add("--base-url", metavar="URL", help="instead of --host and --port")
    add("--host", help="default: 127.0.0.1")
    add("--port", type=_POSITIVE, help="default: 8000")
    add("--backend", choices=["openai", "vllm", "openai-chat"], help="openai (the default) and vllm mean completions")
    add("--endpoint", metavar="PATH", help="default: /v1/completions, or /v1/chat/completions for openai-chat")
    add("--model", help="default: the first that the server lists")
    add("--api-key", metavar="KEY", help="default: $OPENAI_API_KEY")

    add = parser.add_argument_group("load").add_argument
    add("--dataset-name", choices=list(_DATASETS), help="default: random, or custom with --dataset-path")
    add("--num-prompts", type=_POSITIVE, metavar="N", help=f"default: {_DEFAULT_NUM_PROMPTS}, or the whole file")
    add("--request-rate", type=_RATE, default=inf, metavar="R", help="Poisson arrivals a second (default: all at once)")
    add("--max-concurrency", type=_POSITIVE, metavar="N", help="most requests in flight (default: no limit)")
    add("--seed", type=int, default=0, metavar="N", help="of the prompts and arrival times (default: 0)")
    add("--tokenizer", metavar="NAME", help="draw random prompts from its words: a file, folder or hub name")

    for dataset, flags in _DATASETS.items():
        add = parser.add_argument_group(f"--dataset-name {dataset}").add_argument
        for flag, (_, kind, default, meaning) in flags.items():
            help_text = meaning if default is None else f"{meaning} (default: {default})"
            add(flag, dest=flag, type=kind, metavar="FILE" if kind is str else "N", help=help_text)

    add = parser.add_argument_group("sampling (default: the server's)").add_argument
    add("--ignore-eos", action="store_true", default=None, help="always generate the full output length")
    add("--temperature", type=_FINITE, metavar="T", help="0 is greedy")
    add("--top-p", type=_FINITE, metavar="P")
    add("--top-k", type=int, metavar="K")

    add = parser.add_argument_group("result (any of these saves it as JSON)").add_argument
    add("--save-result", action="store_true")
    add("--result-dir", metavar="DIR", help="default: the current folder")
    add("--result-filename", metavar="FILE", help="default: bench-DATE-TIME.json")
    return parser
