// The C entry points: check, plan, cut the work into tasks, and run them on the thread pool.
#include <algorithm>
#include <chrono>
#include <memory>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "attention/arguments.h"
#include "attention/kernel.h"
#include "common/parallel.h"
#include "common/status.h"

namespace sofa {
namespace {

constexpr int64_t kTaskElements = 32 * 1024;  // rows x head_dim: a task's queries and outputs stay in a 512 KiB L2
constexpr int64_t kTasksPerWorker = 4;
constexpr double kSerialProducts = 1e5;  // fewer multiply-adds than this take less time than waking the pool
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

struct Schedule {
  std::vector<Task> tasks, merges;
  std::vector<std::unique_ptr<float[]>> partials;
  double products = 0;
};

Schedule make_schedule(const sofa_attention_args& args, const std::vector<Plan>& plans, int64_t tile_rows) {
  const int64_t group = args.heads / args.kv_heads;
  const int64_t wanted_tasks = kTasksPerWorker * worker_count(INT32_MAX, args.threads);
  int64_t tiles = 0;
  for (const Plan& plan : plans) tiles += args.kv_heads * ceil_div(plan.sequence.query_count * group, tile_rows);
  const int64_t most_tiles = std::max<int64_t>(1, std::min(kTaskElements / (tile_rows * std::max<int64_t>(args.head_dim, 64)),
                                                           tiles / wanted_tasks));

  Schedule schedule;
  for (const Plan& plan : plans) {
    const Sequence& sequence = plan.sequence;
    const int64_t rows = sequence.query_count * group, keys = sequence.passes[0].key_count;
    if (rows == 0) continue;
    schedule.products += 2.0 * args.kv_heads * std::max<int64_t>(rows, 4) * keys * args.head_dim;
    const int32_t parts = rows > kSplitRows ? 1 : std::min(keys / kKeysPerPart, kSplitTasks / (args.batch * args.kv_heads));
    const int64_t task_rows = tile_rows * ceil_div(rows, tile_rows * ceil_div(rows, tile_rows * most_tiles));
    for (int64_t kv_head = 0; kv_head < args.kv_heads; ++kv_head) {
      if (parts > 1) {
        schedule.partials.emplace_back(new float[parts * rows * (args.head_dim + kPartialExtra)]);
        Task task{&sequence, kv_head, 0, static_cast<int32_t>(rows), 0, parts, schedule.partials.back().get()};
        schedule.merges.push_back(task);
        for (; task.part < parts; ++task.part) schedule.tasks.push_back(task);
        continue;
      }
      // Late rows see the most keys, so they go first and short tasks fill the gaps at the end.
      for (int64_t first = (rows - 1) / task_rows * task_rows; first >= 0; first -= task_rows) {
        const int32_t row_count = std::min(task_rows, rows - first);
        schedule.tasks.push_back({&sequence, kv_head, first, row_count, 0, 1, nullptr});
      }
    }
  }
  return schedule;
}

void attention(const sofa_attention_args& args) {
  check_attention_arguments(args);
  std::vector<Plan> plans(args.batch);
  const int64_t all_keys = args.key_starts ? args.key_length : args.batch * args.key_length;
  parallel_for(args.batch, all_keys < kSerialPlanKeys ? 1 : args.threads,
               [&](int64_t b, int) { make_plan(args, b, plans[b]); });

  const AttentionKernel& kernel = SOFA_AT_CPU_LEVEL(attention_kernel)();
  const Schedule schedule = make_schedule(args, plans, kernel.tile_rows);
  parallel_for(schedule.tasks.size(), schedule.products < kSerialProducts ? 1 : args.threads, [&](int64_t index, int) {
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
  std::vector<double> operations(worker_count(INT32_MAX, threads));
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(operations.size(), threads, [&](int64_t task, int) { operations[task] = kernel.burn(dtype, kSteps); });
    const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, operations[0] * operations.size() / elapsed.count());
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
