// Gated DeltaNet: the causal convolution and the delta rule, each over a state that a sequence carries between steps.
#include "kernels.h"
#include "rows.h"
#include "sequences.h"
#include "tile.h"

namespace ascend_ray {
namespace {

constexpr Index kAny = Tensor::kAny;
constexpr int kColumns = 32, kColumnVecs = kColumns / kLanes;
constexpr float kForgotten = -40;  // a stronger decay counts as complete, which keeps denormals out of the state

const int32_t* read_slots(Arg state_slots, Arg states, Index sequences) {
  require(state_slots.is(DType::i32, {sequences}), "the state slots do not match");
  require_indices(state_slots.at<int32_t>(), sequences, states.shape[0], "state slot out of range");
  return state_slots.at<int32_t>();
}

// The scalars of one token and head. Queries and keys are used as they are, and scaled through these.
struct Gates {
  float decay, strength, query_scale, key_scale;
};

struct Head {
  const float *query, *key, *value;
  float* out;
  Index query_stride, key_stride, value_stride, out_stride;
  Index tokens, key_size;
  const Gates* gates;
};

// The columns of a head's state are independent. A block of them stays in the L1 cache through all tokens, and one
// pass for each token updates it, reads it with this query, and reads it with the next key. That is fewer operations
// than the chunked form needs, and the result does not depend on where a prompt is cut.
void run_columns(float* __restrict state, const Head& head, Index column, Index count) {
  Vec recalled[kColumnVecs] = {};
  for (Index d = 0; d < head.key_size; ++d) {
    UNROLL for (int v = 0; v < kColumnVecs; ++v) {
      recalled[v] = multiply_add(splat(head.key[d]), load(state + d * kColumns + v * kLanes), recalled[v]);
    }
  }
  for (Index token = 0; token < head.tokens; ++token) {
    const Gates gates = head.gates[token];
    const float *query = head.query + token * head.query_stride, *key = head.key + token * head.key_stride;
    const float* next_key = token + 1 < head.tokens ? key + head.key_stride : key;
    float values[kColumns] = {};
    std::copy_n(head.value + token * head.value_stride + column, count, values);

    Vec change[kColumnVecs], output[kColumnVecs];
    UNROLL for (int v = 0; v < kColumnVecs; ++v) {
      const Vec surprise = multiply_add(splat(-gates.decay * gates.key_scale), recalled[v], load(values + v * kLanes));
      change[v] = surprise * (gates.strength * gates.key_scale);
      output[v] = recalled[v] = Vec{};
    }
    for (Index d = 0; d < head.key_size; ++d) {
      UNROLL for (int v = 0; v < kColumnVecs; ++v) {
        float* const place = state + d * kColumns + v * kLanes;
        const Vec updated = multiply_add(splat(key[d]), change[v], load(place) * gates.decay);
        store(place, updated);
        output[v] = multiply_add(splat(query[d]), updated, output[v]);
        recalled[v] = multiply_add(splat(next_key[d]), updated, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < kColumnVecs; ++v) store(values + v * kLanes, output[v] * gates.query_scale);
    std::copy_n(values, count, head.out + token * head.out_stride + column);
  }
}

Index count_chains(const std::vector<Sequence>& sequences, Index tokens, Index chain) {
  require(chain == 1 || (chain > 1 && Index(sequences.size()) == tokens), "only single tokens can be chained");
  return ceil_div(sequences.size(), chain);
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

void causal_conv(ThreadPool& pool, Arg out, Arg x, Arg taps, Arg states, Arg query_starts, Arg lengths,
                 Arg state_slots, Index chain) {
  const Index tokens = x.shape[0], channels = x.shape[1], window = taps.shape[0] - 1;
  require(x.is(DType::f32, {kAny, kAny}) && out.is(DType::f32, {tokens, channels}) &&
              taps.is(DType::f32, {kAny, channels}) && states.is(DType::f32, {kAny, window, kAny}) &&
              states.shape[2] >= channels,
          "causal_conv: mismatched arguments");
  const std::vector<Sequence> sequences = read_sequences(query_starts, lengths, tokens);
  const std::vector<int32_t> owners = owners_of_tokens(sequences);
  const int32_t* slots = read_slots(state_slots, states, sequences.size());

  const Index chains = count_chains(sequences, tokens, chain);

  // Null before the sequence's first token.
  const auto input = [&](Index owner, Index token) -> const float* {
    const Index first = owner - owner % chain;
    const Sequence& sequence = sequences[first];
    if (token >= sequence.begin) return x.at(token);
    return sequence.position(token) < 0 ? nullptr : states.at(slots[first], window - (sequence.begin - token));
  };

  pool.for_each_row(tokens, channels * window, [&](Index token) {
    float* const sums = out.at(token);
    std::fill_n(sums, channels, 0.f);
    for (Index tap = 0; tap <= window; ++tap) {
      const float *source = input(owners[token], token - window + tap), *factors = taps.at(tap);
      for (Index i = 0; source && i < channels; i += kLanes) {
        const Index left = channels - i;
        const Vec sum = multiply_add(load(source + i, left), load(factors + i, left), load(sums + i, left));
        store(sums + i, tap == window ? silu(sum) : sum, left);
      }
    }
  });
  pool.for_each_row(chains, chain * channels * window, [&](Index number) {
    // Backwards, since all read the first one's old state.
    for (Index owner = std::min<Index>((number + 1) * chain, sequences.size()) - 1; owner >= number * chain; --owner) {
      for (Index row = 0; slots[owner] != 0 && row < window; ++row) {
        float* const target = states.at(slots[owner], row);
        const float* source = input(owner, sequences[owner].end - window + row);
        source ? void(std::copy_n(source, channels, target)) : void(std::fill_n(target, channels, 0.f));
      }
    }
  });
}

void delta_rule(ThreadPool& pool, Arg out, Arg query, Arg key, Arg value, Arg strength, Arg time_step, Arg time_bias,
                Arg decay_rate, Arg states, Arg query_starts, Arg lengths, Arg state_slots, Index chain) {
  const Index tokens = query.shape[0], key_heads = query.shape[1], key_size = query.shape[2];
  const Index heads = value.shape[1], size = value.shape[2], width = round_up(size, kColumns);
  require(query.is(DType::f32, {kAny, kAny, kAny}) && key.is(DType::f32, {tokens, key_heads, key_size}) &&
              value.is(DType::f32, {tokens, kAny, kAny}) && out.is(DType::f32, {tokens, heads, size}) &&
              heads % key_heads == 0 && strength.is(DType::f32, {tokens, heads}) &&
              time_step.is(DType::f32, {tokens, heads}) && time_bias.is(DType::f32, {heads}) &&
              decay_rate.is(DType::f32, {heads}) && states.is(DType::f32, {kAny, heads, key_size, width}) &&
              (key_size == 1 || states.stride[2] == width),
          "delta_rule: mismatched arguments");
  const std::vector<Sequence> sequences = read_sequences(query_starts, lengths, tokens);
  const int32_t* slots = read_slots(state_slots, states, sequences.size());

  const Index chains = count_chains(sequences, tokens, chain);

  const auto advance = [&](Index number, Index owner) {
    const Index key_head = number / (heads / key_heads), first = sequences[owner].begin;
    const Index count = sequences[owner].end - first;
    if (slots[owner] == 0) {
      for (Index i = 0; i < count; ++i) std::fill_n(out.at(first + i, number), size, 0.f);
      return;
    }

    Gates* const gates = reinterpret_cast<Gates*>(scratch(count * sizeof(Gates) / sizeof(float)));
    for (Index i = 0; i < count; ++i) {
      const Index token = first + i;
      const float log_decay = -decay_rate.at()[number] * softplus(time_step.at(token)[number] + time_bias.at()[number]);
      gates[i] = {log_decay < kForgotten ? 0.f : std::exp(log_decay), 1 / (1 + std::exp(-strength.at(token)[number])),
                  1 / std::sqrt((sum_of_squares(query.at(token, key_head), key_size) + 1e-6f) * key_size),
                  1 / std::sqrt(sum_of_squares(key.at(token, key_head), key_size) + 1e-6f)};
    }
    const Head head{query.at(first, key_head), key.at(first, key_head), value.at(first, number), out.at(first, number),
                    query.stride[0], key.stride[0], value.stride[0], out.stride[0], count, key_size, gates};
    float* const state = states.at(slots[owner], number);
    if (sequences[owner].is_new()) std::fill_n(state, key_size * width, 0.f);
    else if (owner % chain) std::copy_n(states.at(slots[owner - 1], number), key_size * width, state);
    for (Index column = 0; column < size; column += kColumns) {
      run_columns(state + column * key_size, head, column, std::min<Index>(kColumns, size - column));
    }
  };
  // Heads first, so that every thread's share of the tasks has its part of a long prompt.
  pool.for_each(heads * chains, [&](Index task) {
    const Index first = task % chains * chain, end = std::min<Index>(first + chain, sequences.size());
    for (Index owner = first; owner < end; ++owner) advance(task / chains, owner);
  });
}

}  // namespace ascend_ray
