"""Has the installed code write each stored format."""

import dataclasses
import json
import subprocess

from tests.released.commands import call
from tests.released.facts import shape
from tests.support.server import COMMAND

SCHEMES = ("w8a8", "w4a8")
PROMPT = "A stored checkpoint must give these numbers in every later release."
_KINDS = [
    {"url": "/v1/completions", "body": {"prompt": "Hello", "max_tokens": 2}},
    {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}},
    {"url": "/v1/completions", "body": {"prompt": "Hello", "temperature": -1}},
    {"url": "/v1/completions"},
]
# The release runs the first half, so a rerun writes one more row of each kind.
BATCH = [json.dumps({"custom_id": f"r{n}", "method": "POST"} | kind) + "\n" for n, kind in enumerate(_KINDS * 2)]


def run(*arguments, cwd, statuses=(0,)):
    done = subprocess.run([*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode in statuses, done.stdout + done.stderr
    return done.stdout


def printed(*arguments, **environment):
    outcome = call(*arguments, **environment)
    assert outcome.status == 0, outcome
    return outcome.out


def quantize(model, scheme, target):
    printed("quantize", model, "--scheme", scheme, "--output", target, "--no-measure-loss")


def generated(checkpoint):
    """The prompt's log-probabilities, and the shape of what `LLM` returns."""
    from ascend_ray import LLM, SamplingParams

    llm = LLM(str(checkpoint), max_num_seqs=1)
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=1, prompt_logprobs=1)
    [output] = llm.generate(PROMPT, params, use_tqdm=False)
    scores = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    facts = shape(dataclasses.asdict(output), "generate", maps=("logprobs[]",))
    [reply] = llm.chat([{"role": "user", "content": "Hello"}], params, use_tqdm=False)
    facts |= shape(dataclasses.asdict(reply), "chat", maps=("logprobs[]",))
    return [round(each[token].logprob, 5) for token, each in scores], facts


def run_batch(release, source, target):
    """A row's id depends on how the model is named, so that is the same everywhere."""
    run("run-batch", "--model", "w8a8", "--max-num-seqs", 1, "-i", source, "-o", target, cwd=release)


def plan(release):
    return printed("plan", release / "w8a8", "--device", "a2", "--json")


def plan_with_pools(release):
    return printed("plan", release / "w8a8", "--device", "a2", "--prefill-replicas", 1, "--json")


def doctor(release):
    return run("doctor", "w8a8", "--device", "cpu", "--json", cwd=release)


def status(server):
    return printed("status", "--url", server.url, "--json", OPENAI_API_KEY=server.key)


def bench(server, folder):
    load = "--num-prompts", 4, "--random-input-len", 8, "--random-output-len", 16, "--max-concurrency", 2
    flags = "--base-url", server.url, "--ignore-eos", "--temperature", 1, "--result-filename", folder / "bench.json"
    printed("bench", "serve", *load, *flags, OPENAI_API_KEY=server.key)
    return (folder / "bench.json").read_text()


def qualify(release, folder):
    """A report with failed checks serves as well."""
    run("qualify", "w8a8", "--quick", "--max-num-seqs", 4, "--output", folder, cwd=release, statuses=(0, 1))
    return (folder / "report.json").read_text()


def qualify_against(release, server, folder):
    """With no model to fetch, VLLM_USE_MODELSCOPE only shows in the report's settings."""
    flags = "--url", server.url, "--quick", "--baseline", release / "qualify", "--output", folder
    outcome = call("qualify", *flags, VLLM_API_KEY=server.key, VLLM_USE_MODELSCOPE="true")
    assert outcome.status in (0, 1), outcome  # 1 if a check fails, or this machine is the slower one
    return json.loads((folder / "report.json").read_text())


def comparison(report):
    """Whether these two lists have entries depends on the machine."""
    return shape(
        report["comparison"] | {key: report["comparison"][key][:0] for key in ("regressions", "not_compared")}, ""
    )
