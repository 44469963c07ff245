// Gumbel-max sampling with top-k, top-p and min-p, in a few vector passes and without sorting the vocabulary.
#include <functional>
#include <vector>

#include "kernels.h"
#include "sequences.h"
#include "simd.h"

namespace ascend_ray {
namespace {

constexpr int32_t kNotFinite = -1;

template <class Word>
ALWAYS_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

struct Logits {
  const float* values;
  Index size;

  Vec at(Index i) const { return load(values + i, size - i, -INFINITY); }

  // Calls visit(token) for each logit of at least `floor`, which `visit` may raise.
  template <class Visit>
  ALWAYS_INLINE void for_each_from(const float& floor, Visit&& visit) const {
    for (Index i = 0; i < size; i += kLanes) {
      if (!any(at(i) >= floor)) continue;
      for (Index token = i; token < std::min(i + kLanes, size); ++token) {
        if (values[token] >= floor) visit(token);
      }
    }
  }

  // The largest logit, or NaN if any is NaN.
  float peak() const {
    Vec peaks = splat(-INFINITY);
    Ints broken{};
    for (Index i = 0; i < size; i += kLanes) {
      const Vec value = at(i);
      peaks = maximum(peaks, value);
      broken |= value != value;
    }
    return any(broken) ? NAN : max_lane(peaks);
  }
};

// The k-th largest logit.
float top_k_floor(const Logits& logits, Index k) {
  std::vector<float> best;
  float floor = -INFINITY;
  const auto prune = [&] {
    std::nth_element(best.begin(), best.begin() + k - 1, best.end(), std::greater<>());
    best.resize(k);
    floor = best.back();
  };
  logits.for_each_from(floor, [&](Index token) {
    best.push_back(logits.values[token]);
    if (Index(best.size()) == 2 * k) prune();
  });
  prune();
  return floor;
}

// The smallest logit of the fewest tokens that hold `top_p` of the probability left from `floor` up.
float top_p_floor(const Logits& logits, float peak, float temperature, float top_p, float floor) {
  double total = 0;
  for (Index i = 0; i < logits.size; i += kLanes) {
    const Vec value = logits.at(i);
    if (any(value >= floor)) total += sum_lanes(value >= floor ? exp((value - peak) / temperature) : Vec{});
  }
  // Tokens below this weigh less than 1 - top_p even all together, so none of them is needed.
  const float negligible = peak + temperature * std::log((1 - top_p) * total / logits.size);
  std::vector<float> kept;
  logits.for_each_from(std::clamp(negligible, floor, peak), [&](Index token) { kept.push_back(logits.values[token]); });

  double missing = top_p * total;
  auto low = kept.begin(), high = kept.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, std::greater<>());
    const Logits upper{&*low, middle - low};
    double weight = 0;
    for (Index i = 0; i < upper.size; i += kLanes) weight += sum_lanes(exp((upper.at(i) - peak) / temperature));
    if (weight >= missing) {
      high = middle;
    } else {
      missing -= weight;
      low = middle;
    }
  }
  return *low;
}

// The token with the largest weight / -log(1 - uniform). That is at most weight / uniform, which rules out nearly
// every token without a logarithm.
int32_t race(const Logits& logits, float peak, float temperature, float floor, uint32_t key0, uint32_t key1,
             uint32_t first_id, const float* optional_ids) {
  float best = 0;
  int32_t winner = kNotFinite;
  for (Index i = 0; i < logits.size; i += kLanes) {
    const Vec value = logits.at(i);
    if (!any(value >= floor)) continue;
    const Vec weight = value >= floor ? exp((value - peak) / temperature) : Vec{};
    const Ints ids = optional_ids ? __builtin_convertvector(load(optional_ids + i, logits.size - i), Ints)
                                  : lane_numbers() + int32_t(first_id + i);
    const Bits hash = mix(mix(Bits(ids) + key0) ^ key1);
    const Vec uniform = (__builtin_convertvector(Ints(hash >> 1), Vec) + 0.5f) * 0x1p-31f;
    const Ints contends = weight > uniform * best;
    if (!any(contends)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!contends[lane]) continue;
      const float score = weight[lane] / -std::log1p(-std::min(uniform[lane], 1 - 0x1p-24f));
      if (score > best) best = score, winner = int32_t(i + lane);
    }
  }
  return winner;
}

}  // namespace

void ban_tokens(ThreadPool& pool, Arg logits, Arg rows, Arg allowed, Index first_id) {
  const Index count = rows.shape[0], width = logits.shape[1];
  require(logits.is(DType::f32, {Tensor::kAny, width}) && rows.is(DType::i32, {count}) &&
              allowed.is(DType::i32, {count, Tensor::kAny}) && first_id >= 0 && first_id + width <= 32 * allowed.shape[1],
          "ban_tokens: mismatched arguments");
  require_indices(rows.at<int32_t>(), count, logits.shape[0], "ban_tokens: row out of range");
  pool.for_each(count, [&](Index i) {
    float* const row = logits.at(*rows.at<int32_t>(i));
    const uint32_t* words = allowed.at<uint32_t>(i);
    for (Index column = 0; column < width;) {
      const Index token = first_id + column, lanes = std::min({Index(kLanes), 32 - token % 32, width - column});
      const Ints is_allowed = (int32_t(words[token / 32] >> token % 32) - Ints{}) >> lane_numbers() & 1;
      store(row + column, is_allowed ? load(row + column, lanes) : splat(-INFINITY), lanes);
      column += lanes;
    }
  });
}

void sample(ThreadPool& pool, Arg out, Arg logits, Arg temperature, Arg top_k, Arg top_p, Arg min_p, Arg seeds,
            Arg positions, Index first_id, Arg optional_ids) {
  const Index rows = logits.shape[0];
  require(logits.is(DType::f32, {rows, Tensor::kAny}) && out.is(DType::i32, {rows}) &&
              temperature.is(DType::f32, {rows}) && top_k.is(DType::i32, {rows}) && top_p.is(DType::f32, {rows}) &&
              min_p.is(DType::f32, {rows}) && seeds.is(DType::i32, {2, rows}) && positions.is(DType::i32, {rows}) &&
              (!optional_ids.data || optional_ids.is(DType::f32, {rows, logits.shape[1]})),
          "sample: mismatched arguments");
  pool.for_each(rows, [&](Index row) {
    const Logits values{logits.at(row), logits.shape[1]};
    const float peak = values.peak(), heat = *temperature.at(row), p = *top_p.at(row);
    const Index k = *top_k.at<int32_t>(row);
    int32_t& token = *out.at<int32_t>(row) = kNotFinite;
    if (!std::isfinite(peak)) return;
    if (heat == 0) {
      float floor = peak;
      return values.for_each_from(floor, [&](Index first) { token = int32_t(first), floor = INFINITY; });
    }
    float floor = peak + heat * std::log(*min_p.at(row));
    if (0 < k && k < values.size) floor = std::max(floor, top_k_floor(values, k));
    if (p < 1) floor = top_p_floor(values, peak, heat, p, floor);
    const uint32_t key0 = mix(*seeds.at<uint32_t>(0, row) + *positions.at<uint32_t>(row));
    token = race(values, peak, heat, floor, key0, mix(*seeds.at<uint32_t>(1, row) ^ key0), uint32_t(first_id),
                 optional_ids.data ? optional_ids.at(row) : nullptr);
  });
}

}  // namespace ascend_ray
