"""The commands' flags: what `--help` lists, and which uses are really parsed and accepted."""

import contextlib
import io
import itertools
import logging
import os
import re
import shlex
import signal
import socket
import tempfile
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

from ascend_ray.cli.main import main

WITH_SETTINGS = ("serve", "run-batch", "plan", "quantize", "doctor", "qualify")
CLIENTS = ("bench serve", "chat", "status")

# What no --help shows. First, vLLM's flags that are ignored with a notice.
IGNORED = """
    --additional-config '{"a":1}' | --all2all-backend naive | --async-scheduling | --no-async-scheduling
    --compilation-config '{"level":3}' | --compilation-config.level 3 | -O3 | -O 3 | -cc '{}' | -cc.level=3
    --data-parallel-address 127.0.0.1 | --data-parallel-backend ray | --data-parallel-rpc-port 13389
    --data-parallel-size-local 2 | --disable-custom-all-reduce | --disable-log-requests | --disable-uvicorn-access-log
    --distributed-executor-backend mp | --distributed-executor-backend ray | --enable-chunked-prefill
    --no-enable-chunked-prefill | --enable-elastic-ep | --enable-prompt-tokens-details
    --guided-decoding-backend xgrammar | --max-num-queued-reqs 8 | --max-num-queued-tokens 8
    --max-seq-len-to-capture 8192 | --structured-outputs-config '{"backend":"auto"}' | --mm-encoder-tp-mode data
    --mm-processor-cache-gb 0 | --swap-space 4 | --uvicorn-log-level warning
"""
# The harmless values of refused flags, and other spellings.
UNLISTED = """
    --cpu-offload-gb 0 | --no-headless | --nnodes 1 | --no-enable-lora | --kv-cache-dtype auto | --tokenizer-mode auto
    --no-kv-transfer-config | --no-lora-modules | --no-rope-scaling
    --max-model-len 32K | --max-model-len 1.5m | --max-model-len -1 | --max-model-len auto | --max_num_seqs=8
    --dtype torch.float16 | --quantization None | --quantization compressed_tensors | --quantization W8A8
    --limit-mm-per-prompt.image 2 | --hf-overrides.rope_scaling.factor=4 | --allowed-media-domains a b
    --speculative-config '{"method":"ngram","num_speculative_tokens":15,"prompt_lookup_min":1,"prompt_lookup_max":64}'
    --speculative-config '{"model":"[ngram]","adaptive":false}' | --speculative-config '{"method":"deepseek_mtp"}'
    --speculative-config '{"method":"mtp","disable_by_batch_size":4,"disable_padded_drafter_batch":true}'
    --speculative-config '{"method":"eagle3","model":"x","draft_tensor_parallel_size":1}'
    --speculative-config '{"model":"x","enforce_eager":true,"max_model_len":64}'
"""
_SAMPLES = {"N": "16", "X": "0.5", "JSON": "{}", "R": "2", "T": "0", "P": "0.5", "K": "4", "PORT": "1"}
_OWN_SAMPLES = {"--model": "", "--config": os.devnull, "--random-range-ratio": "0.5"}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def call(*arguments, **environment):
    """Run a command in this process, and put back what it changes."""
    out, err, log = io.StringIO(), io.StringIO(), logging.getLogger("ascend_ray")
    handler = signal.getsignal(signal.SIGTERM)
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ, {"COLUMNS": "10000"} | environment),
        mock.patch.multiple(log, handlers=[], propagate=log.propagate),
    ):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        finally:
            signal.signal(signal.SIGTERM, handler)
    return Outcome(status, out.getvalue(), err.getvalue())


def split(text):
    return [use.strip() for use in re.split(r"[|\n]", text) if use.strip()]


def listed(command):
    """Each flag in the help, with its spellings, its placeholder, and the default if one is stated."""
    status, text, _ = call(*command.split(), "--help")
    assert status == 0, command
    for usage, meaning in re.findall(r"^  (-\S+(?: \S+)*)((?:\s{2,}[^-\s].*)?)$", text, re.MULTILINE):
        spellings = re.findall(r"(?:^|, )(-[\w-]+)", usage)
        flag = next(each for each in spellings if each.startswith("--"))
        placeholder = usage.rpartition(spellings[-1])[2].split()
        default = re.search(r"[Dd]efault: (?!the |all |no )(\S+?)[.,)]?(?:\s|$)", meaning)
        if flag != "--help":
            yield flag, spellings, placeholder[0] if placeholder else None, default and default[1]


def defaults():
    return {f"{command} {flag}": value for command in WITH_SETTINGS + CLIENTS for flag, *_, value in listed(command)}


def uses(command):
    """Every spelling and choice of every flag, as a user would type it."""
    for flag, spellings, placeholder, default in listed(command):
        if not placeholder:
            yield from spellings
            continue
        sample = default if default and default.isdigit() else _OWN_SAMPLES.get(flag, _SAMPLES.get(placeholder, "x"))
        values = placeholder.strip("{}").split(",") if placeholder.startswith("{") else [sample]
        yield from (shlex.join([spellings[0], value]) for value in values)
        yield from (shlex.join([spelling, values[0]]) for spelling in spellings[1:])
    if command in WITH_SETTINGS:
        yield from split(IGNORED) + split(UNLISTED)


@contextlib.contextmanager
def stopping(command):
    """Yields `run(words)`, in which the command reads all its flags and then stops, for want of a model or server."""
    with socket.socket() as closed, tempfile.TemporaryDirectory() as folder:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        before, after = {
            "bench serve": ([], ["--base-url", url, "--result-filename", folder]),
            "chat": ([], ["--url", url, "--quick", "Hello"]),
            "status": ([], ["--url", url]),
            "doctor": ([f"{folder}/missing"], []),
            "qualify": ([], ["--url", ""]),
        }.get(command, ([], []))
        yield lambda words: call(*command.split(), *before, *words, *after)


def refused(command, given):
    """The uses that change why the command stops, with the reason. Many are tried at once, since a parse is slow."""
    with stopping(command) as run:
        usual = run([])
        reason = usual.err.splitlines()[-1].rpartition("error: ")[2]

        def failures(group):
            outcome = run([word for use in group for word in shlex.split(use)])
            if outcome.status == usual.status and reason in outcome.err:
                return {}
            if len(group) == 1:
                return {group[0]: outcome.err}
            return failures(group[::2]) | failures(group[1::2]) or {" ".join(group): outcome.err}

        bad_value = "--seed x" if command not in ("chat", "status") else "--api-key"
        for control in ("--no-such-flag", bad_value):
            assert failures([control]), f"{command} stops before it reads {control}, so this shows nothing"
        return {use: error for group in _rounds(command, given) for use, error in failures(group).items()}


def _rounds(command, given):
    """Groups in which no flag comes twice, since only its last value would be read."""
    long = {spelling: flag for flag, spellings, *_ in listed(command) for spelling in spellings}
    by_flag = defaultdict(list)
    for use in given:
        spelling = re.match(r"[\w-]+", use)[0].replace("_", "-")
        by_flag[long.get(spelling, spelling.replace("--no-", "--"))].append(use)
    return [list(filter(None, group)) for group in itertools.zip_longest(*by_flag.values())]


def as_options(command, given):
    """The first use of each flag, as the keys and values of a YAML file, of `LLM` or of a Serve config."""
    options = {}
    for flag, *values in map(shlex.split, _rounds(command, given)[0]):
        if re.fullmatch(r"--[a-z0-9-]+", flag) and flag not in _OWN_SAMPLES:
            options[flag[2:].removeprefix("no-")] = values[0] if values else not flag.startswith("--no-")
    return options
