// Reads one row in chunks. Few tokens pass the cutoff, so one scan finds the peak and rules most chunks out, and the
// references are read only for the rest.
#pragma once

#include "simd/simd.h"
#include "vdd/rules.h"

namespace sofa::SOFA_ISA {

constexpr int kChunkTokens = 64, kChunkVectors = kChunkTokens / kLanes;

SOFA_INLINE int64_t chunk_count(int64_t vocab) { return (vocab + kChunkTokens - 1) / kChunkTokens; }

struct Chunk {
  Floats vectors[kChunkVectors];

  template <class Element>
  SOFA_INLINE static Chunk at(const void* row, int64_t first) {
    Chunk chunk;
    const Element* from = static_cast<const Element*>(row) + first;
#pragma GCC unroll 16
    for (int i = 0; i < kChunkVectors; ++i) chunk.vectors[i] = load(from + i * kLanes);
    return chunk;
  }

  SOFA_INLINE static Chunk at(const void* row, sofa_dtype dtype, int64_t first) {
    if (dtype == SOFA_FLOAT16) return at<Float16>(row, first);
    return dtype == SOFA_BFLOAT16 ? at<BFloat16>(row, first) : at<float>(row, first);
  }

  SOFA_INLINE void store_to(float* to) const {
#pragma GCC unroll 16
    for (int i = 0; i < kChunkVectors; ++i) store(to + i * kLanes, vectors[i]);
  }

  // False if any is NaN.
  SOFA_INLINE bool all_below(float bound) const {
    Ints below = vectors[0] < bound;
#pragma GCC unroll 16
    for (int i = 1; i < kChunkVectors; ++i) below &= vectors[i] < bound;
    return lanes_nan((Floats)below) == kAllLanes;  // a true lane is all ones, which is a NaN
  }

  // +inf if any is NaN.
  SOFA_INLINE float peak() const {
    Floats peaks = vectors[0];
    Ints nans = vectors[0] != vectors[0];
#pragma GCC unroll 16
    for (int i = 1; i < kChunkVectors; ++i) {
      peaks = max(peaks, vectors[i]);
      nans |= vectors[i] != vectors[i];
    }
    return reduce_max(nans ? splat(kInfinity) : peaks);
  }

  // Bit t for token t.
  SOFA_INLINE uint64_t at_least(float bound) const {
    uint64_t tokens = 0;
#pragma GCC unroll 16
    for (int i = 0; i < kChunkVectors; ++i) tokens |= uint64_t{lanes_at_least(vectors[i], splat(bound))} << i * kLanes;
    return tokens;
  }
};

// One row of a matrix. A partial last chunk is served from a padded copy, so no loop needs a tail.
class Source {
 public:
  Source(const sofa_vdd_matrix& matrix, int64_t row, int64_t vocab)
      : data_(vdd::row_of(matrix, row)), dtype_(matrix.dtype), whole_tokens_(vocab / kChunkTokens * kChunkTokens) {
    if (!data_ || whole_tokens_ == vocab) return;
    const int bytes = vdd::element_bytes(dtype_);
    float raw[kChunkTokens] = {};
    memcpy(raw, data_ + whole_tokens_ * bytes, (vocab - whole_tokens_) * bytes);
    Chunk::at(raw, dtype_, 0).store_to(tail_);
    for (int64_t token = vocab - whole_tokens_; token < kChunkTokens; ++token) tail_[token] = -kInfinity;
  }

  explicit operator bool() const { return data_; }

  SOFA_INLINE Chunk operator[](int64_t chunk) const {
    const int64_t first = chunk * kChunkTokens;
    return first < whole_tokens_ ? Chunk::at(data_, dtype_, first) : Chunk::at<float>(tail_, 0);
  }

 private:
  const char* data_;
  sofa_dtype dtype_;
  int64_t whole_tokens_;
  float tail_[kChunkTokens];
};

class Row {
 public:
  Row(const vdd::Problem& problem, int64_t row)
      : contrast_(problem, row),
        logits_(problem.logits, row, problem.vocab),
        first_(problem.references[0], row, problem.vocab),
        second_(problem.references[1], row, problem.vocab) {}

  float cutoff(float peak) const { return contrast_.cutoff(peak); }

  // The peak of chunks [begin, end); +inf if one holds a NaN. Calls dead(chunk) where the peak so far already rules a
  // chunk out, and live(chunk, its peak) elsewhere.
  template <class Dead, class Live>
  SOFA_INLINE float scan(int64_t begin, int64_t end, Dead dead, Live live) const {
    float peak = -kInfinity, cutoff_so_far = cutoff(peak);
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const Chunk logits = logits_[chunk];
      if (logits.all_below(cutoff_so_far)) {
        dead(chunk);
        continue;
      }
      const float chunk_peak = logits.peak();
      live(chunk, chunk_peak);
      if (__builtin_expect(chunk_peak > peak, false)) {
        peak = chunk_peak;
        if (peak == kInfinity) break;
        cutoff_so_far = cutoff(peak);
      }
    }
    return peak;
  }

  SOFA_INLINE Chunk scores(int64_t chunk, float cutoff) const {
    Chunk result = first_[chunk];
    if (second_) {
      const Chunk second = second_[chunk];
#pragma GCC unroll 16
      for (int i = 0; i < kChunkVectors; ++i) {
        result.vectors[i] = vdd::mean_reference(result.vectors[i], second.vectors[i]);
      }
    }
    const Chunk logits = logits_[chunk];
#pragma GCC unroll 16
    for (int i = 0; i < kChunkVectors; ++i) {
      result.vectors[i] = contrast_.score(logits.vectors[i], result.vectors[i], cutoff);
    }
    return result;
  }

 private:
  vdd::Contrast contrast_;
  Source logits_, first_, second_;
};

}  // namespace sofa::SOFA_ISA
