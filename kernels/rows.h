// Arithmetic on one row of floats, shared by several kernels.
#pragma once

#include <algorithm>

#include "simd.h"

namespace ascend_ray {

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }
ALWAYS_INLINE Vec silu(Vec x) { return x / (1.f + exp(-x)); }

ALWAYS_INLINE float sum_of_squares(const float* x, Index size) {
  Vec squares{};
  for (Index i = 0; i < size; i += kLanes) {
    const Vec value = load(x + i, size - i);
    squares = multiply_add(value, value, squares);
  }
  return sum_lanes(squares);
}

inline void swiglu_row(float* out, const float* gate_up, Index size) {
  for (Index i = 0; i < size; i += kLanes) {
    store(out + i, silu(load(gate_up + i, size - i)) * load(gate_up + size + i, size - i), size - i);
  }
}

inline void rotate(float* out, const float* x, const float* cos_sin, Index half, Index size) {
  const float *cos = cos_sin, *sin = cos_sin + half;
  for (Index i = 0; i < half; i += kLanes) {
    const Index left = half - i;
    const Vec low = load(x + i, left), high = load(x + half + i, left), c = load(cos + i, left), s = load(sin + i, left);
    store(out + i, multiply_add(low, c, -high * s), left);
    store(out + half + i, multiply_add(high, c, low * s), left);
  }
  std::copy(x + 2 * half, x + size, out + 2 * half);
}

}  // namespace ascend_ray
