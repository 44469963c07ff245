// Packed weight matrices, and the kernels that read them.
#include "kernels.h"
#include "matmul.h"

namespace ascend_ray {
namespace {

constexpr Index kAny = Tensor::kAny;
constexpr Index kCacheLine = 64;

// A panel holds 16 rows of the weight matrix, two steps of depth at a time. bfloat16 keeps a row's two values in
// one 32-bit word, which a shift or a mask widens; other types keep the two steps one after the other.
template <class T>
struct Packed {
  static constexpr bool kPaired = std::is_same_v<T, BFloat16>;
  T* data;
  Index depth;

  explicit Packed(Arg tensor) : data(tensor.at<T>()), depth(tensor.shape[1]) {}
  explicit Packed(const Product& product)
      : data(static_cast<T*>(const_cast<void*>(product.weights))), depth(round_up(product.depth, 2)) {}

  T* panel(Index row) const { return data + row / kPanel * kPanel * depth; }

  static Index offset(Index lane, Index k) {
    return kPaired ? (k & ~1) * kPanel + lane * 2 + (k & 1) : k * kPanel + lane;
  }

  template <int Odd>
  static ALWAYS_INLINE Vec load_step(const T* pair, int lane) {
    if constexpr (kPaired) {
      const Bits both = read<Bits>(pair + lane * 2);
      return Vec(Odd ? upper_halves(both) : both << 16);
    } else {
      return load(pair + Odd * kPanel + lane);
    }
  }
};

// A stretch of memory to pull into the cache, a little with each step of a tile.
struct Lookahead {
  const char* next;
  Index step;
};

template <int Rows, class T>
__attribute__((noinline)) void multiply_tile(const Product& product, Index row, Index column, Lookahead& lookahead) {
  const Packed<T> weights(product);
  const Index depth = product.depth, x_stride = product.x_stride, panel_size = kPanel * weights.depth;
  const float *input = product.x + row * x_stride, *bias = product.bias;
  const T* pair = weights.panel(column);
  Lookahead ahead = lookahead;
  constexpr int kPanels = tile_panels(Rows), kLines = 2 * kPanel * sizeof(T) / kCacheLine;
  const PanelFetch<Rows> fetch(pair, panel_size * sizeof(T));
  Tile<Rows, kPanels> tile;
  tile.clear();
  const auto even = [&](int panel, int lane) INLINE_LAMBDA {
    return Packed<T>::template load_step<0>(pair + panel * panel_size, lane);
  };
  const auto odd = [&](int panel, int lane) INLINE_LAMBDA {
    return Packed<T>::template load_step<1>(pair + panel * panel_size, lane);
  };
#pragma GCC unroll 2
  for (const float* end = input + (depth & ~1); input < end; input += 2, pair += 2 * kPanel) {
    __builtin_prefetch(ahead.next, 0, 2);
    ahead.next += ahead.step;
    UNROLL for (int line = 0; line < kLines; ++line) fetch.ahead_of(pair + line * kCacheLine / sizeof(T));
    tile.add(input, x_stride, even);
    // Has the words read again: held in two of sixteen registers, they would push sums out, and halve the speed.
    if constexpr (kAccumulators <= 12) asm("" : "+r"(pair));
    tile.add(input + 1, x_stride, odd);
  }
  if (depth & 1) tile.add(input, x_stride, even);
  lookahead = ahead;

  const Index columns = product.columns - column, out_stride = product.out_stride;
  float* const output = product.out + row * out_stride + column;
  constexpr int kWidth = kPanels * kPanel;
  if (!bias && columns >= kWidth) {
    return tile.for_each([&](int r, int c, Vec sum) INLINE_LAMBDA { store(output + r * out_stride + c, sum); });
  }
  float sums[Rows][kWidth];
  tile.for_each([&](int r, int c, Vec sum) INLINE_LAMBDA { store(&sums[r][c], sum); });
  for (int r = 0; r < Rows; ++r) {
    for (Index c = 0; c < std::min<Index>(columns, kWidth); ++c) {
      output[r * out_stride + c] = bias ? sums[r][c] + bias[column + c] : sums[r][c];
    }
  }
}

template <class T>
void multiply_strip(const Product& product, Index first_row, Index height, Index strip) {
  // With several passes over this strip, memory would idle after the first: fetch the next strip meanwhile.
  const Index passes = ceil_div(height, kMaxTileRows) * (kMaxTilePanels / tile_panels(kMaxTileRows));
  const Index step = std::min<Index>(kCacheLine, 2 * kStrip * sizeof(T) / passes);
  const bool fetch = height > kMaxTileRows && strip + kStrip < product.columns;
  const T* fetched = Packed<T>(product).panel(fetch ? strip + kStrip : strip);
  Lookahead ahead{reinterpret_cast<const char*>(fetched), fetch ? step : 0};

  const Index end = std::min(strip + kStrip, product.columns);
  for_each_row_tile(height, [&](Index row, auto tile_rows) {
    constexpr int kRows = decltype(tile_rows)::value;
    for (Index column = strip; column < end; column += tile_panels(kRows) * kPanel) {
      multiply_tile<kRows, T>(product, first_row + row, column, ahead);
    }
  });
}

}  // namespace

void multiply_piece(const Product& product, Index piece) {
  const Index block = piece / product.strips(), strip = piece % product.strips() * kStrip;
  const Index first_row = product.rows * block / product.blocks(), end = product.rows * (block + 1) / product.blocks();
  if (product.integers) return multiply_integer_strip(product, first_row, end - first_row, strip);
  with_float_type(product.dtype,
                  [&](auto type) { multiply_strip<decltype(type)>(product, first_row, end - first_row, strip); });
}

void pack_rows(ThreadPool&, Arg packed, Arg rows, Index first_row) {
  require(rows.is(packed.dtype, {kAny, kAny}) && first_row >= 0 &&
              holds(packed, 2, first_row + rows.shape[0], rows.shape[1]),
          "pack_rows: the rows do not fit the packed matrix");
  with_float_type(packed.dtype, [&](auto type) {
    using T = decltype(type);
    const Index depth = rows.shape[1];
    for (Index row = 0; row < rows.shape[0]; ++row) {
      const T* source = rows.at<T>(row);
      T* const panel = Packed<T>(packed).panel(first_row + row);
      const Index lane = (first_row + row) % kPanel;
      const Index paired = Packed<T>::kPaired ? depth & ~1 : 0;
#pragma GCC unroll 8
      for (Index k = 0; k < paired; k += 2) std::memcpy(panel + k * kPanel + 2 * lane, source + k, 2 * sizeof(T));
      for (Index k = paired; k < depth; ++k) panel[Packed<T>::offset(lane, k)] = source[k];
    }
  });
}

void embed(ThreadPool& pool, Arg out, Arg packed, Arg token_ids, Index first_id, Index rows) {
  const Index tokens = out.shape[0], depth = out.shape[1];
  require(out.is(DType::f32, {kAny, kAny}) && token_ids.is(DType::i32, {tokens}) && holds(packed, 2, rows, depth),
          "embed: mismatched arguments");
  with_float_type(packed.dtype, [&](auto type) {
    using T = decltype(type);
    pool.for_each_row(tokens, depth, [&](Index token) {
      const Index row = *token_ids.at<int32_t>(token) - first_id;
      if (row < 0 || row >= rows) return void(std::fill_n(out.at(token), depth, 0.f));
      const T* panel = Packed<T>(packed).panel(row);
      for (Index k = 0; k < depth; ++k) out.at(token)[k] = to_float(panel[Packed<T>::offset(row % kPanel, k)]);
    });
  });
}

void linear(ThreadPool& pool, Arg out, Arg x, Arg packed, Arg optional_bias) {
  require(x.is(DType::f32, {kAny, kAny}) && out.is(DType::f32, {x.shape[0], kAny}) &&
              holds(packed, 2, out.shape[1], x.shape[1]) &&
              (!optional_bias.data || optional_bias.is(DType::f32, {out.shape[1]})),
          "linear: mismatched arguments");
  const Product product{out.at(), out.stride[0], x.at(), x.stride[0], x.shape[0], out.shape[1], x.shape[1],
                        packed.dtype, packed.data, optional_bias.at()};
  pool.for_each(product.pieces(), [&](Index piece) { multiply_piece(product, piece); });
}

void head_linear(ThreadPool& pool, Arg out, Arg x, Arg stack) {
  const Index tokens = x.shape[0], heads = x.shape[1];
  require(x.is(DType::f32, {kAny, kAny, kAny}) && out.is(DType::f32, {tokens, heads, kAny}) &&
              holds(stack, 3, out.shape[2], x.shape[2]) && stack.shape[0] == heads,
          "head_linear: mismatched arguments");
  const auto product = [&](Index head) {
    return Product{out.at(0, head), out.stride[0], x.at(0, head), x.stride[0], tokens, out.shape[2], x.shape[2],
                   stack.dtype, matrix_of_stack(stack, head)};
  };
  const Index pieces = product(0).pieces();
  pool.for_each(heads * pieces, [&](Index task) { multiply_piece(product(task / pieces), task % pieces); });
}

}  // namespace ascend_ray
