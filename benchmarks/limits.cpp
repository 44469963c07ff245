// Prints the bytes that N threads read from memory in a second, and their float32 operations in a second.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "../kernels/simd.h"

using namespace ascend_ray;

constexpr size_t kBytesEach = 256 << 20, kStreams = 8, kLine = 64, kFetchDistance = 512;
constexpr long kRounds = 10'000'000, kChains = 12;

void read_memory(const char* start) {
  Ints sum{};
  for (size_t offset = 0; offset < kBytesEach / kStreams; offset += kLine) {
    UNROLL for (size_t stream = 0; stream < kStreams; ++stream) {
      const char* line = start + stream * (kBytesEach / kStreams + 9 * kLine) + offset;  // on different cache sets
      __builtin_prefetch(line + kFetchDistance);
      sum += read<Ints>(line);
    }
  }
  volatile int kept = sum[0];
  (void)kept;
}

void multiply() {
  volatile float unknown = 0.5f;
  Vec sums[kChains], factor = splat(unknown);
  for (Vec& sum : sums) sum = splat(unknown);
  for (long round = 0; round < kRounds; ++round) {
    UNROLL for (Vec& sum : sums) sum = multiply_add(sum, factor, factor);
  }
  for (Vec& sum : sums) unknown = sum_lanes(sum);
}

template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> all;
    for (int thread = 0; thread < threads; ++thread) all.emplace_back(work, thread);
    for (std::thread& each : all) each.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const size_t size = threads * kBytesEach + (2 << 20);
  char* memory = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (memory == MAP_FAILED) return 1;
  madvise(memory, size, MADV_HUGEPAGE);
  std::memset(memory, 1, size);
  const double reading = best_seconds(threads, [&](int thread) { read_memory(memory + thread * kBytesEach); });
  const double computing = best_seconds(threads, [](int) { multiply(); });
  std::printf("%.4g %.4g\n", threads * kBytesEach / reading, 2.0 * threads * kRounds * kChains * kLanes / computing);
}
