"""Integer weights on the card. They are loaded in the portable layout, which stays if their operator fails its check.

int8 inputs are used with int8 weights. With 4 bits, and in a 310P's linear layers, the documented operators take the
inputs as floats, which is only more exact.
"""

from typing import Any

import torch
from torch import Tensor

from ascend_ray.backends.ascend.device import NZ_FORMAT, AscendDevice
from ascend_ray.backends.operands import Matrix
from ascend_ray.backends.portable.integers import whole_values


class AscendIntegers(AscendDevice):
    def finish_matrix(self, matrix: Matrix) -> None:
        is_stack = matrix.data.dim() == 3
        if not matrix.scheme:
            super().finish_matrix(matrix)
        elif self.runs_integer_experts if is_stack else "integer_linear" in self.fused:
            (self._lay_out_stack if is_stack else self._lay_out_linear)(matrix)

    @property
    def runs_integer_experts(self) -> bool:
        return {"experts", "integer_experts"} <= self.fused

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        if not (weight.scheme and "integer_linear" in self.fused):
            return super().linear(x, weight, bias)
        x = x.contiguous()
        if self._takes_int8(weight):
            if weight.static_input:
                inverse, offset, scale = weight.static_input
                rounded = self.ops.npu_quantize(x, inverse, offset, torch.qint8, -1, False)
                scales = scale.repeat(len(x))
            else:
                rounded, scales = self.ops.npu_dynamic_quant(x)
            options = {"pertoken_scale": scales, "bias": weight.offsets, "output_dtype": x.dtype}
            out: Tensor = self.ops.npu_quant_matmul(rounded, weight.data, weight.scales, **options)
        else:
            group = weight.scheme.group if weight.scheme.group < weight.columns else 0
            out = self.ops.npu_weight_quant_batchmatmul(x, weight.data, weight.scales, antiquant_group_size=group)
        return out if bias is None else out + bias

    def grouped_product(self, rows: Tensor, stack: Matrix, sizes: Tensor, form: int) -> Tensor:
        """`sizes` has each expert's rows, counted as `form` says."""
        options: dict[str, Any] = {"group_list": sizes, "group_list_type": form, "group_type": 0, "split_item": 2}
        if stack.scheme and self.is_310p:
            out: Tensor = self.ops.npu_quant_grouped_matmul_dequant(rows, stack.data, stack.scales, sizes)
            return out
        if self._takes_int8(stack):
            options |= {"output_dtype": rows.dtype, "scale": [stack.scales]}
            rows, scales = self.ops.npu_dynamic_quant(rows)
            options["per_token_scale"] = [scales]
        elif stack.scheme:
            options |= {
                "output_dtype": rows.dtype,
                "antiquant_scale": [stack.scales],
                "antiquant_offset": [stack.offsets],
            }
        products: list[Tensor] = self.ops.npu_grouped_matmul([rows], [stack.data], **options)
        return products[0]

    def _takes_int8(self, matrix: Matrix) -> bool:
        scheme = matrix.scheme
        return bool(scheme and (scheme.bits, scheme.group) == (8, 0) and scheme.inputs != "float" and not self.is_310p)

    def _lay_out_linear(self, matrix: Matrix) -> None:
        if not self._takes_int8(matrix):
            matrix.data, matrix.scales = self._by_column(matrix), matrix.scales.T.to(self.dtype).contiguous()
            return
        if matrix.static_input:
            scale, offset = matrix.static_input
            matrix.offsets = (-int(offset) * matrix.data.sum(dim=1)).int()
            inverse, shift = (torch.full((matrix.columns,), each).to(self.dtype) for each in (1 / scale, offset))
            undone = 1 / inverse[:1].float()  # the operator wants the input's type, which has rounded the inverse
            matrix.static_input = tuple(each.to(self.device) for each in (inverse, shift, undone))
        matrix.data, matrix.scales = matrix.data.T, matrix.scales.flatten()

    def _lay_out_stack(self, stack: Matrix) -> None:
        if self.is_310p:
            stack.data, stack.scales = self.ops.npu_format_cast(stack.data, NZ_FORMAT), stack.scales.squeeze(2)
            return
        is_wide = self._takes_int8(stack) and self.dtype == torch.float16
        stack.data = torch.stack([self._by_column(stack[expert]) for expert in range(len(stack.data))])
        stack.scales = stack.scales.mT.squeeze(1).to(torch.float32 if is_wide else self.dtype).contiguous()
        stack.offsets = None if self._takes_int8(stack) else torch.zeros_like(stack.scales)

    def _by_column(self, matrix: Matrix) -> Tensor:
        assert matrix.scheme
        values = whole_values(matrix).T
        packed: Tensor = (
            values if matrix.scheme.bits == 8 else self.ops.npu_convert_weight_to_int4pack(values.int().contiguous())
        )
        return packed
