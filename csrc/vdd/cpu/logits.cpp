// vdd_logits on the CPU. The scan writes -inf as it reads, so a typical row costs what a copy costs; a second step
// revisits only the chunks that the scan could not rule out.
#include <algorithm>

#include "common/parallel.h"
#include "vdd/cpu/row.h"
#include "vdd/kernels.h"

namespace sofa::SOFA_ISA {
namespace {

constexpr int64_t kMinTokensAThread = 24576;  // fewer are done sooner than a thread is woken
constexpr int kMaxSegments = 256;

// A run of one row's chunks.
class Segment {
 public:
  Segment(const vdd::Problem& problem, int64_t row, int64_t index, int64_t count)
      : row_(problem, row),
        out_(problem.scores + row * problem.scores_row_stride),
        vocab_(problem.vocab),
        begin_(chunk_count(vocab_) * index / count),
        end_(chunk_count(vocab_) * (index + 1) / count) {}

  // Each chunk's first output carries its peak to `finish`: -inf, if the chunk is done.
  float scan() const {
    return row_.scan(
        begin_, end_, [this](int64_t chunk) { fill(chunk, -kInfinity); },
        [this](int64_t chunk, float peak) { out_[chunk * kChunkTokens] = peak; });
  }

  void finish(float row_peak) const {
    if (!vdd::is_finite(row_peak)) {
      for (int64_t chunk = begin_; chunk < end_; ++chunk) fill(chunk, NAN);
      return;
    }
    const float cutoff = row_.cutoff(row_peak);
    for (int64_t chunk = begin_; chunk < end_; ++chunk) {
      const float peak = out_[chunk * kChunkTokens];
      if (peak >= cutoff) {
        write(chunk, row_.scores(chunk, cutoff));
      } else if (peak != -kInfinity) {
        fill(chunk, -kInfinity);
      }
    }
  }

 private:
  SOFA_INLINE void write(int64_t chunk, const Chunk& values) const {
    const int64_t first = chunk * kChunkTokens;
    if (__builtin_expect(first + kChunkTokens <= vocab_, true)) return values.store_to(out_ + first);
    float padded[kChunkTokens];
    values.store_to(padded);
    memcpy(out_ + first, padded, (vocab_ - first) * sizeof(float));
  }

  SOFA_INLINE void fill(int64_t chunk, float value) const {
    Chunk values;
#pragma GCC unroll 16
    for (Floats& vector : values.vectors) vector = splat(value);
    write(chunk, values);
  }

  const Row row_;
  float* const out_;
  const int64_t vocab_, begin_, end_;
};

}  // namespace

void vdd_logits(const vdd::Problem& problem, int threads) {
  const int64_t batch = problem.batch;
  const int workers = worker_count(batch * problem.vocab / kMinTokensAThread, threads);
  const int64_t segments = std::min(workers, kMaxSegments) / batch;
  if (segments <= 1) {
    parallel_for(batch, workers == 1 ? 1 : threads, [&](int64_t row, int) {
      const Segment whole(problem, row, 0, 1);
      whole.finish(whole.scan());
    });
    return;
  }
  float peaks[kMaxSegments];
  const auto segment = [&](int64_t task) { return Segment(problem, task / segments, task % segments, segments); };
  parallel_for(batch * segments, threads, [&](int64_t task, int) { peaks[task] = segment(task).scan(); });
  parallel_for(batch * segments, threads, [&](int64_t task, int) {
    const float* row_peaks = peaks + task / segments * segments;
    segment(task).finish(*std::max_element(row_peaks, row_peaks + segments));
  });
}

}  // namespace sofa::SOFA_ISA
