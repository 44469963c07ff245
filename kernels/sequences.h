// The sequences of a step, checked before any task relies on them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "tensor.h"

namespace ascend_ray {

constexpr Index kNoWindow = INT32_MAX;  // no sequence is longer

inline Index window_start(Index position, Index window) { return std::max<Index>(0, position + 1 - window); }

// The step's tokens from `begin` to `end` are the last of a sequence of `length`.
struct Sequence {
  Index begin, end, length;

  Index position(Index token) const { return length - (end - token); }
  bool is_new() const { return position(begin) == 0; }
};

inline std::vector<Sequence> read_sequences(const Tensor& query_starts, const Tensor& lengths, Index tokens) {
  require(lengths.is(DType::i32, {Tensor::kAny}) && query_starts.is(DType::i32, {lengths.shape[0] + 1}),
          "query_starts and lengths do not match");
  std::vector<Sequence> sequences;
  Index covered = 0;
  for (Index i = 0; i < lengths.shape[0]; ++i) {
    const Sequence next{*query_starts.at<int32_t>(i), *query_starts.at<int32_t>(i + 1), *lengths.at<int32_t>(i)};
    require(next.begin == covered && next.begin < next.end && next.position(next.begin) >= 0, "lengths out of range");
    sequences.push_back(next);
    covered = next.end;
  }
  require(covered == tokens, "lengths out of range");
  return sequences;
}

// For each token, the number of its sequence.
inline std::vector<int32_t> owners_of_tokens(const std::vector<Sequence>& sequences) {
  std::vector<int32_t> owners;
  for (size_t i = 0; i < sequences.size(); ++i) owners.resize(sequences[i].end, int32_t(i));
  return owners;
}

inline void require_indices(const int32_t* indices, Index count, Index limit, const char* message) {
  for (Index i = 0; i < count; ++i) require(0 <= indices[i] && indices[i] < limit, message);
}

inline void require_pages(const Tensor& page_table, const std::vector<Sequence>& sequences, Index pages,
                          Index page_size, Index window = kNoWindow) {
  require(page_table.is(DType::i32, {Index(sequences.size()), Tensor::kAny}), "the page table does not match");
  for (size_t i = 0; i < sequences.size(); ++i) {
    const Index used = ceil_div(sequences[i].length, page_size);
    require(used <= page_table.shape[1], "lengths out of range");
    const Index first = window_start(sequences[i].position(sequences[i].begin), window) / page_size;
    require_indices(page_table.at<int32_t>(i) + first, used - first, pages, "page out of range");
  }
}

}  // namespace ascend_ray
