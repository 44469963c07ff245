// The kernels of the cpu back end. Activations are float32; weights and caches are float32, bfloat16 or float16.
// ascend_ray/backends/portable defines what each computes.
#pragma once

#include "tensor.h"
#include "thread_pool.h"

namespace ascend_ray {

using Arg = const Tensor&;

// A packed [rows, depth] matrix has the shape [rows rounded up to 64, depth rounded up to 2].
// pack_rows leaves the pool alone, so that loader threads may call it side by side.
void pack_rows(ThreadPool&, Arg packed, Arg rows, Index first_row);
void embed(ThreadPool&, Arg out, Arg packed, Arg token_ids);
void linear(ThreadPool&, Arg out, Arg x, Arg packed, Arg optional_bias);

void rms_norm(ThreadPool&, Arg out, Arg x, Arg weight, float eps);
void add_rms_norm(ThreadPool&, Arg out, Arg sum, Arg x, Arg residual, Arg weight, float eps);
void swiglu(ThreadPool&, Arg out, Arg gate_up);

// Both caches have the shape [pages, heads, page size, head size rounded up to 16].
void rotary_and_cache(ThreadPool&, Arg out, Arg query, Arg key, Arg value, Arg cos_sin, Arg positions,
                      Arg cache_slots, Arg key_cache, Arg value_cache);
void attention(ThreadPool&, Arg out, Arg query, Arg key_cache, Arg value_cache, Arg query_starts, Arg lengths,
               Arg page_table, float scale);

void sample(ThreadPool&, Arg out, Arg logits, Arg temperature, Arg top_k, Arg top_p, Arg min_p, Arg seeds,
            Arg positions);

template <class Visit>
void for_each_kernel(Visit&& visit) {
  visit("pack_rows", pack_rows);
  visit("embed", embed);
  visit("linear", linear);
  visit("rms_norm", rms_norm);
  visit("add_rms_norm", add_rms_norm);
  visit("swiglu", swiglu);
  visit("rotary_and_cache", rotary_and_cache);
  visit("attention", attention);
  visit("sample", sample);
}

}  // namespace ascend_ray
