// Norms and activations: one pass or two over each token's row.
#include "kernels.h"
#include "simd.h"

namespace ascend_ray {
namespace {

constexpr Index kAny = Tensor::kAny;

void normalise(float* out, const float* x, const float* weight, Index size, float eps) {
  Vec squares{};
  for (Index i = 0; i < size; i += kLanes) {
    const Vec value = load(x + i, size - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / size + eps);
  for (Index i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

}  // namespace

void rms_norm(ThreadPool& pool, Arg out, Arg x, Arg weight, float eps) {
  const Index tokens = x.shape[0], heads = x.shape[1], size = x.shape[2];
  require(x.is(DType::f32, {kAny, kAny, kAny}) && out.is(DType::f32, {tokens, heads, size}) &&
              weight.is(DType::f32, {size}),
          "rms_norm: mismatched arguments");
  pool.for_each_row(tokens, heads * size, [&](Index token) {
    for (Index head = 0; head < heads; ++head) normalise(out.at(token, head), x.at(token, head), weight.at(), size, eps);
  });
}

void add_rms_norm(ThreadPool& pool, Arg out, Arg sum, Arg x, Arg residual, Arg weight, float eps) {
  const Index tokens = x.shape[0], size = x.shape[1];
  for (const Tensor* rows : {&out, &sum, &x, &residual}) {
    require(rows->is(DType::f32, {tokens, size}) && weight.is(DType::f32, {size}), "add_rms_norm: mismatched arguments");
  }
  pool.for_each_row(tokens, size, [&](Index token) {
    float* const total = sum.at(token);
    const float *left = x.at(token), *right = residual.at(token);
    for (Index i = 0; i < size; ++i) total[i] = left[i] + right[i];
    normalise(out.at(token), total, weight.at(), size, eps);
  });
}

void swiglu(ThreadPool& pool, Arg out, Arg gate_up) {
  const Index tokens = out.shape[0], size = out.shape[1];
  require(out.is(DType::f32, {kAny, kAny}) && gate_up.is(DType::f32, {tokens, 2 * size}),
          "swiglu: mismatched arguments");
  pool.for_each_row(tokens, 2 * size, [&](Index token) {
    const float *gates = gate_up.at(token), *ups = gates + size;
    float* const target = out.at(token);
    for (Index i = 0; i < size; i += kLanes) {
      const Vec gate = load(gates + i, size - i);
      store(target + i, gate / (1.f + exp(-gate)) * load(ups + i, size - i), size - i);
    }
  });
}

}  // namespace ascend_ray
