"""How far the fused delta rule's bfloat16 state drifts from a float32 one, over 8,000 decode steps on the emulator.

    python -m benchmarks.delta_rule_drift

It needs the emulator extra. Inputs are random, and each head has its own rate of decay and strength of writing. The
emulator computes a step in float32 and rounds the state to nearest; a card's arithmetic may differ.
"""

import itertools
import math
from collections.abc import Callable

import ascend_ray  # noqa: F401 (before torch, which would otherwise load torch_npu and look for CANN)

# isort: split
import torch
from torch import Tensor

from ascend_ray.backends.ascend.backend import AscendBackend
from ascend_ray.backends.ascend.card import open_card
from ascend_ray.backends.ascend.checks.bench import Bench
from ascend_ray.backends.base import Backend
from ascend_ray.backends.operands import DeltaGates, StateCache
from ascend_ray.backends.portable import PortableBackend

SIZE = 128
MARKS, WINDOW = (1000, 4000, 8000), 200  # an error is over the outputs of the last WINDOW tokens before a mark
HEADS = list(itertools.product((1e-1, 1e-2, 1e-3, 1e-4), (0.5, 0.02)))  # decay for each token, and strength


def decoder(backend: Backend) -> Callable[[], Tensor]:
    """Each call is one token's step. All back ends get the same inputs, rounded to bfloat16."""
    bench, cache = Bench(backend, torch.bfloat16, 128, False), StateCache((len(HEADS), SIZE, SIZE))
    for pool in backend.allocate_states([cache], 2):
        pool.zero_()
    batch, (decays, strengths) = bench.batch([(1, 1)]), torch.tensor(HEADS).T
    constants = torch.zeros(len(HEADS)).to(backend.device), (decays / math.log(2)).to(backend.device)
    gates = DeltaGates(bench.put(strengths.logit()[None]), bench.put(torch.zeros(1, len(HEADS))), *constants)

    def step() -> Tensor:
        query, key, value = bench.random(3, 1, len(HEADS), SIZE)
        return backend.delta_rule(query, key, value, gates, cache, batch).cpu().float()

    return step


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(1)
    steps = decoder(PortableBackend(torch.float32)), decoder(AscendBackend(open_card("emulated-a2"), torch.bfloat16))
    exact, fused = (torch.cat([step() for _ in range(MARKS[-1])]) for step in steps)
    print("| Decay for each token | Strength |", " | ".join(f"At {mark:,}" for mark in MARKS), "|")
    print("|---" * (2 + len(MARKS)) + "|")
    for head, (decay, strength) in enumerate(HEADS):
        pairs = ((exact[mark - WINDOW : mark, head], fused[mark - WINDOW : mark, head]) for mark in MARKS)
        errors = (float((ours - theirs).norm() / theirs.norm()) for theirs, ours in pairs)
        print(f"| {decay:g} | {strength} |", " | ".join(f"{error:.1%}" for error in errors), "|")


if __name__ == "__main__":
    main()
