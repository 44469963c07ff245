"""The portable draw in int32, with no more work than the batch's options need."""

import torch
from torch import Tensor

from ascend_ray.backends.ascend.checks import cases
from ascend_ray.backends.ascend.device import AscendDevice
from ascend_ray.backends.ascend.forms import Form, Operator
from ascend_ray.backends.base import NOT_FINITE
from ascend_ray.backends.op_specs import Sample
from ascend_ray.backends.operands import SamplingBatch
from ascend_ray.backends.portable import PortableBackend, sampling

_SPARE_CONTENDERS = 32  # beyond top_k, for tokens that tie with its last


def _sample(backend: AscendDevice, logits: Tensor, params: SamplingBatch, ids: Tensor | int) -> Tensor:
    if params.is_greedy:
        peak, likeliest = logits.max(dim=1)
        return likeliest.int().masked_fill(~peak.isfinite(), NOT_FINITE)
    if isinstance(ids, int):
        first = ids
        ids = torch.arange(first, first + logits.shape[1], dtype=torch.int32, device=backend.device).expand_as(logits)
    contenders = params.largest_top_k + _SPARE_CONTENDERS
    if not params.largest_top_k or contenders >= logits.shape[1]:
        return sampling.draw(logits, params, _hashes(backend, params, ids.int()), is_filtered=params.is_filtered)
    best, columns = logits.topk(contenders)
    chosen = sampling.draw(best, params, _hashes(backend, params, ids.gather(1, columns).int()), is_filtered=True)
    tokens: Tensor = columns.gather(1, chosen.clamp(min=0)[:, None].long())[:, 0].int()
    return tokens.masked_fill((chosen == NOT_FINITE) | logits.amax(dim=1).isnan(), NOT_FINITE)


def _hashes(backend: AscendDevice, params: SamplingBatch, tokens: Tensor) -> Tensor:
    """The upper 31 bits of each, as float32."""

    word = backend.word

    def shift(x: Tensor, bits: int) -> Tensor:
        """`>>` runs on the AI CPU. This division leaves no remainder, and would be exact even in float32."""
        return ((x & word(-1 << bits)) // word(1 << bits)) & word(0xFFFFFFFF >> bits)

    def mix(x: Tensor) -> Tensor:
        x = (x ^ shift(x, 16)) * word(0x7FEB352D)
        x = (x ^ shift(x, 15)) * word(0x846CA68B - 2**32)
        return x ^ shift(x, 16)

    key0 = mix(params.seeds[0] + params.positions)[:, None]
    bits = mix(mix(tokens + key0) ^ mix(params.seeds[1][:, None] ^ key0))
    return torch.add(shift(bits, 16).float() * 2**15, (bits & word(0xFFFE)).float(), alpha=0.5)


SAMPLING = Operator[None, Tensor](
    "Sampling",
    lambda spec: [None] if isinstance(spec, Sample) else [],
    [Form(name="sample", run=_sample, cases=cases.SAMPLING)],
    PortableBackend.sample,
)
