// The C entry points: check, plan, cut the work into tasks, and run them on the thread pool.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <memory>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "attention/arguments.h"
#include "attention/kernel.h"
#include "attention/threads.h"
#include "common/status.h"

namespace sofa {
namespace {

constexpr int64_t kTaskElements = 64 * 1024;  // rows x head_dim: enough rows to make packing K and V negligible
constexpr int64_t kRowsWorthOfLoads = 4;      // reading a key costs about as much as using it for this many rows
constexpr int64_t kSerialPlanKeys = 1 << 16;

// Splitting keys changes the order of sums, so it depends on the shapes alone, never on the thread count.
constexpr int64_t kSplitRows = 64, kSplitTasks = 64, kKeysPerPart = 1024;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Tiny softmax weights make denormal products, which Intel cores handle in slow microcode.
class FlushDenormals {
#ifdef __x86_64__
  static constexpr unsigned kFlushResultsAndInputs = 0x8040;
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushResultsAndInputs); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#endif
};

// Kept between calls: faulting in fresh pages would take longer than a short prompt's attention.
void* thread_scratch(size_t bytes) {
  struct alignas(kScratchAlignment) Line {
    char bytes[kScratchAlignment];
  };
  thread_local std::vector<Line> scratch;
  if (scratch.size() * sizeof(Line) < bytes) scratch = std::vector<Line>(ceil_div(bytes, sizeof(Line)));
  return scratch.data();
}

class Schedule {
 public:
  Schedule(const sofa_attention_args& args, const std::vector<Plan>& plans, int64_t tile_rows)
      : args_(args), tile_rows_(tile_rows) {
    double products = 0;
    for (const Plan& plan : plans) {
      const int64_t rows = rows_of(plan.sequence);
      tiles_left_ += args.kv_heads * ceil_div(rows, tile_rows);
      products += 2.0 * args.kv_heads * std::max(rows, kRowsWorthOfLoads) * plan.keys.size() * args.head_dim;
    }
    threads = threads_for(products, args.threads);

    for (const Plan& plan : plans) {
      const int64_t rows = rows_of(plan.sequence), keys = plan.keys.size();
      const int64_t parts = std::min(keys / kKeysPerPart, kSplitTasks / (args.batch * args.kv_heads));
      for (int64_t kv_head = 0; rows && kv_head < args.kv_heads; ++kv_head) {
        if (rows <= kSplitRows && parts > 1) {
          split_keys(plan.sequence, kv_head, parts);
        } else {
          split_rows(plan.sequence, kv_head);
        }
      }
    }
  }

  int threads;
  std::vector<Task> tasks, merges;

 private:
  int64_t rows_of(const Sequence& sequence) const { return sequence.query_count * (args_.heads / args_.kv_heads); }

  void split_keys(const Sequence& sequence, int64_t kv_head, int32_t parts) {
    const int32_t rows = rows_of(sequence);
    float* partials = partials_.emplace_back(new float[parts * rows * (args_.head_dim + kPartialExtra)]).get();
    Task task{&sequence, kv_head, 0, rows, 0, parts, partials};
    merges.push_back(task);
    for (; task.part < parts; ++task.part) tasks.push_back(task);
    tiles_left_ -= ceil_div(rows, tile_rows_);
  }

  // Late rows see the most keys and go first, and tasks shrink as the work runs out, so that threads end together.
  void split_rows(const Sequence& sequence, int64_t kv_head) {
    const int64_t most_tiles = kTaskElements / (tile_rows_ * std::max<int64_t>(args_.head_dim, 64));
    for (int64_t end = rows_of(sequence); end > 0;) {
      const int64_t head_tiles = ceil_div(end, tile_rows_), fair_tiles = ceil_div(tiles_left_, 2 * threads - 1);
      const int64_t tiles = ceil_div(head_tiles, ceil_div(head_tiles, std::min(most_tiles, fair_tiles)));
      const int64_t first = (head_tiles - tiles) * tile_rows_;
      tasks.push_back({&sequence, kv_head, first, static_cast<int32_t>(end - first), 0, 1, nullptr});
      tiles_left_ -= tiles;
      end = first;
    }
  }

  const sofa_attention_args& args_;
  const int64_t tile_rows_;
  int64_t tiles_left_ = 0;
  std::vector<std::unique_ptr<float[]>> partials_;
};

void attention(const sofa_attention_args& args) {
  check_attention_arguments(args);
  std::vector<Plan> plans(args.batch);
  const int64_t all_keys = args.key_starts ? args.key_length : args.batch * args.key_length;
  parallel_for(args.batch, all_keys < kSerialPlanKeys ? 1 : args.threads,
               [&](int64_t b, int) { make_plan(args, b, plans[b]); });

  const AttentionKernel& kernel = SOFA_AT_CPU_LEVEL(attention_kernel)();
  const Schedule schedule(args, plans, kernel.tile_rows);
  run_tasks(schedule.tasks.size(), schedule.threads, [&](int64_t index) {
    [[maybe_unused]] const FlushDenormals flush;
    const Task& task = schedule.tasks[index];
    kernel.attend(args, task, thread_scratch(kernel.scratch_bytes(args.head_dim, task.row_count)));
  });
  for (const Task& task : schedule.merges) kernel.merge_parts(args, task);
}

// The best of many short rounds, since any disturbance only lowers a round.
double measure_limit(sofa_dtype dtype, int threads) {
  constexpr int kRounds = 50, kSteps = 1 << 20;
  const AttentionKernel& kernel = SOFA_AT_CPU_LEVEL(attention_kernel)();
  threads = threads_for(INFINITY, threads);
  std::vector<double> operations(threads);
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    run_tasks(threads, threads, [&](int64_t task) { operations[task] = kernel.burn(dtype, kSteps); });
    const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, operations[0] * threads / elapsed.count());
  }
  return best;
}

}  // namespace
}  // namespace sofa

sofa_status sofa_attention_cpu(const sofa_attention_args* args) {
  return sofa::guarded([&] {
    SOFA_REQUIRE(args, "args must not be NULL");
    sofa::attention(*args);
  });
}

sofa_status sofa_attention_cpu_limit(sofa_dtype dtype, int32_t threads, double* gflops) {
  return sofa::guarded([&] {
    sofa::check_dtype_and_threads(dtype, threads);
    SOFA_REQUIRE(gflops, "gflops must not be NULL");
    *gflops = sofa::measure_limit(dtype, threads);
  });
}
