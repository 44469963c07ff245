"""Rotary embedding, cache writes, and paged, latent and sparse attention."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_ray.backends.ascend.device import AscendDevice
from ascend_ray.backends.operands import Batch, KeyValueCache, RowCache
from ascend_ray.backends.portable.attention import write_cache

MIXED_HEAD_SIZES = (128, 192, 256)  # the last is undocumented, but vllm-ascend relies on it
_MASK_SIZE = 2048  # the operators take this one causal mask, whatever the lengths
_CAUSAL_FROM_THE_END = 3  # sparse_mode
_COMPRESSED_MASK = 5  # mask_type on the 310P
_ABSORBED = 2  # attention_mode


class AscendAttention(AscendDevice):
    def rotary(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        if "rotary" not in self.fused or self.is_310p:
            return super().rotary(x, cos_sin, batch)
        return self._rotate(x, x[:, :1], cos_sin, batch)[0]

    def rotary_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KeyValueCache, batch: Batch
    ) -> Tensor:
        if "rotary" in self.fused:
            query, key = self._rotate(query, key, cos_sin, batch)
        else:
            query, key = super().rotary(query, cos_sin, batch), super().rotary(key, cos_sin, batch)
        if self.is_tiled(cache):
            self.ops._npu_reshape_and_cache(key, value.contiguous(), cache.keys, cache.values, batch.cache_slots)
        elif "cache_write" in self.fused:
            stored = cache.keys, cache.values, batch.cache_slots
            self.ops.npu_scatter_pa_kv_cache(key.contiguous(), value.contiguous(), *stored, cache_mode="Norm")
        else:
            write_cache(cache, key, value, batch)
        return query

    def _rotate(self, query: Tensor, key: Tensor, cos_sin: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        size, width = query.shape[2], cos_sin.shape[1]
        if not self.is_310p:
            flat = self.ops.npu_mrope(batch.positions, query.flatten(1), key.flatten(1), cos_sin, size)
            return flat[0].view(query.shape), flat[1].view(key.shape)
        # This one works in place, and on whole heads.
        turned = [x[..., :width].clone(memory_format=torch.contiguous_format) for x in (query, key)]
        self.ops._npu_rotary_embedding(batch.positions, *(x.flatten(1) for x in turned), width, cos_sin, True)
        if width < size:
            turned = [torch.cat([new, old[..., width:]], dim=2) for new, old in zip(turned, (query, key), strict=True)]
        return turned[0], turned[1]

    def attention(self, query: Tensor, cache: KeyValueCache, batch: Batch, scale: float) -> Tensor:
        if cache.window is not None:
            return super().attention(query, cache, batch, scale).contiguous()
        if self.is_tiled(cache):
            return self._attend_on_310p(query, cache, batch, scale)
        keys, values = cache.keys.flatten(2), cache.values.flatten(2)
        if "attention" in self.fused and cache.head_size in MIXED_HEAD_SIZES:
            lengths = self.host_lengths(batch)
            return self._attend(query, keys, values, batch.page_table, lengths, scale, **self._mixed(batch))
        if "attention_by_sequence" in self.fused:
            return self._attend_by_sequence(query, keys, values, batch, scale)
        return super().attention(query, cache, batch, scale).contiguous()

    def _attend_by_sequence(self, query: Tensor, keys: Tensor, values: Tensor, batch: Batch, scale: float) -> Tensor:
        """In the layout that is documented for every head size: one call for each run of equally long chunks."""
        lengths, spans, outputs = self.host_lengths(batch), batch.spans(), []
        for count, run in itertools.groupby(range(len(spans)), lambda row: spans[row].stop - spans[row].start):
            first, *others = run
            rows = slice(first, first + 1 + len(others))
            chunk = query[spans[first].start : spans[rows.stop - 1].stop].unflatten(0, (-1, count))
            options = {"input_layout": "BSND"} | (self._causal() if count > 1 else {})
            output = self._attend(chunk, keys, values, batch.page_table[rows], lengths[rows], scale, **options)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        pages: Tensor,
        lengths: list[int],
        scale: float,
        **options: Any,
    ) -> Tensor:
        output: Tensor = self.ops.npu_fused_infer_attention_score(
            query.contiguous(),
            keys,
            values,
            block_table=pages.contiguous(),
            block_size=keys.shape[1],
            actual_seq_lengths_kv=lengths,
            num_heads=query.shape[-2],
            num_key_value_heads=keys.shape[2] // query.shape[-1],
            scale=scale,
            **options,
        )[0]
        return output

    def _mixed(self, batch: Batch) -> dict[str, Any]:
        """The options by which one call covers prefills and decodes together."""
        return {"input_layout": "TND", "actual_seq_lengths": batch.host_query_starts[1:].tolist()} | self._causal()

    def _causal(self) -> dict[str, Any]:
        return {"sparse_mode": _CAUSAL_FROM_THE_END, "atten_mask": self._mask(1, torch.int8)}

    def _mask(self, hidden: int, dtype: torch.dtype) -> Tensor:
        shape = _MASK_SIZE, _MASK_SIZE
        return self.constant("mask", lambda: torch.full(shape, hidden, dtype=dtype, device=self.device).triu(1))

    def _attend_on_310p(self, query: Tensor, cache: KeyValueCache, batch: Batch, scale: float) -> Tensor:
        query = query.contiguous()
        common = {"query": query, "key_cache": cache.keys, "value_cache": cache.values, "context_lens": batch.lengths}
        sizes = {"num_kv_heads": cache.heads, "num_heads": query.shape[1], "scale_value": scale}
        out, table = torch.empty_like(query), batch.page_table.contiguous()
        if batch.is_decode:
            self.ops._npu_paged_attention(**common, **sizes, block_table=table, out=out)
        else:
            counts = torch.from_numpy(batch.host_query_starts[1:] - batch.host_query_starts[:-1])
            masking = {"mask": self._mask(-10000, torch.float16), "mask_type": _COMPRESSED_MASK}
            self.ops._npu_paged_attention_splitfuse_v2(
                **common, **sizes, **masking, block_table=table, seq_len=counts, out=out
            )
        return out

    def cache_rows(self, parts: Sequence[Tensor], cache: RowCache, batch: Batch) -> None:
        if cache.rotary_rows is None:
            super().cache_rows(parts, cache, batch)
        else:
            cache.rows.flatten(0, 1)[batch.cache_slots], cache.rotary_rows.flatten(0, 1)[batch.cache_slots] = parts

    def latent_attention(
        self, query: Tensor, rotary_query: Tensor, cache: RowCache, batch: Batch, scale: float, selected: Tensor | None
    ) -> Tensor:
        if cache.rotary_rows is None:
            return super().latent_attention(query, rotary_query, cache, batch, scale, selected)
        if selected is None:
            rotary = {"query_rope": rotary_query.contiguous(), "key_rope": cache.rotary_rows}
            options, lengths = rotary | self._mixed(batch), self.host_lengths(batch)
            return self._attend(query, cache.rows, cache.rows, batch.page_table, lengths, scale, **options)
        latents = cache.rows[:, :, None]
        output: Tensor = self.ops.npu_sparse_flash_attention(
            query.contiguous(),
            latents,
            latents,
            selected[:, None],
            scale,
            block_table=batch.page_table.contiguous(),
            actual_seq_lengths_query=batch.query_starts[1:],
            actual_seq_lengths_kv=batch.lengths,
            query_rope=rotary_query.contiguous(),
            key_rope=cache.rotary_rows[:, :, None],
            layout_query="TND",
            layout_kv="PA_BSND",
            attention_mode=_ABSORBED,
        )[0]
        return output

    def select_tokens(self, query: Tensor, head_weights: Tensor, cache: RowCache, batch: Batch, count: int) -> Tensor:
        if "indexer" not in self.fused:
            return super().select_tokens(query, head_weights, cache, batch, count)
        selected: Tensor = self.ops.npu_lightning_indexer(
            query.contiguous(),
            cache.rows[:, :, None],
            head_weights.contiguous(),
            actual_seq_lengths_query=batch.query_starts[1:],
            actual_seq_lengths_key=batch.lengths,
            block_table=batch.page_table.contiguous(),
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=count,
        )[0]
        return selected[:, 0]
