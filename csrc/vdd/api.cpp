// The C entry points: they check every argument, then hand over to a kernel.
#include <cinttypes>
#include <cstdlib>

#include "common/arguments.h"
#include "common/status.h"
#include "vdd/kernels.h"

namespace sofa::vdd {
namespace {

bool within_limits(int64_t batch, int64_t vocab) {
  return 0 <= batch && batch <= SOFA_VDD_MAX_BATCH && 1 <= vocab && vocab <= SOFA_VDD_MAX_VOCAB;
}

bool within_limits(const sofa_vdd_launch& launch) { return 0 <= launch.threads && launch.threads <= kMaxThreads; }

void check_pointer(const char* name, const void* pointer, size_t alignment) {
  SOFA_REQUIRE(pointer, "%s must not be NULL", name);
  check_aligned(name, pointer, alignment);
}

void check_matrix(const char* name, const sofa_vdd_matrix& matrix, int64_t batch) {
  SOFA_REQUIRE(SOFA_FLOAT32 <= matrix.dtype && matrix.dtype <= SOFA_BFLOAT16, "%s has the unknown dtype %d", name,
               matrix.dtype);
  check_pointer(name, matrix.data, element_bytes(matrix.dtype));
  const int64_t longest = batch == 1 ? INT64_MAX : (int64_t{1} << 56) / batch;
  SOFA_REQUIRE(-longest <= matrix.row_stride && matrix.row_stride <= longest,
               "%s has the row stride %" PRId64 ", which passes the address space", name, matrix.row_stride);
}

// Values in GPU memory are left to the kernel, since reading them here would need a sync.
template <class Parameter, class Value>
void check_parameter(const char* name, const Parameter& parameter, bool (*valid)(Value), const char* wanted,
                     int64_t batch, const sofa_vdd_launch& launch) {
  if (!parameter.per_row) {
    SOFA_REQUIRE(valid(parameter.value), "%s must be %s, got %.8g", name, wanted, static_cast<double>(parameter.value));
    return;
  }
  check_pointer(name, parameter.per_row, sizeof(Value));
  for (int64_t row = 0; launch.device == SOFA_DEVICE_CPU && row < batch; ++row) {
    SOFA_REQUIRE(valid(parameter.per_row[row]), "%s[%" PRId64 "] must be %s, got %.8g", name, row, wanted,
                 static_cast<double>(parameter.per_row[row]));
  }
}

constexpr char kMagnitude[] = "finite and at least 0", kFraction[] = "in [0, 1]";

Problem checked_problem(const sofa_vdd_contrast* contrast, const sofa_vdd_launch* launch) {
  SOFA_REQUIRE(contrast, "contrast must not be NULL");
  SOFA_REQUIRE(launch, "launch must not be NULL");
  SOFA_REQUIRE(launch->device == SOFA_DEVICE_CPU || launch->device == SOFA_DEVICE_CUDA,
               "device must be SOFA_DEVICE_CPU or SOFA_DEVICE_CUDA, got %d", launch->device);
  SOFA_REQUIRE(within_limits(*launch), "threads must be in [0, %d], got %d", kMaxThreads, launch->threads);
  const int64_t batch = contrast->batch;
  SOFA_REQUIRE(within_limits(batch, contrast->vocab),
               "batch must be in [0, %d] and vocab in [1, %d], got %" PRId64 " and %" PRId64, SOFA_VDD_MAX_BATCH,
               SOFA_VDD_MAX_VOCAB, batch, contrast->vocab);
  check_parameter("alpha", contrast->alpha, is_magnitude, kMagnitude, batch, *launch);
  check_parameter("beta", contrast->beta, is_fraction, kFraction, batch, *launch);
  if (batch > 0) {
    check_matrix("logits", contrast->logits, batch);
    check_matrix("references[0]", contrast->references[0], batch);
    if (contrast->references[1].data) check_matrix("references[1]", contrast->references[1], batch);
  }
  return {*contrast, contrast->beta.per_row ? 0 : log_of(contrast->beta.value), nullptr, 0, {}, nullptr};
}

void check_workspace(const sofa_vdd_launch& launch, size_t needed) {
  SOFA_REQUIRE(launch.workspace_bytes >= needed, "workspace_bytes must be at least %zu, got %zu", needed,
               launch.workspace_bytes);
  if (needed) check_pointer("workspace", launch.workspace, 8);
}

bool has_work(int64_t batch, int64_t vocab, const sofa_vdd_launch* launch) {
  return batch > 0 && within_limits(batch, vocab) && launch && within_limits(*launch);
}

}  // namespace
}  // namespace sofa::vdd

using namespace sofa;
using namespace sofa::vdd;

size_t sofa_vdd_logits_workspace(int64_t batch, int64_t vocab, const sofa_vdd_launch* launch) {
  if (!has_work(batch, vocab, launch)) return 0;
  return launch->device == SOFA_DEVICE_CUDA ? cuda::vdd_logits_workspace(batch, vocab) : 0;
}

size_t sofa_vdd_sample_workspace(int64_t batch, int64_t vocab, const sofa_vdd_launch* launch) {
  if (!has_work(batch, vocab, launch)) return 0;
  if (launch->device == SOFA_DEVICE_CUDA) return cuda::vdd_sample_workspace(batch, vocab);
  return launch->device == SOFA_DEVICE_CPU ? SOFA_AT_CPU_LEVEL(vdd_sample_workspace)(batch, vocab, launch->threads) : 0;
}

sofa_status sofa_vdd_logits(const sofa_vdd_contrast* contrast, float* scores, int64_t scores_row_stride,
                            const sofa_vdd_launch* launch) {
  return guarded([&] {
    Problem problem = checked_problem(contrast, launch);
    if (problem.batch == 0) return;
    check_matrix("scores", {scores, scores_row_stride, SOFA_FLOAT32}, problem.batch);
    SOFA_REQUIRE(problem.batch == 1 || std::abs(scores_row_stride) >= problem.vocab,
                 "scores_row_stride %" PRId64 " makes rows of %" PRId64 " tokens overlap", scores_row_stride,
                 problem.vocab);
    check_workspace(*launch, sofa_vdd_logits_workspace(problem.batch, problem.vocab, launch));
    problem.scores = scores;
    problem.scores_row_stride = scores_row_stride;
    if (launch->device == SOFA_DEVICE_CUDA) return cuda::vdd_launch(problem, launch->stream, launch->workspace);
    SOFA_AT_CPU_LEVEL(vdd_logits)(problem, launch->threads);
  });
}

sofa_status sofa_vdd_sample(const sofa_vdd_contrast* contrast, const sofa_vdd_sampling* sampling, int64_t* tokens,
                            const sofa_vdd_launch* launch) {
  return guarded([&] {
    Problem problem = checked_problem(contrast, launch);
    const int64_t batch = problem.batch;
    SOFA_REQUIRE(sampling, "sampling must not be NULL");
    check_parameter("temperature", sampling->temperature, is_magnitude, kMagnitude, batch, *launch);
    check_parameter("top_k", sampling->top_k, is_count, "at least 0", batch, *launch);
    check_parameter("top_p", sampling->top_p, is_fraction, kFraction, batch, *launch);
    if (batch == 0) return;
    check_pointer("uniform", sampling->uniform, sizeof(float));
    check_parameter("uniform", sofa_vdd_real{0, sampling->uniform}, is_uniform, "in [0, 1)", batch, *launch);
    check_pointer("tokens", tokens, sizeof *tokens);
    check_workspace(*launch, sofa_vdd_sample_workspace(batch, problem.vocab, launch));
    problem.sampling = *sampling;
    problem.tokens = tokens;
    if (launch->device == SOFA_DEVICE_CUDA) return cuda::vdd_launch(problem, launch->stream, launch->workspace);
    SOFA_AT_CPU_LEVEL(vdd_sample)(problem, launch->threads, launch->workspace);
  });
}

sofa_status sofa_vdd_check_cuda(void) { return guarded(cuda::vdd_check_device); }
