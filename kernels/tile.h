// The one register tile behind linear layers and both products of attention.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

namespace ascend_ray {

// Stored matrices are cut into panels of 16 columns, whatever the instruction set.
constexpr int kPanel = 16;
constexpr int kPanelVecs = kPanel / kLanes;
constexpr int kMaxTilePanels = 4;
constexpr int kMaxTileRows = std::min(6, kAccumulators / kPanelVecs);

// Fewer rows leave room for more panels. Each is its own stream of reads, and memory is fastest with several.
constexpr int tile_panels(int rows) {
  if (kAccumulators <= 12 && rows == 3) return 1;  // a second panel's own vectors would push sums out of the registers
  const int room = kAccumulators / (rows * kPanelVecs);
  return room >= kMaxTilePanels ? kMaxTilePanels : room >= 2 ? 2 : 1;
}

// Calls `body` with `value`, which lies in 1..Max, as a compile-time constant.
template <int Max, class Body>
ALWAYS_INLINE void with_constant(Index value, Body&& body) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, body);
  }
  body(std::integral_constant<int, Max>{});
}

// Cuts `count` rows into tiles of nearly equal height, and calls body(first row, height as a constant).
template <class Body>
ALWAYS_INLINE void for_each_row_tile(Index count, Body&& body) {
  Index row = 0;
  for (Index tiles = ceil_div(count, kMaxTileRows); tiles > 0; --tiles) {
    const Index height = ceil_div(count - row, tiles);
    with_constant<kMaxTileRows>(height, [&](auto rows) { body(row, rows); });
    row += height;
  }
}

// Every sum is one chain in order of depth, whatever the tile's shape. That is why a token's result does not
// depend, even in its last bit, on the batch around it.
template <int Rows, int Panels>
struct Tile {
  static constexpr int kVecs = Panels * kPanelVecs;
  Vec sums[Rows][kVecs];

  // Calls body(row, first column, sum) for each vector of sums.
  template <class Body>
  ALWAYS_INLINE void for_each(Body&& body) {
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int vec = 0; vec < kVecs; ++vec) body(row, vec * kLanes, sums[row][vec]);
    }
  }

  ALWAYS_INLINE void clear() {
    for_each([](int, int, Vec& sum) INLINE_LAMBDA { sum = Vec{}; });
  }

  // Adds the outer product of a column of x and the row whose vectors are right(panel, column in the panel).
  template <class Right>
  ALWAYS_INLINE void add(const float* x, Index x_stride, Right&& right) {
    Vec row_vecs[kVecs];
    UNROLL for (int vec = 0; vec < kVecs; ++vec) row_vecs[vec] = right(vec / kPanelVecs, vec % kPanelVecs * kLanes);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec left = splat(x[row * x_stride]);
      UNROLL for (int vec = 0; vec < kVecs; ++vec) sums[row][vec] = multiply_add(left, row_vecs[vec], sums[row][vec]);
    }
  }
};

// Working memory of the calling thread, aligned for vectors and valid until its next call.
inline float* scratch(Index floats) {
  thread_local std::vector<Vec> memory;
  if (Index(memory.size()) * kLanes < floats) memory.resize(ceil_div(floats, kLanes));
  return reinterpret_cast<float*>(memory.data());
}

}  // namespace ascend_ray
