// The threads that run attention's tasks: OpenMP's pool where the compiler has it. Apple's has not, and a prompt
// takes long enough to be worth starting threads for.
#pragma once

#include "common/parallel.h"

#ifndef _OPENMP
#include <future>
#include <thread>
#include <vector>
#endif

namespace sofa {

#ifdef _OPENMP

// How many of the `wanted` threads (0 for the default) to use for this many multiply-adds.
inline int threads_for(double products, int wanted) {
  constexpr double kWorthWakingThePool = 1e5;
  return products < kWorthWakingThePool ? 1 : worker_count(INT32_MAX, wanted);
}

template <class Body>
void run_tasks(int64_t tasks, int threads, Body body) {
  parallel_for(tasks, threads, [&](int64_t task, int) { body(task); });
}

#else

inline int threads_for(double products, int wanted) {
  constexpr double kWorthStartingAThread = 4e6;
  const int most = wanted ? wanted : std::thread::hardware_concurrency();
  return std::max(1.0, std::min<double>(products / kWorthStartingAThread, most));
}

template <class Body>
void run_tasks(int64_t tasks, int threads, Body body) {
  std::atomic<int64_t> next{0};
  const auto work = [&] {
    for (int64_t task; (task = next++) < tasks;) body(task);
  };
  std::vector<std::future<void> > helpers;  // each waits for its thread, also when an exception unwinds
  for (int64_t i = 1; i < std::min<int64_t>(threads, tasks); ++i)
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

#endif

}  // namespace sofa
