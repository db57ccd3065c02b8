// Runs a CUDA grid on the CPU: an operating-system thread for each block, and in it a fiber for each CUDA thread.
// Fibers run in a shuffled order and switch only at barriers and shuffles. ThreadSanitizer is told of no ordering but
// what CUDA guarantees, so it reports a missing barrier even when the result comes out right.
#pragma once

#include <cstdint>

namespace emulated {

constexpr unsigned kMultiprocessors = 8;  // each holds one block

struct Grid {
  unsigned blocks, threads;
  unsigned cluster_size;  // 0 unless launched with clusters
  bool cooperative;
  void (*start_block)();
  void (*kernel)(const void* arguments);
  const void* arguments;
};

void run(const Grid& grid);

struct Index {
  unsigned x;
};

Index thread_index();
Index block_index();

// Returns how many threads voted true.
int sync_block(bool vote);
void sync_cluster();
void sync_grid();

// Every lane of the warp gives a value, and gets that of `source_lane`.
uint64_t shuffle(uint64_t value, unsigned source_lane);

// ThreadSanitizer ignores fences, so a fence and the atomic next to it are turned into a release or an acquire.
void fence();
void before_atomic(void* address);

}  // namespace emulated
