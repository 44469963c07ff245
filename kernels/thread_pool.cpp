#include "thread_pool.h"

#include <chrono>

namespace ascend_ray {
namespace {

// Longer than the gap between two steps, so that a busy server never pays for a wake-up.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  announce_job();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(Index count, const void* context, Invoke invoke) {
  context_ = context;
  invoke_ = invoke;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    const uint64_t begin = ceil_div(count * thread, size()), end = ceil_div(count * (thread + 1), size());
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  announce_job();
  take_tasks(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) != 0;) relax(spins);
}

void ThreadPool::announce_job() {
  ++jobs_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
}

void ThreadPool::take_tasks(int thread) {
  Index finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    std::atomic<uint64_t>& share = shares_[(thread + offset) % size()].range;
    uint64_t range = share.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      // The owner takes from the front and others from the back, so the owner's prefetches stay useful.
      const uint64_t rest = offset == 0 ? range + 1 : range - (uint64_t(1) << 32);
      if (!share.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      // The job is read only now: it cannot end while one of its tasks is claimed.
      invoke_(context_, offset == 0 ? uint32_t(range) : rest >> 32);
      ++finished;
      range = share.load(std::memory_order_relaxed);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  for (uint64_t seen = jobs_; !stopping_; seen = jobs_) {
    take_tasks(thread);
    wait_for_job(seen);
  }
}

void ThreadPool::wait_for_job(uint64_t seen) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 0; jobs_.load(std::memory_order_acquire) == seen; relax(spins)) {
    if (spins % kSpinsPerYield == 0 && std::chrono::steady_clock::now() > deadline) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [&] { return jobs_ != seen; });
      --sleepers_;
    }
  }
}

}  // namespace ascend_ray
