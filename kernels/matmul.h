// One product with a packed matrix, cut into pieces that a kernel can spread over its threads as it likes.
#pragma once

#include "tile.h"

namespace ascend_ray {

constexpr Index kStrip = kMaxTilePanels * kPanel;  // output columns of one piece
constexpr Index kBlockRows = 96;                   // their inputs and a strip fit the L2 cache together

// out[rows, columns] = x[rows, depth] times the transposed weights, plus the bias.
struct Product {
  float* out;
  Index out_stride;
  const float* x;
  Index x_stride;
  Index rows, columns, depth;
  DType dtype;
  const void* weights;
  const float* bias = nullptr;

  Index strips() const { return ceil_div(columns, kStrip); }
  Index blocks() const { return ceil_div(rows, kBlockRows); }
  Index pieces() const { return strips() * blocks(); }
};

void multiply_piece(const Product& product, Index piece);

// Whether the last two dimensions of `packed`, which has `dims` in all, hold a [rows, depth] matrix.
inline bool holds(const Tensor& packed, int dims, Index rows, Index depth) {
  return packed.data && packed.dtype != DType::i32 && packed.dims == dims &&
         packed.shape[dims - 1] == round_up(depth, 2) && packed.stride[dims - 2] == packed.shape[dims - 1] &&
         packed.shape[dims - 2] % kStrip == 0 && rows <= packed.shape[dims - 2];
}

inline const void* matrix_of_stack(const Tensor& stack, Index index) {
  return static_cast<const char*>(stack.data) + index * stack.stride[0] * (stack.dtype == DType::f32 ? 4 : 2);
}

}  // namespace ascend_ray
