// Compiled without sanitizers: its bookkeeping is shared between fibers on purpose.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

// Null unless the program is linked with that sanitizer.
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom, size_t* size);
}
#pragma GCC visibility pop

namespace emulated {
namespace {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024, kSwitchWithoutSync = 1;
constexpr size_t kStackBytes = 128 << 10;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "emulated CUDA: %s\n", what);
  std::abort();
}

void acquire(void* address) {
  if (__tsan_acquire) __tsan_acquire(address);
}

void release(void* address) {
  if (__tsan_release) __tsan_release(address);
}

struct Barrier {
  std::atomic<unsigned> arrived{0}, round{0};
  // Rounds take turns, or a thread that is slow to wake would acquire what a fast one did after the barrier.
  uint64_t clocks[2];

  void* clock() { return &clocks[round % 2]; }

  bool arrive(unsigned expected) {
    if (++arrived < expected) return false;
    arrived = 0;
    ++round;
    return true;
  }
};

struct Context {
  ucontext_t registers;
  void* tsan = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber : Context {
  const Barrier* waits_at = nullptr;
  unsigned waits_in_round = 0;
  bool done = false, fenced = false;
  void* last_atomic = nullptr;
};

struct Block {
  const Grid& grid;
  const unsigned index;
  Barrier& team_barrier;  // the cluster's or the grid's
  const unsigned team_blocks;
  Fiber* const fibers = new Fiber[grid.threads];
  Context scheduler{};
  unsigned current = 0;
  Barrier barrier{}, warp_barriers[kMaxThreads / kWarpSize]{};
  uint64_t shuffled[2][kMaxThreads]{};
  int votes[2]{};
  uint64_t started = 0, finished = 0;  // only their addresses matter, as ThreadSanitizer's clocks
};

thread_local Block* block;

// Making these is most of the cost of a run, so blocks that follow each other reuse them.
void* tsan_fibers[kMultiprocessors][kMaxThreads];

Fiber& self() { return block->fibers[block->current]; }

// Not swapcontext, which AddressSanitizer intercepts.
void jump(Context& from, Context& to, bool for_good) {
  void* fake_stack = nullptr;
  volatile bool resumed = false;
  getcontext(&from.registers);
  if (!resumed) {
    resumed = true;
    if (__sanitizer_start_switch_fiber) {
      __sanitizer_start_switch_fiber(for_good ? nullptr : &fake_stack, to.stack, to.stack_bytes);
    }
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, kSwitchWithoutSync);
    setcontext(&to.registers);
  }
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void wait(Barrier& barrier, unsigned expected) {
  Fiber& fiber = self();
  fiber.waits_at = &barrier;
  fiber.waits_in_round = barrier.round;
  barrier.arrive(expected);
  jump(fiber, block->scheduler, false);
}

void fiber_main() {
  Context& scheduler = block->scheduler;
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  acquire(&block->started);
  block->grid.kernel(block->grid.arguments);
  release(&block->finished);
  self().done = true;
  jump(self(), scheduler, true);
}

[[gnu::noinline]] void prepare(Fiber& fiber, char* stack, void*& tsan) {
  getcontext(&fiber.registers);
  fiber.stack = fiber.registers.uc_stack.ss_sp = stack;
  fiber.stack_bytes = fiber.registers.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.registers, fiber_main, 0);
  if (__tsan_create_fiber && !tsan) tsan = __tsan_create_fiber(0);
  fiber.tsan = tsan;
}

void run_block(const Grid& grid, unsigned index, Barrier& team_barrier, unsigned team_blocks) {
  block = new Block{grid, index, team_barrier, team_blocks};
  grid.start_block();
  const unsigned threads = grid.threads;
  void* const stacks = mmap(nullptr, threads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(stacks != MAP_FAILED, "no memory for the stacks");
  if (__tsan_get_current_fiber) block->scheduler.tsan = __tsan_get_current_fiber();
  for (unsigned i = 0; i < threads; ++i) {
    prepare(block->fibers[i], static_cast<char*>(stacks) + i * kStackBytes, tsan_fibers[index % team_blocks][i]);
  }
  release(&block->started);

  for (unsigned running = threads, order = index; running > 0;) {
    order = order * 1664525 + 1013904223;
    bool moved = false;
    for (unsigned turn = 0; turn < threads; ++turn) {
      block->current = (turn * (order >> 8 | 1) + (order >> 20)) % threads;  // an odd step reaches every thread
      Fiber& fiber = self();
      if (fiber.done || (fiber.waits_at && fiber.waits_at->round == fiber.waits_in_round)) continue;
      jump(block->scheduler, fiber, false);
      moved = true;
      running -= fiber.done;
    }
    require(moved, "some threads wait at a barrier that the others never reach");
  }

  acquire(&block->finished);
  munmap(stacks, threads * kStackBytes);
  delete[] block->fibers;
  delete block;
}

void sync_team() {
  Barrier& barrier = block->team_barrier;
  void* const clock = barrier.clock();
  release(clock);
  wait(block->barrier, block->grid.threads);
  if (block->current == 0) {
    const unsigned round = barrier.round;
    barrier.arrive(block->team_blocks);
    while (barrier.round == round) usleep(200);
  }
  wait(block->barrier, block->grid.threads);
  acquire(clock);
}

}  // namespace

void run(const Grid& grid) {
  require(grid.threads <= kMaxThreads && (grid.threads & (grid.threads - 1)) == 0, "unsupported block size");
  const unsigned together = grid.cooperative ? grid.blocks : grid.cluster_size ? grid.cluster_size : 1;
  require(together <= kMultiprocessors, "more blocks at once than the GPU holds");
  for (unsigned first = 0; first < grid.blocks; first += together) {
    Barrier barrier;
    std::vector<std::thread> blocks;
    for (unsigned i = 0; i < together; ++i)
      blocks.emplace_back([&, i] { run_block(grid, first + i, barrier, together); });
    for (std::thread& thread : blocks) thread.join();
  }
}

Index thread_index() { return {block->current}; }
Index block_index() { return {block->index}; }

int sync_block(bool vote) {
  Barrier& barrier = block->barrier;
  int& votes = block->votes[barrier.round % 2];
  votes = (barrier.arrived ? votes : 0) + vote;
  void* const clock = barrier.clock();
  release(clock);
  wait(barrier, block->grid.threads);
  acquire(clock);
  self().fenced = false;
  return votes;
}

void sync_cluster() {
  require(block->grid.cluster_size, "a cluster barrier in a launch without clusters");
  sync_team();
}

void sync_grid() {
  require(block->grid.cooperative, "a grid barrier in a launch that is not cooperative");
  sync_team();
}

uint64_t shuffle(uint64_t value, unsigned source_lane) {
  const unsigned thread = block->current;
  Barrier& barrier = block->warp_barriers[thread / kWarpSize];
  uint64_t* const values = block->shuffled[barrier.round % 2];
  values[thread] = value;
  wait(barrier, kWarpSize);
  return values[thread / kWarpSize * kWarpSize + source_lane];
}

void fence() {
  if (self().last_atomic) acquire(self().last_atomic);
  self().fenced = true;
}

void before_atomic(void* address) {
  if (self().fenced) release(address);
  self().fenced = false;
  self().last_atomic = address;
}

}  // namespace emulated
