// Persistent threads that spin between the kernels of a step and sleep when the server is idle.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "tensor.h"

namespace ascend_ray {

constexpr int kSpinsPerYield = 64;

// Yields now and then: the thread we are waiting for may need this very core.
inline void relax(int& spins) {
  if (++spins % kSpinsPerYield == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Each thread starts on its own contiguous share of the tasks and then takes from the others'. The caller waits
// for tasks, never for threads, so a worker that has lost its core to the gateway holds up at most one task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Calls task(i) for each i below count. One caller at a time; tasks must not throw.
  template <class Task>
  void for_each(Index count, const Task& task) {
    if (count <= 1 || size() == 1) {
      for (Index i = 0; i < count; ++i) task(i);
    } else {
      run(count, &task, [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); });
    }
  }

  // Calls body(row) for each row, in tasks large enough to repay handing them to another core.
  template <class Body>
  void for_each_row(Index rows, Index row_size, const Body& body) {
    const Index step = ceil_div(kElementsPerTask, std::max<Index>(row_size, 1));
    for_each(ceil_div(rows, step), [&](Index task) {
      for (Index row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row);
    });
  }

 private:
  static constexpr Index kElementsPerTask = 8192;
  using Invoke = void (*)(const void*, Index);
  struct alignas(128) Share { std::atomic<uint64_t> range{0}; };  // end << 32 | next

  void run(Index count, const void* context, Invoke invoke);
  void take_tasks(int thread);
  void work(int thread);
  void wait_for_job(uint64_t seen);
  void announce_job();
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> jobs_{0};
  const void* context_ = nullptr;
  Invoke invoke_ = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<Index> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace ascend_ray
