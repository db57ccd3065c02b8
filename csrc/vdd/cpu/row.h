// Reads one row in chunks. Few tokens pass the cutoff, so one scan finds the peak and rules most chunks out, and the
// references are read only for the rest.
#pragma once

#include <algorithm>

#include "simd/simd.h"
#include "vdd/rules.h"

namespace sofa::SOFA_ISA {

constexpr int kChunkTokens = 64, kChunkVectors = kChunkTokens / kLanes;
constexpr int kPrefetchChunks = 24;

SOFA_INLINE int64_t chunk_count(int64_t vocab) { return (vocab + kChunkTokens - 1) / kChunkTokens; }

// False if any is NaN.
SOFA_INLINE bool all_below(Floats x, float bound) { return lanes_greater(splat(bound), x) == kAllLanes; }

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

  // Each lane's maximum, or NaN where the lane's sum is: always if it holds a NaN, and now and then if not.
  SOFA_INLINE Floats lane_bounds() const {
    Floats peaks = vectors[0], sums = vectors[0];
#pragma GCC unroll 16
    for (int i = 1; i < kChunkVectors; ++i) {
      peaks = max(peaks, vectors[i]);
      sums += vectors[i];
    }
    return sums == sums ? peaks : sums;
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

// One row of a matrix, whose first chunk starts `lead` places before token 0. Places outside the row read as -inf.
class Source {
 public:
  Source(const sofa_vdd_matrix& matrix, int64_t row, int64_t vocab, int lead)
      : data_(vdd::row_of(matrix, row)), dtype_(matrix.dtype), vocab_(vocab), lead_(lead) {}

  explicit operator bool() const { return data_; }

  SOFA_INLINE Chunk operator[](int64_t chunk) const {
    const int64_t first = chunk * kChunkTokens - lead_;
    if (__builtin_expect(first >= 0 && first + kChunkTokens <= vocab_, true)) return Chunk::at(data_, dtype_, first);
    float padded[kChunkTokens];
    pad(*this, first, padded);
    return Chunk::at<float>(padded, 0);
  }

  // A prefetch past the row is harmless, so the address is worked out as an integer.
  SOFA_INLINE void prefetch(int64_t chunk) const {
    const int bytes = vdd::element_bytes(dtype_);
    const uintptr_t address = reinterpret_cast<uintptr_t>(data_) + (chunk * kChunkTokens - lead_) * bytes;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64), 0, 2);
  }

 private:
  __attribute__((noinline)) static void pad(Source source, int64_t first, float* padded) {
    const auto [data, dtype, vocab, lead] = source;
    const int64_t begin = std::max<int64_t>(first, 0), end = std::min(first + kChunkTokens, vocab);
    const int bytes = vdd::element_bytes(dtype);
    alignas(float) char raw[kChunkTokens * sizeof(float)] = {};
    memcpy(raw + (begin - first) * bytes, data + begin * bytes, (end - begin) * bytes);
    Chunk::at(raw, dtype, 0).store_to(padded);
    std::fill(padded, padded + (begin - first), -kInfinity);
    std::fill(padded + (end - first), padded + kChunkTokens, -kInfinity);
  }

  const char* data_;
  sofa_dtype dtype_;
  int64_t vocab_, lead_;
};

class Row {
 public:
  Row(const vdd::Problem& problem, int64_t row, int lead = 0)
      : contrast_(problem, row),
        logits_(problem.logits, row, problem.vocab, lead),
        first_(problem.references[0], row, problem.vocab, lead),
        second_(problem.references[1], row, problem.vocab, lead) {}

  float cutoff(float peak) const { return contrast_.cutoff(peak); }

  // The peak of chunks [begin, end); +inf if one holds a NaN. Calls dead(chunk) where the peak so far already rules a
  // chunk out, and live(chunk) elsewhere.
  template <class Dead, class Live>
  SOFA_INLINE float scan(int64_t begin, int64_t end, Dead dead, Live live) const {
    const Source source = logits_;  // a copy, which the compiler can keep in registers across the stores
    float peak = -kInfinity, cutoff_so_far = cutoff(peak);
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      source.prefetch(chunk + kPrefetchChunks);
      const Floats bounds = source[chunk].lane_bounds();
      if (all_below(bounds, cutoff_so_far)) {
        dead(chunk);
        continue;
      }
      live(chunk);
      if (__builtin_expect(lanes_at_least(splat(peak), bounds) != kAllLanes, false)) {
        peak = std::max(peak, source[chunk].peak());
        if (peak == kInfinity) break;
        cutoff_so_far = cutoff(peak);
      }
    }
    return peak;
  }

  SOFA_INLINE void prefetch_reference(int64_t chunk) const { first_.prefetch(chunk); }

  SOFA_INLINE bool may_keep(int64_t chunk, float cutoff) const {
    return !all_below(logits_[chunk].lane_bounds(), cutoff);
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
