"""Integer weights: reading them as each format stores them, and making them from floats."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_ray.checkpoint.schemes import Scheme
from ascend_ray.checkpoint.tensors import StoredTensor
from ascend_ray.errors import UserError

# What a quantised module stores beside its weight. Those that are not read follow from the others.
COMPANIONS = {
    *("weight_scale", "weight_offset", "weight_scale_second", "weight_offset_second", "weight_zero_point"),
    *("weight_shape", "input_scale", "input_offset", "input_zero_point", "deq_scale", "quant_bias", "scale_bias"),
}
_CLIPS = (1.0, 0.94, 0.88, 0.82)  # with 4 bits, giving up a group's largest weight often pays


class Integers(NamedTuple):
    values: Tensor  # int8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]
    static_input: tuple[float, float] | None = None  # scale and offset

    def floats(self) -> Tensor:
        return torch.flatten(self.values.unflatten(1, (self.scales.shape[1], -1)) * self.scales[..., None], 1)


def quantise(weights: Tensor, scheme: Scheme, scale_dtype: torch.dtype = torch.float32) -> Integers:
    groups, top = weights.float().unflatten(1, (-1, scheme.group or weights.shape[1])), 2 ** (scheme.bits - 1) - 1

    def attempt(clip: float) -> tuple[Tensor, Tensor]:
        scales = (peaks * (clip / top)).to(scale_dtype).float().clamp(min=torch.finfo(scale_dtype).tiny / 1024)
        return (groups / scales).round_().clamp_(-top - 1, top), scales

    peaks = groups.abs().amax(dim=2, keepdim=True)
    values, scales = attempt(1.0)
    for clip in _CLIPS[1:] if scheme.bits == 4 else ():
        others, other_scales = attempt(clip)
        errors = ((v * s - groups).square().sum(2, keepdim=True) for v, s in ((others, other_scales), (values, scales)))
        is_better = torch.lt(*errors)
        values, scales = torch.where(is_better, others, values), torch.where(is_better, other_scales, scales)
    return Integers(values.flatten(1).to(torch.int8), scales[..., 0])


def split_nibbles(packed: Tensor, dim: int) -> Tensor:
    """int8 to twice as many signed values along `dim`, the low half first."""
    dim %= packed.dim()
    return torch.stack([(packed << 4) >> 4, packed >> 4], dim=dim + 1).flatten(dim, dim + 1)


@dataclass(frozen=True, slots=True)
class IntegerEntry:
    stored: StoredTensor
    parts: dict[str, StoredTensor]
    scheme: Scheme

    @property
    def shape(self) -> tuple[int, ...]:
        if "weight_shape" in self.parts:
            return tuple(self.parts["weight_shape"].read_all().tolist())
        return self.stored.shape[0] * (1 + self._has_paired_rows), *self.stored.shape[1:]

    @property
    def _has_paired_rows(self) -> bool:
        """ModelSlim keeps 4-bit rows two to a byte, except in its oldest files."""
        scale = self.parts.get("weight_scale")
        is_bytes = self.scheme.bits == 4 and self.stored.dtype == torch.int8
        return bool(is_bytes and scale and scale.shape[:1] == (2 * self.stored.shape[0],))

    def check(self) -> None:
        module, scheme, (rows, columns) = self.stored.name.rpartition(".")[0], self.scheme, self.shape
        needed = ["deq_scale", "quant_bias"] if scheme.has_bias else ["weight_scale"]
        if missing := [
            name for name in needed + ["input_scale"] * (scheme.inputs == "static") if name not in self.parts
        ]:
            raise UserError(f"{module} is {scheme}, but lacks its {missing[0]}")
        if self.stored.dtype not in (torch.int8, torch.int32) or columns % (scheme.group or 1):
            raise UserError(f"{self.stored.name} cannot be {scheme}, as {self.stored.dtype} with {columns} columns")
        scale, groups = (
            self.parts.get("weight_scale_second") or self.parts[needed[0]],
            columns // (scheme.group or columns),
        )
        if scale.shape not in ((rows, groups), *(((rows,), (1,), (1, 1), ()) if groups == 1 else ())):
            raise UserError(f"{scale.name} has the shape {list(scale.shape)}, not {[rows, groups]}")

    def read(self, rows: range, columns: range | None) -> Tensor:
        return self.read_integers(rows, columns, int(self.scheme.group > 0)).floats()

    def read_integers(self, rows: range, columns: range | None, group: int) -> Integers:
        """With a scale for every `group` columns, which must divide the stored groups."""
        start, stop = rows[0], rows[-1] + 1
        values, scales = self._read_values(start, stop, columns), self._read_scales(start, stop)
        if group:
            columns = columns or range(values.shape[1])
            scales = scales[:, torch.arange(columns.start, columns.stop, group) // self.scheme.group]
        return Integers(values[:: rows.step], scales[:: rows.step], self.static_input())

    def static_input(self) -> tuple[float, float] | None:
        if self.scheme.inputs != "static":
            return None
        offset = self.parts.get("input_offset") or self.parts.get("input_zero_point")
        scale = self.parts["input_scale"].read_all().flatten()[0].item()
        return scale, round(offset.read_all().flatten()[0].item()) if offset else 0

    def _read_values(self, start: int, stop: int, columns: range | None) -> Tensor:
        def read(start: int, stop: int) -> Tensor:
            return self.stored.read_block(start, stop, columns) if columns else self.stored.read_rows(start, stop)

        if self._has_paired_rows:
            return split_nibbles(read(start // 2, (stop + 1) // 2), 0)[start % 2 :][: stop - start]
        if self.stored.dtype == torch.int8:
            return read(start, stop)
        # compressed-tensors fills words from the low end, with values shifted to be unsigned.
        packed, columns = self.stored.read_rows(start, stop).view(torch.int8), columns or range(self.shape[1])
        values = packed ^ -0x80 if self.scheme.bits == 8 else split_nibbles(packed ^ -0x78, 1)
        return values[:, columns.start : columns.stop]

    def _read_scales(self, start: int, stop: int) -> Tensor:
        def read(name: str) -> Tensor:
            part = self.parts[name]
            whole = part.shape in ((), (1,), (1, 1))
            return (part.read_all().flatten().expand(stop - start) if whole else part.read_rows(start, stop)).view(
                stop - start, -1
            )

        for name in self.parts.keys() & {"weight_offset", "weight_offset_second"}:
            if read(name).any():
                raise UserError(f"{self.parts[name].name} is not zero: asymmetric weights are not supported")
        if self.scheme.has_bias and (static := self.static_input()):
            both = read("deq_scale")  # for float16 models, a float32 in the low half of an int64
            return (both.view(torch.float32)[:, :1] if both.dtype == torch.int64 else both.float()) / static[0]
        scales = read("weight_scale").float()
        return scales * read("weight_scale_second") if "weight_scale_second" in self.parts else scales


@dataclass(frozen=True, slots=True)
class StaticBias:
    """ModelSlim's quant_bias holds the layer's bias less its input offset's share, which each rank finds itself."""

    layer: IntegerEntry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layer.shape[:1]

    def check(self) -> None:
        self.layer.check()

    def read(self, rows: range, columns: range | None) -> Tensor:
        values, scales, static = self.layer.read_integers(rows, None, 0)
        assert static
        stored = self.layer.parts["quant_bias"].read_rows(rows[0], rows[-1] + 1)[:: rows.step]
        return (stored + static[1] * values.sum(dim=1)) * scales[:, 0] * static[0]
