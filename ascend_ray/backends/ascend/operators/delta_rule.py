"""The gated delta rule."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_ray.backends.ascend.checks import cases
from ascend_ray.backends.ascend.chips import A2_A3
from ascend_ray.backends.ascend.device import AscendDevice
from ascend_ray.backends.ascend.forms import Form, Operator
from ascend_ray.backends.op_specs import DeltaRule
from ascend_ray.backends.operands import Batch, DeltaGates, StateCache
from ascend_ray.backends.portable import PortableBackend

# Neither operator takes a float32 state on these chips (op-plugin's docs/zh/custom_APIs/torch_npu/*_delta_rule.md).
NARROW_STATE = "transposed bfloat16 state"
_MOST_SEQUENCES = 4096
_L2_EPS = 1e-6


def _fused(
    backend: AscendDevice, query: Tensor, key: Tensor, value: Tensor, gates: DeltaGates, cache: StateCache, batch: Batch
) -> Tensor:
    size, slots, device = key.shape[2], batch.state_slots, backend.device
    # A root mean square, scaled by a constant, is the length.
    ones = backend.constant(("ones", size), lambda: torch.ones(size, dtype=backend.dtype, device=device))
    shrink = backend.constant(("shrink", size), lambda: ones * size**-0.5)
    unit = backend.rms_norm(torch.stack([query, key]), shrink, _L2_EPS / size).unbind()
    zero = backend.constant("zero", lambda: torch.zeros(1, device=device))
    log_decay = torch.addcmul(zero, functional.softplus(gates.time_step + gates.time_bias), gates.decay_rate, value=-1)
    inputs = [x.to(torch.bfloat16).contiguous() for x in (*unit, value)]
    options = {"beta": gates.strength.sigmoid().to(torch.bfloat16), "g": log_decay, "scale": size**-0.5}

    if batch.is_decode:
        query_lens, padding = divmod(len(slots), batch.query_len)
        longs, counts = (_lengths(backend, length) for length in (batch.query_len, 1))
        counts = torch.cat([longs[:query_lens], counts[:padding]]) if padding else longs[:query_lens]
        output: Tensor = backend.ops.npu_recurrent_gated_delta_rule(
            *inputs, cache.slots, actual_seq_lengths=counts, ssm_state_indices=slots, **options
        )
    else:
        counts, states = batch.query_starts[1:] - batch.query_starts[:-1], cache.slots.index_select(0, slots)
        output, cache.slots[slots] = backend.ops.npu_chunk_gated_delta_rule(
            *inputs, initial_state=states, actual_seq_lengths=counts, **options
        )
    return output.to(value.dtype)


def _lengths(backend: AscendDevice, length: int) -> Tensor:
    return backend.constant(
        ("lengths", length), lambda: torch.full((_MOST_SEQUENCES,), length, dtype=torch.int32, device=backend.device)
    )


DELTA_RULE = Operator[tuple[int, ...], Tensor](
    "Delta rule",
    lambda spec: [(spec.heads, spec.key_size, spec.size)] if isinstance(spec, DeltaRule) else [],
    [
        Form(
            name="delta_rule",
            run=_fused,
            calls=("npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"),
            chips=A2_A3,
            layout=NARROW_STATE,
            cases=cases.DELTA_RULE,
        )
    ],
    PortableBackend.delta_rule,
)
