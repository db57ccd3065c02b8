// vdd_logits on the CPU. The scan writes -inf as it reads, so a typical row costs what a copy costs; a second step
// visits only the chunks that the scan could not rule out.
#include <algorithm>

#include "common/parallel.h"
#include "simd/streaming.h"
#include "vdd/cpu/row.h"
#include "vdd/kernels.h"

namespace sofa::SOFA_ISA {
namespace {

constexpr int64_t kMinTokensAThread = 24576;    // fewer are done sooner than a thread is woken
constexpr int64_t kMinStreamedTokens = 2 << 20;  // a smaller output is better left in the cache, for its reader
constexpr int kMaxLead = kCacheLineBytes / sizeof(float) - 1;
constexpr int kMaxSegments = 256;

// A bit for each chunk that is still to be written.
using Word = uint64_t;
constexpr int kWordChunks = 64;
constexpr int64_t word_count(int64_t vocab) { return (vocab + kMaxLead - 1) / (kWordChunks * kChunkTokens) + 1; }
constexpr int64_t kMaxWords = word_count(SOFA_VDD_MAX_VOCAB);

// Part `index` of `count` of a row. Chunks are laid over the row so that they fill whole cache lines of the output.
class Segment {
 public:
  Segment(const vdd::Problem& problem, int64_t row, int64_t index, int64_t count, Word* row_pending)
      : out_(problem.scores + row * problem.scores_row_stride),
        vocab_(problem.vocab),
        lead_(reinterpret_cast<uintptr_t>(out_) % kCacheLineBytes / sizeof(float)),
        streamed_(problem.batch * vocab_ >= kMinStreamedTokens),
        row_(problem, row, lead_),
        begin_(word_count(vocab_) * index / count * kWordChunks),
        end_(std::min(word_count(vocab_) * (index + 1) / count * kWordChunks, chunk_count(lead_ + vocab_))),
        pending_(row_pending) {}

  float scan() const {
    for (int64_t chunk = begin_; chunk < end_; chunk += kWordChunks) pending_[chunk / kWordChunks] = 0;
    const Segment self = *this;  // a copy, which the compiler can keep in registers across the stores
    const float peak = self.row_.scan(
        begin_, end_, [&](int64_t chunk) { self.fill(chunk, -kInfinity); },
        [&](uint64_t chunk) { self.pending_[chunk / kWordChunks] |= Word{1} << chunk % kWordChunks; });
    if (streamed_) finish_streaming();
    return peak;
  }

  void finish(float row_peak) const {
    if (vdd::is_finite(row_peak)) {
      write_pending(row_.cutoff(row_peak));
    } else {
      for (int64_t chunk = begin_; chunk < end_; ++chunk) fill(chunk, NAN);
    }
    if (streamed_) finish_streaming();
  }

 private:
  void write_pending(float cutoff) const {
    for (int64_t base = begin_; base < end_; base += kWordChunks) {
      // Where many are pending, a second look would be a mispredicted branch that saves little.
      const bool many = __builtin_popcountll(pending_[base / kWordChunks]) > kWordChunks / 2;
      for (Word word = pending_[base / kWordChunks]; word; word &= word - 1) {
        const int64_t chunk = base + __builtin_ctzll(word);
        if (many) row_.prefetch_reference(chunk + kPrefetchChunks);
        if (many || row_.may_keep(chunk, cutoff)) {
          write(chunk, row_.scores(chunk, cutoff));
        } else {
          fill(chunk, -kInfinity);
        }
      }
    }
  }

  SOFA_INLINE void write(int64_t chunk, const Chunk& values) const {
    const int64_t first = chunk * kChunkTokens - lead_;
    if (__builtin_expect(first < 0 || first + kChunkTokens > vocab_, false)) {
      float padded[kChunkTokens];
      values.store_to(padded);
      const int64_t begin = std::max<int64_t>(first, 0), end = std::min(first + kChunkTokens, vocab_);
      memcpy(out_ + begin, padded + (begin - first), (end - begin) * sizeof(float));
    } else if (streamed_) {
      float* const to = out_ + first;
#pragma GCC unroll 16
      for (int i = 0; i < kChunkVectors; ++i) stream(to + i * kLanes, values.vectors[i]);
    } else {
      values.store_to(out_ + first);
    }
  }

  SOFA_INLINE void fill(int64_t chunk, float value) const {
    Chunk values;
#pragma GCC unroll 16
    for (Floats& vector : values.vectors) vector = splat(value);
    write(chunk, values);
  }

  float* const out_;
  const int64_t vocab_, lead_;
  const bool streamed_;
  const Row row_;
  const int64_t begin_, end_;  // in chunks
  Word* const pending_;
};

void contrast_whole_rows(const vdd::Problem& problem, int threads) {
  parallel_for(problem.batch, threads, [&](int64_t row, int) {
    Word pending[kMaxWords];
    const Segment whole(problem, row, 0, 1, pending);
    whole.finish(whole.scan());
  });
}

// For fewer rows than threads.
void contrast_split_rows(const vdd::Problem& problem, int threads, int64_t segments) {
  Word pending[kMaxWords];
  float peaks[kMaxSegments];
  const auto segment = [&](int64_t task) {
    const int64_t row = task / segments;
    return Segment(problem, row, task % segments, segments, pending + row * word_count(problem.vocab));
  };
  parallel_twice(
      problem.batch * segments, threads, [&](int64_t task) { peaks[task] = segment(task).scan(); },
      [&](int64_t task) {
        const float* row_peaks = peaks + task / segments * segments;
        segment(task).finish(*std::max_element(row_peaks, row_peaks + segments));
      });
}

}  // namespace

void vdd_logits(const vdd::Problem& problem, int threads) {
  const int workers = worker_count(problem.batch * problem.vocab / kMinTokensAThread, threads);
  const int64_t segments = std::min(workers, kMaxSegments) / problem.batch;
  if (segments > 1 && problem.batch * word_count(problem.vocab) <= kMaxWords) {
    contrast_split_rows(problem, threads, segments);
  } else {
    contrast_whole_rows(problem, workers > 1 ? threads : 1);
  }
}

}  // namespace sofa::SOFA_ISA
