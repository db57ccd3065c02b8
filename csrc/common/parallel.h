// Threads for the CPU kernels. OpenMP resolves to the runtime that the process has already loaded, so under PyTorch
// these loops run on PyTorch's own pool. Without OpenMP they are serial.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace sofa {

// The most workers that parallel_for uses for these arguments. `threads` 0 stands for OpenMP's default.
inline int worker_count([[maybe_unused]] int64_t tasks, [[maybe_unused]] int threads) {
#ifdef _OPENMP
  return static_cast<int>(std::clamp<int64_t>(tasks, 1, threads > 0 ? threads : omp_get_max_threads()));
#else
  return 1;
#endif
}

// Calls body(task, worker) for each task in [0, tasks), handing tasks out in order to whichever worker is free.
// `worker` is below worker_count(tasks, threads). The first exception is rethrown on the calling thread.
template <class Body>
void parallel_for(int64_t tasks, int threads, Body&& body) {
  const int workers = worker_count(tasks, threads);
  if (workers == 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
#ifdef _OPENMP
  std::atomic<int64_t> next_task{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  // The whole team starts even when few have work: libgomp destroys the threads that a smaller team leaves out.
#pragma omp parallel num_threads(worker_count(INT32_MAX, threads))
  if (const int worker = omp_get_thread_num(); worker < workers) {
    try {
      for (int64_t task; (task = next_task.fetch_add(1, std::memory_order_relaxed)) < tasks;) body(task, worker);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
#endif
}

// Calls first(task) for every task, and then second(task) for every task, on the thread whose cache holds that task's
// data. Neither may throw.
template <class First, class Second>
void parallel_twice(int64_t tasks, [[maybe_unused]] int threads, First&& first, Second&& second) {
#ifdef _OPENMP
#pragma omp parallel num_threads(worker_count(INT32_MAX, threads))
  {
#pragma omp for schedule(static)
    for (int64_t task = 0; task < tasks; ++task) first(task);
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < tasks; ++task) second(task);
  }
#else
  for (int64_t task = 0; task < tasks; ++task) first(task);
  for (int64_t task = 0; task < tasks; ++task) second(task);
#endif
}

}  // namespace sofa
