"""The table of docs/performance.md: ascend-ray over HTTP beside llama.cpp and OpenVINO, in alternating rounds.

FOLDER is what prepare_peers.sh has filled. The peers are timed inside their own processes.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ascend_ray.console import configure_logging, log
from benchmarks.limits import Limits, measure_limits
from benchmarks.versus_llama_cpp import OURS, WORKLOADS, LlamaCpp, Runner, Workload, cpu_model, serve

PEERS = ("llama.cpp", "OpenVINO")
_CONTENDER = 0.9  # of a peer's best setting in the first round; the rest are not run again


class Subject(NamedTuple):
    title: str
    folder: str
    gguf: str
    openvino: str | None = None
    flags: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ("decode", "prefill")


SUBJECTS = [
    Subject("SmolLM2, 16-bit", "smol", "smol-f16.gguf", "smol-fp16", workloads=tuple(WORKLOADS)),
    Subject("SmolLM2, int8", "smol", "smol-q8_0.gguf", "smol-int8", ("--quantization", "w8a8")),
    Subject("Granite MoE, 16-bit", "granite", "granite-f16.gguf"),
    Subject("Reduced Qwen3-Next", "next", "next-f16.gguf"),
]


class Row(NamedTuple):
    title: str
    rates: dict[str, float]  # medians, by engine
    ratios: dict[str, float]  # medians of each round's own, by peer
    ceiling: float | None


@contextmanager
def openvino(folder: Path, model: str) -> Iterator[Runner]:
    program = [str(folder / "openvino/bin/python"), "-P", str(Path(__file__).with_name("openvino_peer.py"))]
    command = ["unshare", "--map-root-user", "--net", *program, str(folder / model)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def rate(work: Workload) -> float:
            assert process.stdin
            assert process.stdout
            print(work.requests, work.input_len, work.output_len, file=process.stdin, flush=True)
            tokens = work.requests * (work.input_len if work.is_prefill else work.output_len)
            return tokens / float(process.stdout.readline())

        for shape in ((1, 512, 1), (1, 4, 8), (32, 8, 4)):  # it compiles kernels for each
            rate(Workload(*shape))
        yield rate


def measure(subject: Subject, folder: Path, rounds: int, limits: Limits) -> Iterator[Row]:
    arguments = str(folder / subject.folder), *subject.flags
    plan = subprocess.check_output([sys.executable, "-m", "ascend_ray.cli", "plan", *arguments, "--json"])
    ceiling = limits.bytes_per_second / json.loads(plan)["read_bytes_per_token"]
    with ExitStack() as stack:
        runners: dict[str, Runner] = {OURS: stack.enter_context(serve(*arguments)).rate}
        runners |= LlamaCpp(folder / "llama/bin", [folder / subject.gguf]).runners
        if subject.openvino:
            runners["OpenVINO"] = stack.enter_context(openvino(folder, subject.openvino))
        for name in subject.workloads:
            samples = alternate(runners, replace(WORKLOADS[name], repeats=1), rounds)
            best = {_engine(setting): own for setting, own in sorted(samples.items(), key=lambda each: median(each[1]))}
            ratios = {peer: median(map(float.__truediv__, best[OURS], best[peer])) for peer in PEERS if peer in best}
            rates = {engine: median(own) for engine, own in best.items()}
            yield Row(f"{subject.title}, {name}", rates, ratios, ceiling if name == "decode" else None)


def alternate(runners: dict[str, Runner], work: Workload, rounds: int) -> dict[str, list[float]]:
    samples, names = defaultdict(list), list(runners)
    for index in range(rounds):
        for name in reversed(names) if index % 2 else names:
            samples[name].append(runners[name](work))
            log.info("%s, round %d: %.1f tokens/s from %s", work, index + 1, samples[name][-1], name)
        tops = {_engine(name): samples[name][0] for name in sorted(names, key=lambda name: samples[name][0])}
        names = [name for name in names if samples[name][0] >= _CONTENDER * tops[_engine(name)]]
    return {name: samples[name] for name in names}


def _engine(setting: str) -> str:
    return setting.partition(",")[0]


def seconds_to_first_token(model: Path) -> float:
    with serve(str(model)) as server:
        return server.ready_s + server.median_of("mean_ttft_ms", Workload(1, 32, 1)) / 1000


def format_row(row: Row) -> str:
    peers = (f"{row.rates[peer]:.1f} | {row.ratios[peer]:.2f}x" if peer in row.rates else " | " for peer in PEERS)
    share = f"{row.rates[OURS] / row.ceiling:.0%}" if row.ceiling else ""
    return f"| {row.title} | {row.rates[OURS]:.1f} | {' | '.join(peers)} | {share} |"


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.5 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for shift, peer, colour in zip((-0.2, 0.2), PEERS, ("#1f6feb", "#d98e04"), strict=True):
        own = {number + shift: row.ratios[peer] for number, row in enumerate(rows) if peer in row.ratios}
        axes.bar_label(axes.barh(list(own), list(own.values()), 0.38, color=colour, label=peer), fmt="%.2f", padding=3)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_xlabel("ascend-ray's tokens a second, as a multiple of the peer's (CPU)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--chart", type=Path, metavar="FILE")
    args = parser.parse_args()
    configure_logging()
    print(f"{cpu_model()}: {(limits := measure_limits())}\n")
    print(f"| Tokens a second | {OURS} | {' | Ratio | '.join(PEERS)} | Ratio | Of the bandwidth limit |\n{'|---' * 7}|")
    rows = []
    for subject in SUBJECTS:
        for row in measure(subject, args.folder, args.rounds, limits):
            rows.append(row)
            print(format_row(row), flush=True)
    start = median(seconds_to_first_token(args.folder / "smol") for _ in range(args.rounds))
    print(f"\nFrom the command to SmolLM2's first token: {start:.1f} s")
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
